"""The few smallest of many scores, in order.

A key is a score's bits above its place. Scores are not negative, so keys sort as they do, and the
earlier of equal scores comes first.
"""

import triton
import triton.language as tl

_FEW = tl.constexpr(8)  # up to here, one pass for each beats a bisection
_PAST_ALL = tl.constexpr(0x7F800001 << 32)  # above the key of infinity at any place


@triton.jit
def _keys(scores, start, COUNT: tl.constexpr, ROWS: tl.constexpr, CHUNK: tl.constexpr):
    place = start + tl.arange(0, CHUNK)[None, :]
    values = tl.load(scores + tl.arange(0, ROWS)[:, None] * COUNT + place, place < COUNT)
    keys = values.to(tl.int32, bitcast=True).to(tl.int64) << 32 | place
    return tl.where(place < COUNT, keys, _PAST_ALL)


@triton.jit
def select(
    scores,
    spare,
    wanted,
    COUNT: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """The `wanted` smallest in each row of `scores`, `[ROWS, COUNT]`, and their places.

    Both are `[ROWS, SLOTS]`, filled up with infinity at place 0. `spare` holds as many int64.
    """
    row, slot = tl.arange(0, ROWS)[:, None], tl.arange(0, SLOTS)[None, :]
    best = tl.zeros([ROWS, SLOTS], tl.int64)
    if SLOTS <= _FEW:
        latest = tl.full([ROWS], -1, tl.int64)
        rank = 0
        while rank < wanted:
            least = tl.full([ROWS, CHUNK], _PAST_ALL, tl.int64)
            for start in range(0, COUNT, CHUNK):
                keys = _keys(scores, start, COUNT, ROWS, CHUNK)
                least = tl.where(keys > latest[:, None], tl.minimum(least, keys), least)
            latest = tl.min(least, 1)
            best = tl.where(slot == rank, latest[:, None], best)
            rank += 1
    else:
        # Keys differ, so some bound has exactly `wanted` of them below it.
        low, high = tl.zeros([ROWS], tl.int64), tl.full([ROWS], _PAST_ALL, tl.int64)
        below_high = tl.full([ROWS], COUNT, tl.int32)
        while tl.max(below_high) > wanted:
            middle = low + ((high - low) >> 1)
            tally = tl.zeros([ROWS, CHUNK], tl.int32)
            for start in range(0, COUNT, CHUNK):
                tally += (_keys(scores, start, COUNT, ROWS, CHUNK) < middle[:, None]).to(tl.int32)
            below = tl.sum(tally, 1)
            low = tl.where(below < wanted, middle, low)
            high = tl.where(below < wanted, high, middle)
            below_high = tl.where(below < wanted, below_high, below)
        found = tl.zeros([ROWS], tl.int32)
        for start in range(0, COUNT, CHUNK):
            keys = _keys(scores, start, COUNT, ROWS, CHUNK)
            taken = (keys < high[:, None]).to(tl.int32)
            tl.store(
                spare + row * SLOTS + found[:, None] + tl.cumsum(taken, 1) - 1, keys, taken == 1
            )
            found += tl.sum(taken, 1)
        tl.debug_barrier()
        keys = tl.load(spare + row * SLOTS + slot, slot < wanted, _PAST_ALL)[:, None, :]
        for start in range(0, SLOTS, _FEW):  # a key's rank is the number of smaller ones
            entry = start + tl.arange(0, _FEW)[None, :]
            some = tl.load(spare + row * SLOTS + entry, entry < wanted, _PAST_ALL)[:, :, None]
            ranks = tl.sum((keys < some).to(tl.int32), 2, keep_dims=True)
            best += tl.sum(tl.where(ranks == slot[:, None, :], some, 0), 1)
        tl.debug_barrier()
    values = tl.where(
        slot < wanted, (best >> 32).to(tl.int32).to(tl.float32, bitcast=True), float("inf")
    )
    return values, tl.where(values < float("inf"), best.to(tl.int32), 0)
