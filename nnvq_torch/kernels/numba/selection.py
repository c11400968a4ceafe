"""The few smallest of many scores, in order, with few branches for the processor to guess."""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from nnvq_torch.kernels.numba.compiling import (
    Floats,
    Ints,
    allocating_kernel,
    inlined,
    inner_kernel,
)
from nnvq_torch.kernels.numba.lanes import (
    LANES,
    count_less,
    less_bits,
    lesser,
    load,
    load_one,
    smallest,
    splat,
    store,
)


class Shortlist(NamedTuple):
    """Room for `select`. Its result is in `best` and `best_places`."""

    values: Floats
    places: Ints
    best: Floats
    best_places: Ints


@allocating_kernel
def new_shortlist(wanted: int) -> Shortlist:
    """Room to select up to `wanted` scores."""
    room = 2 * wanted + 8 * LANES
    values, best = np.empty(room, np.float32), np.empty(wanted, np.float32)
    return Shortlist(values, np.empty(room, np.int64), best, np.empty(wanted, np.int64))


@inlined
def _count_below(values: Floats, count: int, bound: float) -> int:
    below, bounds = 0, splat(bound)
    for at in range(0, count, LANES):
        below += count_less(load(values, at), bounds)
    return below


@inner_kernel
def _bound(scores: Floats, first: int, count: int, wanted: int, minima: Floats) -> np.float32:
    """A value above the `wanted` smallest scores and few others, from the minima of groups."""
    # An odd number of registers puts one codeword's scores on different paths in different groups.
    groups = min((2 * wanted // LANES | 1) * LANES, count)
    for group in range(0, groups, LANES):
        least = splat(np.inf)
        for at in range(first + group, first + count, groups):
            least = lesser(load(scores, at), least)
        store(minima, group, least)
    low, high = np.float32(-np.inf), np.float32(np.inf)
    for group in range(groups):
        pivot = minima[group]
        if (low < pivot) & (pivot < high):
            enough = _count_below(minima, groups, pivot) >= wanted
            low, high = (low, pivot) if enough else (pivot, high)
    return high


@inner_kernel
def _rank(shortlist: Shortlist, count: int, wanted: int) -> None:
    """Sort the best of the list by counting; the earlier of equal values comes first."""
    values, places, best, best_places = shortlist
    store(values, count, splat(np.inf))
    for rank in range(wanted):
        best[rank], best_places[rank] = np.inf, 0
    for entry in range(count):
        rank = _count_below(values, count, values[entry])
        while rank < wanted and best[rank] < np.inf:
            rank += 1
        if rank < wanted:
            best[rank], best_places[rank] = values[entry], places[entry]


@inner_kernel
def _select_one(scores: Floats, first: int, count: int, shortlist: Shortlist) -> None:
    left = right = splat(np.inf)
    for at in range(first, first + count, 2 * LANES):
        left, right = lesser(load(scores, at), left), lesser(load(scores, at + LANES), right)
    least = smallest(lesser(left, right))
    shortlist.best[0], shortlist.best_places[0] = least, 0
    for at in range(0, count if least < np.inf else 0, LANES):
        above = less_bits(splat(least), lesser(load(scores, first + at), splat(np.inf)))
        if above != (1 << LANES) - 1:
            shortlist.best_places[0] = at + trailing_zeros(~above)
            return


@inner_kernel
def select(scores: Floats, first: int, count: int, wanted: int, shortlist: Shortlist) -> None:
    """The `wanted` smallest of `count` scores from the flat offset `first`, and their places.

    `count` is a multiple of two registers. If too few are finite, infinity at place 0 follows them.
    """
    if wanted == 1:
        _select_one(scores, first, count, shortlist)
        return
    values, places, best, best_places = shortlist
    bound, found = splat(_bound(scores, first, count, wanted, values)), 0
    for at in range(0, count, 2 * LANES):
        left, right = load(scores, first + at), load(scores, first + at + LANES)
        below = less_bits(left, bound) | less_bits(right, bound) << LANES
        while below:
            place = at + trailing_zeros(below)
            below &= below - 1
            values[found], places[found] = scores.flat[first + place], place
            found += 1
        if found + 3 * LANES > len(values):  # as many ties can fill it, keep only the best so far
            _rank(shortlist, found, wanted)
            for rank in range(wanted):
                values[rank], places[rank] = best[rank], best_places[rank]
            bound, found = load_one(best, wanted - 1), wanted
    _rank(shortlist, found, wanted)
