"""The stage-by-stage extension of search paths, with distances and selection in one pass."""

from typing import Any

import numpy as np
from numba import prange
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from nnvq_torch.kernels.fused.lanes import (
    LANES,
    count_less,
    if_less,
    less_bits,
    load,
    load_one,
    multiply_add,
    multiply_subtract,
    smallest,
    splat,
    store,
)
from nnvq_torch.kernels.fused.launch import inlined, kernel, launch, threaded_kernel
from nnvq_torch.kernels.fused.tiles import ROWS, aligned, transpose

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_PANEL = 4 * LANES  # codewords scored together
_BATCH = 64  # panels scored before any is ranked
_LIMIT = (_BATCH + 1) * _PANEL  # in `scores`, after those and their least in each lane
_ALL_STAGES = np.empty(0, np.int64)
_EMPTY = np.int64(0x7F800000) << 32  # the key of an infinite cost, path 0 and code 0


def extend_rows(
    target: Floats,
    scale: Floats,
    cost: Floats,
    codebooks: Floats,
    panels: Floats,
    width: int,
    kept: int,
    depth: Ints | None,
) -> tuple[Floats, Ints, Ints]:
    """The arrays of `StageSearch.__call__`; `panels` comes from `to_panels(codebooks)`."""
    rows, (stages, size, _) = len(target), codebooks.shape
    width = min(width, cost.shape[1] * size**stages)
    kept = min(kept, width)
    out = (
        np.empty((rows, kept), np.float32),
        np.empty((rows, kept), np.int64),
        np.empty((rows, kept, stages), np.int64),
    )
    if size <= 2 * LANES and stages == width == cost.shape[1] == 1 and depth is None:
        _extend_greedily(target, scale, cost, panels, size, *out)
        return out
    work = rows * (cost.shape[1] + width * (stages - 1)) * panels[0].size
    depth = _ALL_STAGES if depth is None else depth
    launch(
        _extend,
        _extend_threaded,
        rows,
        work,
        target,
        scale,
        cost,
        depth,
        codebooks,
        panels,
        width,
        *out,
    )
    return out


