"""Nearest codeword with the product and the minimum in one pass, one input vector a lane.

Where the processor multiplies int16 twice as fast as float32, long vectors are ranked in int16.
Either way, the scores have a known error, and a call that is closer than it is settled exactly.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels.nearest import UNDERFLOW, rounding_share
from nnvq_torch.kernels.numba.compiling import (
    Floats,
    Ints,
    array,
    inlined,
    kernel,
    summing_kernel,
)
from nnvq_torch.kernels.numba.direct import compare_all, compare_exactly
from nnvq_torch.kernels.numba.lanes import (
    LANES,
    PAIRED_PRODUCTS,
    first_sum,
    if_less,
    last_sum,
    load,
    load_one,
    multiply_add,
    splat,
    store,
)
from nnvq_torch.kernels.numba.panels import round_up
from nnvq_torch.kernels.numba.threads import WORK_A_THREAD, share_rows
from nnvq_torch.kernels.numba.tiles import ROWS, WORDS, add_tile, aligned, clear, transpose

_GROUP = 32  # codewords whose best score is kept, so that a close call rechecks few
_FEW_ROWS = 4  # up to here, preparing the codebook costs more than comparing directly
_SHORT_DIM, _MANY_WORDS = 8, 2048
_PAIRED_DIM, _PAIRED_SIZE = 24, 48  # from here, int16 repays converting the input
_LENGTH = 32_700.0  # of a vector in int16, so that no sum of products can overflow
_OVERFLOW = 1e36  # past this, a rival's terms may not have fitted in float32
_NORMS = (1e-24, 1e24)  # squared lengths for which its scale is safe in float32


def nearest_codewords(x: Tensor, codebook: Tensor) -> Tensor:
    """The Numba form of the primitive."""
    found = np.empty(x.shape[0], np.int64)
    _nearest(array(x), array(codebook), rounding_share(x), found)
    return torch.from_numpy(found)


def _nearest(x: Floats, codebook: Floats, rounding: float, found: Ints) -> None:
    size, dim = codebook.shape
    if len(x) <= _FEW_ROWS:
        compare_all(x, codebook, rounding, found)
        return
    paired = PAIRED_PRODUCTS and dim >= _PAIRED_DIM and size >= _PAIRED_SIZE
    if not paired and len(x) * size * dim < 2 * WORK_A_THREAD:
        _search_briefly(x, codebook, rounding, found)
        return
    centre, norms, longest = _measure(codebook)
    if paired and _NORMS[0] < longest < _NORMS[1]:
        weights = np.zeros((len(norms), ceil_div(dim, 2)), np.int32)
        unit = _to_pairs(codebook, centre, longest, weights.view(np.int16))
    else:
        weights, unit = _to_floats(codebook, centre, len(norms)), 0.0
    arguments = x, codebook, centre, weights, norms, unit, rounding, found
    share_rows(_search, len(x), len(x) * size * dim, *arguments)
    _void_if_not_finite(codebook, longest, found)


@kernel
def _search_briefly(x: Floats, codebook: Floats, rounding: float, found: Ints) -> None:
    """The float32 search in one call, since a small one costs less than the calls of its parts."""
    centre, norms, longest = _measure(codebook)
    weights = _to_floats(codebook, centre, len(norms))
    _search(np.intp(0), len(x), x, codebook, centre, weights, norms, 0.0, rounding, found)
    _void_if_not_finite(codebook, longest, found)


@kernel
def _void_if_not_finite(codebook: Floats, longest: float, found: Ints) -> None:
    if not (longest < np.inf or np.isfinite(codebook).all()):
        found[:] = -1


@summing_kernel
def _measure(codebook: Floats) -> tuple[Floats, Floats, float]:
    """A centre m, each |c - m|² padded to whole tiles, and the largest of them."""
    size, dim = codebook.shape
    centre, sample = np.zeros(dim, np.float32), range(0, size, 1 + size // 64)
    for word in sample:
        for d in range(dim):
            centre[d] += codebook[word, d]
    centre /= np.float32(len(sample))
    norms, longest = np.full(round_up(size, WORDS), np.inf, np.float32), np.float32(0)
    for word in range(size):
        norm = np.float32(0)
        for d in range(dim):
            norm += (codebook[word, d] - centre[d]) * (codebook[word, d] - centre[d])
        norms[word], longest = norm, max(longest, norm) if norm == norm else np.float32(np.inf)
    return centre, norms, np.float64(longest)


@kernel
def _to_floats(codebook: Floats, centre: Floats, padded: int) -> Floats:
    """-2(c - m)."""
    weights = np.zeros((padded, len(centre)), np.float32)
    for word in range(len(codebook)):
        for d in range(len(centre)):
            weights[word, d] = np.float32(-2) * (codebook[word, d] - centre[d])
    return weights


@kernel
def _to_pairs(codebook: Floats, centre: Floats, longest: float, out: NDArray[np.int16]) -> float:
    """Write -2(c - m) as whole numbers, and return their unit."""
    scale = np.float32(-_LENGTH / np.sqrt(longest))
    for word in range(len(codebook)):
        for d in range(len(centre)):
            out[word, d] = np.int32(np.rint(scale * (codebook[word, d] - centre[d])))
    return -2 / np.float64(scale)


@inlined
def _rank(ranking: Any, score: Any, word: Any) -> Any:
    best, second, winner = ranking
    loser = if_less(score, best, best, score)
    return (
        if_less(score, best, score, best),
        if_less(loser, second, loser, second),
        if_less(score, best, word, winner),
    )


@inlined
def _merge(ranking: Any, other: Any) -> Any:
    best, second, winner = _rank(ranking, other[0], other[2])
    return best, if_less(other[1], second, other[1], second), winner


@inlined
def _rank_word(rankings: Any, weights: Any, sums: Any, units: Any, norms: Floats, word: int) -> Any:
    norm, index = load_one(norms, word), splat(word)
    left = _rank(rankings[0], last_sum(weights, sums[0], units[0], norm), index)
    return left, _rank(rankings[1], last_sum(weights, sums[1], units[1], norm), index)


@inlined
def _least(least: Any, sums: Any) -> Any:
    left, right = least
    return if_less(sums[0], left, sums[0], left), if_less(sums[1], right, sums[1], right)


@inlined
def _by_group(weights: Any) -> bool:
    """Whether ranking each of so many short codewords would cost more than their products."""
    return weights.shape[1] <= _SHORT_DIM and len(weights) >= _MANY_WORDS


@inlined
def _start_word(weights: Any, norms: Floats, word: int) -> Any:
    start = first_sum(weights, load_one(norms, word))
    return start, start


@kernel
def _rank_tile(columns: Floats, weights: Any, norms: Floats, out: Floats, groups: Floats) -> None:
    """Write each column's best score, second-best score and winner, and each group's best score.

    The last row of `out` gives the unit of each column's integer sums. If `_by_group`, groups are
    ranked in place of codewords.
    """
    units = load(out, 3 * ROWS), load(out, 3 * ROWS + LANES)
    by_group = _by_group(weights)
    left = right = nothing = (splat(np.inf), splat(np.inf), splat(0))
    for group in range(len(groups)):
        both, least = (nothing, nothing), (nothing[0], nothing[0])
        for word in range(group * _GROUP, min(group * _GROUP + _GROUP, len(weights)), WORDS):
            s0, s1 = _start_word(weights, norms, word), _start_word(weights, norms, word + 1)
            s2, s3 = _start_word(weights, norms, word + 2), _start_word(weights, norms, word + 3)
            words = word, word + 1, word + 2, word + 3
            s0, s1, s2, s3 = add_tile((s0, s1, s2, s3), columns, weights, words)
            if by_group:
                least = _least(least, _least(_least(s0, s1), _least(s2, s3)))
                continue
            both = _rank_word(both, weights, s0, units, norms, word)
            both = _rank_word(both, weights, s1, units, norms, word + 1)
            both = _rank_word(both, weights, s2, units, norms, word + 2)
            both = _rank_word(both, weights, s3, units, norms, word + 3)
        if by_group:
            both = (least[0], nothing[0], splat(group)), (least[1], nothing[0], splat(group))
        store(groups, group * ROWS, both[0][0])
        store(groups, group * ROWS + LANES, both[1][0])
        left, right = _merge(left, both[0]), _merge(right, both[1])
    for field in range(3):
        store(out, field * ROWS, left[field])
        store(out, field * ROWS + LANES, right[field])


@kernel
def _fill_floats(rows: Floats, centre: Floats, columns: Floats, lengths: Floats) -> None:
    """Write x - m as columns, and its squared length."""
    transpose(rows, columns)
    for half in (0, LANES):
        norm = splat(0)
        for d in range(len(centre)):
            a = multiply_add(load_one(centre, d), splat(-1), load(columns, d * ROWS + half))
            store(columns, d * ROWS + half, a)
            norm = multiply_add(a, a, norm)
        store(lengths, half, norm)


@summing_kernel
def _fill_pairs(
    rows: Floats, centre: Floats, columns: Floats, lengths: Floats, units: Floats, spare: Floats
) -> None:
    """`_fill_floats` in pairs of int16, with each row's unit. A row past their range gets NaN."""
    halves = spare.view(np.int16)
    for row in range(len(rows)):
        norm = np.float32(0)
        for d in range(len(centre)):
            norm += (rows[row, d] - centre[d]) * (rows[row, d] - centre[d])
        usable = norm < _NORMS[1]
        norm = max(norm, np.float32(_NORMS[0]))
        scale = np.float32(_LENGTH) / np.sqrt(norm)
        lengths[row], units[row] = norm if usable else np.float32(np.nan), 1 / scale
        for d in range(len(centre) if usable else 0):
            halves[row, d] = np.int32(np.rint(scale * (rows[row, d] - centre[d])))
    transpose(spare, columns)


