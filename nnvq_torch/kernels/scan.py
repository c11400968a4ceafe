"""Linear recurrences over time, step by step for a wide batch and by halving for a narrow one."""

from typing import Any

import torch
from torch import Tensor

from nnvq_torch.kernels.tracing import exporting

_WIDE = 1024  # numbers in one step, from which its arithmetic outweighs its call


def gated_scan(keep: Tensor, drive: Tensor, start: Tensor) -> Tensor:
    """All `h[t] = keep[t] * h[t-1] + drive[t]`, from `h[-1] = start`.

    `keep`, `drive` and the result are `[T, rows, size]`; `start` is `[rows, size]`.
    """
    if len(drive) == 1:
        return torch.addcmul(drive, keep, start)
    if _is_wide(start):
        return _GatedSteps.apply(keep, drive, start)
    (keep_even, keep_odd), (drive_even, drive_odd) = _pairs(keep), _pairs(drive)
    odd = gated_scan(keep_odd * keep_even, torch.addcmul(drive_odd, keep_odd, drive_even), start)
    even = torch.addcmul(drive_even, keep_even, previous(odd, start))
    return _interleave(even, odd, len(drive))


def matrix_scan(matrix: Tensor, drive: Tensor, start: Tensor) -> Tensor:
    """All `y[t] = y[t-1] @ matrix + drive[t]`, with the shapes of `gated_scan`, but no gradient."""
    if len(drive) == 1:
        return drive + start @ matrix
    if _is_wide(start):
        states = drive.clone(memory_format=torch.contiguous_format)
        for state in states.unbind():
            start = state.addmm_(start, matrix)
        return states
    drive_even, drive_odd = _pairs(drive)
    odd = matrix_scan(_square(matrix), drive_odd + drive_even @ matrix, start)
    return _interleave(drive_even + previous(odd, start) @ matrix, odd, len(drive))


def previous(values: Tensor, start: Tensor) -> Tensor:
    """`[T, ...]` delayed by one step, with `start` in front."""
    return torch.cat([start[None], values[:-1]])


def _is_wide(start: Tensor) -> bool:
    return not exporting() and start.is_cpu and start.numel() >= _WIDE


class _GatedSteps(torch.autograd.Function):
    """The gradient is the same recurrence, run backward in time."""

    @staticmethod
    def forward(context: Any, keep: Tensor, drive: Tensor, start: Tensor) -> Tensor:
        states, before = drive.new_empty(drive.shape), start
        for gate, push, state in zip(keep.unbind(), drive.unbind(), states.unbind(), strict=True):
            before = torch.addcmul(push, gate, before, out=state)
        context.save_for_backward(keep, start, states)
        return states

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        keep, start, states = context.saved_tensors
        pull = pull.clone(memory_format=torch.contiguous_format)
        steps, gates = pull.unbind(), keep.unbind()
        for time in range(len(steps) - 1, 0, -1):
            steps[time - 1].addcmul_(gates[time], steps[time])
        return previous(states, start).mul_(pull), pull, gates[0] * steps[0]


def _square(matrix: Tensor) -> Tensor:
    # High powers of a stable matrix reach subnormal numbers, which a CPU multiplies slowly.
    return torch.nn.functional.hardshrink(matrix @ matrix, 1e-18)


def _pairs(values: Tensor) -> tuple[Tensor, ...]:
    if len(values) % 2:
        values = torch.cat([values, values[-1:]])
    return values.unflatten(0, (-1, 2)).unbind(1)


def _interleave(even: Tensor, odd: Tensor, length: int) -> Tensor:
    return torch.stack([even, odd], 1).flatten(0, 1)[:length]
