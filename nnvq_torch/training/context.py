"""What one call of `fit` carries through all its parts: the seed, ranks, progress and snapshots."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.threads import hosts_threads
from nnvq_torch.errors import InputError, check_int

Callback = Callable[[int, dict[str, float]], object]
Callbacks = Callback | Sequence[Callback] | None


class Snapshot(NamedTuple):
    """All that a `fit` needs to go on exactly.

    Args:
        tensors: Weights, optimizer moments and the like, by name.
        notes: Values that JSON can hold; `notes["step"]` is the number of steps done.
    """

    tensors: dict[str, Tensor]
    notes: dict[str, Any]


class Checkpoints(Protocol):
    """Where `fit` keeps its latest snapshot."""

    def read(self) -> Snapshot | None:
        """Called once, as `fit` starts.

        Returns:
            The snapshot to resume from, or None to start afresh.
        """

    def write(self, snapshot: Snapshot) -> None:
        """Replace the stored snapshot.

        Args:
            snapshot: Its tensors go on changing after this call, so copy or save them now.
        """


@dataclass
class FitContext:
    """The state of one `fit` call, other than its data and settings.

    Args:
        seed: Decides every random choice.
        ranks: The processes that train together.
        callbacks: They get each `report`.
        checkpoints: Where `save` writes.
        snapshot: What to resume from. The part of the training that it falls in takes it.
        step: How many steps are done, over all parts.
        total_steps: How many are expected.
        label: Goes before the name of each metric.
        warm_start: Whether to go on from the present weights.
        groups: How many like models are fitted in turn.
        groups_left: How many of those are not done, the present one included.
        finished: The weights of the others, which every snapshot must hold too.
    """

    seed: int = 0
    ranks: Ranks = field(default_factory=Ranks)
    callbacks: Sequence[Callback] = ()
    checkpoints: Checkpoints | None = None
    snapshot: Snapshot | None = None
    step: int = 0
    total_steps: int = 0
    label: str = ""
    warm_start: bool = False
    groups: int = 1
    groups_left: int = 1
    finished: dict[str, Tensor] = field(default_factory=dict)

    def expect(self, steps: int) -> None:
        """Make room in `total_steps` for what is to come.

        Args:
            steps: How many more steps the present model takes, at least.
        """
        self.total_steps = max(self.total_steps, self.step + steps * self.groups_left)

    def report(self, metrics: dict[str, float], step: int | None = None) -> None:
        """Count a step, and tell the callbacks.

        Args:
            metrics: The step's figures, such as "loss" and "train_snr_db".
            step: Its number, if steps were left out; by default, the next.
        """
        self.step = self.step + 1 if step is None else step
        self.expect(0)
        named = {self.label + name: value for name, value in metrics.items()}
        for callback in self.callbacks:
            with hosts_threads():
                callback(self.step, named | {"total_steps": self.total_steps})

    def save(self, tensors: dict[str, Tensor], step: int, **notes: Any) -> None:
        """Write a snapshot, if the caller of `fit` wants them.

        Args:
            tensors: See `Snapshot`.
            step: The number of steps that it includes.
            **notes: See `Snapshot`.
        """
        if self.checkpoints is not None:
            self.checkpoints.write(Snapshot(self.finished | tensors, notes | {"step": step}))

    def skips(self, steps: int) -> bool:
        """Pass over a part of the training, if the snapshot is from after its end.

        Args:
            steps: The length of that part.

        Returns:
            Whether it was passed over.
        """
        is_done = self.snapshot is not None and self.snapshot.notes["step"] > self.step + steps
        if is_done:
            self.step += steps
        return is_done

    def resume(self) -> Snapshot | None:
        """Take the snapshot, and go on counting from its step.

        Returns:
            The snapshot; None if there is none, or it has been taken.
        """
        snapshot, self.snapshot = self.snapshot, None
        if snapshot is not None:
            self.step = snapshot.notes["step"]
        return snapshot


@contextmanager
def fitting(
    device: torch.device,
    seed: int,
    callback: Callbacks,
    checkpoints: Checkpoints | None,
    distributed: bool,
    warm_start: bool,
) -> Iterator[FitContext]:
    """The block that every `fit` runs in, whatever modes the caller has set. Gradients are off."""
    context = FitContext(
        check_int("seed", seed, 0),
        Ranks.current(distributed),
        [callback] if callable(callback) else callback or [],
        checkpoints,
        snapshot=None if checkpoints is None else checkpoints.read(),
        warm_start=warm_start,
    )
    with torch.inference_mode(False), torch.no_grad(), full_precision(device):
        yield context


def check_not_frozen(model: nn.Module, was_frozen: bool = False) -> None:
    """Refuse to fit a model that is frozen, even in part: `fit` sets all of its weights."""
    frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
    if frozen or (was_frozen and next(model.parameters(), None) is None):
        part = f"its {frozen[0]} is" if frozen else "it is"
        raise InputError(
            f"fit trains all of this {type(model).__name__}, but {part} frozen: "
            "call requires_grad_(True) first"
        )


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under names that begin with `prefix`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo `prefixed`, leaving out the other tensors."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}
