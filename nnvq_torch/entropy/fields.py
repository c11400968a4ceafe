"""Small numbers and byte strings, end to end with no padding between them."""

from typing import Any, Self

import numpy as np
from bitarray import bitarray
from bitarray.util import ba2int
from numpy.typing import NDArray

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.errors import DamagedError

_MAX_WIDTH = 66  # of a number: the difference of two int64, in zigzag order


class FieldWriter:
    """Gathers fields. `FieldReader` has a method of the same name for each kind."""

    def __init__(self) -> None:
        self.bits = bitarray()

    def number(self, value: int) -> Self:
        """A number from 0 up, as an Exp-Golomb code."""
        self.bits.extend(_golomb(int(value), 0))
        return self

    def integers(self, values: NDArray[Any]) -> Self:
        """One or more: their median, and how far each is from it. Equal ones cost nothing more."""
        listed = values.ravel().tolist()
        centre = sorted(listed)[len(listed) // 2]
        offsets = [_zigzag(value - centre) for value in listed]
        self.number(_zigzag(centre))
        if not any(offsets):
            return self.number(0)
        order = sum(map(int.bit_length, offsets)) // len(offsets)
        self.number(order + 1).bits.extend("".join(_golomb(value, order) for value in offsets))
        return self

    def floats(self, values: NDArray[np.float64]) -> Self:
        """One or more, exactly."""
        return self.integers(values.view(np.int64))

    def below(self, values: Ints, limit: int) -> Self:
        """Numbers from 0 to `limit` - 1, in equally many bits."""
        width = (limit - 1).bit_length()
        self.bits.extend("".join(format(value, f"0{width}b") for value in values.tolist()))
        return self

    def content(self, content: bytes) -> Self:
        """Bytes, after their count."""
        self.number(len(content)).bits.frombytes(content)
        return self

    def extend(self, other: "FieldWriter") -> Self:
        """All the fields of another writer."""
        self.bits += other.bits
        return self


class FieldReader:
    """Undoes `FieldWriter`. Nothing is allocated for content that is not there."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._bits, self._place = bitarray(buffer=content), 0

    def number(self, name: str, low: int, high: int) -> int:
        """A number from `low` to `high`."""
        value = self._golomb(0)
        _check(name, value, value, low, high)
        return value

    def integers(self, name: str, count: int, low: int, high: int) -> Ints:
        """`count` numbers from `low` to `high`."""
        centre, order = _unzigzag(self._golomb(0)), self.number("order", 0, _MAX_WIDTH) - 1
        values = [centre + _unzigzag(self._golomb(order)) for _ in range(count * (order >= 0))]
        _check(name, min(values, default=centre), max(values, default=centre), low, high)
        return np.array(values, np.int64) if values else np.full(count, centre)

    def floats(self, name: str, count: int, largest: float) -> NDArray[np.float64]:
        """`count` floats within ±`largest`."""
        values = self.integers(name, count, -(1 << 63), (1 << 63) - 1).view(np.float64)
        _check(name, values.min(), values.max(), -largest, largest)
        return values

    def below(self, name: str, count: int, limit: int) -> Ints:
        """`count` numbers from 0 to `limit` - 1, which is 1 at least."""
        values = [ba2int(self._take((limit - 1).bit_length())) for _ in range(count)]
        _check(name, 0, max(values, default=0), 0, limit - 1)
        return np.array(values, np.int64)

    def content(self) -> bytes:
        """A string of bytes."""
        return self._take(8 * self._golomb(0)).tobytes()

    def finish(self) -> None:
        """Raise if more than the last byte's padding is left."""
        if left := (len(self._bits) - self._place) // 8:
            raise DamagedError(f"it holds {left} bytes that belong to nothing")

    def _golomb(self, order: int) -> int:
        first_one = self._bits.find(1, self._place, self._place + _MAX_WIDTH + 1)
        if first_one < 0:
            raise DamagedError("one of its numbers has no end")
        return ba2int(self._take(2 * (first_one - self._place) + 1 + order)) - (1 << order)

    def _take(self, count: int) -> bitarray:
        start, self._place = self._place, self._place + count
        if self._place > len(self._bits):
            raise DamagedError(f"it claims {count} bits where {len(self._bits) - start} are left")
        return self._bits[start : self._place]


def _golomb(value: int, order: int) -> str:
    value += 1 << order
    return format(value, f"0{2 * value.bit_length() - order - 1}b")


def _zigzag(value: int) -> int:
    return 2 * value if value >= 0 else -2 * value - 1


def _unzigzag(value: int) -> int:
    return -(value + 1) // 2 if value % 2 else value // 2


def _check(name: str, least: float, most: float, low: float, high: float) -> None:
    if not low <= least <= most <= high:
        found = most if least >= low else least
        raise DamagedError(f"its {name} must be from {low} to {high}, but is {found}")
