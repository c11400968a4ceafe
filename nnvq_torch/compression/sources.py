"""Tensors and files as blocks for a model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from nnvq_torch.compression.header import Header, Kind
from nnvq_torch.data import audio, mel
from nnvq_torch.data.arrays import open_npy
from nnvq_torch.data.blocks import regrouped
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.sequences import check_values
from nnvq_torch.data.text import reader as table
from nnvq_torch.errors import InputError

_FEATURE_FRAMES = 1 << 13  # made at once


class Block(NamedTuple):
    """What the model codes of one tile, and what is kept beside it."""

    values: NDArray[Any]  # [sequences, rows, coded columns]
    kept: list[str]  # the other columns' cells, a column at a time
    share_done: float  # of the input, after this block


@dataclass
class Source:
    """`header` holds the true length only after `blocks`, given the tiling, has ended."""

    header: Header
    blocks: Callable[[Header], Iterator[Block]]
    notes: list[str] = field(default_factory=list)

    def set_length(self, length: int) -> None:
        """Record the rows or samples of an input whose length was not known."""
        self.header = replace(self.header, shape=(length, self.header.width))


def array_source(reopen: Callable[[], NDArray[Any]], name: str, framing: Framing | None) -> Source:
    """`[T]` or `[..., T, columns]`. A map is made anew for each block, so its pages are let go."""
    array = reopen()
    check_values(array[:0], name)
    header = Header(
        Kind.ARRAY, array.shape, 8 if array.dtype.kind == "f" and array.itemsize > 4 else 4
    )
    if framing is not None and framing.columns is not None:
        header = _with_columns(header, table.column_positions(framing.columns, None, header.width))
        header = replace(header, value_bytes=8) if header.kept_columns else header
    leading = array.shape[:-2] or (1,)

    def blocks(tiling: Header) -> Iterator[Block]:
        first = 0
        for index, tile in enumerate(tiling.tiles()):
            whole = reopen().reshape(*leading, header.length, header.width)
            rows = slice(tile.first_row, tile.first_row + tile.rows)
            places: Any = np.unravel_index(first + np.arange(tile.sequences), leading)
            values = whole[..., rows, :][places] if array.ndim > 2 else whole[:, rows]
            kept = values[..., header.kept_columns].transpose(2, 0, 1).astype(np.float64)
            values = values[..., header.order] if header.order else values
            check_values(values, name, first=tile.first_row if tile.sequences == 1 else first)
            first += tile.sequences if rows.stop == header.length else 0
            yield Block(
                values, list(map(repr, kept.ravel().tolist())), (index + 1) / tiling.block_count
            )

    return Source(header, blocks)


@contextmanager
def open_source(path: Path, framing: Framing, mono: bool) -> Iterator[Source]:
    """The file as a model with this framing reads it. With `mono`, it must be audio."""
    suffix = path.suffix.lower()
    if path.stat().st_size == 0:
        raise InputError(f"{path} is empty")
    if suffix == ".npy":
        yield array_source(lambda: open_npy(path), str(path), framing)
    elif suffix in table.NAMED_SUFFIXES:
        with table.open_table(path, framing) as rows:
            yield _table_source(rows, path)
    else:
        with audio.open_audio(path) as recording:
            rate = framing.sample_rate or recording.rate
            if framing.features == "log_mel":
                yield _feature_source(recording, rate, framing.bands)
            else:
                yield _audio_source(recording, rate, mono)


def _with_columns(header: Header, positions: list[int]) -> Header:
    return header if positions == list(range(header.width)) else replace(header, order=positions)


def _table_source(rows: table.Table, path: Path) -> Source:
    header = _with_columns(Header(Kind.TABLE, (0, rows.width), names=rows.names), rows.positions)

    def blocks(tiling: Header) -> Iterator[Block]:
        length = 0
        for values, kept in rows.blocks(tiling.block_rows, header.kept_columns):
            check_values(values, str(path), first=length)
            length += len(values)
            yield Block(values[None], kept, rows.share_read)
        source.set_length(length)

    source = Source(header, blocks, rows.changes())
    return source


def _audio_source(recording: audio.Recording, rate: int, mono: bool) -> Source:
    shape = 0, 1 if mono else recording.channels
    header = Header(Kind.AUDIO, shape, recording.sample_bytes, recording.rate, rate)

    def blocks(tiling: Header) -> Iterator[Block]:
        for block in regrouped(recording.blocks(rate, mono), tiling.block_rows, tiling.overlap):
            yield Block(block.T[..., None], [], recording.share_read)
        source.set_length(recording.samples_read)

    source = Source(header, blocks, recording.changes(rate, mono))
    return source


def _feature_source(recording: audio.Recording, rate: int, bands: int) -> Source:
    window, hop = mel.window_and_hop(rate)

    def blocks(tiling: Header) -> Iterator[Block]:
        spans = regrouped(recording.blocks(rate, True), _FEATURE_FRAMES * hop, window - hop)
        frames = (mel.log_mel(torch.from_numpy(span[:, 0]), rate, bands).numpy() for span in spans)
        length = 0
        for block in regrouped(frames, tiling.block_rows):
            length += len(block)
            yield Block(block[None], [], recording.share_read)
        source.set_length(length)

    note = "stored as log-mel features, which cannot be turned back into audio"
    source = Source(
        Header(Kind.FEATURES, (0, bands)), blocks, [*recording.changes(rate, True), note]
    )
    return source
