"""Which columns of a table a model codes: the measurements, but not labels, clocks or counters."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.data.framing import Framing
from nnvq_torch.errors import InputError

_CLOCK_NAME = re.compile(
    r"^$|time|date|epoch|stamp|unnamed|^(t|ts|utc|gmt|idx|index|n|no|nr|frame|sample|row|seq)\b"
)
_LABEL_NAME = re.compile(r"(year|month|day|doy|hour|minute|second|sub ?frame|(.*[ _])?id)")
SAMPLE_CELLS = 1 << 17  # a smooth signal may only rise, like a clock, in its first few rows
_MIN_STEPS = 7  # fewer may rise by chance
_MIN_SHARE_OF_NUMBERS = 0.25  # a sparser column costs little as it is
_EXACT_INTEGERS = 2.0**53
_UNIX_TIME = 1e9
_NAMES_SHOWN = 20


class Sample(NamedTuple):
    """The first rows of a table."""

    name_rows: list[list[str]]  # each row above the data that could hold names, the likeliest first
    numbers: NDArray[np.float64]  # [rows, width], with NaN for anything else
    is_text: NDArray[np.bool_]  # [width]


class Choice(NamedTuple):
    """The columns to code, in the model's order."""

    positions: list[int]
    names: list[str] | None  # of all columns
    notes: list[str]


def choose_columns(sample: Sample, framing: Framing, count: int | None) -> Choice:
    """The columns that `framing` knows or lists, or else the measurements: `count`, if possible."""
    width = sample.numbers.shape[1]
    names = sample.name_rows[0] if sample.name_rows else None
    listed = [column for column in framing.columns or [] if isinstance(column, str)]
    for row in sample.name_rows:
        if framing.header and (places := _places(framing.header, row)):
            return Choice(places, row, [])
        if listed and _places(listed, row):
            names = row
            break
    notes = ["with other column names read by position"] if framing.header and names else []
    if framing.header and names and not listed:
        _refuse_partial_match(framing.header, names)
    if framing.columns:
        positions = column_positions(framing.columns, names, width)
    elif framing.positions and all(i < width and not sample.is_text[i] for i in framing.positions):
        positions = framing.positions
    elif framing.positions and len(framing.positions) == width:
        positions = list(range(width))
    else:
        positions = _measurements(sample, names, count)
    if names and _folded([names[i] for i in positions]) == _folded(framing.header or []):
        notes = []  # the names are the same, but some occur twice
    return Choice(positions, names, notes)


def settled(framing: Framing, choice: Choice) -> Framing:
    """`framing`, with what later tables need to be read like this one."""
    names = choice.names and [choice.names[i] for i in choice.positions]
    positions = framing.positions or choice.positions
    return replace(framing, header=framing.header or names, positions=positions)


def column_positions(wanted: Sequence[int | str], names: list[str] | None, width: int) -> list[int]:
    """Where the columns `wanted`, given by position or by name in any letter case, are."""
    places = _unique_places(names or [])
    positions = []
    for column in wanted:
        if isinstance(column, int) and 0 <= column < width:
            positions.append(column)
        elif (name := _folded([str(column)])[0]) in places:
            positions.append(places[name])
        elif not names and len(wanted) == width:  # the file holds only the wanted ones
            return list(range(width))
        else:
            there = f"are {listing(names)}" if names else f"are numbered 0 to {width - 1}"
            raise InputError(f"no single column is {column!r}; the columns {there}")
    if len(set(positions)) < len(positions):
        raise InputError(f"columns must each be given once, got {list(wanted)}")
    return positions


def listing(names: list[str]) -> str:
    """Names for a message, quoted so that none can steer a terminal."""
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")


def find_clocks(numbers: NDArray[np.float64]) -> tuple[NDArray[np.bool_], NDArray[np.float64]]:
    """For `[rows, width]`: which columns tick evenly, and the share of changes that go one way."""
    steps = np.nan_to_num(np.diff(numbers, axis=0))
    rises, falls = (steps > 0).sum(0), (steps < 0).sum(0)
    changes = rises + falls
    if len(steps) < _MIN_STEPS:
        return np.zeros(len(changes), bool), np.zeros(len(changes))
    usual = np.median(steps, 0)
    # A clock may jitter, skip or start again now and then.
    even = (np.abs(steps - usual) < 0.25 * np.abs(usual)).mean(0) >= 0.9
    return even, np.where(changes >= _MIN_STEPS, np.maximum(rises, falls), 0) / changes.clip(1)


def _measurements(sample: Sample, names: list[str] | None, count: int | None) -> list[int]:
    numbers = sample.numbers
    filled = np.isfinite(numbers).sum(0)
    numeric = ~sample.is_text & (filled > 0)
    if not numeric.any():
        raise InputError("it holds no column of numbers")
    even, one_way = find_clocks(numbers)
    folded = _folded(names) if names else ["?"] * len(numeric)
    labels = np.array([bool(_LABEL_NAME.fullmatch(name)) for name in folded])
    labels &= ~(np.nan_to_num(numbers, posinf=0, neginf=0) % 1).any(0)
    named = np.array([bool(_CLOCK_NAME.search(name)) for name in folded])
    # A coarse clock may tick only a few times in the sample, or not at all.
    least, never_falls = np.fmin.reduce(np.abs(numbers)), ~(np.diff(numbers, axis=0) < 0).any(0)
    is_coarse = (named | (least >= _UNIX_TIME)) & never_falls & (len(numbers) > 2)
    clocks = even | labels | is_coarse | (named & (one_way >= 0.8))
    doubtful = (one_way == 1) | (least >= _EXACT_INTEGERS)
    doubtful |= filled < _MIN_SHARE_OF_NUMBERS * filled[numeric].max()
    likeliest_first = [numeric & ~clocks & ~doubtful, numeric & ~clocks]
    fitting = [choice for choice in likeliest_first if choice.sum() == count]
    chosen = next(choice for choice in [*fitting, *likeliest_first, numeric] if choice.any())
    return np.flatnonzero(chosen).tolist()


def _refuse_partial_match(known: list[str], names: list[str]) -> None:
    """Reading such a table by position would give some columns another's scale."""
    there = set(_folded(names))
    absent = [name for name, key in zip(known, _folded(known), strict=True) if key not in there]
    if 0 < len(absent) < len(known):
        raise InputError(
            f"it lacks the column(s) {listing(absent)}; its own are {listing(names)}. "
            "List the columns to code, in order, in data.columns"
        )


def _places(wanted: list[str], names: list[str]) -> list[int] | None:
    """Where each wanted name is, if each has one place."""
    places, keys = _unique_places(names), _folded(wanted)
    found = len(set(keys)) == len(keys) and all(key in places for key in keys)
    return [places[key] for key in keys] if found else None


def _unique_places(names: list[str]) -> dict[str, int]:
    keys = _folded(names)
    counts = Counter(keys)
    return {key: place for place, key in enumerate(keys) if counts[key] == 1}


def _folded(names: list[str]) -> list[str]:
    return [unicodedata.normalize("NFKC", name).strip(" '").casefold() for name in names]
