"""Splitting text into records and cells. Here is all that knows of quotes."""

import csv
import io
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from nnvq_torch.errors import InputError

MAX_RECORD_CHARACTERS = 1 << 24
_QUOTED_OR_BLANKS = re.compile(r'("[^"]*")|[ \t]+')

csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_RECORD_CHARACTERS))


class Record(NamedTuple):
    """One line, or several if a quoted cell runs through them."""

    line: int  # counted from 1
    text: str  # with its line end
    cells: list[str]


def split_lines(text: str) -> list[str]:
    """The lines with their ends, which unlike those of `str.splitlines` are only CR and LF."""
    return io.StringIO(text, newline="").readlines()


def split_cells(text: str, separator: str) -> list[str]:
    """The cells of one record."""
    text = _single_spaced(text) if separator == " " else text
    return next(csv.reader(split_lines(text) if '"' in text else [text], delimiter=separator), [])


def split_records(lines: list[str], separator: str) -> list[Record]:
    """The records of the start of a file. A quote that closes badly, or never, joins no lines."""
    records, first = [], 0
    while first < len(lines):
        count = _lines_in_record(lines, first, separator) if '"' in lines[first] else 1
        text = "".join(lines[first : first + count])
        records.append(Record(first + 1, text, split_cells(text, separator)))
        first += count
    return records


def _lines_in_record(lines: list[str], first: int, separator: str) -> int:
    rest = (lines[i] for i in range(first, len(lines)))
    reader = csv.reader(rest, delimiter=separator, strict=True)
    try:
        next(reader)
    except csv.Error:
        return 1
    return reader.line_num


@dataclass
class Chunk:
    """Whole lines of a file, parsed by pyarrow as records of `width` cells."""

    text: str
    separator: str
    width: int
    first_line: int

    def __post_init__(self) -> None:
        uneven: dict[int, str] = {}

        def set_aside(row: Any) -> str:
            uneven[row.number - 1] = row.text
            return "skip"

        text = _single_spaced(self.text) if self.separator == " " else self.text
        # One more record, which is blank unless an open quote swallows it.
        ending = "\r\n" if self.text.endswith(("\n", "\r")) else "\r\n\r\n"
        content, names = (text + ending).encode(), list(map(str, range(self.width)))
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(
                column_names=names, use_threads=False, block_size=len(content) + 1
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self.separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), check_utf8=False
            ),
        )
        self.count = len(table) + len(uneven) - 1  # of the records that are whole
        self.even_cells = pa.concat_arrays([a for column in table.columns for a in column.chunks])
        # A column at a time, and each ends with the last record, if that has `width` cells.
        self.column_length = len(table)
        self.is_even = np.ones(self.count + 1, bool)
        self.is_even[list(uneven)] = False
        self._starts = np.arange(self.count + 1)
        if '"' in self.text and self.count != len(self._lines):
            self._find_starts(uneven)
        self.is_even = self.is_even[: self.count]

    @property
    def line_count(self) -> int:
        """The lines of the records that are whole."""
        return int(self._starts[-1])

    @property
    def rest(self) -> str:
        """The last record, if it ends inside a quoted cell."""
        return "".join(self._lines[self.line_count :]) if '"' in self.text else ""

    def record(self, index: int) -> Record:
        """One record as it stands in the file."""
        start, stop = self._starts[index : index + 2]
        text = "".join(self._lines[start:stop])
        return Record(self.first_line + int(start), text, split_cells(text, self.separator))

    @cached_property
    def _lines(self) -> list[str]:
        return split_lines(self.text)

    def _find_starts(self, uneven: dict[int, str]) -> None:
        breaks = np.zeros(self.count + 1, np.int64)
        for ending, weight in (("\n", 1), ("\r", 1), ("\r\n", -1)):
            counts = pc.count_substring(self.even_cells, ending).to_numpy()
            breaks[self.is_even] += weight * counts.reshape(self.width, -1).sum(0)
        for index, text in uneven.items():
            breaks[index] = len(split_lines(text)) - 1
        self._starts[1:] += np.cumsum(breaks[:-1])
        for start in self._starts[np.flatnonzero(breaks[:-1])].tolist():
            if _lines_in_record(self._lines, start, self.separator) == 1:
                raise unclosed_quote(self.first_line + start)


def unclosed_quote(line: int) -> InputError:
    """The error for a quote that would swallow the rows below it."""
    return InputError(f"line {line} opens a quote that no cell closes: remove it, or close it")


def _single_spaced(text: str) -> str:
    """Cells that any blanks separate, with one space between them."""
    if '"' in text:
        text = _QUOTED_OR_BLANKS.sub(lambda match: match[1] or " ", text)
    else:
        text = text.replace("\t", " ")
        while "  " in text:
            text = text.replace("    ", " ").replace("  ", " ")
    for end in "\r\n":
        text = text.replace(f" {end}", end).replace(f"{end} ", end)
    return text.strip(" ")
