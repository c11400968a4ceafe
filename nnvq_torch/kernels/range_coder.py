"""A range coder, in integers. It is plain Python, which Numba compiles as it stands.

Which table codes a value depends on the value before it, through the trellis, so no library that
takes an array of probabilities at once could serve.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

PROBABILITY_BITS = 16
_RANGE_BITS = 48
_TOP_BYTE = _RANGE_BITS - 8
_LONGEST_PREFIX = 44  # of an Exp-Golomb code, so that damaged bytes cannot overflow
_LOW, _RANGE, _PLACE = range(3)


class Stream(NamedTuple):
    """Bytes that are being written or read. A reader's `low` is its distance into the range."""

    content: NDArray[np.uint8]
    registers: NDArray[np.int64]
    is_writing: bool

    @classmethod
    def for_writing(cls, most_bytes: int) -> Self:
        """An empty stream."""
        return cls(np.empty(most_bytes + 1, np.uint8), np.array([0, 1 << _RANGE_BITS, 0]), True)

    @classmethod
    def for_reading(cls, content: bytes) -> Self:
        """A stream of these bytes, and then of zeros without end."""
        count = _RANGE_BITS // 8
        low = int.from_bytes(content[:count].ljust(count, b"\0"))
        registers = np.array([low, 1 << _RANGE_BITS, count])
        return cls(np.frombuffer(bytearray(content), np.uint8), registers, False)

    def finish(self) -> bytes:
        """All that was written. One more byte always lands within the range."""
        _narrow(self, (1 << _TOP_BYTE) - 1, (1 << _TOP_BYTE) - 1)
        return self.content[: self.registers[_PLACE]].tobytes().rstrip(b"\0")


def code_symbol(stream: Stream, cumulative: NDArray[np.int32], row: int, symbol: int) -> int:
    """Write `symbol`, or read one in its place, by a row of cumulative frequencies."""
    unit = stream.registers[_RANGE] >> PROBABILITY_BITS
    if not stream.is_writing:
        symbol, last = 0, cumulative.shape[1] - 2
        while symbol < last and unit * cumulative[row, symbol + 1] <= stream.registers[_LOW]:
            symbol += 1
    start = unit * cumulative[row, symbol]
    _narrow(stream, start, unit * cumulative[row, symbol + 1] - start)
    return symbol


def code_bit(stream: Stream, probability: int, bit: bool) -> bool:
    """Write or read one bit, given the probability that it is set."""
    whole = stream.registers[_RANGE]
    share = (whole >> PROBABILITY_BITS) * probability
    if not stream.is_writing:
        bit = stream.registers[_LOW] < share
    _narrow(stream, 0 if bit else share, share if bit else whole - share)
    return bit


def code_bits(stream: Stream, count: int, value: int) -> int:
    """Write the lowest `count` bits of `value`, or read as many."""
    result = 0
    while count > 0:
        width = min(count, PROBABILITY_BITS)
        count -= width
        unit, largest = stream.registers[_RANGE] >> width, (1 << width) - 1
        if stream.is_writing:
            part = value >> count & largest
        else:
            part = min(stream.registers[_LOW] // unit, largest)
        _narrow(stream, unit * part, unit)
        result = result << width | part
    return result


def code_golomb(stream: Stream, value: int) -> int:
    """Write or read a number of any size, as an Exp-Golomb code."""
    width = 0
    while width < _LONGEST_PREFIX and code_bits(stream, 1, int((value + 1) >> width > 1)):
        width += 1
    return (1 << width) + code_bits(stream, width, value + 1) - 1


def _narrow(stream: Stream, start: int, size: int) -> None:
    """Keep the part of the range from `start`, and move out the bytes that are settled."""
    content, registers = stream.content, stream.registers
    place = registers[_PLACE]
    if stream.is_writing:
        low = registers[_LOW] + start
        carry, back = low >> _RANGE_BITS, place - 1
        while carry:
            carry = content[back] == 255
            content[back] = 0 if carry else content[back] + 1
            back -= 1
    else:
        low = min(registers[_LOW] - start, size - 1)  # only damaged bytes lie past the range
    while size < 1 << _TOP_BYTE:
        if stream.is_writing:
            content[place] = low >> _TOP_BYTE & 255
            low = (low & (1 << _TOP_BYTE) - 1) << 8
        else:
            low = low << 8 | (int(content[place]) if place < len(content) else 0)
        size, place = size << 8, place + 1
    registers[_LOW], registers[_RANGE] = low & (1 << _RANGE_BITS) - 1, size
    registers[_PLACE] = place


COMPILED = code_symbol, code_bit, code_bits, code_golomb, _narrow
