import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.text.reader import open_table


def read_table(path, framing):
    with open_table(path, framing) as table:
        values = np.concatenate([values for values, _ in table.blocks(50)])
    return values, table.names and [table.names[i] for i in table.positions]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "table.csv"

    def read(text, encoding="utf-8", **framing):
        path.write_bytes(text if isinstance(text, bytes) else text.encode(encoding))
        return read_table(path, Framing(**framing))

    return read


@given(
    shape=st.tuples(st.integers(1, 30), st.integers(2, 5)),
    style=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    options=st.sets(st.sampled_from(["header", "title", "blank", "quotes", "bom", "trailing"])),
    seed=st.integers(0, 100),
)
def test_every_dialect_gives_the_same_numbers(read, shape, style, newline, options, seed):
    values = np.random.default_rng(seed).normal(size=shape).round(5)
    names = [f"ch{i}" for i in range(shape[1])] if "header" in options else None
    rows = [[f"{value:.5f}".replace(".", style[1]) for value in row] for row in values]
    quote, end = '"' * ("quotes" in options), style[0] * ("trailing" in options)
    lines = [
        style[0].join(quote + cell + quote for cell in row) + end
        for row in ([names] if names else []) + rows
    ]
    if "blank" in options:
        lines[1:1] = ["", style[0] * (shape[1] - 1)]
    if "title" in options:
        lines[:0] = ["Recording", ""]
    table = read(newline.join(lines), "utf-8-sig" if "bom" in options else "utf-8")
    assert table[0].tolist() == values.tolist() and table[1] == names


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5\n-2\n3e-1\n", [[1.5], [-2], [0.3]]),
        ("volts\n1.5\n2\n", [[1.5], [2]]),
        ('volts\n"1,5"\n"2,25"\n', [[1.5], [2.25]]),
        ("0,1\n0.5,2.5\n", [[0.5, 2.5]]),
        ("0,1\n5,2\n", [[0, 1], [5, 2]]),
        ("# x y\n  1.0   2.0\n 13.0  -4.0\n", [[1, 2], [13, -4]]),
        ("a,b\nmV,mV\n1, 2\n", [[1, 2]]),
        ("Rate,360\nx,y,z\n1,2,3\n", [[1, 2, 3]]),
        ("Temp °C;b\n1,5;2\n".encode("cp1252"), [[1.5, 2]]),
    ],
)
def test_files_as_people_write_them(read, text, expected):
    assert read(text)[0].tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "empty"),
        ("a,b\n", "no rows of numbers"),
        ("a,b\n1,2\n3,nan\n", "line 3, column 'b' is NaN"),
        ("1,2,3\n4,,6\n", "line 2, column 1 is empty"),
        ("1,2\n3,4\n5\n", "line 3 has 1 values"),
        ("1.x,2\n3,4\n5,6\n", "line 1, column 0 holds '1.x'"),
        ("day,x\nMon,1\nTue,2\n", "column 'day' holds 'Mon'.*data.columns"),
        ("a;b\n1,234;5\n2,500;6\n", "decimals or thousands"),
        ("a;b\n1,5;5\n1.200;6\n", "line 3.*decimal mark"),
        ("volts\n1,5\n2,25\n", "decimal comma"),
        ("a,b\n1,2\n".encode("utf-16"), "not UTF-8"),
        (
            "x,Time (s)\n" + "".join(f"1,{i * i}\n" for i in range(9)),
            "'Time .s.' looks like a time",
        ),
        ("".join(f"{i / 10},3\n" for i in range(9)), "column 0 looks like a time"),
    ],
)
def test_what_cannot_be_read_is_named(read, text, message):
    with pytest.raises(ValueError, match=f"table.csv: .*{message}"):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    assert read("a;b\n1,234;5\n", decimal=",")[0].tolist() == [[1.234, 5]]
    assert read("volts\n1,5\n2,25\n", decimal=",")[0].tolist() == [[1.5], [2.25]]
    table = read("Day,X,Y\nMon,1,2\nTue,3,4\n", columns=["y", 1])
    assert table[0].tolist() == [[2, 1], [4, 3]] and table[1] == ["Y", "X"]
    with pytest.raises(ValueError, match="'z'; the columns are Day, X"):
        read("Day,X\nMon,1\n", columns=["z"])


@given(st.text('0123456789.,;-e"# \t\n\rx\0', max_size=40))
def test_any_text_gives_finite_numbers_or_a_clear_error(read, text):
    try:
        values = read(text)[0]
    except ValueError as error:
        assert "table.csv: " in str(error)
    else:
        assert values.size and np.isfinite(values).all()


def test_a_last_column_that_is_mostly_empty_can_be_left_out(read):
    values, names = read("a,b,remarks\n1,2,\n3,4,odd\n5,6,\n", columns=["a", "b"])
    assert values.tolist() == [[1, 2], [3, 4], [5, 6]] and names == ["a", "b"]
