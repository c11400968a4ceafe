"""One stage's codes as bytes: packed, or Huffman-coded, whichever is smaller."""

import functools
import math
from enum import IntEnum

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.entropy.bits import MAX_WIDTH, Cursor, Ints, byte_count, number_bytes, pack
from nnvq_torch.entropy.huffman import HuffmanCode, code_lengths
from nnvq_torch.errors import DamagedError, InputError

_LENGTH_BITS = 5


class _Method(IntEnum):
    PACKED = 0
    OWN_TABLE = 1
    KNOWN_TABLE = 2  # the model's, or else that of equally likely codes


def write_column(codes: Ints, size: int, model_code: HuffmanCode | None) -> bytes:
    """`[N]` codes below `size`. `model_code` is a Huffman code that the reader also has."""
    radix, group, width = _grouping(size)
    counts = np.bincount(codes, minlength=size)
    method, code, least = _Method.PACKED, None, ceil_div(len(codes), group) * width
    known = model_code or _even_code(size)
    if size > 1 and (bits := int(counts @ known.lengths) + 32) < least:
        method, code, least = _Method.KNOWN_TABLE, known, bits
    table, seen = _LENGTH_BITS * size + 32, counts[counts > 0]
    # No code beats the entropy, so this saves building one that cannot win.
    if size > 1 and table + seen @ np.log2(len(codes) / seen) < least:
        own = HuffmanCode(code_lengths(counts))
        if table + counts @ own.lengths < least:
            method, code = _Method.OWN_TABLE, own
    if code is None:
        groups = np.pad(codes, (0, -len(codes) % group)).reshape(-1, group)
        return bytes([method]) + pack(groups @ radix ** np.arange(group), width)
    lengths = pack(code.lengths, _LENGTH_BITS) if method == _Method.OWN_TABLE else b""
    content, bits = code.write(codes)
    return bytes([method]) + lengths + number_bytes(bits) + content


def read_column(cursor: Cursor, count: int, size: int, model_code: HuffmanCode | None) -> Ints:
    """The `count` codes that `write_column` wrote."""
    method = cursor.number("coding method", 0, max(_Method) if size > 1 else _Method.PACKED)
    if method == _Method.PACKED:
        return _unpack(cursor, count, size)
    try:
        code = model_code or _even_code(size)
        if method == _Method.OWN_TABLE:
            code = HuffmanCode(cursor.fixed(size, _LENGTH_BITS))
        bits = cursor.number("number of bits", count, 8 * len(cursor))
        return code.read(bytes(cursor.take(byte_count(bits))), bits, count)
    except InputError as error:
        raise DamagedError(str(error)) from None


@functools.lru_cache(maxsize=4)
def _even_code(size: int) -> HuffmanCode:
    """The lowest codes are a bit shorter than the rest, where `size` is not a power of two."""
    bits = (size - 1).bit_length()
    return HuffmanCode(bits - (np.arange(size) < (1 << bits) - size))


@functools.lru_cache
def _grouping(size: int) -> tuple[int, int, int]:
    """Codes are the digits of larger numbers: their radix, how many make one, and its bits."""
    radix = max(size, 2)  # every code takes a bit, so a small file cannot claim a huge output
    widths = {group: (radix**group - 1).bit_length() for group in range(1, MAX_WIDTH + 1)}
    fitting = [group for group, width in widths.items() if width <= MAX_WIDTH]
    common = math.lcm(*fitting)
    group = min(reversed(fitting), key=lambda group: widths[group] * common // group)
    return radix, group, widths[group]


def _unpack(cursor: Cursor, count: int, size: int) -> Ints:
    radix, group, width = _grouping(size)
    numbers = cursor.fixed(ceil_div(count, group), width)
    digits = np.empty((len(numbers), group), np.int64)
    for place in range(group):
        rest = numbers // radix
        digits[:, place], numbers = numbers - rest * radix, rest
    if numbers.any() or (size == 1 and digits.any()):
        raise DamagedError(f"it holds a code that is not below {size}")
    return digits.reshape(-1)[:count]
