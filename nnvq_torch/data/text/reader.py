"""Reading a table from a text file, a block at a time. No line is ever dropped."""

import io
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nnvq_torch.data.columns import SAMPLE_CELLS, Sample
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.source import Block, Lines
from nnvq_torch.data.table import TableSource
from nnvq_torch.data.text.layout import find_layout
from nnvq_torch.data.text.numbers import NO_VALUE
from nnvq_torch.data.text.records import MAX_RECORD_CHARACTERS, Chunk, split_lines, unclosed_quote
from nnvq_torch.data.text.rows import COMMENT, is_comment
from nnvq_torch.data.text.style import to_unicode
from nnvq_torch.errors import InputError

Ints = NDArray[np.int64]

# Any other encoding that extends ASCII comes back byte for byte too; only its names look wrong.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_ENCODING_BYTES = 1 << 16
_WITHOUT_DIGITS = str.maketrans("", "", "0123456789")
_BYTE_ORDER_MARK = "\ufeff"
# The layout is found in the first lines with numbers, after a preamble of any likely size.
_SAMPLE_LINES, _SAMPLE_CHARACTERS, _MIN_SAMPLE_LINES = 400, 1 << 15, 16
_MAX_PREAMBLE_LINES = 20_000
_MAX_CHUNK_CHARACTERS = 1 << 27
_MAX_SAMPLE_ROWS = 1 << 14
_MAX_FOOTER_LINES, _MAX_TOTAL_ROWS = 1000, 8


