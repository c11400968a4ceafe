"""Canonical Huffman codes, which their lengths alone determine."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from bitarray import bitarray
from bitarray.util import int2ba

from nnvq_torch.entropy.bits import Ints, byte_count
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.forms import try_form

MAX_CODE_LENGTH = 31
_FEW_SYMBOLS = 1 << 15  # fewer do not repay loading the Numba kernels


def code_lengths(counts: Sequence[int] | Ints) -> list[int]:
    """The Huffman code length of each symbol. Unseen symbols get a code; a lone one needs none."""
    weights = 2 * np.asarray(counts, np.int64) + 1
    while (lengths := _depths(weights)).max() > MAX_CODE_LENGTH:
        weights = weights // 4 + 1  # flatter counts give a shallower tree
    return lengths.tolist()


def _depths(weights: Ints) -> Ints:
    """Huffman's merges, many at a time: all nodes no heavier than the first new one pair up."""
    rounds = []
    while len(weights) > 1:
        order = np.argsort(weights, kind="stable")
        weights = weights[order]
        paired = int(np.searchsorted(weights, weights[0] + weights[1], "right")) // 2 * 2
        weights = np.concatenate([weights[:paired:2] + weights[1:paired:2], weights[paired:]])
        rounds.append((order, paired // 2))
    depths = np.zeros(1, np.int64)
    for order, parents in reversed(rounds):
        ranked = np.concatenate([np.repeat(depths[:parents] + 1, 2), depths[parents:]])
        depths = np.empty_like(ranked)
        depths[order] = ranked
    return depths


def check_lengths(lengths: Sequence[int] | Ints) -> None:
    """Refuse lengths that are not those of a complete prefix code."""
    unused = MAX_CODE_LENGTH - np.asarray(lengths, np.int64)
    in_range = ((unused >= 0) & (unused <= MAX_CODE_LENGTH)).all()
    if not in_range or (1 << unused).sum() != 1 << MAX_CODE_LENGTH:
        raise InputError("the code lengths are not those of a Huffman code")


class HuffmanCode:
    """Turns symbols into bits and back. Shorter codes come first, then lower symbols."""

    def __init__(self, lengths: Sequence[int] | Ints) -> None:
        check_lengths(lengths)
        self.lengths = np.array(lengths, np.int64)
        self._ordered = np.argsort(self.lengths.astype(np.uint8), kind="stable")
        unused = MAX_CODE_LENGTH - self.lengths[self._ordered]
        self._values = np.empty_like(self.lengths)
        self._values[self._ordered] = (np.cumsum(1 << unused) >> unused) - 1

    @cached_property
    def _words(self) -> dict[int, bitarray]:
        pairs = enumerate(zip(self._values.tolist(), self.lengths.tolist(), strict=True))
        return {symbol: int2ba(value, length) for symbol, (value, length) in pairs if length}

    def write(self, symbols: Ints) -> tuple[bytes, int]:
        """`encode` for an array of valid symbols: the bytes, and how many of their bits count."""
        words = np.empty(len(symbols) + 1, np.uint32)
        bits = self._in_numba(
            "write_codes", len(symbols), symbols, self._values, self.lengths, words
        )
        if bits is NotImplemented:
            encoded = self.encode(symbols.tolist())
            return encoded.tobytes(), len(encoded)
        return words[: bits // 32 + 1].astype(">u4").tobytes()[: byte_count(bits)], bits

    def read(self, content: bytes, bits: int, count: int) -> Ints:
        """Undo `write`."""
        words = np.frombuffer(content + bytes(8 - len(content) % 4), ">u4").astype(np.uint32)
        symbols, per_length = np.empty(count, np.int64), np.bincount(self.lengths, minlength=32)
        read = self._in_numba("read_codes", count, words, self._ordered, per_length, symbols)
        if read is NotImplemented:
            return np.array(self.decode(bitarray(buffer=content)[:bits], count), np.int64)
        if read != bits:
            raise InputError(f"the bits must hold {count} symbols")
        return symbols

    def _in_numba(self, name: str, count: int, *arrays: Any) -> Any:
        if count + 32 * len(self.lengths) < _FEW_SYMBOLS or len(self.lengths) == 1:
            return NotImplemented
        return try_form("numba", "huffman", name, *arrays)

    def encode(self, symbols: Any) -> bitarray:
        """Turn symbols into bits.

        Args:
            symbols: Integers, in a list or in a tensor or array of any shape.

        Returns:
            Their codes, end to end.
        """
        if hasattr(symbols, "tolist"):
            symbols = symbols.flatten().tolist()
        bits = bitarray()
        try:
            bits.encode(self._words or {0: bitarray("0")}, symbols)
        except (ValueError, TypeError) as error:
            raise InputError(str(error)) from None
        return bits if self._words else bitarray()

    def decode(self, bits: bitarray, count: int) -> list[int]:
        """The `count` symbols that `bits` holds."""
        try:
            symbols = list(bits.decode(self._words)) if self._words else [0] * count
        except ValueError:
            raise InputError("the bits end in the middle of a code") from None
        if len(symbols) != count:
            raise InputError(f"the bits must hold {count} symbols, got {len(symbols)}")
        return symbols
