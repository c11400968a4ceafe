"""Telling a table's rows of data from its other lines."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

import numpy as np

from nnvq_torch.data.columns import find_clocks
from nnvq_torch.data.text.numbers import Marks, is_number, is_word

COMMENT = r"\s*(#|%|//|!|;)"
is_comment = re.compile(COMMENT).match
_HAS_DATE_OR_TIME = re.compile(
    r"\d[-/.]\d\d?[-/.]\d|\d:\d\d|\d[ -][^\W\d]{3,}[ -]\d|[^\W\d]{3,} \d+,? \d{4}"
).search
_IS_SUMMARY = re.compile(
    r"(?i)\W*(grand |sub)?(totals?|sum|summe|gesamt|mean|average|avg|mittelwert|median|count"
    r"|min(imum)?|max(imum)?|std|st\.? ?dev|standard deviation|sd)\b"
).match
_ARE_PLAIN = re.compile(r"(?: *-?\d+(?:[.,]\d+)?(?:[eE][-+]?\d+)?\n)+").fullmatch
_LETTERS, _DIGITS = re.compile(r"[^\W\d]+"), re.compile(r"\d+")


@dataclass(frozen=True)
class RowPattern:
    """What the rows in the bulk of a table have in common."""

    width: int  # the usual number of cells
    numeric: list[int]  # the columns that hold numbers
    stamps: frozenset[str]  # the forms of the first column's dates or times, if it holds such
    starts_with_clock: bool
    is_last_filled: bool  # or else the rows end in a separator, or in rare remarks

    @classmethod
    def of(cls, rows: list[list[str]]) -> Self:
        """From rows of one width, most of which are data."""
        columns = list(zip(*rows, strict=True))
        numeric = [
            position
            for position, cells in enumerate(columns)
            if sum(map(is_number, cells)) >= max(1, sum(map(is_word, cells)))
        ]
        stamps = [_form(cell) for cell in columns[0] if _HAS_DATE_OR_TIME(cell)]
        is_stamped = 0 not in numeric and 2 * len(stamps) > len(rows)
        forms = [form for form, count in Counter(stamps).items() if 20 * count > len(stamps)]
        first = np.array([Marks().number(cell.replace(",", ".")) for cell in columns[0]])
        ticks = 0 in numeric and find_clocks(first[~np.isnan(first), None])[1][0] >= 0.9
        return cls(
            len(columns),
            numeric,
            frozenset(forms if is_stamped else []),
            starts_with_clock=is_stamped or bool(ticks),
            is_last_filled=all(columns[-1][len(rows) // 2 :]),
        )

    def is_plain(self, cells: list[str]) -> bool:
        """A quick test that most rows pass, and that makes all the slower ones needless."""
        if len(cells) != self.width or not _ARE_PLAIN(
            "\n".join([cells[i] for i in self.numeric]) + "\n"
        ):
            return False
        return cells[0][:1].isdigit() or 0 in self.numeric

    def has_number(self, cells: list[str]) -> bool:
        """Whether a number stands where one belongs."""
        return any(is_number(cells[i]) for i in self.numeric if i < len(cells))

    def words(self, cells: list[str]) -> list[str]:
        """The cells that are text where a number belongs."""
        return [cells[i] for i in self.numeric if i < len(cells) and is_word(cells[i])]

    def is_row(self, cells: list[str]) -> bool:
        """Whether these cells, found among rows of data, are one too, perhaps with gaps."""
        if not any(map(str.strip, cells)):
            return max(1, len(cells)) >= self.width  # bare separators are a dropout
        first = cells[0]
        if self.stamps and _form(first) in self.stamps:
            return True
        is_labelled = is_word(first) and (self.starts_with_clock or 0 in self.numeric)
        is_full = len(cells) == self.width
        if is_comment(first) and is_word(first) and (is_labelled or not is_full):
            return False
        if is_labelled and self.starts_with_clock and not _DIGITS.search(first):
            return False
        if not is_full:
            return self.has_number(cells) and not (is_labelled and len(cells) < self.width)
        words = self.words(cells)
        # After a label, one word for every value is a failed reading rather than names.
        is_failure = len(words) > 1 and len(set(words)) == 1 and 0 not in self.numeric
        return (
            self.width == 1 or self.has_number(cells) or not words or (is_failure and bool(first))
        )

    def is_sure_row(self, cells: list[str]) -> bool:
        """Whether they are data wherever they stand: at the top, text would make them a header."""
        if self.is_plain(cells):
            return True
        is_stamped = bool(cells) and _form(cells[0]) in self.stamps
        has_values = self.has_number(cells) and not self.words(cells)
        return self.is_row(cells) and (has_values or (is_stamped and len(cells) == self.width))

    def is_footer(self, cells: list[str]) -> bool:
        """Whether they are text below the table, given that no row of data follows."""
        if not self.is_row(cells) or not any(map(str.strip, cells)):
            return True
        is_sum = bool(_IS_SUMMARY(cells[0]))
        return is_sum or (self.width == 1 and is_word(cells[0]))


def _form(cell: str) -> str:
    """Such as 0-0-0 0:0 for a date and time."""
    return _DIGITS.sub("0", _LETTERS.sub("a", cell.strip()))
