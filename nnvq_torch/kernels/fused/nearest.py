"""Nearest codeword with the product and the minimum in one pass, one input vector a lane."""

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
    splat,
    store,
)
from nnvq_torch.kernels.fused.launch import inlined, kernel, launch, threaded_kernel

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]

_ROWS = 2 * LANES  # input vectors in a tile
_WORDS = 4  # codewords in a tile
_FEW_ROWS = 4  # up to here, preparing the codebook costs more than comparing directly


def nearest_rows(x: Floats, codebook: Floats, rounding: float, floor: float) -> Ints:
    """`[N, dim]` to `[N]` indices; -1 for a row with no finite distance.

    A row whose two best scores are within `rounding` and `floor` of each other is searched again.
    """
    indices = np.empty(len(x), np.int64)
    if len(x) <= _FEW_ROWS:
        _compare_all(x, codebook, indices)
    else:
        arguments = (x, codebook, *_prepare(codebook), rounding, floor, indices)
        launch(_search, _search_threaded, len(x), len(x) * codebook.size, *arguments)
    return indices


@kernel
def _compare_directly(vector: Floats, codebook: Floats) -> int:
    winner, least = -1, np.inf
    for word in range(len(codebook)):
        distance = 0.0
        for d in range(len(vector)):
            distance += (np.float64(vector[d]) - codebook[word, d]) ** 2
        if distance < least:
            winner, least = word, distance
    return winner


@kernel
def _compare_all(x: Floats, codebook: Floats, indices: Ints) -> None:
    for row in range(len(x)):
        indices[row] = _compare_directly(x[row], codebook)


@kernel
def _prepare(codebook: Floats) -> tuple[Floats, Floats, Floats]:
    """The codebook's mean m, and -2(c - m) and |c - m|² padded to whole tiles."""
    size, dim = codebook.shape
    centre = np.zeros(dim, np.float32)
    for word in range(size):
        for d in range(dim):
            centre[d] += codebook[word, d] / np.float32(size)
    padded = -(-size // _WORDS) * _WORDS
    weights = np.zeros((padded, dim), np.float32)
    norms = np.full(padded, np.inf, np.float32)
    for word in range(size):
        norm = np.float32(0)
        for d in range(dim):
            offset = codebook[word, d] - centre[d]
            weights[word, d] = np.float32(-2) * offset
            norm += offset * offset
        norms[word] = norm
    return centre, weights, norms


@inlined
def _rank(ranking: Any, score: Any, word: Any) -> Any:
    best, second, winner = ranking
    loser = if_less(score, best, best, score)
    return (
        if_less(score, best, score, best),
        if_less(loser, second, loser, second),
        if_less(score, best, word, winner),
    )


@kernel
def _rank_tile(columns: Floats, weights: Floats, norms: Floats, out: Floats) -> None:
    """For each column, write its best score, second-best score, winner and squared norm."""
    dim = len(columns)
    left = right = (splat(np.inf), splat(np.inf), splat(0))
    for word in range(0, len(weights), _WORDS):
        a0 = b0 = load_one(norms, word)
        a1 = b1 = load_one(norms, word + 1)
        a2 = b2 = load_one(norms, word + 2)
        a3 = b3 = load_one(norms, word + 3)
        for d in range(dim):
            a, b = load(columns, d * _ROWS), load(columns, d * _ROWS + LANES)
            w = load_one(weights, word * dim + d)
            a0, b0 = multiply_add(a, w, a0), multiply_add(b, w, b0)
            w = load_one(weights, (word + 1) * dim + d)
            a1, b1 = multiply_add(a, w, a1), multiply_add(b, w, b1)
            w = load_one(weights, (word + 2) * dim + d)
            a2, b2 = multiply_add(a, w, a2), multiply_add(b, w, b2)
            w = load_one(weights, (word + 3) * dim + d)
            a3, b3 = multiply_add(a, w, a3), multiply_add(b, w, b3)
        i0, i1, i2, i3 = splat(word), splat(word + 1), splat(word + 2), splat(word + 3)
        left = _rank(_rank(_rank(_rank(left, a0, i0), a1, i1), a2, i2), a3, i3)
        right = _rank(_rank(_rank(_rank(right, b0, i0), b1, i1), b2, i2), b3, i3)
    for field in range(3):
        store(out, field * _ROWS, left[field])
        store(out, field * _ROWS + LANES, right[field])
    for half in (0, LANES):
        norm = splat(0)
        for d in range(dim):
            a = load(columns, d * _ROWS + half)
            norm = multiply_add(a, a, norm)
        store(out, 3 * _ROWS + half, norm)


@kernel
def _search(
    start: int,
    stop: int,
    x: Floats,
    codebook: Floats,
    centre: Floats,
    weights: Floats,
    norms: Floats,
    rounding: float,
    floor: float,
    indices: Ints,
) -> None:
    dim = x.shape[1]
    columns = np.zeros((dim, _ROWS), np.float32)
    ranked = np.empty((4, _ROWS), np.float32)
    for first in range(start, stop, _ROWS):
        rows = x[first : min(first + _ROWS, stop)]
        for row in range(len(rows)):
            for d in range(dim):
                columns[d, row] = rows[row, d] - centre[d]
        _rank_tile(columns, weights, norms, ranked)
        for row in range(len(rows)):
            best, second, norm = ranked[0, row], ranked[1, row], ranked[3, row]
            if second - best > rounding * (5 * norm + best) + floor:
                indices[first + row] = np.int64(ranked[2, row])
            else:
                indices[first + row] = _compare_directly(rows[row], codebook)


@threaded_kernel
def _search_threaded(threads: int, rows: int, *args: Any) -> None:
    for part in prange(threads):
        _search(rows * part // threads, rows * (part + 1) // threads, *args)