@kernel
def _search(
    start: int,
    stop: int,
    x: Floats,
    codebook: Floats,
    centre: Floats,
    weights: Any,
    norms: Floats,
    unit: float,
    rounding: float,
    indices: Ints,
) -> None:
    columns = aligned(weights.shape[1])
    spare = np.zeros((ROWS, weights.shape[1] if unit else 0), np.float32)
    ranked, lengths, groups = (
        aligned(4),
        aligned(1)[0],
        aligned(round_up(len(norms), _GROUP) // _GROUP),
    )
    clear(columns)  # a last tile may leave some of these unwritten
    clear(ranked)
    # Rounding to int16 moves a vector by at most sqrt(dim) / 2 units, and so its product with one
    # of `_LENGTH` by at most `_LENGTH` times that. A gap has two scores of two such factors each.
    coarseness = 2.1 * np.sqrt(x.shape[1]) * _LENGTH
    for first in range(start, stop, ROWS):
        rows = x[first : min(first + ROWS, stop)]
        if unit:
            _fill_pairs(rows, centre, columns, lengths, ranked[3], spare)
            ranked[3, : len(rows)] *= np.float32(unit)
        else:
            _fill_floats(rows, centre, columns, lengths)
        _rank_tile(columns, weights, norms, ranked, groups)
        for row in range(len(rows)):
            best, winner, least = ranked[0, row], np.int64(ranked[2, row]), np.inf
            doubt = coarseness * ranked[3, row]
            size = 5 * lengths[row] + best + doubt  # 4|a|² + d²; see `rounding_share`
            limit = best + doubt + rounding * size + UNDERFLOW if size < _OVERFLOW else np.inf
            if not ranked[1, row] > limit > -np.inf:
                winner = np.int64(-1)
                for group in range(len(groups)):
                    if not groups[group, row] > limit > -np.inf:
                        words: Any = group * _GROUP, group * _GROUP + _GROUP
                        winner, least = compare_exactly(rows[row], codebook, *words, winner, least)
            elif _by_group(weights):
                words = winner * _GROUP, winner * _GROUP + _GROUP
                winner, least = compare_exactly(rows[row], codebook, *words, winner, least)
            indices[first + row] = winner
