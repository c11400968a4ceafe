import math

import pytest
from bitarray.util import huffman_code
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.entropy.huffman import HuffmanCode, code_lengths


@given(st.lists(st.integers(0, 1000), min_size=1, max_size=40), st.data())
def test_symbols_come_back_within_a_bit_of_their_entropy(counts, data):
    lengths = code_lengths(counts)
    shares = [(count + 0.5) / (sum(counts) + len(counts) / 2) for count in counts]
    assert sum(p * (n + math.log2(p)) for p, n in zip(shares, lengths, strict=True)) < 1
    symbols = data.draw(st.lists(st.integers(0, len(counts) - 1)))
    code = HuffmanCode(lengths)
    bits = code.encode(symbols)
    assert len(bits) == sum(lengths[symbol] for symbol in symbols)
    assert code.decode(bits, len(symbols)) == symbols


def test_the_code_is_canonical_and_its_length_is_bounded():
    assert HuffmanCode([2, 1, 3, 3]).encode([0, 1, 2, 3]).to01() == "100110111"
    assert max(code_lengths([3**power for power in range(38)])) <= 31


def test_bad_lengths_symbols_and_bits_are_refused():
    with pytest.raises(ValueError, match="not those of a Huffman code"):
        HuffmanCode([1, 1, 1])
    code = HuffmanCode([1, 2, 2])
    with pytest.raises(ValueError, match="-1"):
        code.encode([-1])
    with pytest.raises(ValueError, match="middle of a code"):
        code.decode(code.encode([2])[:1], 1)
    with pytest.raises(ValueError, match="2 symbols, got 1"):
        code.decode(code.encode([2]), 2)


@given(st.lists(st.integers(0, 10**4), min_size=2, max_size=200))
def test_the_lengths_are_as_short_as_bitarrays(counts):
    weights = [2 * count + 1 for count in counts]
    code = huffman_code(dict(enumerate(weights)))
    ours = sum(weight * n for weight, n in zip(weights, code_lengths(counts), strict=True))
    assert ours == sum(weight * len(code[symbol]) for symbol, weight in enumerate(weights))
