"""Canonical Huffman codes, which their lengths alone determine."""

from collections.abc import Iterable, Sequence

from bitarray import bitarray
from bitarray.util import huffman_code, int2ba

from nnvq_torch.errors import InputError

MAX_CODE_LENGTH = 31


def code_lengths(counts: Sequence[int]) -> list[int]:
    """The Huffman code length of each symbol. Unseen symbols get a code; a lone one needs none."""
    if len(counts) == 1:
        return [0]
    weights = [2 * count + 1 for count in counts]
    while True:
        code = huffman_code(dict(enumerate(weights)))
        lengths = [len(code[symbol]) for symbol in range(len(weights))]
        if max(lengths) <= MAX_CODE_LENGTH:
            return lengths
        weights = [weight // 4 + 1 for weight in weights]  # flatter counts give a shallower tree


def check_lengths(lengths: Sequence[int]) -> None:
    """Refuse lengths that are not those of a complete prefix code."""
    in_range = all(0 <= length <= MAX_CODE_LENGTH for length in lengths)
    if not in_range or sum(1 << MAX_CODE_LENGTH - n for n in lengths) != 1 << MAX_CODE_LENGTH:
        raise InputError("the code lengths are not those of a Huffman code")


class HuffmanCode:
    """Turns symbols into bits and back. Shorter codes come first, then lower symbols."""

    def __init__(self, lengths: Sequence[int]) -> None:
        check_lengths(lengths)
        self._words: dict[int, bitarray] = {}
        value = before = 0
        for length, symbol in sorted((n, symbol) for symbol, n in enumerate(lengths) if n):
            value <<= length - before
            self._words[symbol] = int2ba(value, length)
            value, before = value + 1, length

    def encode(self, symbols: Iterable[int]) -> bitarray:
        """The symbols' codes, end to end."""
        bits = bitarray()
        try:
            bits.encode(self._words or {0: bitarray("0")}, symbols)
        except ValueError as error:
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
