import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.entropy.bits import MAX_WIDTH, Cursor, number_bytes, pack
from nnvq_torch.entropy.codes import read_column, write_column
from nnvq_torch.entropy.huffman import HuffmanCode, code_lengths
from nnvq_torch.errors import DamagedError

FIELDS = st.integers(0, MAX_WIDTH).flatmap(
    lambda n: st.tuples(st.integers(0, 2**n - 1), st.just(n))
)


@given(st.lists(FIELDS, max_size=40))
def test_fields_are_written_from_their_top_bit_and_read_back(fields):
    values, widths = np.array(fields, np.int64).reshape(-1, 2).T
    text = "".join(format(value, f"0{width}b")[:width] for value, width in fields)
    content = pack(values, widths)
    assert "".join(f"{byte:08b}" for byte in content) == text + "0" * (-len(text) % 8)
    assert Cursor(content).fields(widths).tolist() == values.tolist()


@given(st.lists(st.integers(0, 2**62)))
def test_numbers_are_read_back(numbers):
    cursor = Cursor(number_bytes(*numbers))
    assert [cursor.number("n", 0, 2**62) for _ in numbers] == numbers and len(cursor) == 0


@pytest.mark.parametrize("content", [b"", b"\x80", b"\xff" * 20, b"\x0b"])
def test_a_bad_number_is_refused(content):
    with pytest.raises(DamagedError):
        Cursor(content).number("n", 0, 10)


@given(st.integers(1, 700), st.integers(1, 3000), st.floats(0, 8), st.booleans())
def test_a_column_is_read_back(size, count, skew, with_model_code):
    codes = (np.random.default_rng(count).random(count) ** (1 + skew) * size).astype(np.int64)
    counts = np.bincount(codes, minlength=size).tolist()
    code = HuffmanCode(code_lengths(counts)) if with_model_code and size > 1 else None
    cursor = Cursor(write_column(codes, size, code))
    assert read_column(cursor, count, size, code).tolist() == codes.tolist() and len(cursor) == 0


@pytest.mark.parametrize("size", [2, 3, 5, 10, 16, 100, 257, 600, 1000, 4097, 50_000])
def test_even_codes_take_their_nominal_rate(size):
    codes = np.random.default_rng(0).integers(size, size=100_000)
    assert 8 * len(write_column(codes, size, None)) <= 1.0095 * len(codes) * math.log2(size)


def test_skewed_codes_take_about_their_entropy():
    codes = np.random.default_rng(0).geometric(0.5, 50_000) - 1
    assert 8 * len(write_column(codes, 64, None)) / len(codes) == pytest.approx(2, abs=0.03)


@given(st.lists(st.integers(0, 40), min_size=2, max_size=300), st.integers(1, 500))
def test_the_fused_huffman_kernels_equal_bitarray(powers, count):
    code = HuffmanCode(code_lengths([2**power for power in powers]))
    symbols = np.random.default_rng(count).integers(len(powers), size=count)
    expected = code.encode(symbols.tolist())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nnvq_torch.entropy.huffman._FEW_SYMBOLS", 0)
        content, bits = code.write(symbols)
        assert (content, bits) == (expected.tobytes(), len(expected))
        assert code.read(content, bits, count).tolist() == symbols.tolist()
        with pytest.raises(ValueError, match="must hold"):
            code.read(content, bits, count + 100)
