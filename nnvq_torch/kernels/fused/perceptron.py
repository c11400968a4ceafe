"""A perceptron whose hidden layer never leaves the cache."""

from typing import Any

import numpy as np
from numba import prange

from nnvq_torch.kernels.fused.direct import Floats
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
from nnvq_torch.kernels.fused.tiles import ROWS, WORDS, add_tile, aligned, transpose


def apply_rows(x: Floats, weights: tuple[Floats, ...], before: float, after: float) -> Floats:
    """The arrays of `Perceptron.__call__`."""
    direct, _, hidden, _, output = weights
    out = np.empty((len(x), len(direct)), np.float32)
    work = len(x) * (direct.size + hidden.size + output.size)
    launch(_apply, _apply_threaded, -(-len(x) // ROWS), work, x, *weights, before, after, out)
    return out


@inlined
def _start(bias: Floats, first: int) -> Any:
    """The sums and rows of one tile. The last row stands in for those past the end."""
    last = len(bias) - 1
    words = first, min(first + 1, last), min(first + 2, last), min(first + 3, last)
    b0, b1 = load_one(bias, words[0]), load_one(bias, words[1])
    b2, b3 = load_one(bias, words[2]), load_one(bias, words[3])
    return ((b0, b0), (b1, b1), (b2, b2), (b3, b3)), words


@inlined
def _store(out: Floats, sums: Any, words: Any, least: Any) -> None:
    for index, pair in enumerate(sums):
        store(out, words[index] * ROWS, if_less(pair[0], least, least, pair[0]))
        store(out, words[index] * ROWS + LANES, if_less(pair[1], least, least, pair[1]))


@inlined
def _scale(columns: Floats, factor: float) -> None:
    for offset in range(0, columns.size, LANES):
        store(columns, offset, multiply_add(load(columns, offset), splat(factor), splat(0)))


@kernel
def _apply(
    start: int,
    stop: int,
    x: Floats,
    direct: Floats,
    direct_bias: Floats,
    hidden: Floats,
    hidden_bias: Floats,
    output: Floats,
    before: float,
    after: float,
    out: Floats,
) -> None:
    columns, inner, results = aligned(x.shape[1]), aligned(len(hidden)), aligned(len(direct))
    for first in range(start * ROWS, stop * ROWS, ROWS):
        transpose(x[first : first + ROWS], columns)
        _scale(columns, before)
        for word in range(0, len(hidden), WORDS):
            sums, words = _start(hidden_bias, word)
            _store(inner, add_tile(sums, columns, hidden, words), words, splat(0))
        for word in range(0, len(direct), WORDS):
            sums, words = _start(direct_bias, word)
            sums = add_tile(add_tile(sums, columns, direct, words), inner, output, words)
            _store(results, sums, words, splat(-np.inf))
        _scale(results, after)
        transpose(results, out[first : first + ROWS])


@threaded_kernel
def _apply_threaded(threads: int, tiles: int, *args: Any) -> None:
    for part in prange(threads):
        _apply(tiles * part // threads, tiles * (part + 1) // threads, *args)
