"""CSV and TSV files of numbers."""

import array
import collections
import contextlib
import csv
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.data.framing import Framing
from nnvq_torch.errors import InputError, about

SUFFIXES = frozenset({".csv", ".tsv"})
NAMED_SUFFIXES = SUFFIXES | {".txt", ".dat"}  # in a folder, these others are usually notes
_SAMPLE_LINES = 200
_CLOCK_NAME = re.compile(
    r"(^$|time|date|epoch|unnamed|^(t|ts|id|idx|index|n|no|frame|sample|row)\b)"
)
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")

Row = tuple[int, list[str]]  # a line number and its cells


class Table:
    """An open table: the numbers below any title and header.

    `positions` are the columns to code, in the model's order. A cell there that is not a number is
    an error.
    """

    def __init__(self, file: TextIO, framing: Framing) -> None:
        self._file, self._framing = file, framing
        rows = _rows(file, framing.decimal == ",")
        sample = list(itertools.islice(rows, _SAMPLE_LINES))
        self.width = _usual_width(sample)
        first, self.names = _find_header(sample, self.width)
        if self.names and len(self.names) > self.width:
            if framing.header is None and framing.columns is None:
                raise InputError(
                    f"the header has {len(self.names)} names, but the rows have {self.width} values"
                )
            self.width = len(self.names)  # the last columns, such as remarks, are mostly empty
        self._by_name = _positions_by_name(framing.header, self.names)
        wanted = framing.columns or range(self.width)
        self.positions = self._by_name or column_positions(wanted, self.names, self.width)
        cells = [row[i] for _, row in sample[first:] for i in self.positions if i < len(row)]
        self._comma = (framing.decimal or _decimal_mark(cells)) == ","
        self._rows = itertools.chain(sample[first:], rows)

    @property
    def share_read(self) -> float:
        """How much of the file has been read."""
        return self._file.buffer.tell() / os.fstat(self._file.fileno()).st_size

    def changes(self) -> list[str]:
        """What a user should know of how the columns were matched."""
        known, found = self._framing.header, self.names and [self.names[i] for i in self.positions]
        same = not known or not found or _folded(known) == _folded(found)
        return [] if same else ["with other column names read by position"]

    def blocks(
        self, rows: int, kept: Sequence[int] = ()
    ) -> Iterator[tuple[NDArray[np.float64], list[str]]]:
        """`[rows, positions]` numbers, and the cells of the columns `kept`, a column at a time."""
        vouched_for = self._framing.columns is not None or self._by_name is not None
        while True:
            values, cells = self._read(rows, kept)
            if not len(values):
                return
            if not vouched_for:
                _refuse_clock(values, self.names, self._labels())
            vouched_for = True
            yield values, cells

    def _read(self, rows: int, kept: Sequence[int]) -> tuple[NDArray[np.float64], list[str]]:
        positions, width, comma, needed = (
            self.positions,
            self.width,
            self._comma,
            max(self.positions),
        )
        numbers, texts = array.array("d"), []
        for line, row in itertools.islice(self._rows, rows):
            if not needed < len(row) <= width:
                raise InputError(f"line {line} has {len(row)} values, but other lines have {width}")
            chosen = [row[i] for i in positions]
            try:
                numbers.extend([_to_number(cell, comma) for cell in chosen])
            except ValueError:
                raise _bad_cell(line, chosen, self._labels(), comma) from None
            if kept:
                texts.append([row[i] if i < len(row) else "" for i in kept])
        cells = [cell for column in zip(*texts, strict=True) for cell in column]
        if comma:
            cells = [cell.replace(",", ".") if _converts(cell, comma) else cell for cell in cells]
        return np.frombuffer(numbers).reshape(-1, len(positions)), cells

    def _labels(self) -> list[str]:
        return [
            repr(self.names[i]) if self.names and self.names[i] else str(i) for i in self.positions
        ]


@contextlib.contextmanager
def open_table(path: Path, framing: Framing) -> Iterator[Table]:
    """The table in `path`. Errors in the block name the file."""
    with about(path), path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
        try:
            yield Table(file, framing)
        except csv.Error as error:
            raise InputError(str(error)) from None


def column_positions(
    wanted: Sequence[int | str], header: list[str] | None, width: int
) -> list[int]:
    """Where the columns `wanted`, given by position or by name in any letter case, are."""
    names = _folded(header or [])
    positions = []
    for column in wanted:
        if isinstance(column, int) and 0 <= column < width:
            positions.append(column)
        elif isinstance(column, str) and names.count(column.casefold()) == 1:
            positions.append(names.index(column.casefold()))
        elif not header and len(wanted) == width:  # the file holds only the wanted ones
            return list(range(width))
        else:
            there = f"are {', '.join(header)}" if header else f"are numbered 0 to {width - 1}"
            raise InputError(f"no single column is {column!r}; the columns {there}")
    if len(set(positions)) < len(positions):
        raise InputError(f"columns must each be given once, got {list(wanted)}")
    return positions


def _positions_by_name(known: list[str] | None, names: list[str] | None) -> list[int] | None:
    """Where the columns that a model knows are, if each has one place."""
    places = {name: place for place, name in enumerate(_folded(names or []))}
    counts, wanted = collections.Counter(_folded(names or [])), _folded(known or [])
    if wanted and len(set(wanted)) == len(wanted) and all(counts[name] == 1 for name in wanted):
        return [places[name] for name in wanted]
    return None


