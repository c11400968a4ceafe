"""What every reader gives and every writer takes: a description, and blocks of rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.text.style import TextStyle

MAX_COLUMNS = 1 << 16

# A flat run of values that are not coded: a pyarrow array of text for a table, else a NumPy array.
# None stands for an empty one.
Cells = Any


class Kind(IntEnum):
    """What a file holds, which says what its shape means."""

    ARRAY = 0  # [T] or [..., T, columns]
    TABLE = 1  # [T, columns]
    AUDIO = 2  # [T, channels]; each channel is a sequence
    FEATURES = 3  # [T, bands], made from audio that they cannot give back


@dataclass(frozen=True)
class Description:
    """All that is needed, beside its blocks, to write a file again."""

    kind: Kind
    shape: tuple[int, ...]
    value_bytes: int = 4  # of an array's floats or of audio samples
    rate: int = 0  # of audio
    coded_rate: int = 0  # as the model sees it
    names: list[str] | None = None  # of all columns
    order: list[int] | None = None  # the coded columns, unless they are all, in their own order
    dtype: str | None = None  # of an array with kept columns, which no float may be able to hold
    style: TextStyle | None = None  # of a table in a text file
    suffix: str | None = None  # of a file that `attachment` or `array_name` belongs to
    array_name: str | None = None
    attachment: bytes = b""  # Parquet's schema, or an archive's other arrays

    @property
    def length(self) -> int:
        """The rows or samples of each sequence."""
        return self.shape[max(0, len(self.shape) - 2)]

    @property
    def width(self) -> int:
        """The columns or channels."""
        return self.shape[-1] if len(self.shape) > 1 else 1

    @property
    def sequences(self) -> int:
        """How many sequences a model codes."""
        return self.width if self.kind == Kind.AUDIO else math.prod(self.shape[:-2])

    @property
    def coded_columns(self) -> list[int]:
        """The columns that a model codes, in its order."""
        return [0] if self.kind == Kind.AUDIO else self.order or list(range(self.width))

    @property
    def kept_columns(self) -> list[int]:
        """The columns that are stored without loss."""
        return sorted(set(range(self.width)) - set(self.order)) if self.order else []

    @property
    def output_dtype(self) -> np.dtype[Any]:
        """Of the content as an array."""
        return np.dtype(self.dtype or (np.float64 if self.value_bytes == 8 else np.float32))

    def labels(self, columns: list[int]) -> list[str]:
        """What to call these columns: their names, or else their positions."""
        return [(self.names and self.names[column]) or str(column) for column in columns]

    def coding(self, columns: list[int]) -> Self:
        """The same, with these columns coded and the others kept."""
        return replace(self, order=None if columns == list(range(self.width)) else columns)


class Tile(NamedTuple):
    """The part of the content in one block."""

    sequences: int
    first_row: int
    rows: int


class Tiling(NamedTuple):
    """The size of a full block."""

    sequences: int
    rows: int
    overlap: int = 0  # rows that a block shares with the next

    def first_rows(self, length: int) -> range:
        """Where the blocks of a sequence start."""
        return range(0, length and max(1, length - self.overlap), self.rows)

    def tiles(self, sequences: int, length: int) -> Iterator[Tile]:
        """What each block holds, in order: they run through the rows first."""
        for first in range(0, sequences if length else 0, self.sequences):
            count = min(self.sequences, sequences - first)
            for row in self.first_rows(length):
                yield Tile(count, row, min(self.rows + self.overlap, length - row))


@dataclass(frozen=True)
class Lines:
    """What a block of a text file holds beside the cells of its rows."""

    lengths: NDArray[np.int64]  # [rows], how many cells each has; 0 for one that is in `texts`
    places: list[int] = field(default_factory=list)  # of each text: the row that it comes before
    texts: list[str] = field(default_factory=list)  # comments, footers and the like, with line ends
    unended: bool = False  # the last row has no line end

    def within(self, rows: slice) -> "Lines":
        """Those of some rows. Text after the last row goes with it."""
        ends = rows.stop == len(self.lengths)
        chosen = [i for i, at in enumerate(self.places) if rows.start <= at < rows.stop + ends]
        places = [self.places[i] - rows.start for i in chosen]
        texts = [self.texts[i] for i in chosen]
        return Lines(self.lengths[rows], places, texts, self.unended and ends)


@dataclass(frozen=True)
class Block:
    """Consecutive rows of one or more sequences."""

    values: NDArray[Any]  # [sequences, rows, coded columns], with NaN in the gaps
    gaps: Cells = None  # what stands in each gap, in the order of `values`
    kept: Cells = None  # [kept columns, sequences, rows]
    lines: Lines | None = None
    precision: Precision | None = None  # to which decoded values have been rounded
    share_done: float = 1.0  # of the input, after this block


class Source(ABC):
    """An open file, or an array in memory."""

    description: Description  # its length is right only once `blocks` has ended
    framing: Framing  # the one that it was opened with, and what it settled
    notes: list[str]  # what a user should know, each to follow "1 file(s)"

    @abstractmethod
    def blocks(self, tiling: Tiling) -> Iterator[Block]:
        """The content. A table's blocks may have any number of rows."""

    def widen(self) -> None:  # noqa: B027
        """Describe an output that can hold every value exactly, if the usual one cannot."""

    def narrow_columns(self) -> dict[int, np.dtype[Any]]:
        """The coded columns, by their place among those, that the file holds in smaller floats."""
        return {}

    def _set_length(self, length: int) -> None:
        self.description = replace(self.description, shape=(length, self.description.width))

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
