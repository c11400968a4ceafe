"""Writing a table as text, in the style of the file that it came from."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nnvq_torch.data.precision import MAX_DIGITS
from nnvq_torch.data.source import Block, Description, Lines
from nnvq_torch.data.text.numbers import format_numbers, is_number, swap_marks
from nnvq_torch.data.text.records import split_cells
from nnvq_torch.data.text.style import TextStyle, from_unicode
from nnvq_torch.errors import DamagedError

_FORMULA_STARTS = "=+-@\t\r"
_CELLS_AT_ONCE = 1 << 18
_EXACT_POWERS = 22  # of ten, in float64


def write_text(path: Path, suffix: str, description: Description, blocks: Iterator[Block]) -> None:
    """A table that was text comes back as it was, unless `suffix` asks for another separator."""
    own = description.style or _new_style(description)
    separator = own.separator
    if suffix != description.suffix:
        from_tabs = suffix == ".csv" and description.suffix == ".tsv"
        separator = "\t" if suffix == ".tsv" else "," if from_tabs else separator
    style = replace(own, separator=separator)
    try:
        with path.open("w", encoding=style.encoding, errors="surrogateescape", newline="") as file:
            file.write(from_unicode(_converted(own.above, own, style)))
            for block in blocks:
                for text in _block_text(block, description, own, style):
                    file.write(from_unicode(text))
    except UnicodeError:
        raise DamagedError("it holds text that no file can have held") from None


def _new_style(description: Description) -> TextStyle:
    names = [_as_text(name) for name in description.names or []]
    return TextStyle(above=_joined(names, ",") + "\n" if names else "")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = len(cell) > 1 and cell[0] in _FORMULA_STARTS and not is_number(cell)
    return f"'{cell}" if is_formula else cell


def _joined(cells: list[str], separator: str) -> str:
    line = io.StringIO()
    csv.writer(line, delimiter=separator).writerow(cells)
    return line.getvalue().removesuffix("\r\n")


def _converted(text: str, own: TextStyle, style: TextStyle) -> str:
    """Lines of text, with the cells in them separated as `style` asks."""
    if own.separator == style.separator:
        return text
    return re.sub(
        r'(?:"[^"]*"|[^\r\n])+',
        lambda line: _joined(split_cells(line[0], own.separator), style.separator),
        text,
    )


def _block_text(
    block: Block, description: Description, own: TextStyle, style: TextStyle
) -> Iterator[str]:
    values = block.values.reshape(-1, block.values.shape[-1])
    count, width = len(values), description.width
    lines = block.lines or Lines(np.full(count, width))
    rows = _row_texts(block, description, style, lines) if count else []
    if lines.unended and rows:
        rows[-1] = rows[-1].removesuffix(style.newline)
    done = 0
    for place, text in zip(lines.places, lines.texts, strict=True):
        yield "".join(rows[done:place]) + _converted(text, own, style)
        done = place
    yield "".join(rows[done:])


def _row_texts(block: Block, description: Description, style: TextStyle, lines: Lines) -> list[str]:
    """Each row with its line end; nothing for a row that has no cells."""
    count, width = len(lines.lengths), description.width
    coded, kept = description.coded_columns, description.kept_columns
    parts = [_number_cells(block, description, style)]
    parts += [_text_cells(cells, description) for cells in (block.kept, block.gaps)]
    pool = pa.concat_arrays(parts)
    places = np.empty((count, width), np.int64)
    places[:, coded + kept] = np.arange(count * width).reshape(width, count).T
    gap_rows, gap_columns = np.nonzero(np.isnan(block.values.reshape(count, -1)))
    places[gap_rows, np.array(coded)[gap_columns]] = count * width + np.arange(len(gap_rows))
    is_quoted = np.isin(np.arange(width), style.quoted)
    texts: list[str] = []
    step = max(1, _CELLS_AT_ONCE // width)
    for first in range(0, count, step):
        lengths = lines.lengths[first : first + step]
        present = np.arange(width) < lengths[:, None]
        cells = pool.take(places[first : first + step][present])
        always = (present & is_quoted)[present]
        alone = (present & (lengths == 1)[:, None])[present]
        offsets = np.concatenate([[0], np.cumsum(lengths)])
        rows = pa.ListArray.from_arrays(offsets, _quoted(cells, style.separator, always, alone))
        ends = pa.array([style.newline, ""]).take((lengths == 0).astype(np.int8))
        joined = pc.binary_join(rows, style.separator)
        texts += pc.binary_join_element_wise(joined, ends, "").to_pylist()
    return texts


def _number_cells(block: Block, description: Description, style: TextStyle) -> pa.Array:
    """The coded values, a column at a time."""
    columns = block.values.reshape(-1, block.values.shape[-1]).T
    if block.precision is None or not block.precision.digits.any():
        dtype = np.float64 if description.value_bytes == 8 else np.float32
        cells = columns.astype(dtype).astype(str)  # the shortest that is exact
        return pa.array(cells.ravel().tolist(), pa.string())
    parts, precision = [], block.precision
    for index, position in enumerate(description.coded_columns):
        form = style.formats[position] if style.formats else ""
        decimals, digits = int(precision.decimals[index]), int(precision.digits[index])
        is_constant = precision.low[index] == precision.high[index]
        if is_constant and digits == MAX_DIGITS:
            form = ""
        elif form[-1:] in ("f", "e", "E"):  # later rows may have more digits than the first
            form = f".{max(int(form[1:-1]), decimals if form[-1] == 'f' else digits - 1)}{form[-1]}"
        elif decimals > _EXACT_POWERS:
            form = f".{digits}g"
        distinct = pc.dictionary_encode(columns[index])  # readings repeat, and formatting is slow
        texts = format_numbers(distinct.dictionary.to_numpy(), form)
        if style.padded and position:
            texts = [f" {text}" for text in texts]
        parts.append(pa.array(texts, pa.string()).take(distinct.indices))
    cells = pa.concat_arrays(parts)
    return swap_marks(cells) if style.decimal == "," else cells


def _text_cells(cells: object, description: Description) -> pa.Array:
    if cells is None:
        return pa.array([], pa.string())
    if isinstance(cells, np.ndarray):
        return pa.array(cells.astype(str).tolist(), pa.string())
    texts = pc.fill_null(cells, "")
    if description.style is None:  # it never was in a file that a spreadsheet would run
        return pa.array([_as_text(cell) for cell in texts.to_pylist()], pa.string())
    return texts


def _quoted(cells: pa.Array, separator: str, always: object, alone: object) -> pa.Array:
    """In quotes where that is the column's habit, or where they are needed."""
    # A quote after a padding space is plain text to the reader, and so it stays.
    needs = pc.match_substring_regex(cells, rf'[\r\n{separator}]|^"|^[^ ].*"')
    is_empty = pc.equal(pc.binary_length(cells), 0)
    vanishes = is_empty if separator == " " else pc.and_(is_empty, alone)
    wanted = pc.or_(pc.or_(needs, vanishes), always)
    if not wanted.true_count:
        return cells
    inner = pc.replace_substring(cells.filter(wanted), '"', '""')
    return pc.replace_with_mask(cells, wanted, pc.binary_join_element_wise('"', inner, '"', ""))