def _folded(names: list[str]) -> list[str]:
    return [name.casefold() for name in names]


def _rows(file: TextIO, decimal_comma: bool) -> Iterator[Row]:
    """The rows that are neither blank nor comments."""
    sample = list(itertools.islice(filter(_has_content, file), _SAMPLE_LINES))
    if any("\0" in line for line in sample):
        raise InputError("this is not UTF-8 text; save it as CSV UTF-8")
    delimiter = _delimiter([line.strip(" \r\n") for line in sample[len(sample) // 2 :][-20:]])
    if decimal_comma and delimiter == "," and not any('"' in line for line in sample):
        delimiter = " "
    file.seek(0)
    lines = (line if _has_content(line) else "" for line in file)
    lines = (line.expandtabs() if delimiter == " " else line for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield reader.line_num, cells


def _has_content(line: str) -> bool:
    return bool(line.strip(' \t\r\n,;"\x1a')) and not line.lstrip().startswith(("# ", "##"))


def _delimiter(lines: list[str]) -> str:
    # The comma is offered after the others, because it may be a decimal mark.
    for candidates in (";\t|", ",", " "):
        with contextlib.suppress(csv.Error):
            return csv.Sniffer().sniff("\n".join(lines), candidates).delimiter
    return next((mark for mark in ";\t|," if any(mark in line for line in lines)), " ")


def _usual_width(sample: list[Row]) -> int:
    widths = collections.Counter(len(cells) for _, cells in sample if any(map(is_number, cells)))
    if not widths:
        raise InputError("it holds no rows of numbers" if sample else "it is empty")
    return max(widths, key=lambda width: (widths[width], width))


def _find_header(sample: list[Row], width: int) -> tuple[int, list[str] | None]:
    """How many rows come before the data, and the column names among them."""
    rows = [cells for _, cells in sample]
    counting = [str(i) for i in range(width)]  # what pandas calls columns that have no names
    whole_numbers = all(cell.isdigit() for cells in rows[1:] for cell in cells)
    first, header = 0, None
    for cells in rows:
        numbered = width > 1 and cells in (counting, ["", *counting[:-1]]) and not whole_numbers
        if len(cells) >= width and (numbered or not any(map(is_number, cells))):
            header = header or cells  # a second row of names holds units
        elif is_number(cells[0]) or len(cells) >= width:
            break
        first += 1
    if first == len(rows):
        raise InputError("it holds no rows of numbers")
    if first and not header and width == 2 and len(rows[first - 1]) == 1 and whole_numbers:
        raise InputError(
            f"line {sample[first][0]} may be two numbers or one with a decimal comma; "
            "name both columns, or set data.decimal=','"
        )
    return first, header


def _decimal_mark(cells: list[str]) -> str:
    commas = [cell for cell in cells if "," in cell and is_number(cell)]
    if commas and all(map(_MAYBE_THOUSANDS.fullmatch, commas)):
        raise InputError(
            f"the comma in {commas[0]!r} may mark decimals or thousands; "
            "set data.decimal=',' or save the file without thousands separators"
        )
    return "," if commas else "."


def _to_number(cell: str, comma: bool) -> float:
    if comma and "." in cell:
        raise ValueError
    value = float((cell.replace(",", ".") if comma else cell).replace("\N{MINUS SIGN}", "-"))
    if value - value:  # NaN or infinity
        raise ValueError
    return value


def _converts(cell: str, comma: bool) -> bool:
    with contextlib.suppress(ValueError):
        _to_number(cell, comma)
        return True
    return False


def is_number(cell: str) -> bool:
    """Whether the cell is a number with either decimal mark."""
    try:
        float(cell.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        return False
    return True


def _bad_cell(line: int, cells: list[str], labels: list[str], comma: bool) -> InputError:
    bad = next(i for i, cell in enumerate(cells) if not _converts(cell, comma))
    cell, label = cells[bad], labels[bad]
    if cell.lower().lstrip("+-") in ("", "nan", "inf", "infinity"):
        cause = f"is {'NaN' if 'nan' in cell.lower() else cell or 'empty'}; values must be finite"
    elif is_number(cell):
        cause = f"holds {cell!r}, but the file's decimal mark is {',' if comma else '.'!r}"
    else:
        cause = f"holds {cell[:40]!r}, not a number; list the columns to use in data.columns"
    return InputError(f"line {line}, column {label} {cause}")


def _refuse_clock(values: NDArray[np.float64], header: list[str] | None, labels: list[str]) -> None:
    """A time stamp or row number would take the quantizer's bits, and inflate its SNR."""
    if len(values) < 8 or values.shape[1] == 1:
        return
    for position, column in enumerate(values.T):
        steps = np.diff(column)
        named = header is not None and _CLOCK_NAME.search(header[position].casefold())
        even = position == 0 and steps.min() > 0.5 * steps.max() > 0
        if even or (named and steps.min() >= 0 < steps.max()):
            raise InputError(
                f"column {labels[position]} looks like a time stamp or row number; "
                "list the columns to use in data.columns, with or without it"
            )
