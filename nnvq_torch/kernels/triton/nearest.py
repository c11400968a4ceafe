"""The nearest codeword: ranked on the tensor cores, with the close calls settled in float64.

Each centred vector is scaled by a power of two and split into high and low float16 parts, whose
three largest products give a score |c|² - 2 x · c nearly as precise as float32's. If only the
runner-up is within the scores' error of the best, those two are compared exactly. If more are, all
codewords are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels import nearest
from nnvq_torch.kernels.triton.launch import launch, power_of_two

_UNDERFLOW = tl.constexpr(nearest.UNDERFLOW)
_OVERFLOW = tl.constexpr(1e36)  # past this, a rival's terms may not have fitted in float32
_NO_WORD = tl.constexpr(3e38)  # the score of the padding: finite, so that its low bits are free
_SPLIT_VALUES, _SPLIT_ROWS = 1 << 27, 32  # of the input at a time, and in a program
_ROWS, _WORDS, _DEPTH = 128, 64, 64  # three such tiles in flight fill a small GPU's shared memory


def nearest_codewords(x: Tensor, codebook: Tensor) -> Tensor:
    """The Triton form of the primitive."""
    (count, dim), size = x.shape, len(codebook)
    step = max(_ROWS, _SPLIT_VALUES // max(dim, 16))
    if count > step:
        return torch.cat([nearest_codewords(block, codebook) for block in x.split(step)])
    depth = power_of_two(dim, 16, _DEPTH)
    padded, padded_size = ceil_div(dim, depth) * depth, ceil_div(size, _WORDS) * _WORDS
    vectors = padded_size + ceil_div(count, _ROWS) * _ROWS
    x, codebook = x.contiguous(), codebook.detach().contiguous()
    split = x.new_empty((vectors, 2, padded), dtype=torch.float16), x.new_empty((vectors, 2))
    found = x.new_empty(count, dtype=torch.int64)
    sizes, centre = (count, size, padded_size), codebook.mean(0)
    tile = dim, padded, _SPLIT_ROWS, depth
    launch(_split, (vectors // _SPLIT_ROWS,), x, codebook, centre, *split, *sizes, *tile)
    # A score's lowest bits are replaced by the place of its codeword in the loop.
    place_bits = (2 * padded_size // _WORDS - 1).bit_length()
    # The tensor cores cut off each of 3 dim terms; the rest is for the parts and the other sums.
    rounding = (3 * dim + 64) * 2.0**-24 + 2.0 ** (place_bits - 23)
    given = x, codebook, *split, found, *sizes, (1 << place_bits) - 1, rounding
    tiles = dim, padded, _ROWS, _WORDS, depth
    launch(_rank, (ceil_div(count, _ROWS),), *given, *tiles, num_stages=3)
    return found


@triton.jit(do_not_specialize=["count", "size", "padded_size"])
def _split(
    x, codebook, centre, halves, measures, count, size, padded_size,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Write the parts, squared length and unit of the codewords and, after them, of the input."""
    first_vector = tl.program_id(0).to(tl.int64) * ROWS
    vector = first_vector + tl.arange(0, ROWS)
    row = first_vector + tl.arange(0, ROWS)
    source = codebook
    if first_vector >= padded_size:
        row, source, size = row - padded_size, x, count
    exists = row < size
    squares, peaks = tl.zeros([ROWS, SPAN], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)
    for first in range(0, PADDED, SPAN):
        values = _centred(source, centre, row, exists, first + tl.arange(0, SPAN), DIM)
        squares, peaks = squares + values * values, tl.maximum(peaks, tl.abs(values))
    peak = tl.maximum(tl.max(peaks, 1), 1e-30).to(tl.int32, bitcast=True)
    unit = (peak & 0x7F800000).to(tl.float32, bitcast=True) * (1 / 1024)
    for first in range(0, PADDED, SPAN):
        d = first + tl.arange(0, SPAN)
        values = _centred(source, centre, row, exists, d, DIM) * tl.div_rn(1.0, unit)[:, None]
        high, out = values.to(tl.float16), halves + vector[:, None] * 2 * PADDED + d[None, :]
        tl.store(out, high)
        tl.store(out + PADDED, (values - high.to(tl.float32)).to(tl.float16))
    length = tl.sum(squares, 1)
    length = tl.where(length < _OVERFLOW, length, _OVERFLOW)  # NaN too
    tl.store(measures + 2 * vector, tl.where(exists, length, _NO_WORD))
    tl.store(measures + 2 * vector + 1, unit)


