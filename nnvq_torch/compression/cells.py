"""Lossless codes for cells of text. They make runs and repeats, which Zstandard then removes."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from nnvq_torch.data.precision import MAX_DIGITS, Precision
from nnvq_torch.data.text.numbers import find_format, format_numbers, swap_marks
from nnvq_torch.data.text.style import NUMBER_FORMAT
from nnvq_torch.entropy.bits import Cursor, Ints, number_bytes
from nnvq_torch.entropy.planes import read_integers, read_steps, write_integers, write_steps
from nnvq_torch.errors import DamagedError

MAX_BYTES = 1 << 30  # of all that is stored beside a block's codes, before Zstandard
_TRIAL_CELLS = 1 << 11
_MIN_TRIAL_CELLS = 16
_MAX_ALIGNED_BYTES = 64
_FLOAT_BITS = MAX_DIGITS + 1  # in place of the decimals, for numbers that have too many
_WHOLE = ".0f"
_CHEAP_BITS = 0.25  # a cell: a slower method could save no more than that


class _Method(IntEnum):
    PLAIN = 0
    ALIGNED = 1  # each byte less the one above it: dates and times in any form
    NUMBERS = 2  # each number less the one above it


def write_cells(cells: pa.Array) -> bytes:
    """A run of text cells, such as a column, by the method that suits its start best."""
    trial, best, least = cells[:_TRIAL_CELLS], _Method.PLAIN, np.inf
    for method in _Method if len(trial) >= _MIN_TRIAL_CELLS and not cells.null_count else ():
        content = _WRITERS[method](trial)
        if content and (size := len(pa.compress(content, "zstd"))) < least:
            best, least = method, size
        if 8 * least < _CHEAP_BITS * len(trial):
            break
    if content := _WRITERS[best](cells):
        return bytes([best]) + content
    return bytes([_Method.PLAIN]) + _write_plain(cells)


def read_cells(cursor: Cursor, count: int) -> pa.Array:
    """The `count` cells that `write_cells` wrote."""
    return _READERS[_Method(cursor.number("method for text", 0, max(_Method)))](cursor, count)


def _lengths_and_bytes(cells: pa.Array) -> tuple[Ints, NDArray[np.uint8]]:
    """A null's length is -1."""
    lengths = pc.fill_null(pc.binary_length(cells), -1).to_numpy().astype(np.int64)
    joined = pa.concat_arrays([cells.drop_null()]).buffers()[2]
    return lengths, np.frombuffer(joined or b"", np.uint8, int(lengths.clip(0).sum()))


def _from_bytes(lengths: Ints, content: bytes | memoryview) -> pa.Array:
    offsets = np.concatenate([[0], np.cumsum(lengths.clip(0))]).astype(np.int32)
    validity = np.packbits(lengths >= 0, bitorder="little")
    buffers = [pa.py_buffer(part) for part in (validity, offsets, bytes(content))]
    try:
        cells = pa.Array.from_buffers(pa.string(), len(lengths), buffers)
        cells.validate(full=True)
    except pa.ArrowInvalid:
        raise DamagedError("it holds text that is not UTF-8") from None
    return cells


def _read_lengths(cursor: Cursor, count: int, most: int) -> Ints:
    lengths = read_integers(cursor, count)
    if not -1 <= lengths.min(initial=0) <= lengths.max(initial=0) <= most:
        raise DamagedError("the lengths of its cells are impossible")
    return lengths


def _write_plain(cells: pa.Array) -> bytes:
    lengths, content = _lengths_and_bytes(cells)
    return write_integers(lengths) + content.tobytes()


def _read_plain(cursor: Cursor, count: int) -> pa.Array:
    lengths = _read_lengths(cursor, count, len(cursor))
    return _from_bytes(lengths, cursor.take(int(lengths.clip(0).sum())))


