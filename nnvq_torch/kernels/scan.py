"""Linear recurrences over time, in a logarithmic number of batched operations."""

import torch
from torch import Tensor


def gated_scan(keep: Tensor, drive: Tensor, start: Tensor) -> Tensor:
    """All `h[t] = keep[t] * h[t-1] + drive[t]`, from `h[-1] = start`.

    `keep`, `drive` and the result are `[T, rows, size]`; `start` is `[rows, size]`.
    """
    if len(drive) == 1:
        return torch.addcmul(drive, keep, start)
    (keep_even, keep_odd), (drive_even, drive_odd) = _pairs(keep), _pairs(drive)
    odd = gated_scan(keep_odd * keep_even, torch.addcmul(drive_odd, keep_odd, drive_even), start)
    even = torch.addcmul(drive_even, keep_even, previous(odd, start))
    return _interleave(even, odd, len(drive))


def matrix_scan(matrix: Tensor, drive: Tensor, start: Tensor) -> Tensor:
    """All `y[t] = y[t-1] @ matrix + drive[t]`, with the shapes of `gated_scan`."""
    if len(drive) == 1:
        return drive + start @ matrix
    drive_even, drive_odd = _pairs(drive)
    odd = matrix_scan(_square(matrix), drive_odd + drive_even @ matrix, start)
    return _interleave(drive_even + previous(odd, start) @ matrix, odd, len(drive))


def previous(values: Tensor, start: Tensor) -> Tensor:
    """`[T, ...]` delayed by one step, with `start` in front."""
    return torch.cat([start[None], values[:-1]])


def _square(matrix: Tensor) -> Tensor:
    # High powers of a stable matrix reach subnormal numbers, which a CPU multiplies slowly.
    return torch.nn.functional.hardshrink(matrix @ matrix, 1e-18)


def _pairs(values: Tensor) -> tuple[Tensor, ...]:
    if len(values) % 2:
        values = torch.cat([values, values[-1:]])
    return values.unflatten(0, (-1, 2)).unbind(1)


def _interleave(even: Tensor, odd: Tensor, length: int) -> Tensor:
    return torch.stack([even, odd], 1).flatten(0, 1)[:length]
