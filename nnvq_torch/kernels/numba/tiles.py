"""Products of a tile of input vectors, one a lane, with four rows of a matrix at a time."""

from typing import Any

import numpy as np

from nnvq_torch.kernels.numba.compiling import (
    Floats,
    allocating_kernel,
    inlined,
    inner_kernel,
)
from nnvq_torch.kernels.numba.lanes import (
    LANES,
    add_products,
    load,
    load_one,
    splat,
    store,
    transpose_square,
)

ROWS = 2 * LANES  # input vectors in a tile
WORDS = 4  # rows of the matrix


@inlined
def _add(sums: Any, a: Any, b: Any, weights: Any, offset: int) -> Any:
    w = load_one(weights, offset)
    return add_products(weights, a, w, sums[0]), add_products(weights, b, w, sums[1])


@inlined
def add_tile(sums: Any, columns: Floats, weights: Any, words: Any) -> Any:
    """Four pairs of sums, plus the products of `[depth, ROWS]` columns with the rows `words`."""
    s0, s1, s2, s3 = sums
    step = weights.shape[1]
    for d in range(len(columns)):
        a, b = load(columns, d * ROWS), load(columns, d * ROWS + LANES)
        s0 = _add(s0, a, b, weights, words[0] * step + d)
        s1 = _add(s1, a, b, weights, words[1] * step + d)
        s2 = _add(s2, a, b, weights, words[2] * step + d)
        s3 = _add(s3, a, b, weights, words[3] * step + d)
    return s0, s1, s2, s3


@inner_kernel
def transpose(source: Floats, target: Floats) -> None:
    """Write `target[j, i] = source[i, j]` wherever both exist."""
    step, pitch = source.shape[1], target.shape[1]
    height, width = min(len(source), pitch), min(step, len(target))
    if height < LANES or width < LANES:
        for j in range(width):
            for i in range(height):
                target[j, i] = source[i, j]
        return
    for top in range(0, height, LANES):
        for left in range(0, width, LANES):
            i, j = min(top, height - LANES), min(left, width - LANES)  # the last squares overlap
            transpose_square(source, i * step + j, step, target, j * pitch + i, pitch)


@allocating_kernel
def aligned(count: int) -> Floats:
    """Empty `[count, ROWS]`, on a cache line's start: a load across two takes twice as long."""
    space = np.empty(count * ROWS + 16, np.float32)
    first = -np.int64(space.ctypes.data) // 4 % 16
    return space[first : first + count * ROWS].reshape(count, ROWS)


@inner_kernel
def clear(values: Floats) -> None:
    """Fill whole registers with zeros."""
    for at in range(0, values.size, LANES):
        store(values, at, splat(0))
