"""The options of `fit`, which are also the `train` section of a config."""

from dataclasses import dataclass
from typing import Any, Self

from nnvq_torch.errors import InputError, check_float, check_int


@dataclass(frozen=True)
class FitSettings:
    """The settings that `Quantizer.fit` was given. None leaves a choice to the model.

    Args:
        steps: Gradient steps; Lloyd steps for `CodebookVQ`; refining steps for a tree.
        temperature: The starting variance of the annealing noise.
        batch_size: Streams in a batch.
        window: Frames of each stream in a batch.
        learning_rate: The peak rate.
        beam: The beam of the search during training.
        stage_dropout: The share of steps that use fewer stages.
        augment: The strength of the random offsets and gains; 0 turns them off.
    """

    steps: int | None = None
    temperature: float | None = None
    batch_size: int | None = None
    window: int | None = None
    learning_rate: float | None = None
    beam: int | None = None
    stage_dropout: float | None = None
    augment: float | None = None

    def __post_init__(self) -> None:
        limits: dict[str, tuple[Any, ...]] = {
            "steps": (check_int, 1, 10**9),
            "temperature": (check_float, 0, 100),
            "batch_size": (check_int, 1, 1 << 16),
            "window": (check_int, 1, 1 << 12),
            "learning_rate": (check_float, 1e-9, 1),
            "beam": (check_int, 1, 1 << 12),
            "stage_dropout": (check_float, 0, 1),
            "augment": (check_float, 0, 10),
        }
        for name, value in self.given().items():
            check, low, high = limits[name]
            check(name, value, low, high)

    def check_options(self, allowed: tuple[str, ...] | None) -> Self:
        """Refuse settings that a model has no use for.

        Args:
            allowed: The model's `fit_options`; None is all.

        Returns:
            These settings.
        """
        for name in self.given():
            if allowed is not None and name not in allowed:
                raise InputError(f"this model trains with {', '.join(allowed)}, but not {name}")
        return self

    def given(self) -> dict[str, Any]:
        """The settings that were chosen.

        Returns:
            Those that are not None, by name.
        """
        return {name: value for name, value in vars(self).items() if value is not None}
