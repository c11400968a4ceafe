from datetime import datetime, timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.compression.cells import read_cells, write_cells
from nnvq_torch.entropy.bits import Cursor

ODD = st.sampled_from(["", "-0", "007", "1e3", "+1", "1,5", " 2", "nan", "9" * 30]) | st.text()
COLUMNS = [
    st.integers(),
    st.floats(),
    st.decimals(-9, 9, places=2),
    st.dates(),
    st.text(),
    st.none(),
]


@given(
    st.one_of(st.lists(kind, min_size=20, max_size=40) for kind in COLUMNS),
    st.lists(ODD, max_size=2),
)
def test_any_cells_come_back(values, odd):
    cells = [None if value is None else str(value) for value in values] + odd
    cursor = Cursor(write_cells(pa.array(["before", *cells], pa.string())[1:]))
    assert read_cells(cursor, len(cells)).to_pylist() == cells and len(cursor) == 0


@pytest.mark.parametrize(
    "clock",
    [
        lambda i: i,
        lambda i: i / 360,
        lambda i: i * 0.1,
        lambda i: f"{i / 120:.4f}".replace(".", ","),
        lambda i: f"{i * 2e-6 - 1e-3:.6e}",
        lambda i: 1_900_000_000_000_000_000 + 7_812_500 * i,
        lambda i: datetime(2030, 1, 1) + timedelta(milliseconds=4 * i),
        lambda i: f"{datetime(2030, 1, 1) + timedelta(minutes=15 * i):%d/%m/%Y %I:%M %p}",
    ],
)
def test_a_regular_clock_costs_next_to_nothing(clock):
    cells = [str(clock(i)) for i in range(20_000)]
    content = write_cells(pa.array(cells))
    assert read_cells(Cursor(content), len(cells)).to_pylist() == cells
    assert 8 * len(pa.Codec("zstd", 9).compress(content)) < 0.5 * len(cells)
