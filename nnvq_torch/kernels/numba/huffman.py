"""Writing and reading canonical Huffman codes."""

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.kernels.numba.compiling import Ints, kernel

Words = NDArray[np.uint32]

_TABLE_BITS = 12


@kernel
def write_codes(symbols: Ints, words: Ints, lengths: Ints, out: Words) -> int:
    """Fill `out`, which has a word to spare, 32 bits at a time. Returns the number of bits."""
    held = count = filled = 0
    for symbol in symbols:
        held = held << lengths[symbol] | words[symbol]
        count += lengths[symbol]
        out[filled] = held >> (count & 31) & 0xFFFFFFFF
        filled += count >> 5
        count &= 31
    out[filled] = held << 32 - count & 0xFFFFFFFF
    return 32 * filled + count


@kernel
def read_codes(content: Words, ordered: Ints, per_length: Ints, out: Ints) -> int:
    """Fill `out` with symbols, and return the bits read; -1 if `content` runs out.

    `ordered` lists the symbols by code, `per_length` counts the codes of each length from 0 to 31,
    and `content` ends in a word of padding.
    """
    # Left-aligned in 31 bits, the codes of each length lie below its limit.
    limits, firsts = np.zeros(32, np.int64), np.zeros(32, np.int64)
    seen = 0
    for length in range(1, 32):
        firsts[length] = seen - (limits[length - 1] >> 31 - length)
        limits[length] = limits[length - 1] + (per_length[length] << 31 - length)
        seen += per_length[length]
    shortest = np.empty(1 << _TABLE_BITS, np.int32)
    length = 1
    for prefix in range(len(shortest)):
        while prefix << 31 - _TABLE_BITS >= limits[length]:
            length += 1
        shortest[prefix] = length
    position = 0
    for index in range(len(out)):
        word = position >> 5
        if word + 1 >= len(content):
            return -1
        pair = np.int64(content[word]) << 32 | np.int64(content[word + 1])
        ahead = pair >> 33 - (position & 31) & 0x7FFFFFFF
        length = shortest[ahead >> 31 - _TABLE_BITS]
        while ahead >= limits[length]:
            length += 1
        out[index] = ordered[firsts[length] + (ahead >> 31 - length)]
        position += length
    return position
