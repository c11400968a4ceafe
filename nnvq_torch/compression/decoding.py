"""From the blocks of a compressed file to those of its content."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.compression.coders.base import Coder, Progress, cross_fade
from nnvq_torch.compression.encoding import has_extras
from nnvq_torch.compression.extras import Extras, read_extras, with_format_1_types
from nnvq_torch.compression.header import Header
from nnvq_torch.data.blocks import resampled, resampling_margin, trimmed
from nnvq_torch.data.source import Block, Kind, Tile
from nnvq_torch.entropy.bits import Cursor
from nnvq_torch.errors import DamagedError, check_int

# Gives the checked payload of each block that is wanted.
Payloads = Callable[[Callable[[Tile], bool]], Iterator[tuple[Tile, bytes]]]


class Content:
    """The rows from `start` to `stop` of each sequence in a compressed file."""

    def __init__(
        self,
        coder: Coder,
        header: Header,
        payloads: Payloads,
        start: int = 0,
        stop: int | None = None,
    ) -> None:
        self.header, self._coder, self._payloads = with_format_1_types(header), coder, payloads
        is_plain = header.sequences == 1 and not header.order and header.kind != Kind.TABLE
        if header.overlap != coder.overlap or (coder.is_perceptual and not is_plain):
            raise DamagedError("its blocks are not those of its model")
        self._start = check_int("start", start, 0, header.length)
        stop = header.length if stop is None else check_int("stop", stop, start)
        self._stop = min(stop, header.length)
        axis = max(0, len(header.shape) - 2)
        self.shape = (*header.shape[:axis], self._stop - start, *header.shape[axis + 1 :])

    def blocks(self, progress: Progress | None = None) -> Iterator[Block]:
        """The output, in the order of a C array of `shape`. Audio's channels are columns."""
        header = self.header
        if header.kind != Kind.AUDIO:
            yield from self._decoded(self._start, self._stop, progress)
            return
        # A range starts where both rates have a sample, far enough back for the filter.
        period, margin = resampling_margin(header.coded_rate, header.rate)
        first = max(0, self._start * header.coded_rate // header.rate // period * period - margin)
        last = min(header.rows, ceil_div(self._stop * header.coded_rate, header.rate) + margin)
        coded = (block.values[..., 0].T for block in self._decoded(first, last, progress))
        skipped = first * header.rate // header.coded_rate
        samples = resampled(coded, header.coded_rate, header.rate)
        for part in trimmed(samples, self._start - skipped, self._stop - skipped):
            yield Block(part[None])

    def _decoded(self, start: int, stop: int, progress: Progress | None) -> Iterator[Block]:
        """Blocks of the rows that the model coded."""
        header, done, tail = self.header, 0, None

        def span(tile: Tile) -> slice:
            return slice(max(0, start - tile.first_row), min(tile.rows, stop - tile.first_row))

        def is_wanted(tile: Tile) -> bool:
            rows = span(tile)
            return rows.start < rows.stop or rows.start == rows.stop == tile.rows == 0

        for tile, payload in self._payloads(is_wanted):
            cursor, rows = Cursor(payload), span(tile)
            extras = (
                read_extras(cursor, header, tile) if has_extras(self._coder, header) else Extras()
            )
            values = self._values(cursor, tile, rows)
            if tail is not None and tail.numel():
                shared = values[:, : tail.shape[1], 0]
                shared.copy_(cross_fade(tail[..., 0], shared, rows.start, header.overlap))
            if header.overlap and tile.first_row + tile.rows < header.rows:
                own = max(0, header.block_rows - rows.start)
                values, tail = values[:, :own], values[:, own:]
            yield extras.block(values.numpy(), tile, rows)
            done += values.shape[:2].numel()
            if progress:
                progress(done / max(1, header.sequences * (stop - start)))

    def _values(self, cursor: Cursor, tile: Tile, rows: slice) -> Tensor:
        shape = tile.sequences, tile.rows, len(self.header.coded_columns)
        if not tile.rows:
            return torch.empty(shape, device="cpu")
        return self._coder.decode(cursor, shape, rows).cpu()
