"""Which of the lines above a table name its columns."""

import re

from nnvq_torch.data.text.numbers import is_number, is_word
from nnvq_torch.data.text.records import Record
from nnvq_torch.data.text.rows import RowPattern, is_comment

_MAX_HEADER_ROWS = 8
_COMMENT_MARK = re.compile(r"^\s*(#+|%|//)\s*(?=\w)")
_IS_UNIT = re.compile(
    r"[(\[].*[)\]]|[°%‰]\S{0,3}|\w{1,4}/\S{1,4}|[munkµμhM]?(V|A|Pa|Hz|W|Wh|N|Ohm|Ω|bar|m|s|g)"
    r"|(?i:deg ?[cf]?|degrees?|rad|rpm|ppm|ppb|psi|dB|sec|lx|lux|volts?|units?|h+:mm.*|y+-mm.*)"
    r"|\d+[sdn]"  # a column's width and type, in RDB files
).fullmatch


def is_header(cells: list[str], pattern: RowPattern) -> bool:
    """Whether the cells could name the columns, or give their units."""
    if not _fits(cells, pattern) and not _fits(_unmarked(cells, pattern), pattern):
        return False
    words = pattern.words(cells)
    if not pattern.is_row(cells):
        return bool(words) or (bool(cells) and is_word(cells[0]))
    return 2 * len(words) > len(pattern.numeric)


def find_names(above: list[Record], pattern: RowPattern, may_be_numbers: bool) -> list[list[str]]:
    """The rows just above the data that could hold names, the likeliest first."""
    candidates: list[list[str]] = []
    adjoins = True
    for record in reversed(above[-_MAX_HEADER_ROWS:]):
        cells = _unmarked([cell.strip().strip("'") for cell in record.cells], pattern)
        if not any(cells):
            if candidates:
                break
            adjoins = False
            continue
        while len(cells) > pattern.width and not cells[-1]:
            cells.pop()
        has_row_names = pattern.width - 1 in pattern.numeric or record.text.startswith('"')
        if 2 < pattern.width == len(cells) + 1 and has_row_names and pattern.is_last_filled:
            cells.insert(0, "")  # R gives its column of row names none
        is_numeric = not any(map(is_word, cells))
        if is_numeric and not (may_be_numbers and pattern.width > 1 and record is above[-1]):
            continue
        is_prose = not adjoins or is_comment(record.text)  # unless it has just the right width
        if _fits(cells, pattern) and (not is_prose or len(cells) == pattern.width):
            candidates.append(cells)
    return sorted(candidates, key=lambda cells: -_likeness(cells, pattern))


def _unmarked(cells: list[str], pattern: RowPattern) -> list[str]:
    """Without the comment mark that NumPy and others put before a header."""
    if len(cells) == pattern.width + 1 and cells[0] == "#" and cells[-1]:
        return cells[1:]
    return [_COMMENT_MARK.sub("", cell) for cell in cells[:1]] + cells[1:]


def _fits(cells: list[str], pattern: RowPattern) -> bool:
    """Whether there is a cell for each column of numbers, and not a title's worth more."""
    needed = pattern.numeric[-1] + (pattern.width < 3)
    return needed <= len(cells) <= 2 * pattern.width and any(cells[1:] or cells)


def _likeness(cells: list[str], pattern: RowPattern) -> float:
    """Names differ from each other, and are neither numbers nor units."""
    own = cells[: pattern.width]
    names = {cell for cell in own if cell and not is_number(cell) and not _IS_UNIT(cell)}
    return len(names) - (0.5 if len(cells) > pattern.width else 0)