@triton.jit
def _centred(source, centre, row, exists, d, DIM: tl.constexpr):
    inside = exists[:, None] & (d < DIM)[None, :]
    values = tl.load(source + row[:, None] * DIM + d[None, :], inside, 0.0)
    return tl.where(inside, values - tl.load(centre + d, d < DIM, 0.0)[None, :], 0.0)


@triton.jit
def _add_products(sums, high, low, words, PADDED: tl.constexpr):
    word_high = tl.load(words)
    sums = tl.dot(high, tl.load(words + PADDED), sums)
    return tl.dot(high, word_high, tl.dot(low, word_high, sums))


@triton.jit
def _take_best(best, place_mask, WORDS: tl.constexpr):
    """Each row's least score, its codeword, and `best` without it."""
    least, slot = tl.min(best, 1, return_indices=True)
    place = least.to(tl.int32, bitcast=True) & place_mask
    rest = tl.where(tl.arange(0, WORDS // 2)[None, :] == slot[:, None], _NO_WORD, best)
    return least, place // 2 * WORDS + 2 * slot + place % 2, rest


@triton.jit
def _in_float64(vectors, index, wanted, d, DIM: tl.constexpr):
    at = index[:, None].to(tl.int64) * DIM + d
    return tl.load(vectors + at, wanted[:, None] & (d < DIM), 0.0).to(tl.float64)


@triton.jit
def _settle_pairs(x, codebook, row, winner, rival, doubted, DIM: tl.constexpr):
    own, other = tl.zeros(row.shape, tl.float64), tl.zeros(row.shape, tl.float64)
    for first in range(0, DIM, 16):
        d = first + tl.arange(0, 16)[None, :]
        vector = _in_float64(x, row, doubted, d, DIM)
        a = vector - _in_float64(codebook, winner, doubted, d, DIM)
        b = vector - _in_float64(codebook, rival, doubted, d, DIM)
        own, other = own + tl.sum(a * a, 1), other + tl.sum(b * b, 1)
    return tl.where(doubted & ((other < own) | ((other == own) & (rival < winner))), rival, winner)


@triton.jit
def _compare_all(vector, codebook, size, DIM: tl.constexpr, SPAN: tl.constexpr):
    """One vector's nearest codeword by distances in float64; -1 if any is not finite."""
    WORDS: tl.constexpr = 4096 // SPAN
    least, winner = tl.full([WORDS], float("inf"), tl.float64), tl.zeros([WORDS], tl.int32)
    first_word, total = 0, tl.zeros([WORDS], tl.float64)
    while first_word < size:
        word, terms = first_word + tl.arange(0, WORDS), tl.zeros([WORDS, SPAN], tl.float64)
        for first in range(0, DIM, SPAN):
            d = first + tl.arange(0, SPAN)[None, :]
            error = tl.load(vector + d, d < DIM, 0.0).to(tl.float64)
            error -= _in_float64(codebook, word, word < size, d, DIM)
            terms += error * error
        distance = tl.sum(terms, 1)
        wins = (word < size) & (distance < least)
        least = tl.where(wins, distance, least)
        winner = tl.where(wins, word, winner)
        total = total + distance
        first_word += WORDS
    found = tl.min(tl.where(least == tl.min(least), winner, size))
    return tl.where(tl.sum(total) < float("inf"), found, -1)


@triton.jit
def _three_best(
    halves, measures, vector, padded_size, place_mask,
    PADDED: tl.constexpr, WORDS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """The best score and its codeword, a rival's, and the best of all the other scores."""
    ROWS: tl.constexpr = vector.shape[0]
    d, column = tl.arange(0, DEPTH), tl.arange(0, WORDS)
    rows = halves + vector[:, None] * 2 * PADDED + d[None, :]
    factor = -2 * tl.load(measures + 2 * vector + 1)[:, None]
    if PADDED == DEPTH:
        high, low = tl.load(rows), tl.load(rows + PADDED)
    # Each pair of columns keeps its two least scores, so the loop never reduces across threads.
    best = tl.full([ROWS, WORDS // 2], _NO_WORD, tl.float32)
    second = tl.full([ROWS, WORDS // 2], _NO_WORD, tl.float32)
    for tile in range(padded_size // WORDS):
        word = tile * WORDS + column
        words = halves + word[None, :].to(tl.int64) * 2 * PADDED + d[:, None]
        sums = tl.zeros([ROWS, WORDS], tl.float32)
        if PADDED == DEPTH:
            sums = _add_products(sums, high, low, words, PADDED)
        else:
            for first in range(0, PADDED, DEPTH):
                high, low = tl.load(rows + first), tl.load(rows + PADDED + first)
                sums = _add_products(sums, high, low, words + first, PADDED)
        lengths, units = tl.load(measures + 2 * word), tl.load(measures + 2 * word + 1)
        bits = (sums * factor * units[None, :] + lengths[None, :]).to(tl.int32, bitcast=True)
        bits = bits & ~place_mask | (2 * tile + column % 2)[None, :]
        even, odd = tl.split(tl.reshape(bits.to(tl.float32, bitcast=True), [ROWS, WORDS // 2, 2]))
        lower, upper = tl.minimum(even, odd), tl.maximum(even, odd)
        second = tl.minimum(tl.minimum(second, upper), tl.maximum(best, lower))
        best = tl.minimum(best, lower)
    least, winner, best = _take_best(best, place_mask, WORDS)
    runner_up, rival, best = _take_best(best, place_mask, WORDS)
    return least, winner, runner_up, rival, tl.min(tl.minimum(best, second), 1)


@triton.jit
def _longest(measures, size):
    """The largest squared length of a codeword."""
    longest, first = tl.zeros([1024], tl.float32), 0
    while first < size:
        word = first + tl.arange(0, 1024)
        longest = tl.maximum(longest, tl.load(measures + 2 * word, word < size, 0.0))
        first += 1024
    return tl.max(longest)


@triton.jit(do_not_specialize=["count", "size", "padded_size", "place_mask"])
def _rank(
    x, codebook, halves, measures, found, count, size, padded_size, place_mask, rounding,
    DIM: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, WORDS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0).to(tl.int64) * ROWS
    row = first_row + tl.arange(0, ROWS)
    least, winner, runner_up, rival, others = _three_best(
        halves, measures, padded_size + row, padded_size, place_mask, PADDED, WORDS, DEPTH
    )
    # A codeword that rivals the winner is within |x| + distance of the centre, which bounds the
    # terms |c|² and 2 |x| |c| that either score's error is a share of.
    length, longest_word = tl.load(measures + 2 * (padded_size + row)), _longest(measures, size)
    distance = tl.sqrt(tl.maximum(length + least, 0) + 8 * rounding * length)
    reach = tl.minimum(tl.sqrt(length) + distance, tl.sqrt(longest_word))
    limit = least + 2 * rounding * reach * (reach + 2 * tl.sqrt(length)) + _UNDERFLOW
    unsettled = (row < count) & ~((others > limit) & (tl.maximum(length, longest_word) < _OVERFLOW))
    doubted = (row < count) & ~unsettled & (runner_up <= limit)
    if tl.max(doubted.to(tl.int32)) > 0:
        winner = _settle_pairs(x, codebook, row, winner, rival, doubted, DIM)
    tl.store(found + row, winner, (row < count) & ~unsettled)
    waiting = tl.where(unsettled, tl.arange(0, ROWS), ROWS)
    member = tl.min(waiting)
    while member < ROWS:
        exact = _compare_all(x + (first_row + member) * DIM, codebook, size, DIM, min(DEPTH, 32))
        tl.store(found + first_row + member, exact)
        member = tl.min(tl.where(waiting > member, waiting, ROWS))
