import csv
import io
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nnvq_torch import InputError
from nnvq_torch.data.formats import Purpose, open_source, write_file
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Tiling

NAN = np.nan
X = (np.random.default_rng(0).normal(20, 2, (60, 3))).round(2)


class Table(NamedTuple):
    values: np.ndarray
    names: list[str]  # of the coded columns
    copy: bytes  # written again, with no loss in between
    framing: Framing


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")

    def read(text, framing=None, rows=256, **options):
        (folder / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        with (
            pytest.MonkeyPatch.context() as patch,
            open_source(folder / "table.csv", framing or Framing(**options), Purpose()) as source,
        ):
            patch.setattr("nnvq_torch.data.table._MIN_BLOCK_ROWS", 1)
            blocks = list(source.blocks(Tiling(1, rows)))
        found = source.description
        blocks = [replace(block, precision=Precision.of(block.values)) for block in blocks]
        write_file(folder / "copy", ".csv", found, found.shape, iter(blocks))
        values = np.concatenate([block.values[0] for block in blocks])
        names = found.labels(found.coded_columns)
        return Table(values, names, (folder / "copy").read_bytes(), source.framing)

    return read


def rows(form):
    return "".join(form.format(*x, i=i, t=i / 8) + "\n" for i, x in enumerate(X))


NOTES = st.text("ab ,;|\t\"'#=é\n", max_size=6).map(lambda text: f"n{text}") | st.just("")
PREAMBLES = [["Recording 7"], ["Rate", "360 Hz"], ["% 2 channels, 16 bits"], [], ['5" disk']]


@settings(max_examples=120)
@given(
    marks=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", "|.", ",,"]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    above=st.lists(st.sampled_from(PREAMBLES), max_size=3),
    below=st.sampled_from([[], [[]], [["End of file"]], [[], ["Total", "1", "2", ""]]]),
    notes=st.lists(NOTES, min_size=1, max_size=8),
    gaps=st.dictionaries(
        st.integers(0, 119), st.sampled_from(["", "NaN", "n/a", "<2"]), max_size=9
    ),
    comments=st.sets(st.integers(1, 59), max_size=2),
    block_rows=st.sampled_from([1, 7, 256]),
)
def test_every_line_and_every_uncoded_cell_comes_back(
    read, marks, newline, encoding, quoting, above, below, notes, gaps, comments, block_rows
):
    expected, records = X[:, :2].copy(), [*above, ["when", "höhe", "b", "note"]]
    expected.flat[list(gaps)] = NAN
    for i, values in enumerate(X):
        numbers = [gaps.get(2 * i + j, f"{values[j]:.2f}".replace(".", marks[1])) for j in (0, 1)]
        records += [["# paused"]] * (i in comments)
        records.append([f"2030-01-01 00:{i:02}", *numbers, notes[i % len(notes)]])
    records += below
    lines = []
    for record in records:
        csv.writer(line := io.StringIO(), delimiter=marks[0], quoting=quoting).writerow(record)
        lines.append(line.getvalue().removesuffix("\r\n") + newline)
    with pytest.MonkeyPatch.context() as patch:  # so that small blocks are not all in the sample
        patch.setattr("nnvq_torch.data.text.reader._SAMPLE_LINES", 30)
        table = read("".join(lines).encode(encoding), rows=max(block_rows, 40 * bool(below)))
    np.testing.assert_equal(table.values, expected)
    assert table.names == ["höhe", "b"]
    copy = io.StringIO(table.copy.decode(encoding), newline="")
    assert list(csv.reader(copy, delimiter=marks[0])) == records
    assert table.copy.decode(encoding).startswith("".join(lines[: len(above) + 1]))


@given(
    shape=st.tuples(st.integers(1, 30), st.integers(2, 5)),
    style=st.sampled_from([",.", ";.", ";,", "\t.", "\t,", " .", "|."]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    options=st.sets(st.sampled_from(["header", "title", "blank", "quotes", "bom", "trailing"])),
    seed=st.integers(0, 100),
)
def test_every_dialect_gives_the_same_numbers(read, shape, style, newline, options, seed):
    values = np.random.default_rng(seed).normal(size=shape).round(5)
    names = [f"ch{i}" if "header" in options else str(i) for i in range(shape[1])]
    cells = [[f"{value:.5f}".replace(".", style[1]) for value in row] for row in values]
    quote, end = '"' * ("quotes" in options), style[0] * ("trailing" in options)
    lines = [
        style[0].join(quote + cell + quote for cell in row) + end
        for row in [names] * ("header" in options) + cells
    ]
    if "blank" in options:
        lines.insert(1, "")
    if "title" in options:
        lines[:0] = ["Recording", ""]
    table = read(newline.join(lines).encode("utf-8-sig" if "bom" in options else "utf-8"))
    assert table.values.tolist() == values.tolist() and table.names == names


EXPORTS = {
    "logger": (
        '"TOA5","CR1000","1","2","3","4"\n"TIMESTAMP","RECORD","BattV","AirTC"\n'
        '"TS","RN","Volts","Deg C"\n"","","Min","Avg"\n'
        + rows('"2030-01-01 00:{i:02}",{i},{},{}')
        + '"2030-01-',
        ["BattV", "AirTC"],
    ),
    "motion capture": (
        "Trajectories\n120\n,,Knee,\nFrame,Time (s),X,Y\n,,mm,mm\n" + rows("{i},{t},{},{}"),
        ["X", "Y"],
    ),
    "numbers above the names": (
        "Version,1.23,Rate,120,Take,demo\n\n,ID,1,1\n,,Position,Position\nFrame,utc,X,Y\n"
        + rows("{i},19000000{i:02}.5,{},{}"),
        ["X", "Y"],
    ),
    "oscilloscope": ("X,CH1,Start,Step,\nSequence,Volt,-1e-03,1e-06\n" + rows("{i},{},"), ["CH1"]),
    "settings like rows": (
        "".join(f"Gain {name},{ord(name)}\n" for name in "ABCDEFGHIJKLMNOP")
        + "site,temp\n"
        + rows("s{i},{}"),
        ["temp"],
    ),
    "one column": ('Born,"Jan 1, 1990"\nVersion,2.10\n\nUnit,µV\n\n' + rows("{}"), ["0"]),
    "single quotes": (
        "'Time','I','II'\n'h:mm','mV','mV'\n" + rows("'0:{i:02}',{},{}"),
        ["I", "II"],
    ),
    "comments": ("%Rate = 200 Hz\n" + "# span 1 = 1.0, 20.5\n" * 99 + rows("{} {}"), ["0", "1"]),
    "numpy": ("# a b\n" + rows("{:.18e} {:.18e}"), ["a", "b"]),
    "pandas": (",0,1\n" + rows("{i},{},{}"), ["0", "1"]),
    "numbered channels": ("when,1,2\n" + rows("2030-01-01 00:{i:02},{},{}"), ["1", "2"]),
    "r": ('"x" "y"\n' + rows('"{i}" {} {}'), ["x", "y"]),
    "labels like comments": ("label,a,b\n" + rows("# {i},{},{}"), ["a", "b"]),
    "marks in text": ("a,b,tags\n" + rows("{},{},x;y"), ["a", "b"]),
    "spreadsheet": (
        "Messung;;\nTag;Höhe;Druck\n;m;hPa\n"
        + rows("Nr {i};{:.4f};{:.1e}").replace(".", ",")
        + ";;\nMittelwert;20,1;19,9",
        ["Höhe", "Druck"],
    ),
    "padded": ("n, a, b\n" + rows("{i}, {}, {}") + "60, 2", ["a", "b"]),
    "rare remarks": ("a,b,remark\n" + rows("{},{}").replace("\n", ",odd\n", 3), ["a", "b"]),
    "repeated header": ("a,b\n" + rows("{},{}").replace("\n", "\na,b\n", 2), ["a", "b"]),
    "codes": ("zip,year,a\n" + rows("0{2:.0f},20{1:.0f},{0}"), ["a"]),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports_are_found_and_come_back_byte_for_byte(read, name):
    text, names = EXPORTS[name]
    table = read(text)
    assert table.names == names and table.values[:, 0].tolist() == X[:, 0].tolist()
    assert table.copy == text.encode()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1.5\n-2\n3e-1\n", [[1.5], [-2], [0.3]]),
        ('volts\n"1,5"\n"2,25"\n', [[1.5], [2.25]]),
        ("volts\n1,5\n2,05\n", [[1.5], [2.05]]),
        ('volts\n1.5\n""\n\nERR\n2\n\n', [[1.5], [NAN], [NAN], [NAN], [2]]),
        ("0,1\n0.5,2.5\n", [[0.5, 2.5]]),
        ("0,1\n5,2\n", [[0, 1], [5, 2]]),
        ("# x y\n  1.0   2.0\n 13.0  -4.0\n", [[1, 2], [13, -4]]),
        ("a,b\nmV,mV\n1, 2\n", [[1, 2]]),
        ("a,b\n-,-\n1,2\n", [[1, 2]]),
        ("Rate,360\nx,y,z\n1,2,3\n", [[1, 2, 3]]),
        (
            "a,b\n,\n1,\n,\n3,4\n5\n6,7\n",
            [[NAN] * 2, [1, NAN], [NAN] * 2, [3, 4], [5, NAN], [6, 7]],
        ),
        ("s,a,b\nN,1,2\nS,off,off\nN,3,4\nS,5,6\n", [[1, 2], [NAN] * 2, [3, 4], [5, 6]]),
        ("t,a\n9:00,1\n9:01,off\n9:02,3\n9:03,4\n9:04,5\n", [[1], [NAN], [3], [4], [5]]),
        ("a,b\n1.x,2\n3,4\n5,inf\n", [[NAN, 2], [3, 4], [5, NAN]]),
        ('a,b\n"1,234.5",(2)\n\N{MINUS SIGN}3,4-\n', [[1234.5, -2], [-3, -4]]),
        ("a;b\n1,5;1.200\n2,5;1\xa0300\n", [[1.5, 1200], [2.5, 1300]]),
        ("Temp °C;b\n1,5;2\n".encode("cp1252"), [[1.5, 2]]),
    ],
)
def test_files_as_people_write_them(read, text, expected):
    np.testing.assert_equal(read(text).values, expected)


@pytest.mark.parametrize("encoding", ["cp1251", "cp932", "gbk"])
def test_text_in_any_encoding_keeps_its_bytes_and_a_key_names_it(read, encoding):
    content = ("ЖЩЮя,b,note\n" + rows("{},{},Ёж") * 40).encode(encoding) + b"1.5,2.5,\x81\x8d\n"
    assert read(content).copy == content
    assert read(content, encoding=encoding, columns=["жщюя"]).copy == content


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\n\n", "empty"),
        ("a,b\n", "no rows of numbers"),
        ("a;b\n1,234;5\n2,500;6\n", "decimals or thousands"),
        ("volts\n1,5\n2,25\n", "decimal comma"),
        ("450,550\n" + rows("{},{}"), "line 1 .*data.first_line=2"),
        ("1900000000.00\n20.000000\n" + rows("{:.2f}"), "line 1 .*data.first_line=3"),
        ("18,20,22\n" + rows("{},{},{}"), "line 1 .*data.first_line=2"),
        ('a,note\n1,ok\n2,"open\n3,ok\n4,ok\n', "line 3 opens a quote"),
        ('a,note\n1,ok\n2,"open\n3,ok\n4,5" disk\n', "line 3 opens a quote"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(InputError, match=f"table.csv: .*{message}"):
        read(text)


def test_options_settle_what_is_ambiguous(read):
    assert read("a;b\n1,234;5\n", decimal=",").values.tolist() == [[1.234, 5]]
    assert read("a;b\n1,234;5\n", decimal=".").values.tolist() == [[1234, 5]]
    assert read("volts\n1,5\n2,25\n", decimal=",").values.tolist() == [[1.5], [2.25]]
    assert read("450,550\n" + rows("{},{}"), first_line=2, columns=[550]).names == ["550"]
    table = read("Day,X,Y\nMon,1,2\nTue,3,4\n", columns=["y", 1])
    assert table.values.tolist() == [[2, 1], [4, 3]] and table.names == ["Y", "X"]
    with pytest.raises(InputError, match="'z'; the columns are 'Day', 'X'"):
        read("Day,X\nMon,1\n", columns=["z"])


def test_fill_values_are_gaps_whether_named_or_not(read):
    text = "a,b\n-9999,20.5\n" + rows("{},{}") + "-9999,21.0\n"
    assert np.isnan(read(text).values).sum() == 2 and read(text).copy == text.encode()
    assert np.isnan(read(text, missing=[21]).values[-1]).all()
    assert np.isnan(read("open\n" + "0\n1\n1\n" * 9 + "-99\n0\n").values).sum() == 1


def test_a_slow_signal_is_no_clock_but_a_coarse_clock_is_one(read):
    lines = (
        f"{1_900_000_000 + i // 900},{np.sin(i / 500):.6f},{X[i % 60, 0]}\n" for i in range(3000)
    )
    assert read("".join(lines)).names == ["1", "2"]


def test_later_tables_are_read_like_the_first(read):
    framing = read("t,a,b\n" + rows("{t},{},{}")).framing
    assert read("B,x,A\n1,2,3\n", framing).values.tolist() == [[3, 1]]
    assert read("0,1.5,2\n", framing).values.tolist() == [[1.5, 2]]
    with pytest.raises(InputError, match=r"lacks the column.*'b'"):
        read("t,a,c\n1,2,3\n", framing)


@settings(max_examples=300)
@given(st.text('0123456789.,;-e"# \t\n\rx\0', max_size=40))
def test_any_text_keeps_its_lines_or_gets_a_clear_error(read, text):
    try:
        table = read("1,2\n" * (len(text) % 2) + text)
    except InputError as error:
        assert "table.csv" in str(error)
    else:
        assert len(table.copy.splitlines()) == len(text.encode().splitlines()) + len(text) % 2
        assert not np.isinf(table.values).any()
