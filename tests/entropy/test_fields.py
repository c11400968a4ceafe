import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.errors import DamagedError

LOW, HIGH = -(1 << 63), (1 << 63) - 1


@given(
    st.integers(0, 1 << 40),
    st.lists(st.integers(LOW, HIGH), min_size=1),
    st.lists(st.floats(-1e300, 1e300), min_size=1),
    st.lists(st.integers(0, 4)),
    st.binary(),
)
def test_fields_come_back(number, integers, floats, small, content):
    writer = FieldWriter().number(number).integers(np.array(integers)).floats(np.array(floats))
    writer.below(np.array(small), 5).extend(FieldWriter().content(content))
    reader = FieldReader(writer.bits.tobytes())
    assert reader.number("", 0, HIGH) == number
    assert reader.integers("", len(integers), LOW, HIGH).tolist() == integers
    assert reader.floats("", len(floats), 1e300).tolist() == floats
    assert reader.below("", len(small), 5).tolist() == small
    assert reader.content() == content
    reader.finish()


def test_equal_numbers_cost_no_more_than_one():
    assert (
        FieldWriter().integers(np.full(999, 7)).bits == FieldWriter().integers(np.array([7])).bits
    )


@pytest.mark.parametrize(
    ("writer", "read", "message"),
    [
        (FieldWriter().number(9), lambda r: r.number("count", 0, 8), "count must be from 0 to 8"),
        (FieldWriter().number(1 << 50), lambda r: r.content(), "claims"),
        (FieldWriter(), lambda r: r.number("", 0, 1), "no end"),
        (FieldWriter().floats(np.array([np.nan])), lambda r: r.floats("x", 1, 1), "nan"),
        (FieldWriter().content(b"ab"), lambda r: r.finish(), "belong to nothing"),
    ],
)
def test_wrong_fields_are_named(writer, read, message):
    with pytest.raises(DamagedError, match=message):
        read(FieldReader(writer.bits.tobytes()))
