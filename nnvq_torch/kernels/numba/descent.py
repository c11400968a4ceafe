"""Tree descent one vector at a time, with a node's children side by side in the lanes."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.kernels.descent import FARTHEST
from nnvq_torch.kernels.numba.compiling import (
    Floats,
    Ints,
    array,
    inlined,
    kernel,
)
from nnvq_torch.kernels.numba.lanes import (
    LANES,
    if_less,
    lesser,
    load,
    load_one,
    multiply_add,
    multiply_subtract,
    smallest,
    splat,
    store,
)
from nnvq_torch.kernels.numba.threads import share_rows


def descend(
    x: Tensor,
    start: Tensor | None,
    centres: Tensor,
    blocks: Tensor,
    penalties: Tensor,
    links: Tensor,
    scale: float,
    widest: int,
    beam: int,
    levels: int,
) -> Tensor:
    """The Numba form of the primitive."""
    nodes = np.zeros(len(x), np.int64) if start is None else array(start).copy()
    layout = array(blocks), array(penalties), array(links)
    arguments = array(x), nodes, *layout, scale, beam, beam * math.ceil(widest / LANES)
    share_rows(_descend, len(x), x.numel() * LANES * 4 * beam, *arguments)
    return torch.from_numpy(nodes)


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
    return (s0 + s1) + (s2 + s3)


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
                    total = lesser(total + load(penalties, first + child), splat(FARTHEST))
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
