"""Finding the table in the first lines of a file: its separator, its columns and its style."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from nnvq_torch.data.columns import Sample
from nnvq_torch.data.framing import SEPARATORS, Framing
from nnvq_torch.data.text.names import find_names
from nnvq_torch.data.text.numbers import Marks, find_format, find_marks, is_number, is_word
from nnvq_torch.data.text.records import Record, split_cells, split_records
from nnvq_torch.data.text.rows import RowPattern, is_comment
from nnvq_torch.data.text.start import find_start, numbers_the_columns, refuse_doubtful_start
from nnvq_torch.data.text.style import TextStyle
from nnvq_torch.errors import InputError

_PROBE_ROWS, _PROBE_CELLS, _MIN_PROBE_ROWS = 32, 1 << 9, 4
_BLANKS_HANDICAP = 0.75  # they split whatever tabs split, and a preamble's sentences too
_UNSPLIT_NUMBERS = re.compile(r"[-+\d.eE,]*[\d.][;\t|, ]+[-+]?\d[-+\d.eE,;\t| ]*").fullmatch
_HAS_LEADING_ZERO = re.compile(r"\s*0\d+\s*").fullmatch


class Layout(NamedTuple):
    """How to read a file."""

    style: TextStyle
    marks: Marks
    pattern: RowPattern
    first_line: int  # of the data, counted from 1
    is_ragged: bool  # rows often leave out their last cells
    sample: Sample


def find_layout(lines: list[str], framing: Framing) -> Layout:
    """From the first lines of a file, and what `framing` settles."""
    if not any(map(str.strip, lines)):
        raise InputError("it is empty")
    skipped = (framing.first_line or 1) - 1
    separator = framing.separator or _find_separator(lines[skipped:], framing.decimal)
    records = split_records(lines, separator)
    pattern = _find_pattern([r.cells for r in records if r.line > skipped], len(lines))
    if framing.first_line:
        start, is_named = sum(record.line <= skipped for record in records), True
    else:
        start = find_start(records, pattern)
        if is_named := numbers_the_columns(records[start : start + _PROBE_ROWS], pattern):
            start += 1
    name_rows = find_names(records[:start], pattern, may_be_numbers=is_named)
    rows = [record for record in records[start:] if _is_data(record.cells, pattern)]
    if not rows:
        raise InputError("it holds no rows of numbers")
    is_open = separator == "," and not (framing.decimal or framing.separator or name_rows)
    if is_open and _has_decimal_commas(rows, records[:start]):
        return find_layout(lines, Framing(first_line=framing.first_line, decimal=","))
    probe = _probe([row for row in rows if len(row.cells) == pattern.width] or rows)
    marks = find_marks((cell for row in probe + rows for cell in row.cells), framing.decimal)
    sample = _sample(rows, name_rows, pattern, marks)
    if not name_rows and not is_named:
        refuse_doubtful_start(rows, sample)
    above = "".join(record.text for record in records[:start])
    # Only a whole number shows whether a column writes 5 or 5.0.
    with_whole_numbers = set((sample.numbers == sample.numbers.round()).argmax(0)[:_PROBE_ROWS])
    probe += [rows[i] for i in with_whole_numbers if len(rows[i].cells) == pattern.width]
    style = _find_style(probe, separator, marks, above, sample.numbers.shape[1])
    is_ragged = sum(len(row.cells) != pattern.width for row in rows) > 1 + len(rows) // 50
    return Layout(style, marks, pattern, records[start].line, is_ragged, sample)


def _is_data(cells: list[str], pattern: RowPattern) -> bool:
    return pattern.is_plain(cells) or not pattern.is_footer(cells)


def _spread(count: int, width: int) -> list[int]:
    """A few of `count` places, from first to last: fewer if the rows are wide."""
    wanted = max(_MIN_PROBE_ROWS, min(_PROBE_ROWS, _PROBE_CELLS // max(1, width)))
    return sorted(set(np.linspace(0, count - 1, min(count, wanted)).astype(int).tolist()))


def _probe(rows: list[Record]) -> list[Record]:
    return [rows[i] for i in _spread(len(rows), len(rows[-1].cells))]


def _find_separator(lines: list[str], decimal: str | None) -> str:
    """The one that leaves the most numbers standing alone. A single column gets an unused one."""
    lines = [line for line in lines if line.strip(' \r\n\t,;"')]
    lines = [line for line in lines if not is_comment(line)] or lines
    probe = [lines[i] for i in _spread(len(lines), max(map(len, lines), default=0) // 8)]
    has_quotes = any('"' in line for line in probe)
    scores = {
        separator: _separator_score(probe, separator)
        for separator in SEPARATORS
        if separator != decimal or has_quotes
    }
    best = max(scores, key=scores.__getitem__)  # the first of equals
    return best if scores[best] > 0 else ";" if decimal == "," else ","


def _separator_score(lines: list[str], separator: str) -> float:
    """The numbers in rows of one width, less the cells in which several still hang together."""
    if not any(separator in line or (separator == " " and "\t" in line) for line in lines):
        return 0
    rows = [split_cells(line, separator) for line in lines]
    width = _usual_width(rows)
    if width < 2:
        return 0
    cells = [cell for row in rows if len(row) == width for cell in row]
    numbers = sum(map(is_number, cells))
    others = [cell for cell in cells if not is_number(cell)]
    unsplit = sum(bool(_UNSPLIT_NUMBERS(cell)) for cell in others)
    if separator == " ":  # blanks also stand inside the dates and notes of other tables
        unsplit += width * sum(any(mark in cell for mark in ",;|") for cell in others)
        return _BLANKS_HANDICAP * (numbers - unsplit)
    return max(numbers - unsplit, 0.5)


def _usual_width(rows: list[list[str]]) -> int:
    """That of the rows with most of the numbers; 0 if there are no numbers."""
    numbers: Counter[int] = Counter()
    for cells in rows:
        numbers[len(cells)] += sum(map(is_number, cells))
    return max(+numbers, key=lambda width: (numbers[width], width), default=0)


def _find_pattern(rows: list[list[str]], line_count: int) -> RowPattern:
    rows = [cells for cells in rows if any(map(is_number, cells))]
    rows = [cells for cells in rows if not is_comment(cells[0])] or rows
    if not rows:
        raise InputError(f"it holds no rows of numbers, up to line {line_count:,}")
    widest = max(map(len, rows))
    width = _usual_width([rows[i] for i in _spread(len(rows), widest)])
    even = [cells for cells in rows if len(cells) == width]
    pattern = RowPattern.of([even[i] for i in _spread(len(even), width)])
    if not pattern.numeric:
        raise InputError("it holds no column of numbers")
    return pattern


def _has_decimal_commas(rows: list[Record], above: list[Record]) -> bool:
    """Whether what look like two whole numbers in each row are one."""
    if any(len(row.cells) > 2 or not row.cells[-1].lstrip("-").isdigit() for row in rows):
        return False
    if not all(row.cells[0].lstrip("-").isdigit() for row in rows):
        return False
    pairs = [row for row in rows if len(row.cells) == 2]
    if not pairs or any(row.cells[1].startswith("-") for row in pairs):
        return False
    if any(_HAS_LEADING_ZERO(row.cells[1]) for row in pairs):
        return True
    if above and len(above[-1].cells) == 1:
        raise InputError(
            f"line {pairs[0].line} may be two numbers or one with a decimal comma: "
            "set data.decimal=. for two, or data.decimal=, for one"
        )
    return False


def _sample(
    rows: list[Record], name_rows: list[list[str]], pattern: RowPattern, marks: Marks
) -> Sample:
    """A row may be longer than usual if the header, or many other rows, are too."""
    lengths = sorted(len(row.cells) for row in rows)
    named = max(map(len, name_rows), default=0)
    width = max(pattern.width, lengths[-1 - len(rows) // 10], min(named, lengths[-1]))
    cells = [cell for row in rows for cell in (row.cells + [""] * width)[:width]]
    numbers = marks.numbers(pa.array(cells, pa.string())).reshape(-1, width)
    is_text = np.zeros(width, bool)
    for row in _probe(rows):  # such as a postal code, 01234
        is_text[: len(row.cells)] |= [bool(_HAS_LEADING_ZERO(cell)) for cell in row.cells[:width]]
    for i in set(range(width)) - set(pattern.numeric):
        is_text[i] |= sum(map(is_word, cells[i::width])) > np.isfinite(numbers[:, i]).sum()
    padded = [(row + [""] * width)[:width] for row in name_rows]
    return Sample(padded, numbers, is_text)


def _find_style(
    probe: list[Record], separator: str, marks: Marks, above: str, width: int
) -> TextStyle:
    endings = Counter(row.text[len(row.text.rstrip("\r\n")) :] for row in probe)
    newline = max(("\n", "\r\n", "\r"), key=endings.__getitem__)
    columns = [[row.cells[i] for row in probe if i < len(row.cells)] for i in range(width)]
    thousands = "." if marks.decimal == "," else ","
    formats = [
        find_format([cell.strip().replace(thousands, "") for cell in cells if is_number(cell)])
        for cells in columns
    ]
    later = [cell for cells in columns[1:] for cell in cells if cell]
    padded = bool(later) and all(cell.startswith(" ") for cell in later)
    in_quotes = [set(re.findall(r'"((?:[^"]|"")*)"', row.text)) for row in probe]
    quoted = [
        position
        for position, cells in enumerate(columns)
        if len(cells) == len(probe)
        and all(c.replace('"', '""') in found for c, found in zip(cells, in_quotes, strict=True))
    ]
    return TextStyle("utf-8", separator, marks.decimal, newline, above, padded, quoted, formats)
