"""Products of a few rows with a matrix that has been laid out in panels of `PANEL` outputs.

Each output is summed in one order, so a row's result does not depend on the rows beside it.
"""

from typing import Any

import numpy as np

from nnvq_torch.kernels.numba.compiling import (
    Floats,
    allocating_kernel,
    inlined,
    inner_kernel,
)
from nnvq_torch.kernels.numba.lanes import LANES, load, load_one, multiply_add, store
from nnvq_torch.kernels.numba.tiles import ROWS, add_tile, aligned, clear, transpose

PANEL = ROWS


@inlined
def round_up(count: int, step: int) -> int:
    """The least multiple of `step` that holds `count`."""
    return (count + step - 1) // step * step


@allocating_kernel
def buffer(rows: int, width: int) -> Floats:
    """Aligned zeros: `rows` rows of at least `width`, in whole panels."""
    width = round_up(width, PANEL)
    values = aligned(rows * width // PANEL)
    clear(values)
    return values.reshape(rows, width)


@allocating_kernel
def padded_row(values: Floats) -> Floats:
    """A `buffer` of one row, which starts with `values`."""
    row = buffer(np.int64(1), len(values))
    for at in range(len(values)):
        row[0, at] = values[at]
    return row


@allocating_kernel
def to_panels(matrix: Floats) -> Floats:
    """`[outputs, depth]`, as `nn.Linear` holds it, to `[panels, depth, PANEL]`; zeros pad it."""
    count, depth = round_up(len(matrix), PANEL) // PANEL, matrix.shape[1]
    panels = aligned(count * depth).reshape(count, depth, PANEL)
    fill_panels(matrix, panels)
    return panels


@inner_kernel
def fill_panels(matrix: Floats, panels: Floats) -> None:
    """`to_panels`, into memory that is already there."""
    clear(panels[len(panels) - 1])
    for panel in range(len(panels)):
        transpose(matrix[panel * PANEL : (panel + 1) * PANEL], panels[panel])


@inlined
def load_pair(values: Floats, at: int) -> Any:
    """Two registers, from a flat offset."""
    return load(values, at), load(values, at + LANES)


@inlined
def _store_pair(values: Floats, at: int, pair: Any) -> None:
    store(values, at, pair[0])
    store(values, at + LANES, pair[1])


@inlined
def _add_pair(pair: Any, factor: Any, panels: Floats, at: int) -> Any:
    return (
        multiply_add(load(panels, at), factor, pair[0]),
        multiply_add(load(panels, at + LANES), factor, pair[1]),
    )


@inner_kernel
def add_product(out: Floats, inputs: Floats, panels: Floats, rows: int) -> None:
    """Add the product of the first `rows` of `inputs` with the matrix to those of `out`."""
    count, depth, _ = panels.shape
    pitch, tiled = out.shape[1], rows // 4 * 4
    for panel in range(count):
        for row in range(0, tiled, 4):
            at = row * pitch + panel * PANEL
            s0, s1 = load_pair(out, at), load_pair(out, at + pitch)
            s2, s3 = load_pair(out, at + 2 * pitch), load_pair(out, at + 3 * pitch)
            four = row, row + 1, row + 2, row + 3
            s0, s1, s2, s3 = add_tile((s0, s1, s2, s3), panels[panel], inputs, four)
            _store_pair(out, at, s0)
            _store_pair(out, at + pitch, s1)
            _store_pair(out, at + 2 * pitch, s2)
            _store_pair(out, at + 3 * pitch, s3)
    # A lone row takes four panels at once, so that no sum waits on the one before. The last panel
    # stands in for those past the end.
    for p0 in range(0, count if tiled < rows else 0, 4):
        p1, p2, p3 = min(p0 + 1, count - 1), min(p0 + 2, count - 1), min(p0 + 3, count - 1)
        for row in range(tiled, rows):
            at = row * pitch
            s0, s1 = load_pair(out, at + p0 * PANEL), load_pair(out, at + p1 * PANEL)
            s2, s3 = load_pair(out, at + p2 * PANEL), load_pair(out, at + p3 * PANEL)
            for d in range(depth):
                factor = load_one(inputs, row * inputs.shape[1] + d)
                s0 = _add_pair(s0, factor, panels, (p0 * depth + d) * PANEL)
                s1 = _add_pair(s1, factor, panels, (p1 * depth + d) * PANEL)
                s2 = _add_pair(s2, factor, panels, (p2 * depth + d) * PANEL)
                s3 = _add_pair(s3, factor, panels, (p3 * depth + d) * PANEL)
            _store_pair(out, at + p0 * PANEL, s0)
            _store_pair(out, at + p1 * PANEL, s1)
            _store_pair(out, at + p2 * PANEL, s2)
            _store_pair(out, at + p3 * PANEL, s3)


@inner_kernel
def fill_rows(out: Floats, values: Floats, rows: int) -> None:
    """Set the first `rows` of `out` to `values`, `[1, width]`."""
    width = out.shape[1]
    for row in range(rows):
        for column in range(0, width, PANEL):
            _store_pair(out, row * width + column, load_pair(values, column))
