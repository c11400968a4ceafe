"""Where the data starts, below any titles, settings, names and units."""

import re
from bisect import bisect_left

import numpy as np

from nnvq_torch.data.columns import Sample, find_clocks
from nnvq_torch.data.gaps import outside, usual_bounds
from nnvq_torch.data.text.names import is_header
from nnvq_torch.data.text.numbers import find_format
from nnvq_torch.data.text.records import Record
from nnvq_torch.data.text.rows import RowPattern
from nnvq_torch.errors import InputError

# Fewer rows than these, with a new header below them, are settings rather than data. In a single
# column, a word may as well be a failed reading.
_MIN_ROWS_ABOVE_HEADER, _MIN_ROWS_ABOVE_WORD = 12, 3
_MAX_DOUBTFUL_ROWS = 4
_DIGITS = re.compile(r"\d+")


def find_start(records: list[Record], pattern: RowPattern) -> int:
    """The first row of data. A preamble may hold numbers too, but then a header follows it."""
    sure = [index for index, record in enumerate(records) if pattern.is_sure_row(record.cells)]
    if not sure:
        raise InputError("it holds no rows of numbers")
    first, seen = 0, set()
    for index, record in enumerate(records[: sure[len(sure) // 2]]):
        text, cells, below = record.text.strip(), record.cells, bisect_left(sure, index)
        if below > first and text not in seen and _is_new_header(cells, pattern):
            labels = [_DIGITS.sub("", records[i].cells[0]) for i in sure[first:]]
            if _are_settings(labels[: below - first], labels[below - first :], pattern):
                first = below
        seen.add(text)
    full = (index for index in sure[first:] if len(records[index].cells) == pattern.width)
    return _with_leading_gaps(records, next(full, sure[first]), pattern)


def numbers_the_columns(records: list[Record], pattern: RowPattern) -> bool:
    """Whether the first record is a header such as 0,1,2, which pandas and many recorders write."""
    first = [cell.strip() for cell in records[0].cells]
    columns = [i for i in pattern.numeric if i < len(first) and first[i]]
    cells = [first[i] for i in columns]
    if not any(cells == [str(base + i) for i in range(len(cells))] for base in (0, 1)):
        return False
    below = [record.cells for record in records[1:] if len(record.cells) == pattern.width]
    any_whole = any(all(row[i].strip().lstrip("-").isdigit() for i in columns) for row in below)
    has_unnamed_index = bool(first) and not first[0] and pattern.starts_with_clock
    return has_unnamed_index or (len(cells) > 1 and bool(below) and not any_whole)


def refuse_doubtful_start(rows: list[Record], sample: Sample) -> None:
    """Numbers with no header above them may be the header, or a start time, themselves."""
    rest = sample.numbers[_MAX_DOUBTFUL_ROWS:]
    bounds = usual_bounds(rest)
    even, one_way = find_clocks(rest)
    columns = np.flatnonzero(~np.isnan(bounds[0]) & ~even & (one_way < 1) & ~sample.is_text)
    if not len(columns):
        return
    rest, bounds = rest[:, columns], bounds[:, columns]
    cells = [[row.cells[i].strip() if i < len(row.cells) else "" for i in columns] for row in rows]
    later = zip(*cells[_MAX_DOUBTFUL_ROWS:], strict=True)
    formats = [find_format([cell for cell in column if cell]) for column in later]

    def is_unlike(row: int) -> bool:
        values = sample.numbers[row, columns]
        if np.isnan(values).any():
            return False
        is_far = outside(values, bounds) & ~(rest == values).any(0)  # a fill value recurs
        own = [find_format([cell]) for cell in cells[row]]
        is_printed_otherwise = all(
            usual.endswith("f") and form != usual for form, usual in zip(own, formats, strict=True)
        )
        # Such as the depths 10,20,30 above temperatures with decimals.
        is_axis = len(own) > 2 and set(own) == {".0f"} and (np.diff(values) > 0).all()
        is_axis = is_axis and (rest % 1).any(1).all()
        return bool(
            2 * is_far.sum() >= len(columns) or (is_printed_otherwise and values.any()) or is_axis
        )

    if is_unlike(0):
        likely = next((row for row in range(1, _MAX_DOUBTFUL_ROWS) if not is_unlike(row)), 1)
        raise InputError(
            f"line {rows[0].line} ({rows[0].text.strip()[:40]!r}) is unlike all the other rows, so "
            "it may be a header or a start time: say where the data starts, as with "
            f"data.first_line={rows[likely].line}, or data.first_line={rows[0].line} if it is data"
        )


def _is_new_header(cells: list[str], pattern: RowPattern) -> bool:
    """A row of failed readings repeats one word, or has its time stamp."""
    if pattern.is_plain(cells) or pattern.is_sure_row(cells):
        return False
    words = pattern.words(cells)
    return is_header(cells, pattern) and (len(words) < 2 or len(set(words)) > 1)


def _are_settings(labels_above: list[str], labels_below: list[str], pattern: RowPattern) -> bool:
    """Whether the rows above a header, with these first cells, belong to the preamble."""
    if 0 not in pattern.numeric and not pattern.stamps:
        return set(labels_above).isdisjoint(labels_below)
    enough = _MIN_ROWS_ABOVE_WORD if pattern.width == 1 else _MIN_ROWS_ABOVE_HEADER
    return len(labels_above) < enough


def _with_leading_gaps(records: list[Record], start: int, pattern: RowPattern) -> int:
    """Rows with gaps, or with a flaw, are data too if they stand between a header and data."""
    first = start
    while first and _may_lead(records[first - 1].cells, pattern):
        first -= 1
    if first and is_header(records[first - 1].cells, pattern):
        if first < start and _is_dashes(records[first].cells):  # no units, or a rule
            first += 1
        return first if any(record.cells for record in records[first:start]) else start
    while start > first and _has_only_gaps(records[start - 1].cells, pattern):
        start -= 1
    return start


def _may_lead(cells: list[str], pattern: RowPattern) -> bool:
    has_values = pattern.has_number(cells) or not pattern.words(cells)
    return has_values and pattern.is_row(cells) and not is_header(cells, pattern)


def _is_dashes(cells: list[str]) -> bool:
    return set("".join(cells)) - set(" :") == {"-"}


def _has_only_gaps(cells: list[str], pattern: RowPattern) -> bool:
    return len(cells) == pattern.width and any(cells) and not pattern.words(cells)
