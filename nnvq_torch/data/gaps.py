"""Gaps: values that a model never sees. They are NaN in a block, and stored as they were."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import MAX_MAGNITUDE

_SAMPLE_ROWS = 1 << 12
# A column's usual range leaves out a few distinct values at each end, which may be fill values.
_MAX_TRIMMED, _DISTINCT_FOR_EACH_TRIMMED = 3, 12
_MIN_ROWS = 12
_REACH = 3  # how many times that range a value must lie beyond it to be an outlier


def find_gaps(values: NDArray[Any], framing: Framing) -> NDArray[np.bool_]:
    """Where `[..., columns]` floats are NaN, huge, a fill value, or in a column without a scale."""
    gaps = ~(np.abs(values) <= MAX_MAGNITUDE)
    if framing.missing:
        gaps |= np.isin(
            values, np.clip(framing.missing, -MAX_MAGNITUDE, MAX_MAGNITUDE).astype(values.dtype)
        )
    if framing.scales and 0 in framing.scales:
        gaps |= np.resize(framing.scales, values.shape[-1]) == 0
    return gaps


def usual_bounds(values: NDArray[Any]) -> NDArray[np.float64]:
    """`[2, columns]`: past these, `[rows, columns]` values lie far outside all the others.

    They are NaN for a column with too few distinct values to tell.
    """
    if len(values) < _MIN_ROWS:
        return np.full((2, values.shape[1]), np.nan)
    # An odd step, since signals often repeat in powers of two.
    ordered = np.sort(values[:: len(values) // _SAMPLE_ROWS | 1].T.astype(np.float64))
    steps = np.diff(ordered, prepend=ordered[:, :1])  # NaN sorts last
    ranks = np.cumsum(steps > 0, 1)
    top = ranks[:, -1:]
    trimmed = np.clip(top // _DISTINCT_FOR_EACH_TRIMMED, 1, _MAX_TRIMMED)
    low, high = (
        np.take_along_axis(ordered, (ranks >= rank).argmax(1)[:, None], 1)
        for rank in (trimmed, top - trimmed)
    )
    least_step = np.where(steps > 0, steps, np.inf).min(1, keepdims=True)  # a flag's whole range
    reach = np.where(top >= 2, _REACH * np.maximum(high - low, least_step), np.nan)
    return np.hstack([low - reach, high + reach]).T


def outside(values: NDArray[Any], bounds: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Where `[..., columns]` values are past `usual_bounds`."""
    return (values < bounds[0]) | (values > bounds[1])


def outlier_note(example: float) -> str:
    """How the commands mention values past `usual_bounds`."""
    return (
        f"with values far outside all the others, such as {example:g}, which count as gaps: kept "
        "exactly, and left out of training and figures (data.missing names fill values)"
    )


def bridged(x: Tensor, fallback: Tensor) -> Tensor:
    """`[sequences, T, dim]` with a straight line across each gap, so that a model sees no jump.

    A dimension that has no value in a sequence gets that of `fallback`, `[dim]`.
    """
    if not x.sum().isnan():
        return x
    gaps, length = x.isnan(), x.shape[1]
    time = torch.arange(length, device=x.device)[:, None].expand_as(x)
    before = time.masked_fill(gaps, -1).cummax(1).values
    after = time.masked_fill(gaps, length).flip(1).cummin(1).values.flip(1)
    before, after = before.where(before >= 0, after), after.where(after < length, before)
    left, right = (x.gather(1, ends.clamp(0, length - 1)) for ends in (before, after))
    line = left.lerp(right, ((time - before) / (after - before).clamp(min=1)).to(x.dtype))
    return line.where(~line.isnan(), fallback.to(x))
