"""How `fit` reports its progress and keeps its work."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.threads import hosts_threads

Callback = Callable[[int, dict[str, float]], object]
Callbacks = Callback | Sequence[Callback] | None


class Snapshot(NamedTuple):
    """All that a training run needs to go on exactly."""

    tensors: dict[str, Tensor]
    notes: dict[str, Any]  # fit for JSON


class Checkpoints(Protocol):
    """Where `fit` keeps its latest snapshot."""

    def read(self) -> Snapshot | None:
        """The snapshot to resume from, if there is one."""

    def write(self, snapshot: Snapshot) -> None:
        """Replace the stored snapshot."""


class Fitting(NamedTuple):
    """The arguments of one `fit` call, other than its data and settings."""

    seed: int
    callback: Callbacks
    checkpoints: Checkpoints | None
    ranks: Ranks

    def report(self, step: int, metrics: dict[str, float]) -> None:
        """Pass the metrics to the callback, or to each of several."""
        for function in [self.callback] if callable(self.callback) else self.callback or []:
            with hosts_threads():
                function(step, metrics)

    def snapshot(self) -> Snapshot | None:
        """The snapshot to resume from, if there is one."""
        return self.checkpoints.read() if self.checkpoints else None


def prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """`tensors` under names that begin with `prefix`."""
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def section(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Undo `prefixed`, leaving out the other tensors."""
    start = f"{prefix}/"
    return {name[len(start) :]: value for name, value in tensors.items() if name.startswith(start)}
