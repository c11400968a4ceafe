"""Arrays, in memory or in `.npy` files, which are read in place and may be larger than memory."""

import functools
import tokenize
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.data.columns import column_positions
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.gaps import find_gaps, outlier_note, outside, usual_bounds
from nnvq_torch.data.sequences import check_real
from nnvq_torch.data.source import Block, Description, Kind, Source, Tiling
from nnvq_torch.data.text.numbers import Marks, is_word
from nnvq_torch.errors import InputError
from nnvq_torch.files import FileVersion

Reopen = Callable[[], NDArray[Any]]

NPY_ERRORS = (ValueError, EOFError, SyntaxError, OverflowError, tokenize.TokenError)
_SAMPLE_VALUES = 1 << 15
_EXACT_INTEGERS = 2.0**53


class ArraySource(Source):
    """`[T]` or `[..., T, columns]`. A map is made anew for each block, so its pages are let go."""

    version: FileVersion | None = None  # of the file that is mapped
    _is_exact = False  # whether a value that its blocks cannot hold is refused

    def __init__(self, reopen: Reopen, name: str, framing: Framing, finds_outliers: bool) -> None:
        array = reopen()
        check_real(array, name)
        self.reopen, self.framing, self.notes = reopen, framing, []
        self.dtype = np.dtype(np.float32 if np.can_cast(array.dtype, np.float32) else np.float64)
        # Long integers come back as float32, unless they have an offset that it could not hold.
        is_long = self.dtype == np.float64 and (array.dtype.kind == "f" or bool(framing.offsets))
        description = Description(Kind.ARRAY, array.shape, 8 if is_long else 4)
        if framing.columns is not None:
            positions = column_positions(framing.columns, None, description.width)
            description = description.coding(positions)
        if description.kept_columns:
            own = array.dtype if array.itemsize <= 8 else self.dtype
            description = replace(description, dtype=own.name)
            self.notes.append(
                f"with {len(description.kept_columns)} other column(s) stored as they are"
            )
        self.description = description
        if finds_outliers:
            self._find_fill_values(array)

    def widen(self) -> None:
        self.description = replace(self.description, value_bytes=self.dtype.itemsize)
        self._is_exact = True

    def check_unchanged(self) -> None:
        """Call this before reading a map: reading one whose file was cut would crash."""
        if self.version is not None:
            self.version.check()

    def blocks(self, tiling: Tiling) -> Iterator[Block]:
        description, first, done = self.description, 0, 0
        leading, length = description.shape[:-2] or (1,), description.length
        for tile in tiling.tiles(description.sequences, length):
            self.check_unchanged()
            whole = self.reopen().reshape(*leading, length, description.width)
            rows = slice(tile.first_row, tile.first_row + tile.rows)
            places: Any = np.unravel_index(first + np.arange(tile.sequences), leading)
            raw = whole[..., rows, :][places] if len(description.shape) > 2 else whole[:, rows]
            first += tile.sequences if rows.stop == length else 0
            done += tile.sequences * tile.rows
            block = self.block(raw)
            yield replace(block, share_done=done / (description.sequences * length))

    def block(self, raw: NDArray[Any]) -> Block:
        """Any `[..., width]` rows of the array."""
        description, gaps, kept = self.description, None, None
        if description.dtype:
            kept = np.moveaxis(raw[..., description.kept_columns], -1, 0)
            kept = kept.astype(description.dtype).ravel()
        coded = raw[..., description.order] if description.order else raw
        values = np.array(coded, self.dtype, order="C")  # a copy, since the file may change
        if (
            self._is_exact
            and coded.dtype.kind in "iu"
            and (np.abs(values) >= _EXACT_INTEGERS).any()
        ):
            raise InputError(
                "it holds integers past 2**53, which no float can hold: name the other columns in "
                "data.columns, and these are kept exactly"
            )
        if (is_gap := find_gaps(values, self.framing)).any():
            gaps = np.asarray(coded[is_gap], description.output_dtype)
            values[is_gap] = np.nan
        return Block(values, gaps, kept)

    def _find_fill_values(self, array: NDArray[Any]) -> None:
        """A value that recurs far outside all the others is taken for one."""
        places = np.random.default_rng(0).permutation(min(array.size, _SAMPLE_VALUES))
        places = np.sort(places * array.size // len(places))
        places += np.random.default_rng(0).integers(array.size // len(places), size=len(places))
        sample = array[np.unravel_index(places, array.shape)].astype(self.dtype)
        sample = sample[np.isin(places % self.description.width, self.description.coded_columns)]
        sample = sample[~find_gaps(sample, Framing(missing=self.framing.missing)), None]
        far, counts = np.unique(sample[outside(sample, usual_bounds(sample))], return_counts=True)
        if found := far[counts > 1].tolist():
            self.framing = replace(self.framing, missing=[*(self.framing.missing or []), *found])
            self.notes.append(outlier_note(found[0]))


@dataclass(frozen=True)
class MappedVectors:
    """An array on disk, indexed as `[sequences, T, dim]`; a vector is `group` of its rows."""

    source: ArraySource
    shape: tuple[int, int, int]
    group: int

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the vectors."""
        return self.source.dtype

    def __getitem__(self, index: tuple[NDArray[np.int64], NDArray[np.int64]]) -> NDArray[Any]:
        description, array = self.source.description, _recent_maps(self.source.reopen)
        sequence, time = (part[..., None] for part in index)
        leading = description.shape[:-2] or (1,)
        places = *np.unravel_index(sequence, leading), time * self.group + np.arange(self.group)
        self.source.check_unchanged()
        rows = array.reshape(*leading, description.length, description.width)[places]
        return self.source.block(rows).values.reshape(*index[0].shape, self.shape[2])


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def _recent_maps(reopen: Reopen) -> NDArray[Any]:
    return reopen()


class NpySource(ArraySource):
    """A `.npy` file."""

    def __init__(self, path: Path, framing: Framing, finds_outliers: bool) -> None:
        self.version = FileVersion(path)
        super().__init__(lambda: _map_npy(path), str(path), framing, finds_outliers)


def _map_npy(path: Path) -> NDArray[Any]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except NPY_ERRORS as error:
        raise InputError(f"{path} is damaged or not a .npy array of numbers: {error}") from None
    return check_filled(array, str(path))


def check_filled(array: NDArray[Any], name: str) -> NDArray[Any]:
    """Return `array` if it has an axis of time, and any values."""
    if array.ndim == 0:
        raise InputError(f"{name} must be [T] or [..., T, dim], but holds a single number")
    if array.size == 0:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    return array


def to_rows(block: Block, description: Description) -> NDArray[Any]:
    """A block as `[rows, width]` numbers, with its gaps as they were, and its kept columns."""
    values, dtype = block.values.reshape(-1, block.values.shape[-1]), description.output_dtype
    if block.gaps is not None and len(block.gaps):
        is_gap = np.isnan(values)
        values = np.where(is_gap, 0, values).astype(dtype)
        values[is_gap] = _as_numbers(block.gaps, description)
    if not description.order:
        return values.astype(dtype, copy=False)
    rows = np.empty((len(values), description.width), dtype)
    rows[:, description.order] = values
    if description.kept_columns and len(rows):
        kept = _as_numbers(block.kept, description)
        if description.kind == Kind.TABLE:
            _refuse_text(block.kept, kept)
        rows[:, description.kept_columns] = kept.reshape(-1, len(rows)).T
    return rows


def write_npy(
    file: IO[bytes], description: Description, shape: tuple[int, ...], blocks: Iterator[Block]
) -> None:
    """Write blocks that come in the order of a C array of `shape`."""
    shape = shape[:1] if description.kind == Kind.AUDIO and description.width == 1 else shape
    fields = {"descr": description.output_dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    for block in blocks:
        file.write(np.ascontiguousarray(to_rows(block, description)).tobytes())


def _as_numbers(cells: Any, description: Description) -> NDArray[Any]:
    if isinstance(cells, np.ndarray):
        return cells
    return Marks(description.style.decimal if description.style else ".").numbers(cells)


def _refuse_text(cells: Any, numbers: NDArray[np.float64]) -> None:
    for cell in cells.filter(~(np.abs(numbers) < _EXACT_INTEGERS)).drop_null().unique().to_pylist():
        if is_word(cell) or (cell.strip().isdigit() and float(cell) != int(cell)):
            raise InputError(
                f"it has a column of text or of long integers, with cells such as {cell[:40]!r}, "
                "so write it as .csv"
            )