def _write_aligned(cells: pa.Array) -> bytes | None:
    lengths, content = _lengths_and_bytes(cells)
    width = int(lengths.max())
    if width > _MAX_ALIGNED_BYTES:
        return None
    grid = np.zeros((len(cells) + 1, width), np.uint8)
    grid[1:][np.arange(width) < lengths[:, None]] = content
    return write_integers(lengths) + np.diff(grid, axis=0).T.tobytes()


def _read_aligned(cursor: Cursor, count: int) -> pa.Array:
    lengths = _read_lengths(cursor, count, _MAX_ALIGNED_BYTES)
    width = int(lengths.max(initial=0))
    steps = np.frombuffer(cursor.take(count * width), np.uint8).reshape(width, count)
    grid = np.cumsum(steps, 1, np.uint8).T
    return _from_bytes(lengths, grid[np.arange(width) < lengths[:, None]].tobytes())


def _write_numbers(cells: pa.Array) -> bytes | None:
    """The numbers, how to print them, and the cells that would not be printed as they are."""
    has_comma = bool(pc.any(pc.match_substring(cells[:_MIN_TRIAL_CELLS], ",")).as_py())
    text = swap_marks(cells) if has_comma else cells
    form = find_format(text[:_TRIAL_CELLS:8].to_pylist())
    try:
        integers, decimals = _to_integers(text, form)
    except pa.ArrowInvalid:
        return None
    differs = pc.not_equal(_printed(integers, decimals, form), text)
    if 2 * differs.true_count > len(cells):
        return None
    start = number_bytes(has_comma, decimals, len(form)) + form.encode()
    others = np.packbits(differs.to_numpy(zero_copy_only=False)).tobytes()
    return start + write_steps(integers) + others + _write_plain(cells.filter(differs))


def _read_numbers(cursor: Cursor, count: int) -> pa.Array:
    has_comma = cursor.number("decimal mark", 0, 1)
    decimals = cursor.number("decimals", 0, _FLOAT_BITS)
    form = bytes(cursor.take(cursor.number("size of a format", 0, 4))).decode("latin-1")
    if not NUMBER_FORMAT.fullmatch(form):
        raise DamagedError("a number format is unknown")
    cells = _printed(read_steps(cursor, count), decimals, form)
    cells = swap_marks(cells) if has_comma else cells
    differs = cursor.flags(count)
    return pc.replace_with_mask(cells, pa.array(differs), _read_plain(cursor, int(differs.sum())))


def _to_integers(text: pa.Array, form: str) -> tuple[Ints, int]:
    """Integers that change evenly where the numbers do, and the decimals that they have."""
    text = pc.fill_null_forward(pc.if_else(pc.equal(text, ""), None, text)).fill_null("0")
    if form == _WHOLE:
        return pc.cast(text, pa.int64()).to_numpy(), 0
    values = pc.cast(text, pa.float64()).to_numpy()
    if np.abs(values).max() < 10.0**MAX_DIGITS:
        decimals = int(Precision.of(values[:, None]).decimals[0])
        scaled = np.rint(values * 10.0 ** min(decimals, MAX_DIGITS))
        fits = decimals <= MAX_DIGITS and np.abs(scaled).max() < 10.0**MAX_DIGITS
        if fits and (scaled / 10.0**decimals == values).all():
            return scaled.astype(np.int64), decimals
    return values.view(np.int64), _FLOAT_BITS


def _printed(integers: Ints, decimals: int, form: str) -> pa.Array:
    if form == _WHOLE:
        return pa.array(integers).cast(pa.string())
    values = integers.view(np.float64) if decimals == _FLOAT_BITS else integers / 10**decimals
    return pa.array(format_numbers(values, form), pa.string())


_WRITERS: dict[_Method, Callable[[pa.Array], bytes | None]] = {
    _Method.PLAIN: _write_plain,
    _Method.ALIGNED: _write_aligned,
    _Method.NUMBERS: _write_numbers,
}
_READERS = {
    _Method.PLAIN: _read_plain,
    _Method.ALIGNED: _read_aligned,
    _Method.NUMBERS: _read_numbers,
}