class TextTable(TableSource):
    """An open CSV file, or the like. `count` is how many columns a model wants, if known."""

    def __init__(
        self, file: BinaryIO, framing: Framing, count: int | None, finds_outliers: bool
    ) -> None:
        encoding = framing.encoding or _find_encoding(file)
        self._size = os.fstat(file.fileno()).st_size
        self._file = io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
        start = self._read_sample((framing.first_line or 1) - 1)
        if start.count("\0") > len(start) // 4:
            raise InputError("it is not text, or its encoding must be named in data.encoding")
        mark = _BYTE_ORDER_MARK if start.startswith(_BYTE_ORDER_MARK) else ""
        lines = split_lines(start.removeprefix(mark))
        self._layout = layout = find_layout(lines, framing)
        self._unparsed = "".join(lines[layout.first_line - 1 :])
        self._line_size = len(self._unparsed) / (len(lines) - layout.first_line + 1)
        is_chosen = framing.columns or framing.positions
        sample = layout.sample if is_chosen else self._longer(layout.sample)
        super().__init__(sample, framing, count, finds_outliers)
        style = replace(layout.style, encoding=encoding, above=mark + layout.style.above)
        self.description = replace(self.description, style=style)
        numeric = sorted({*layout.pattern.numeric, *self.description.coded_columns})
        self._pattern = replace(layout.pattern, numeric=numeric)

    def _read(self, characters: int) -> str:
        """At least so many characters, up to the end of a line."""
        try:
            text, end = self._file.read(characters), self._file.readline(MAX_RECORD_CHARACTERS)
        except UnicodeError as error:
            raise InputError(f"it is damaged, or not {self._file.encoding} text: {error}") from None
        if len(end) == MAX_RECORD_CHARACTERS:
            raise InputError(f"it has a line of over {MAX_RECORD_CHARACTERS:,} characters")
        return to_unicode(text + end)

    def _read_sample(self, skipped: int) -> str:
        """Lines until most of them are rich in digits, as rows are and a preamble is not."""
        lines: list[str] = []
        rich = size = 0
        while len(lines) < skipped + _MAX_PREAMBLE_LINES and (line := self._read(0)):
            lines.append(line)
            digits = len(line) - len(line.translate(_WITHOUT_DIGITS))
            if len(lines) > skipped and 8 * digits > len(line) and not is_comment(line):
                rich, size = rich + 1, size + len(line)
            is_ample = rich >= _SAMPLE_LINES or size >= _SAMPLE_CHARACTERS
            if is_ample and rich >= _MIN_SAMPLE_LINES and 2 * rich > len(lines) - skipped:
                break
        return "".join(lines)

    def _longer(self, sample: Sample) -> Sample:
        """With enough rows to tell measurements from clocks."""
        layout, width = self._layout, len(sample.is_text)
        rows = min(SAMPLE_CELLS // width, _MAX_SAMPLE_ROWS)
        more = self._read(max(0, int(rows * self._line_size) - len(self._unparsed)))
        self._unparsed += more
        columns = np.flatnonzero(~sample.is_text).tolist()
        if not more or not columns:
            return sample
        chunk = Chunk(
            self._unparsed, layout.style.separator, layout.pattern.width, layout.first_line
        )
        numbers = np.full((width, chunk.count), np.nan)
        found = layout.marks.numbers(_Cells(chunk, width).columns(columns))
        numbers[columns] = found.reshape(len(columns), -1)
        # Blank lines and text are left out, and the last few may be totals.
        numbers = numbers.T[~np.isnan(numbers).all(0)][:-_MAX_TOTAL_ROWS]
        return sample._replace(numbers=numbers) if len(numbers) > len(sample.numbers) else sample

    def _blocks(self, rows: int) -> Iterator[Block]:
        size = min(int(rows * self._line_size), _MAX_CHUNK_CHARACTERS)
        style, line = self._layout.style, self._layout.first_line
        text = self._unparsed + self._read(max(0, size - len(self._unparsed)))
        while text:
            ahead = self._read(size // 8)
            if len(ahead) < size // 8:  # a short end joins this block, which keeps a footer whole
                text, ahead = text + ahead, ""
            chunk = Chunk(text, style.separator, self._pattern.width, line)
            line += chunk.line_count
            # A recorder that loses power may stop inside a quoted cell of the last line.
            is_cut = chunk.count > 0 and len(split_lines(chunk.rest)) == 1
            if len(chunk.rest) > (MAX_RECORD_CHARACTERS if ahead or is_cut else 0):
                raise unclosed_quote(line)
            if chunk.count:
                yield self._block(chunk, is_last=not ahead)
            text = ahead and chunk.rest + ahead + self._read(size - size // 8)

    def _block(self, chunk: Chunk, is_last: bool) -> Block:
        description, width = self.description, self.description.width
        coded, kept = description.coded_columns, description.kept_columns
        cells = _Cells(chunk, width)
        numbers = self._layout.marks.numbers(cells.columns(coded)).reshape(len(coded), -1).T
        is_row, is_text = self._sort_records(chunk, cells, numbers, is_last)
        rows, texts = np.flatnonzero(is_row), np.flatnonzero(is_text)
        if len(texts):
            numbers[texts] = np.nan
            numbers = numbers[rows]
            cells.clear(texts)
        values = self._with_gaps(numbers)
        gap_rows, gap_columns = np.nonzero(np.isnan(values))
        gaps = cells.at(rows[gap_rows], np.array(coded)[gap_columns])
        self._note_words(gaps.filter(np.isnan(numbers[gap_rows, gap_columns])))
        places = np.searchsorted(rows, texts).tolist()
        verbatim = [chunk.record(index).text for index in texts.tolist()]
        unended = not chunk.text.endswith(("\n", "\r")) and not is_text[-1] and not chunk.rest
        if is_last and chunk.rest:
            places, verbatim = [*places, len(rows)], [*verbatim, chunk.rest]
        lines = Lines(cells.lengths[rows], places, verbatim, unended)
        share_done = min(1.0, self._file.buffer.tell() / self._size) if not is_last else 1.0
        return Block(values[None], gaps, cells.columns(kept, rows), lines, share_done=share_done)

    def _sort_records(
        self, chunk: Chunk, cells: "_Cells", numbers: NDArray[np.float64], is_last: bool
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Which records are rows, and which are stored as text. An overlong row is both."""
        is_row = np.ones(chunk.count, bool)
        is_text = cells.lengths > self.description.width
        for index in np.flatnonzero(self._doubtful(chunk, cells, numbers)).tolist():
            found = chunk.record(index).cells
            is_row[index] = self._pattern.is_row(found)
            is_text[index] |= not is_row[index] or not found
        for index in range(chunk.count)[: -_MAX_FOOTER_LINES - 1 : -1] if is_last else ():
            found = chunk.record(index).cells if is_row[index] else []
            is_cut = len(found) < self._pattern.width and not self._layout.is_ragged
            if not is_cut and not self._pattern.is_footer(found):
                break
            is_row[index], is_text[index] = False, True
        if (is_row & is_text & (cells.lengths > self.description.width)).any():
            self._note("with rows of too many cells, which are stored as they are, and not coded")
        return is_row, is_text

    def _doubtful(
        self, chunk: Chunk, cells: "_Cells", numbers: NDArray[np.float64]
    ) -> NDArray[np.bool_]:
        """The records that are not plainly rows; only these are looked at one by one."""
        gaps, coded = np.isnan(numbers), self.description.coded_columns
        doubtful = gaps.all(1) | ~chunk.is_even
        if 0 in self._pattern.numeric or self._pattern.starts_with_clock:
            rows = np.flatnonzero(gaps[:, coded.index(0)]) if 0 in coded else np.arange(chunk.count)
            first = cells.columns([0], rows)
            labelled = np.flatnonzero(_matches(first, rf"^{COMMENT}|^\D*$"))
            doubtful[rows[labelled]] |= ~_matches(first.take(labelled), f"^{NO_VALUE}$")
        return doubtful

    def _note_words(self, cells: pa.Array) -> None:
        words = cells.filter(~_matches(cells, f"^{NO_VALUE}$"))
        if len(words) and not any(note.startswith("with text") for note in self.notes):
            example = words[0].as_py()[:40]
            self.notes.append(f"with text among numbers, such as {example!r}, kept as it is")


class _Cells:
    """A chunk's cells as a grid of `width` columns, in which short records end in empty cells."""

    def __init__(self, chunk: Chunk, width: int) -> None:
        self._chunk = chunk
        uneven = np.flatnonzero(~chunk.is_even)
        records = [chunk.record(index).cells for index in uneven.tolist()]
        self.lengths = np.full(chunk.count, chunk.width)
        self.lengths[uneven] = [len(cells) for cells in records]
        extra = pa.array([cell for cells in records for cell in cells] + [""], pa.string())
        self._is_regular = not records and width == chunk.width
        self._pool = pa.concat_arrays([chunk.even_cells, extra])
        # Cell (record, column) is at starts[record] + column * steps[record] in the pool.
        self._starts = np.cumsum(chunk.is_even) - 1
        ends = len(chunk.even_cells) + np.cumsum(self.lengths[uneven])
        self._starts[uneven] = ends - self.lengths[uneven]
        self._steps = np.where(chunk.is_even, chunk.column_length, 1)

    def clear(self, records: Ints) -> None:
        """Leave these records with no cells."""
        self.lengths[records], self._is_regular = 0, False

    def at(self, records: Ints, columns: Ints) -> pa.Array:
        """The cells at these places, which are broadcast together."""
        places = self._starts[records] + columns * self._steps[records]
        empty = len(self._pool) - 1
        return self._pool.take(np.where(columns < self.lengths[records], places, empty).ravel())

    def columns(self, columns: list[int], records: Ints | None = None) -> pa.Array:
        """The cells of some columns, a column at a time."""
        count, step = self._chunk.count, self._chunk.column_length
        if self._is_regular and columns and (records is None or len(records) == count):
            return pa.concat_arrays([self._pool.slice(column * step, count) for column in columns])
        records = np.arange(count) if records is None else records
        return self.at(records, np.array(columns, np.int64)[:, None])


def _matches(cells: pa.Array, pattern: str) -> NDArray[np.bool_]:
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def _find_encoding(file: BinaryIO) -> str:
    start = file.read(_ENCODING_BYTES)
    file.seek(0)
    if len(start) == _ENCODING_BYTES:  # half a character would not be UTF-8
        start = start[: max(len(start.rstrip(bytes(range(128, 256)))) // 4 * 4, 4)]
    matches = charset_normalizer.from_bytes(start, threshold=100, cp_isolation=_ENCODINGS)
    possible = {name for match in matches for name in match.could_be_from_charset}
    # The library's own ranking is by language, of which a table of numbers has too little.
    return min(possible, key=_ENCODINGS.index, default="latin_1")
