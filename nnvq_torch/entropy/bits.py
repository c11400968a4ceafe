"""Whole numbers as bits and bytes. Bits are written from the most significant one."""

import numpy as np
from numpy.typing import NDArray

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.errors import DamagedError

Ints = NDArray[np.int64]

MAX_WIDTH = 57  # a field then lies within the eight bytes from its first
_MAX_NUMBER_BYTES = 9


def pack(values: Ints, widths: Ints | int) -> bytes:
    """Each value in its number of bits, end to end, then zeros up to a whole byte."""
    ends = np.cumsum(np.broadcast_to(widths, values.shape))
    if not ends.size:
        return b""
    fields, shifts = values.reshape(-1).astype(np.uint64), (-ends & 63).astype(np.uint64)
    words, last = np.zeros(int(ends[-1]) // 64 + 3, np.uint64), (ends + 127) >> 6
    np.add.at(words, last, fields << shifts)
    np.add.at(words, last - 1, fields >> (np.uint64(64) - shifts))
    return words[2:].astype(">u8").tobytes()[: byte_count(int(ends[-1]))]


def byte_count(bits: int) -> int:
    """The bytes that hold `bits`."""
    return ceil_div(bits, 8)


def number_bytes(*numbers: int) -> bytes:
    """Unsigned LEB128: seven bits a byte, lowest first, and the top bit set on all but the last."""
    content = bytearray()
    for number in numbers:
        while number > 127:
            content.append(number & 127 | 128)
            number >>= 7
        content.append(number)
    return bytes(content)


class Cursor:
    """Reads bytes in order. Nothing is allocated for content that is not there."""

    def __init__(self, content: bytes | memoryview) -> None:
        self._rest = memoryview(content)

    def __len__(self) -> int:
        return len(self._rest)

    def take(self, size: int) -> memoryview:
        """The next `size` bytes."""
        self.require(size)
        taken, self._rest = self._rest[:size], self._rest[size:]
        return taken

    def require(self, size: int) -> None:
        """Raise unless `size` bytes are left."""
        if size > len(self):
            raise DamagedError(f"it claims {size} bytes where {len(self)} are left")

    def number(self, name: str, low: int, high: int) -> int:
        """One number of `number_bytes`, from `low` to `high`."""
        value = 0
        for place in range(_MAX_NUMBER_BYTES):
            byte = self.take(1)[0]
            value |= (byte & 127) << 7 * place
            if byte < 128:
                break
        if byte > 127 or not low <= value <= high:
            raise DamagedError(f"its {name} must be from {low} to {high}, but is {value}")
        return value

    def fixed(self, count: int, width: int) -> Ints:
        """`count` values that `pack` wrote with one width."""
        self.require(byte_count(count * width))
        return self.fields(np.full(count, width))

    def fields(self, widths: Ints) -> Ints:
        """The values that `pack` wrote with these widths."""
        content = bytes(self.take(byte_count(int(widths.sum())))) + bytes(8)
        words: NDArray[np.uint64] = np.ndarray(len(content) - 7, ">u8", content, strides=(1,))
        starts = np.cumsum(widths).reshape(widths.shape) - widths
        aligned = words[starts >> 3] << (starts & 7).astype(np.uint64)
        return (aligned >> (64 - widths).astype(np.uint64)).astype(np.int64)

    def flags(self, count: int) -> NDArray[np.bool_]:
        """`count` single bits."""
        content = np.frombuffer(self.take(byte_count(count)), np.uint8)
        return np.unpackbits(content, count=count).view(bool)

    def finish(self) -> None:
        """Raise if any bytes are left."""
        if len(self):
            raise DamagedError(f"it holds {len(self)} bytes that belong to nothing")
