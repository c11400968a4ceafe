"""Parquet files. Columns that are not coded travel as text that gives back each value exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from numpy.typing import NDArray

from nnvq_torch.data.columns import SAMPLE_CELLS, Sample
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.source import Block, Description
from nnvq_torch.data.table import TableSource
from nnvq_torch.errors import DamagedError, InputError

SUFFIX = ".parquet"
_MAX_SAMPLE_ROWS = 1 << 12  # since one column may hold long lists
_BUFFER_BYTES = 1 << 16
_LIST_SIZES = b"nnvq_torch.list_sizes"  # in the stored schema's metadata


class ParquetTable(TableSource):
    """An open Parquet file. A column of equally long lists of numbers counts as that many."""

    def __init__(
        self, file: BinaryIO, framing: Framing, count: int | None, finds_outliers: bool
    ) -> None:
        with _refusing_damage():
            self._file = pyarrow.parquet.ParquetFile(
                file, buffer_size=_BUFFER_BYTES, pre_buffer=False
            )
            rows = (
                min(SAMPLE_CELLS // max(1, self._file.metadata.num_columns), _MAX_SAMPLE_ROWS) + 16
            )
            first = next(self._file.iter_batches(rows, use_threads=False), None)
        if first is None or not first.num_columns:
            raise InputError("it holds no rows")
        self._sizes = [_list_size(column) for column in first.columns]
        names = []
        for name, size in zip(first.schema.names, self._sizes, strict=True):
            names += [f"{name}[{i}]" for i in range(size)] or [name]
        columns = self._columns(first)
        self._types = [column.type for column in columns]
        is_text = ~np.array(list(map(_is_numeric, self._types)))
        sample = Sample([names], _numbers(columns), is_text)
        super().__init__(sample, framing, count, finds_outliers)
        for position in set(self.description.coded_columns) & set(np.flatnonzero(is_text)):
            raise InputError(
                f"column {names[position]!r} holds {columns[position].type}, not numbers"
            )
        sizes = {_LIST_SIZES: ",".join(map(str, self._sizes))}
        schema = first.schema.with_metadata((first.schema.metadata or {}) | sizes)
        self.description = replace(self.description, attachment=schema.serialize().to_pybytes())

    def narrow_columns(self) -> dict[int, np.dtype[Any]]:
        kinds = [self._types[position] for position in self.description.coded_columns]
        narrow = (pa.float16(), pa.float32())
        return {
            i: np.dtype(f"f{kind.byte_width}") for i, kind in enumerate(kinds) if kind in narrow
        }

    def _blocks(self, rows: int) -> Iterator[Block]:
        coded, kept, done = self.description.coded_columns, self.description.kept_columns, 0
        labels = self.description.labels(kept)
        with _refusing_damage():
            for batch in self._file.iter_batches(rows, use_threads=False):
                columns, done = self._columns(batch), done + len(batch)
                values = self._with_gaps(_numbers([columns[i] for i in coded]))
                is_gap = np.isnan(values)
                gaps = [_to_text(columns[i].filter(is_gap[:, n])) for n, i in enumerate(coded)]
                by_row = (np.cumsum(is_gap.T).reshape(is_gap.T.shape) - 1).T[is_gap]
                texts = map(_exact_text, [columns[i] for i in kept], labels)
                yield Block(
                    values[None],
                    pa.concat_arrays(gaps).take(by_row),
                    pa.concat_arrays([pa.array([], pa.string()), *texts]),
                    share_done=done / self._file.metadata.num_rows,
                )

    def _columns(self, batch: pa.RecordBatch) -> list[pa.Array]:
        columns = []
        for name, column, size in zip(batch.schema.names, batch.columns, self._sizes, strict=True):
            if size and _list_size(column) != size:
                raise InputError(f"the lists in column {name!r} must all have {size} values")
            columns += [pc.list_element(column, i) for i in range(size)] or [column]
        return columns


def write_parquet(path: Path, description: Description, blocks: Iterator[Block]) -> None:
    """Write a table that came from Parquet, with the types that it had."""
    try:
        schema = pa.ipc.read_schema(pa.py_buffer(description.attachment))
        metadata = dict(schema.metadata or {})
        sizes = list(map(int, metadata.pop(_LIST_SIZES).split(b",")))
        if sum(max(1, size) for size in sizes) != description.width or len(sizes) != len(schema):
            raise ValueError("its schema does not fit its columns")
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        raise DamagedError(f"its schema cannot be read: {error}") from None
    schema = schema.with_metadata(metadata)
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema) as writer:
        for block in blocks:
            try:
                writer.write_batch(_batch(block, description, schema, sizes))
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError, AttributeError) as error:
                raise DamagedError(f"its cells do not fit its schema: {error}") from None


def _batch(
    block: Block, description: Description, schema: pa.Schema, sizes: list[int]
) -> pa.RecordBatch:
    types = []
    for field, size in zip(schema, sizes, strict=True):
        types += [field.type.value_type] * size if size else [field.type]
    values, columns = block.values[0], {}
    count, is_gap = len(values), np.isnan(values)
    ranks = np.cumsum(is_gap).reshape(is_gap.shape) - 1
    for index, position in enumerate(description.coded_columns):
        gaps, kind = is_gap[:, index], types[position]
        numbers = pa.array(np.nan_to_num(values[:, index])).cast(kind, safe=False)
        if gaps.any():
            exact = _from_text(block.gaps.take(ranks[gaps, index]), kind)
            numbers = pc.replace_with_mask(numbers, pa.array(gaps), exact)
        columns[position] = numbers
    for index, position in enumerate(description.kept_columns):
        columns[position] = _from_text(block.kept.slice(index * count, count), types[position])
    ordered, arrays = (columns[position] for position in sorted(columns)), []
    for field, size in zip(schema, sizes, strict=True):
        parts = [next(ordered) for _ in range(max(1, size))]
        if size:
            by_row = np.arange(size * count).reshape(size, count).T.ravel()
            parts = [pa.FixedSizeListArray.from_arrays(pa.concat_arrays(parts).take(by_row), size)]
        arrays.append(parts[0].cast(field.type))
    return pa.record_batch(arrays, schema=schema)


@contextmanager
def _refusing_damage() -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"it is damaged or not Parquet: {error}") from None


def _is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def _list_size(column: pa.Array) -> int:
    """The length of all the column's lists of numbers; 0 if it holds anything else."""
    is_list = isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray)
    if not is_list or column.null_count or not _is_numeric(column.type.value_type):
        return 0
    lengths = pc.unique(pc.list_value_length(column))
    return lengths[0].as_py() if len(lengths) == 1 else 0