@kernel
def to_panels(codebooks: Floats) -> Floats:
    """`[stages, size, dim]` to `[stages, panels, dim, _PANEL]`. NaN pads, as it never wins."""
    stages, size, dim = codebooks.shape
    count = -(-size // _PANEL)
    panels = aligned(2 * stages * count * dim).reshape(stages, count, dim, _PANEL)
    panels[:, count - 1] = np.nan
    for stage in range(stages):
        for panel in range(count):
            transpose(codebooks[stage, panel * _PANEL : (panel + 1) * _PANEL], panels[stage, panel])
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


@inlined
def _lesser(a: Any, b: Any) -> Any:
    """`b` where `a` is NaN."""
    return if_less(a, b, a, b)


@inlined
def _lower_limit(least: Any, width: int, scores: Floats) -> None:
    """The `width`-th of the lanes' least scores bounds the best, and spares the heap the rest."""
    at, registers = _BATCH * _PANEL, 4
    for part, values in enumerate(least):
        store(scores, at + part * LANES, values)
    if 2 * width <= LANES:
        store(scores, at, _lesser(_lesser(least[0], least[1]), _lesser(least[2], least[3])))
        registers = 1
    bits, bound = scores.view(np.int32), 0
    for lane in range(at, at + registers * LANES):
        below = 0
        for part in range(registers):
            below += count_less(load(scores, at + part * LANES), load_one(scores, lane))
        bound = max(bound, bits[lane] * (below < width))
    bits[_LIMIT] = min(bits[_LIMIT], bound + 1)


@inlined
def _select(
    target: Floats,
    scale: Floats,
    cost: Floats,
    panels: Floats,
    heap: Ints,
    scores: Floats,
    places: Ints,
) -> None:
    """Fill `heap` with the best extensions as ascending keys: cost bits, then path and code.

    Costs are not negative, so their bits sort as they do. The last cell of `heap` is padding.
    """
    count, dim, _ = panels.shape
    width, bits = len(heap) - 1, scores.view(np.int32)
    heap[:] = _EMPTY
    scores[_LIMIT] = np.inf  # the cost to beat, written through `bits`
    panel = path = 0
    while panel < count:
        scored, m0, m1, m2, m3 = 0, splat(np.inf), splat(np.inf), splat(np.inf), splat(np.inf)
        while scored < _BATCH and panel < count:
            if cost[path] < scores[_LIMIT]:
                s0 = s1 = s2 = s3 = load_one(cost, path)
                for d in range(dim):
                    t, g = load_one(target, path * dim + d), load_one(scale, path * dim + d)
                    at = (panel * dim + d) * _PANEL
                    s0 = _add_error(s0, g, load(panels, at), t)
                    s1 = _add_error(s1, g, load(panels, at + LANES), t)
                    s2 = _add_error(s2, g, load(panels, at + 2 * LANES), t)
                    s3 = _add_error(s3, g, load(panels, at + 3 * LANES), t)
                for part, total in enumerate((s0, s1, s2, s3)):
                    store(scores, scored * _PANEL + part * LANES, total)
                m0, m1, m2, m3 = _lesser(s0, m0), _lesser(s1, m1), _lesser(s2, m2), _lesser(s3, m3)
                places[scored] = (path * count + panel) * _PANEL
                scored += 1
            panel, path = (panel, path + 1) if path + 1 < len(target) else (panel + 1, 0)
        if width <= _PANEL and scores[_LIMIT] == np.inf:
            _lower_limit((m0, m1, m2, m3), width, scores)
        for block in range(scored):
            better, limit = 0, load_one(scores, _LIMIT)
            for part in range(4):
                better |= (
                    less_bits(load(scores, block * _PANEL + part * LANES), limit) << part * LANES
                )
            while better:
                lane = trailing_zeros(better)
                better &= better - 1
                key = np.int64(bits[block * _PANEL + lane]) << 32 | places[block] + lane
                if key < heap[0]:
                    _replace_top(heap, width, key)
                    bits[_LIMIT] = min(bits[_LIMIT], heap[0] >> 32)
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
    depth: Ints,
    codebooks: Floats,
    panels: Floats,
    width: int,
    out_cost: Floats,
    out_parent: Ints,
    out_codes: Ints,
) -> None:
    stages, size, dim = codebooks.shape
    wanted, padded = out_cost.shape[1], panels.shape[1] * _PANEL
    heap, scores = np.empty(width + 1, np.int64), aligned(-(-(_LIMIT + 1) // ROWS)).ravel()
    places = np.empty(_BATCH, np.int64)
    # Stages write to the two halves in turn, so that one can read the stage before.
    targets, scales = np.empty((2, 2, width, dim), np.float32)
    costs = np.empty((2, width), np.float32)
    links = np.empty((stages, width), np.int64)
    cost_bits = out_cost.view(np.int32)
    for row in range(start, stop):
        left, gain, base = target[row], scale[row], cost[row]
        used = min(depth[row], stages) if len(depth) else stages
        if used == 0:
            out_cost[row] = base[0] + np.square(left[0]).sum()
        for stage in range(used):
            kept = wanted if stage + 1 == used else min(width, len(left) * size)
            _select(left, gain, base, panels[stage], heap[: kept + 1], scores, places)
            for slot in range(kept):
                links[stage, slot] = heap[slot] & 0xFFFFFFFF
            if stage + 1 == used:
                for slot in range(kept):
                    cost_bits[row, slot] = heap[slot] >> 32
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
        for slot in range(wanted):
            path = slot if used else 0
            out_codes[row, slot, used:] = -1
            for stage in range(used - 1, -1, -1):
                path, out_codes[row, slot, stage] = divmod(links[stage, path], padded)
            out_parent[row, slot] = path


@kernel
def _extend_greedily(
    target: Floats,
    scale: Floats,
    cost: Floats,
    panels: Floats,
    size: int,
    out_cost: Floats,
    out_parent: Ints,
    out_codes: Ints,
) -> None:
    """`_extend` for one path and a codebook in two registers, where a heap is all the cost."""
    dim, worst = target.shape[2], splat(np.inf)
    for row in range(len(target)):
        low = high = load_one(cost, row)
        for d in range(dim):
            t, g = load_one(target, row * dim + d), load_one(scale, row * dim + d)
            low = _add_error(low, g, load(panels, d * _PANEL), t)
            high = _add_error(high, g, load(panels, d * _PANEL + LANES), t)
        low, high = _lesser(low, worst), _lesser(high, worst)
        least = smallest(_lesser(low, high))
        beaten = less_bits(splat(least), low) | less_bits(splat(least), high) << LANES
        out_cost[row, 0], out_parent[row, 0] = least, 0
        out_codes[row, 0, 0] = min(trailing_zeros(~beaten), size - 1)


@threaded_kernel
def _extend_threaded(threads: int, rows: int, *args: Any) -> None:
    for part in prange(threads):
        _extend(rows * part // threads, rows * (part + 1) // threads, *args)
