"""The stage-by-stage extension of search paths, with distances and selection in one pass."""

from typing import Any

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from nnvq_torch.kernels.fused.lanes import (
    LANES,
    less_bits,
    load,
    load_one,
    multiply_add,
    multiply_subtract,
    store,
)
from nnvq_torch.kernels.fused.launch import inlined, kernel, launch, threaded_kernel

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_PANEL = 4 * LANES  # codewords scored together
_EMPTY = np.int64(0x7F800000) << 32  # the key of an infinite cost, path 0 and code 0


def extend_rows(
    target: Floats, scale: Floats, cost: Floats, codebooks: Floats, panels: Floats, width: int
) -> tuple[Floats, Ints, Ints]:
    """The arrays of `StageSearch.__call__`; `panels` comes from `to_panels(codebooks)`."""
    rows, (stages, size, _) = len(target), codebooks.shape
    kept = min(width, cost.shape[1] * size**stages)
    out = (
        np.empty((rows, kept), np.float32),
        np.empty((rows, kept), np.int64),
        np.empty((rows, kept, stages), np.int64),
    )
    work = rows * (cost.shape[1] + width * (stages - 1)) * panels[0].size
    launch(_extend, _extend_threaded, rows, work, target, scale, cost, codebooks, panels, *out)
    return out


@kernel
def to_panels(codebooks: Floats) -> Floats:
    """`[stages, size, dim]` to `[stages, panels, dim, _PANEL]`. NaN pads, as it never wins."""
    stages, size, dim = codebooks.shape
    count = -(-size // _PANEL)
    panels = np.empty((stages, count, dim, _PANEL), np.float32)
    panels[:, count - 1] = np.nan
    for stage in range(stages):
        for word in range(size):
            for d in range(dim):
                panels[stage, word // _PANEL, d, word % _PANEL] = codebooks[stage, word, d]
    return panels


@inlined
def _replace_top(heap: Ints, size: int, key: int) -> None:
    """Put `key` in place of the largest key of a max-heap."""
    hole = 0
    while 2 * hole + 1 < size:
        child = 2 * hole + 1
        child += (child + 1 < size) & (heap[child + 1] > heap[child])
        if heap[child] <= key:
            break
        heap[hole] = heap[child]
        hole = child
    heap[hole] = key


@inlined
def _add_error(total: Any, scale: Any, words: Any, target: Any) -> Any:
    error = multiply_subtract(scale, words, target)
    return multiply_add(error, error, total)


@kernel
def _select(
    target: Floats, scale: Floats, cost: Floats, panels: Floats, heap: Ints, scores: Floats
) -> None:
    """Fill `heap` with the best extensions as ascending keys: cost bits, then path and code.

    Costs are not negative, so their bits sort as they do. The last cell of `heap` is padding.
    """
    count, dim, _ = panels.shape
    width = len(heap) - 1
    bits = scores.view(np.int32)
    heap[:] = _EMPTY
    scores[_PANEL] = np.inf  # the cost to beat, written through `bits`
    for panel in range(count):
        for path in range(len(target)):
            if not cost[path] < scores[_PANEL]:
                continue
            s0 = s1 = s2 = s3 = load_one(cost, path)
            for d in range(dim):
                t, g = load_one(target, path * dim + d), load_one(scale, path * dim + d)
                at = (panel * dim + d) * _PANEL
                s0 = _add_error(s0, g, load(panels, at), t)
                s1 = _add_error(s1, g, load(panels, at + LANES), t)
                s2 = _add_error(s2, g, load(panels, at + 2 * LANES), t)
                s3 = _add_error(s3, g, load(panels, at + 3 * LANES), t)
            for part, total in enumerate((s0, s1, s2, s3)):
                better = less_bits(total, load_one(scores, _PANEL))
                store(scores, 0, total)
                while better:
                    lane = trailing_zeros(better)
                    better &= better - 1
                    position = (path * count + panel) * _PANEL + part * LANES + lane
                    key = np.int64(bits[lane]) << 32 | position
                    if key < heap[0]:
                        _replace_top(heap, width, key)
                        bits[_PANEL] = heap[0] >> 32
    for size in range(width - 1, 0, -1):
        largest = heap[0]
        _replace_top(heap, size, heap[size])
        heap[size] = largest


@kernel
def _extend(
    start: int,
    stop: int,
    target: Floats,
    scale: Floats,
    cost: Floats,
    codebooks: Floats,
    panels: Floats,
    out_cost: Floats,
    out_parent: Ints,
    out_codes: Ints,
) -> None:
    stages, size, dim = codebooks.shape
    width, padded = out_cost.shape[1], panels.shape[1] * _PANEL
    heap, scores = np.empty(width + 1, np.int64), np.empty(_PANEL + 1, np.float32)
    # Stages write to the two halves in turn, so that one can read the stage before.
    targets, scales = np.empty((2, 2, width, dim), np.float32)
    costs = np.empty((2, width), np.float32)
    links = np.empty((stages, width), np.int64)
    cost_bits = out_cost.view(np.int32)
    for row in range(start, stop):
        left, gain, base = target[row], scale[row], cost[row]
        for stage in range(stages):
            kept = min(width, len(left) * size)
            _select(left, gain, base, panels[stage], heap[: kept + 1], scores)
            for slot in range(kept):
                links[stage, slot] = heap[slot] & 0xFFFFFFFF
                cost_bits[row, slot] = heap[slot] >> 32
            if stage + 1 == stages:
                break
            half = stage % 2
            for slot in range(kept):
                path, word = divmod(links[stage, slot], padded)
                costs[half, slot] = base[path] if heap[slot] < _EMPTY else np.inf
                for d in range(dim):
                    step = gain[path, d] * codebooks[stage, word, d]
                    targets[half, slot, d] = left[path, d] - step
                    scales[half, slot, d] = gain[path, d]
            left, gain, base = targets[half, :kept], scales[half, :kept], costs[half, :kept]
        for slot in range(width):
            path = slot
            for stage in range(stages - 1, -1, -1):
                path, out_codes[row, slot, stage] = divmod(links[stage, path], padded)
            out_parent[row, slot] = path


@threaded_kernel
def _extend_threaded(threads: int, rows: int, *args: Any) -> None:
    for part in prange(threads):
        _extend(rows * part // threads, rows * (part + 1) // threads, *args)
