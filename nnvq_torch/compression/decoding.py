"""From a compressed file to rows of its content."""

import json
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.compression.coders.base import Coder, Progress, cross_fade
from nnvq_torch.compression.coders.choice import Model, coder_for, matching_model
from nnvq_torch.compression.container import ContainerReader
from nnvq_torch.compression.encoding import MAX_KEPT_BYTES
from nnvq_torch.compression.header import Header, Kind, Tile, is_list_of
from nnvq_torch.data.blocks import resampled, resampling_margin, trimmed
from nnvq_torch.entropy.bits import Cursor
from nnvq_torch.errors import DamagedError, InputError, check_int


class Rows(NamedTuple):
    """Consecutive rows of the output."""

    values: NDArray[Any]  # [rows, coded columns or channels]
    kept: NDArray[np.object_]  # [rows, kept columns] of text

    def numbers(self, header: Header) -> NDArray[Any]:
        """`[rows, width]`, with each column in its place."""
        dtype = np.float64 if header.value_bytes == 8 else np.float32
        if not header.order:
            return self.values.astype(dtype, copy=False)
        numbers = np.empty(
            (len(self.values), header.width), np.float64 if self.kept.size else dtype
        )
        numbers[:, header.order] = self.values
        try:
            numbers[:, header.kept_columns] = self.kept
        except ValueError as error:
            raise InputError(f"it has a column of text, so write it as .csv ({error})") from None
        return numbers


class Content:
    """The rows from `start` to `stop` of each sequence in a compressed file."""

    def __init__(
        self, model: Model | None, reader: ContainerReader, start: int, stop: int | None
    ) -> None:
        self._reader, self.header = reader, reader.header
        header = self.header
        self.model = matching_model(model, header.fingerprint)
        self._coder: Coder = coder_for(self.model, None)
        if header.overlap != self._coder.overlap or (header.overlap and header.sequences > 1):
            raise DamagedError("its blocks are not those of its model")
        self._start = check_int("start", start, 0, header.length)
        stop = header.length if stop is None else check_int("stop", stop, start)
        self._stop = min(stop, header.length)
        axis = max(0, len(header.shape) - 2)
        self.shape = (*header.shape[:axis], self._stop - start, *header.shape[axis + 1 :])

    def rows(self, progress: Progress | None = None) -> Iterator[Rows]:
        """The output, in the order of a C array of `shape`."""
        header = self.header
        if header.kind != Kind.AUDIO:
            for values, kept in self._decoded(self._start, self._stop, progress):
                flat = values.flatten(0, 1).numpy()
                yield Rows(flat, kept.reshape(len(flat), -1))
            return
        # A range starts where both rates have a sample, far enough back for the filter.
        period, margin = resampling_margin(header.coded_rate, header.rate)
        first = max(0, self._start * header.coded_rate // header.rate // period * period - margin)
        last = min(header.rows, -(-self._stop * header.coded_rate // header.rate) + margin)
        blocks = (values[..., 0].T.numpy() for values, _ in self._decoded(first, last, progress))
        skipped = first * header.rate // header.coded_rate
        samples = resampled(blocks, header.coded_rate, header.rate)
        for block in trimmed(samples, self._start - skipped, self._stop - skipped):
            yield Rows(block, np.empty((len(block), 0), object))

    def _decoded(
        self, start: int, stop: int, progress: Progress | None
    ) -> Iterator[tuple[Tensor, NDArray[np.object_]]]:
        """`[sequences, rows, columns]` as the model gives them, and the cells kept beside them."""
        header, done, tail = self.header, 0, None

        def span(tile: Tile) -> slice:
            return slice(max(0, start - tile.first_row), min(tile.rows, stop - tile.first_row))

        for tile, payload in self._reader.blocks(lambda tile: span(tile).start < span(tile).stop):
            cursor, rows = Cursor(payload), span(tile)
            kept = _read_kept(cursor, tile, len(header.kept_columns))[:, rows]
            shape = tile.sequences, tile.rows, len(header.coded_columns)
            values = self._coder.decode(cursor, shape, rows).to("cpu", self.model.like.dtype)
            if tail is not None and tail.numel():
                shared = values[:, : tail.shape[1], 0]
                shared.copy_(cross_fade(tail[..., 0], shared, rows.start, header.overlap))
            if tile.first_row + tile.rows < header.rows:
                own = max(0, header.block_rows - rows.start)
                values, kept, tail = values[:, :own], kept[:, :own], values[:, own:]
            if values.numel():
                yield values, kept
            done += values.shape[:2].numel()
            if progress:
                progress(done / (header.sequences * (stop - start)))


def _read_kept(cursor: Cursor, tile: Tile, columns: int) -> NDArray[np.object_]:
    """`[sequences, rows, columns]` of text."""
    cells: Any = []
    if columns:
        packed = cursor.take(cursor.number("size of text", 1, len(cursor)))
        try:
            cells = json.loads(zlib.decompressobj().decompress(packed, MAX_KEPT_BYTES))
        except (zlib.error, ValueError, RecursionError):
            cells = None
        if not is_list_of(cells, str) or len(cells) != columns * tile.sequences * tile.rows:
            raise DamagedError("the columns that it keeps as text cannot be read")
    return np.array(cells, object).reshape(columns, tile.sequences, tile.rows).transpose(1, 2, 0)
