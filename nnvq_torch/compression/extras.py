"""What a block stores without loss beside its codes: gaps, kept columns, text and precision."""

import json
import math
from dataclasses import astuple, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from nnvq_torch.compression.cells import MAX_BYTES, read_cells, write_cells
from nnvq_torch.compression.header import Header, inflate
from nnvq_torch.data.precision import MAX_DECIMALS, MAX_DIGITS, Precision
from nnvq_torch.data.source import Block, Cells, Description, Kind, Lines, Tile
from nnvq_torch.data.text.style import to_unicode
from nnvq_torch.entropy.bits import Cursor, number_bytes
from nnvq_torch.entropy.planes import read_integers, read_steps, write_integers, write_steps
from nnvq_torch.errors import DamagedError, InputError, is_list_of

_ZSTD = pa.Codec("zstd", compression_level=9)
_SEPARATE_COLUMNS = 64  # any more kept columns share one method, since choosing it takes time
_MAX_FORMAT_1_BYTES = 1 << 28


class Extras(NamedTuple):
    """The fields of a `Block`, but for its values."""

    is_gap: NDArray[np.bool_] | None = None  # [sequences, rows, coded columns]
    gaps: Cells = None
    kept: Cells = None
    lines: Lines | None = None
    precision: Precision | None = None

    def block(self, values: NDArray[Any], tile: Tile, rows: slice) -> Block:
        """The block of some of the tile's rows, given their decoded values."""
        gaps = kept = None
        if self.precision is not None:
            values = self.precision.apply(values)
        if self.is_gap is not None:
            ranks = np.cumsum(self.is_gap).reshape(self.is_gap.shape) - 1
            values = np.where(self.is_gap[:, rows], np.nan, values)
            gaps = _taken(self.gaps, ranks[:, rows][self.is_gap[:, rows]])
        if self.kept is not None and tile.rows:
            places = np.arange(len(self.kept)).reshape(-1, tile.rows)
            kept = _taken(self.kept, places[:, rows].ravel())
        return Block(values, gaps, kept, self.lines and self.lines.within(rows), self.precision)


def write_extras(block: Block, description: Description) -> bytes:
    """One zero byte if there are none."""
    has_gaps = block.gaps is not None and len(block.gaps) > 0
    parts = [has_gaps, block.precision is not None, block.lines is not None]
    kept_count = len(description.kept_columns)
    if not any(parts) and not kept_count:
        return number_bytes(0)
    content = [number_bytes(*parts)]
    if has_gaps:
        is_gap = np.moveaxis(np.isnan(block.values), -1, 0)
        content += [np.packbits(is_gap.ravel()).tobytes(), _write_run(block.gaps)]
    if block.precision is not None:
        text = json.dumps(
            [part.tolist() for part in astuple(block.precision)], separators=(",", ":")
        )
        content += [number_bytes(len(text)), text.encode()]
    if block.lines is not None:
        lines = block.lines
        content += [number_bytes(lines.unended, len(lines.places)), write_integers(lines.lengths)]
        content += [write_steps(np.array(lines.places, np.int64))]
        content += [write_cells(pa.array(lines.texts, pa.string()))]
    for start, stop in _runs(kept_count, math.prod(block.values.shape[:2])):
        content.append(_write_run(block.kept[start:stop]))
    joined = b"".join(content)
    if len(joined) > MAX_BYTES:
        raise InputError(f"what is not coded takes over {MAX_BYTES} bytes in one block")
    packed = _ZSTD.compress(joined, asbytes=True)
    return number_bytes(len(joined), len(packed)) + packed


