"""Trellis-coded quantization of one pass of values. It is plain Python, which Numba compiles.

Two quantizers share a lattice: the first has the even multiples of the step, and the second the odd
ones and zero. The parity of each code moves a state machine, whose state picks the next quantizer.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.kernels.range_coder import Stream, code_bits, code_golomb, code_symbol

FRACTION_BITS = 4  # values are integers, in sixteenths of a step
STEP = 1 << FRACTION_BITS
MAX_VALUE = 1 << 44
MAX_SIZE = (1 << 19) - 1  # of a code, as the context of others
STATES = 32
QUANTIZERS = 2
SYMBOLS = 24  # zero, 22 sizes, and an escape
CENTROIDS = 3  # for the codes 0, ±1, and all the others
BIT_PRICE = 0.4  # in squared steps; found on held-out ECG, motion and speech features

# All that is known of one value. `law` and `shift` choose its probabilities.
ENTRY = np.dtype(
    [
        ("target", "f8"),
        *((name, "i8") for name in ("mean", "norm", "shift", "code", "value")),
        *((name, "i2") for name in ("law", "quantizer", "symbol")),
        *((name, "i4") for name in ("size", "channel")),
        ("survivors", "u4"),
    ],
    align=True,
)
Entries = NDArray[Any]

# Ungerboeck's code of 32 states, with the parity checks 45 and 10 in octal.
_NEXT = np.array([[s >> 1 ^ 0o22 * (s & 1) ^ 0o4 * odd for odd in (0, 1)] for s in range(STATES)])
# The two branches into each state, as 2 * state + parity. Their lowest two bits name a subset.
BRANCHES = np.argsort(_NEXT, axis=None, kind="stable").reshape(STATES, 2)


class Tables(NamedTuple):
    """Row `law * QUANTIZERS + quantizer` of each describes the codes under that law."""

    cumulative: NDArray[np.int32]  # [rows, SYMBOLS + 1]
    centroids: NDArray[np.int32]  # [rows, CENTROIDS], outward from the lattice's point
    bits: NDArray[np.float32]  # [rows, SYMBOLS], with the sign; only the search reads them


def code_pass(stream: Stream, entries: Entries, tables: Tables, state: int, work: Any) -> int:
    """Choose and write the entries' codes, or read them; then set their values and sizes.

    `work` holds `[2, STATES]` floats. Returns the next state.
    """
    if stream.is_writing:
        _search(entries, tables, state, work)
    for index in range(len(entries)):
        entry = entries[index]
        quantizer, mean = state & 1, entry["mean"]
        row = entry["law"] * QUANTIZERS + quantizer
        code = _code(stream, entry, tables, row)
        size = max(2 * abs(code) - quantizer, 0) * STEP
        offset = size + _centroid(entry, tables, row, abs(code))
        entry["value"] = max(-MAX_VALUE, min(mean + (-offset if code < 0 else offset), MAX_VALUE))
        entry["code"], entry["size"], entry["quantizer"] = code, min(size, MAX_SIZE), quantizer
        state = _NEXT[state, code & 1]
    return state


def _code(stream: Stream, entry: Any, tables: Tables, row: int) -> int:
    """Write the entry's code, or read one: a symbol, any escape, the lowest bits, and the sign."""
    code, shift = entry["code"] if stream.is_writing else 0, entry["shift"]
    symbol = code_symbol(stream, tables.cumulative, row, _symbol(abs(code), shift))
    entry["symbol"] = symbol
    if symbol == 0:
        return 0
    high = symbol - 1
    if symbol == SYMBOLS - 1:
        high += code_golomb(stream, (abs(code) - 1 >> shift) - high)
    rest = code_bits(stream, shift + 1, (abs(code) - 1) << 1 | int(code < 0))
    magnitude = (min(high, MAX_VALUE >> shift) << shift) + (rest >> 1) + 1
    return -magnitude if rest & 1 else magnitude


def _symbol(magnitude: int, shift: int) -> int:
    return min((magnitude - 1 >> shift) + 1, SYMBOLS - 1)


def _centroid(entry: Any, tables: Tables, row: int, magnitude: int) -> int:
    return 0 if entry["shift"] else tables.centroids[row, min(magnitude, CENTROIDS - 1)]


def _search(entries: Entries, tables: Tables, state: int, work: Any) -> None:
    """Viterbi's search for the codes of least squared error plus `BIT_PRICE` times bits."""
    costs, subset_costs = work[0], work[1]
    for other in range(STATES):
        costs[other] = 0 if other == state else math.inf
    for index in range(len(entries)):
        entry = entries[index]
        for subset in range(4):
            subset_costs[subset] = _nearest(entry, tables, subset)[0]
        entry["survivors"] = advance(costs, subset_costs)
    least = math.inf
    for other in range(STATES):
        state, least = other if costs[other] < least else state, min(costs[other], least)
    for index in range(len(entries) - 1, -1, -1):
        entry = entries[index]
        branch = BRANCHES[state, entry["survivors"] >> state & 1]
        magnitude, state = _nearest(entry, tables, branch & 3)[1], branch >> 1
        entry["code"] = -magnitude if entry["target"] * STEP < entry["mean"] else magnitude


def advance(costs: NDArray[np.float64], subset_costs: NDArray[np.float64]) -> int:
    """Keep each state's cheaper branch. Returns a bit for each, set where it is the second."""
    first, second = (costs[BRANCHES >> 1] + subset_costs[BRANCHES & 3]).T
    costs[:] = np.minimum(first, second)
    return int((second < first) @ (1 << np.arange(STATES)))


def _nearest(entry: Any, tables: Tables, subset: int) -> tuple[float, int]:
    """The cost and the size of the best code in a subset, which is 2 * quantizer + parity."""
    quantizer, parity, shift = subset >> 1, subset & 1, entry["shift"]
    row, distance = (
        entry["law"] * QUANTIZERS + quantizer,
        abs(entry["target"] - entry["mean"] / STEP),
    )
    below = int((distance + quantizer) / 2)
    magnitude = below + ((below ^ parity) & 1)
    point = max(2 * magnitude - quantizer, 0) + _centroid(entry, tables, row, magnitude) / STEP
    bits = tables.bits[row, _symbol(magnitude, shift)] + shift * (magnitude > 0)
    cost = (distance - point) ** 2 + BIT_PRICE * bits
    zero_cost = math.inf if parity else distance**2 + BIT_PRICE * tables.bits[row, 0]
    return min(cost, zero_cost), magnitude * (cost < zero_cost)


COMPILED = _code, _symbol, _centroid, _search, _nearest  # what `code_pass` calls, but `advance`
