"""Streams of `[rows, ...]` arrays, for input that may be larger than memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnvq_torch._utils.integers import ceil_div

Blocks = Iterator[NDArray[Any]]

_RESAMPLED_AT_ONCE = 1 << 19
_FILTER_REACH = 10  # resample_poly's filter, in samples of the lower rate either side


def regrouped(blocks: Iterable[NDArray[Any]], rows: int, overlap: int = 0) -> Blocks:
    """Blocks that start every `rows` rows and run `overlap` into the next; the last is shorter."""
    held: list[NDArray[Any]] = []
    count = shown = 0
    for block in blocks:
        held.append(block)
        count += len(block)
        while count >= rows + overlap:
            joined = np.concatenate(held) if len(held) > 1 else held[0]
            held, count, shown = [joined[rows:]], count - rows, overlap
            yield joined[: rows + overlap]
    if count > shown:
        yield np.concatenate(held)


def trimmed(blocks: Iterable[NDArray[Any]], start: int, stop: int) -> Blocks:
    """The rows from `start` to `stop`. The whole stream is read, so that its checks all run."""
    for block in blocks:
        if len(part := block[max(start, 0) : max(stop, 0)]):
            yield part
        start, stop = start - len(block), stop - len(block)


def resampling_margin(rate: int, new_rate: int) -> tuple[int, int]:
    """How many input samples lie between common sample times, and how far an output reaches."""
    period = rate // math.gcd(rate, new_rate)
    reach = 0 if rate == new_rate else _FILTER_REACH * ceil_div(rate, new_rate) + 1
    return period, ceil_div(reach, period) * period


def resampled(blocks: Iterable[NDArray[Any]], rate: int, new_rate: int) -> Blocks:
    """What `scipy.signal.resample_poly` makes of the whole stream."""
    if rate == new_rate:
        yield from blocks
        return
    from scipy.signal import firwin, resample_poly  # slow to import, and often not needed

    period, margin = resampling_margin(rate, new_rate)
    slowest = max(period, period * new_rate // rate)
    taps = firwin(2 * _FILTER_REACH * slowest + 1, 1 / slowest, window=("kaiser", 5.0))
    step = period * max(1, _RESAMPLED_AT_ONCE // slowest) + margin
    edge, start, tail = margin * new_rate // rate, 0, None
    for block in regrouped(blocks, step, 2 * margin):
        output = resample_poly(block, new_rate, rate, window=taps.astype(block.dtype))
        end = step * new_rate // rate + edge
        yield output[start:end]
        start, tail = edge, output[end:]
    if tail is not None:
        yield tail
