"""Tree descent one vector at a time, with a node's children side by side in the lanes."""

from typing import Any

import numpy as np
from numba import prange
from numpy.typing import NDArray

from nnvq_torch.kernels.fused.lanes import (
    LANES,
    if_less,
    load,
    load_one,
    multiply_add,
    multiply_subtract,
    smallest,
    splat,
    store,
)
from nnvq_torch.kernels.fused.launch import inlined, kernel, launch, threaded_kernel

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_FARTHEST = 1e38  # an overflowed distance must still rank before an empty lane


@kernel
def lay_out(centres: Floats, penalties: Floats, first: Ints, counts: Ints) -> tuple[Any, ...]:
    """Each node's children as a `[dim, count]` block, the padded penalties, and a row for each
    node: its first child, their count, and whether any of them has children.
    """
    nodes, dim = centres.shape
    blocks = np.zeros(nodes * dim + LANES, np.float32)
    padded = np.zeros(nodes + LANES, np.float32)
    links = np.zeros((nodes, 3), np.int32)
    for node in range(nodes):
        start, count = first[node], counts[node]
        links[node, 0], links[node, 1], padded[node] = start, count, penalties[node]
        for child in range(count):
            links[node, 2] |= counts[start + child] > 0
            for d in range(dim):
                blocks[start * dim + d * count + child] = centres[start + child, d]
    return blocks, padded, links


def descend_rows(
    x: Floats, nodes: Ints, layout: tuple[Any, ...], scale: float, beam: int, widest: int
) -> None:
    """Replace each row's starting node by the leaf that `x * scale` reaches from it."""
    registers = beam * -(-widest // LANES)
    arguments = x, nodes, *layout, scale, beam, registers
    launch(_descend, _descend_threaded, len(x), x.size * LANES * 4 * beam, *arguments)


@inlined
def _add_error(total: Any, scale: Any, value: Any, centres: Any) -> Any:
    error = multiply_subtract(scale, value, centres)
    return multiply_add(error, error, total)


@inlined
def _distances(x: Floats, row: int, scale: Any, blocks: Floats, at: int, stride: int) -> Any:
    """Four running sums, so that each does not wait on the one before."""
    dim = x.shape[1]
    s0 = s1 = s2 = s3 = splat(0)
    for d in range(row * dim, row * dim + dim - 3, 4):
        s0 = _add_error(s0, scale, load_one(x, d), load(blocks, at))
        s1 = _add_error(s1, scale, load_one(x, d + 1), load(blocks, at + stride))
        s2 = _add_error(s2, scale, load_one(x, d + 2), load(blocks, at + 2 * stride))
        s3 = _add_error(s3, scale, load_one(x, d + 3), load(blocks, at + 3 * stride))
        at += 4 * stride
    for d in range(row * dim + dim // 4 * 4, row * dim + dim):
        s0 = _add_error(s0, scale, load_one(x, d), load(blocks, at))
        at += stride
    one = splat(1)
    return multiply_add(one, multiply_add(one, s0, s1), multiply_add(one, s2, s3))


@kernel
def _descend(
    start: int,
    stop: int,
    x: Floats,
    nodes: Ints,
    blocks: Floats,
    penalties: Floats,
    links: Any,
    scale: float,
    beam: int,
    registers: int,
) -> None:
    dim, lane_numbers = x.shape[1], np.arange(LANES).astype(np.float32)
    lanes, empty, factor = load(lane_numbers, 0), splat(np.inf), splat(scale)
    scores = np.empty(registers * LANES, np.float32)
    owners, paths = np.empty(registers, np.int64), np.empty(beam, np.int64)
    for row in range(start, stop):
        paths[0], best = nodes[row], np.float32(np.inf)
        live = 1 if links[paths[0], 1] else 0
        while live:
            filled = deeper = 0
            for path in range(live):
                node = paths[path]
                first, count = np.int64(links[node, 0]), np.int64(links[node, 1])
                deeper |= links[node, 2]
                for child in range(0, count, LANES):
                    total = _distances(x, row, factor, blocks, first * dim + child, count)
                    total = multiply_add(splat(1), total, load(penalties, first + child))
                    total = if_less(total, splat(_FARTHEST), total, splat(_FARTHEST))
                    store(
                        scores, filled * LANES, if_less(lanes, splat(count - child), total, empty)
                    )
                    owners[filled] = first + child
                    filled += 1
            live = 0
            for _ in range(beam if deeper else 1):
                lows, sources = load(scores, 0), lanes
                for register in range(1, filled):
                    others = load(scores, register * LANES)
                    places = multiply_add(splat(register), splat(LANES), lanes)
                    sources = if_less(others, lows, places, sources)
                    lows = if_less(others, lows, others, lows)
                low = smallest(lows)
                if low == np.inf:
                    break
                place = np.int64(smallest(if_less(splat(low), lows, empty, sources)))
                scores[place] = np.inf
                node = owners[place // LANES] + place % LANES
                if links[node, 1]:
                    paths[live] = node
                    live += 1
                elif low < best:
                    nodes[row], best = node, low


@threaded_kernel
def _descend_threaded(threads: int, rows: int, *args: Any) -> None:
    for part in prange(threads):
        _descend(rows * part // threads, rows * (part + 1) // threads, *args)