def _numbers(columns: list[pa.Array]) -> NDArray[np.float64]:
    """`[rows, columns]`, with NaN for nulls and for columns of anything else."""
    numbers = np.full((len(columns), len(columns[0])), np.nan)
    for values, column in zip(numbers, columns, strict=True):
        if _is_numeric(column.type):
            values[:] = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    return numbers.T


def _carrier(kind: pa.DataType) -> Any:
    """The type through which values of this one become text: pyarrow cannot parse all its own."""
    if pa.types.is_dictionary(kind):
        return kind.value_type
    if pa.types.is_duration(kind) or pa.types.is_time(kind):
        return pa.int64() if kind.bit_width == 64 else pa.int32()
    return pa.float32() if pa.types.is_float16(kind) else kind


def _to_text(column: pa.Array) -> pa.Array:
    return column.cast(_carrier(column.type)).cast(pa.string())


def _from_text(cells: pa.Array, kind: pa.DataType) -> pa.Array:
    if pa.types.is_null(kind):
        return pa.nulls(len(cells))
    values = cells.cast(_carrier(kind))
    return (values.dictionary_encode() if pa.types.is_dictionary(kind) else values).cast(kind)


def _exact_text(column: pa.Array, name: str) -> pa.Array:
    try:
        text = _to_text(column)
        if _to_text(_from_text(text, column.type)).equals(text):
            return text
    except pa.ArrowException:
        pass
    raise InputError(f"column {name!r} holds {column.type}, which cannot be stored: drop it first")
