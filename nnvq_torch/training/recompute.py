"""Activation checkpointing repeats a call during the backward pass. It must not adapt again."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

_MAX_CALLS = 16  # of one quantizer that await their backward pass


def in_backward() -> bool:
    """Whether autograd is running a backward pass in this thread."""
    return torch._C._current_graph_task_id() != -1


def in_checkpoint() -> bool:
    """Whether this runs inside `torch.utils.checkpoint`, of either kind."""
    if torch.is_grad_enabled():
        hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
        return hooks is not None and "checkpoint" in getattr(hooks[0], "__qualname__", "")
    # The reentrant kind is an autograd function, in whose forward both modes of autograd are off.
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


@dataclass(eq=False)
class _Record:
    input_sum: Tensor  # tells the calls apart
    stages: int | None
    weights: list[Tensor] | None = None  # as the call saw them, once a later call has moved them
    was_repeated: bool = False


class CheckpointedCalls:
    """What the repeats need of the training calls that may still be repeated."""

    def __init__(self) -> None:
        self._records: deque[_Record] = deque(maxlen=_MAX_CALLS)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __len__(self) -> int:
        return len(self._records)

    def before_update(self, weights: Iterator[Tensor]) -> None:
        """Copy the weights, if the last call still awaits its repeat. That is rare."""
        for record in [record for record in self._records if record.was_repeated]:
            self._records.remove(record)
        if self._records and self._records[-1].weights is None:
            self._records[-1].weights = [weight.clone() for weight in weights]

    def record(self, x: Tensor, stages: int | None) -> None:
        """Note a call that will be repeated."""
        self._records.append(_Record(x.sum(), stages))

    @contextmanager
    def repeating(self, x: Tensor, weights: Iterator[Tensor]) -> Iterator[int | None]:
        """A block with the weights of the first call on `x`. Gives that call's stages."""
        record = self._find(x)
        record.was_repeated = True
        swapped = [] if record.weights is None else list(zip(weights, record.weights, strict=True))
        _swap(swapped)
        try:
            yield record.stages
        finally:
            _swap(swapped)

    def _find(self, x: Tensor) -> _Record:
        if len(self._records) == 1:
            return self._records[0]
        input_sum = x.sum()
        return min(
            reversed(self._records),
            key=lambda record: (float((record.input_sum - input_sum).abs()), record.was_repeated),
        )


@torch.no_grad()
def _swap(pairs: list[tuple[Tensor, Tensor]]) -> None:
    for first, second in pairs:
        held = first.clone()
        first.copy_(second)
        second.copy_(held)