def read_extras(cursor: Cursor, header: Header, tile: Tile) -> Extras:
    """Undo `write_extras`."""
    rows, columns = tile.sequences * tile.rows, len(header.coded_columns)
    kept_count = len(header.kept_columns)
    if header.version == 1:
        return Extras(kept=_read_format_1(cursor, kept_count * rows) if kept_count else None)
    size = cursor.number("size of what is not coded", 3 if kept_count else 0, MAX_BYTES)
    if not size:
        return Extras()
    try:
        packed = cursor.take(cursor.number("packed size", 1, len(cursor)))
        content = Cursor(memoryview(_ZSTD.decompress(packed, size)).cast("B"))
    except (OSError, pa.ArrowException) as error:
        raise DamagedError(f"what it stores beside its codes cannot be read: {error}") from None
    has_gaps, has_precision, has_lines = (content.number("flag", 0, 1) for _ in range(3))
    is_gap = gaps = None
    if has_gaps:
        is_gap = np.moveaxis(
            content.flags(columns * rows).reshape(columns, -1, tile.rows or 1), 0, -1
        )
        gaps = _read_run(content, int(is_gap.sum()), header)
    precision = _read_precision(content, columns) if has_precision else None
    lines = _read_lines(content, rows, header.width) if has_lines else None
    runs = [_read_run(content, stop - start, header) for start, stop in _runs(kept_count, rows)]
    content.finish()
    join = pa.concat_arrays if header.kind == Kind.TABLE else np.concatenate
    return Extras(is_gap, gaps, join(runs) if runs else None, lines, precision)


def with_format_1_types(header: Header) -> Header:
    """Format 1 kept columns as text, and gave an array with any in float64."""
    return (
        replace(header, dtype="float64") if header.version == 1 and header.kept_columns else header
    )


def _taken(cells: Cells, places: NDArray[np.int64]) -> Cells:
    return cells if len(places) == len(cells) else cells.take(places)


def _runs(columns: int, rows: int) -> list[tuple[int, int]]:
    """Where each run of kept cells starts and stops."""
    edges = [*range(min(columns, _SEPARATE_COLUMNS + 1)), columns]
    return [(edges[i] * rows, edges[i + 1] * rows) for i in range(len(edges) - 1)]


def _write_run(cells: Cells) -> bytes:
    if isinstance(cells, np.ndarray):  # the bits of evenly spaced floats are evenly spaced too
        return write_steps(cells.view(f"i{cells.itemsize}").astype(np.int64))
    return write_cells(cells)


def _read_run(cursor: Cursor, count: int, header: Header) -> Cells:
    if header.kind == Kind.TABLE:
        return read_cells(cursor, count)
    dtype = header.output_dtype
    return read_steps(cursor, count).astype(f"i{dtype.itemsize}").view(dtype)


def _read_precision(cursor: Cursor, columns: int) -> Precision:
    text = bytes(cursor.take(cursor.number("size of precision", 0, len(cursor))))
    try:
        low, high, decimals, digits = np.array(json.loads(text), np.float64).reshape(4, columns)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise DamagedError("the precision of its columns cannot be read") from None
    is_sound = (low <= high) & (low < np.inf) & (high > -np.inf)
    is_sound &= (
        (decimals >= 0) & (decimals <= MAX_DECIMALS) & (digits >= 0) & (digits <= MAX_DIGITS)
    )
    if not is_sound.all():
        raise DamagedError("the precision of its columns is impossible")
    return Precision(low, high, decimals.astype(np.int64), digits.astype(np.int64))


def _read_lines(cursor: Cursor, rows: int, width: int) -> Lines:
    unended, count = cursor.number("flag", 0, 1), cursor.number("number of lines", 0, len(cursor))
    lengths, places = read_integers(cursor, rows), read_steps(cursor, count)
    texts = read_cells(cursor, count)
    in_order = (np.diff(places, prepend=0, append=rows) >= 0).all()
    if not in_order or texts.null_count or ((lengths < 0) | (lengths > width)).any():
        raise DamagedError("its lines of text do not fit its rows")
    return Lines(lengths, places.tolist(), texts.to_pylist(), bool(unended))


def _read_format_1(cursor: Cursor, count: int) -> Cells:
    packed = cursor.take(cursor.number("size of text", 1, len(cursor)))
    try:
        cells = json.loads(inflate(packed, _MAX_FORMAT_1_BYTES + 1))
        if is_list_of(cells, str) and len(cells) == count:
            return pa.array(list(map(to_unicode, cells)), pa.string())
    except (ValueError, RecursionError):
        pass
    raise DamagedError("the columns that it keeps as text cannot be read")
