"""The options of `fit`, which are also the `train` section of a config."""

from dataclasses import dataclass, fields
from typing import Any, Self

from nnvq_torch.errors import InputError, check_float, check_int


@dataclass(frozen=True)
class FitSettings:
    """None leaves a choice to the model. `CodebookVQ` has only `steps` and `temperature`."""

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

    @classmethod
    def of(cls, options: dict[str, Any], allowed: tuple[str, ...] | None = None) -> Self:
        """Settings from keyword arguments, of which only `allowed` (default: all) may be set."""
        allowed = allowed or tuple(field.name for field in fields(cls))
        for name in options:
            if name not in allowed:
                raise InputError(f"this model trains with {', '.join(allowed)}, but not {name}")
        return cls(**options)

    def given(self) -> dict[str, Any]:
        """The settings that are not None."""
        return {name: value for name, value in vars(self).items() if value is not None}
