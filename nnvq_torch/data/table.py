"""What the readers of text tables and of Parquet share."""

from abc import abstractmethod
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.data.columns import Sample, choose_columns, listing, settled
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.gaps import find_gaps, outlier_note, outside, usual_bounds
from nnvq_torch.data.source import MAX_COLUMNS, Block, Description, Kind, Source, Tiling
from nnvq_torch.errors import check_int

_BLOCK_CELLS, _MAX_BLOCK_ROWS = 1 << 20, 1 << 17
_MIN_BLOCK_ROWS = 256  # so that the work for each column of a wide table is shared by many rows


class TableSource(Source):
    """A table. With `finds_outliers`, values far outside all the others count as gaps."""

    def __init__(
        self, sample: Sample, framing: Framing, count: int | None, finds_outliers: bool
    ) -> None:
        width = check_int("the number of columns", sample.numbers.shape[1], 1, MAX_COLUMNS)
        choice = choose_columns(sample, framing, count)
        description = Description(Kind.TABLE, (0, width), value_bytes=8, names=choice.names)
        self.description = description.coding(choice.positions)
        self.framing, self.notes = settled(framing, choice), choice.notes
        if kept := self.description.kept_columns:
            labels = listing(self.description.labels(kept))
            self.notes.append(f"with {len(kept)} other column(s) stored as they are: {labels}")
        self._finds_outliers = finds_outliers
        self._bounds = np.full((2, len(choice.positions)), np.nan)

    def blocks(self, tiling: Tiling) -> Iterator[Block]:
        rows = max(_MIN_BLOCK_ROWS, min(_MAX_BLOCK_ROWS, _BLOCK_CELLS // self.description.width))
        length = 0
        for block in self._blocks(min(rows, max(tiling.rows, _MIN_BLOCK_ROWS))):
            length += block.values.shape[1]
            yield block
        self._set_length(length)

    @abstractmethod
    def _blocks(self, rows: int) -> Iterator[Block]:
        """Blocks of about so many rows."""

    def _with_gaps(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        """A block's `[rows, coded columns]`, with NaN for each value that is not to be coded."""
        values = np.where(find_gaps(numbers, self.framing), np.nan, numbers)
        if self._finds_outliers:
            found = usual_bounds(values)
            self._bounds = np.where(np.isnan(found), self._bounds, found)
            far = outside(values, self._bounds)
            if far.any() and not any(note.startswith("with values far") for note in self.notes):
                self.notes.append(outlier_note(values[far][0]))
            values[far] = np.nan
        return np.ascontiguousarray(values)
