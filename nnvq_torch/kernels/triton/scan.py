"""Linear recurrences, each in one launch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels.triton.launch import by_rows, launch, processors
from nnvq_torch.kernels.triton.products import Tile, product

_FRAMES, _UNITS = 64, 16  # of a gated scan's tile
_LONGEST = 4096  # past this many frames, halving's few dozen launches beat a step for each
_SHARING_ROWS, _WARPS = 16, 8


def gated_scan(gates: Tensor, start: Tensor) -> Tensor:
    """The Triton form of the primitive."""
    rows, frames, _, size = gates.shape
    states = gates.new_empty((rows, frames, size))
    arguments = gates.contiguous(), *by_rows(start), states, None, None, frames, size
    launch(_gated_scan, (rows, ceil_div(size, _UNITS)), *arguments, _FRAMES, _UNITS)
    return states


def gated_scan_gradient(
    gates: Tensor, states: Tensor, grad_states: Tensor
) -> tuple[Tensor, Tensor]:
    """The Triton form of the primitive."""
    rows, frames, size = states.shape
    grad_gates, grad_start = gates.new_empty(gates.shape), gates.new_empty((rows, size))
    arguments = (
        gates.contiguous(),
        *by_rows(grad_start),
        states.contiguous(),
        grad_states.contiguous(),
        grad_gates,
    )
    launch(_gated_scan, (rows, ceil_div(size, _UNITS)), *arguments, frames, size, _FRAMES, _UNITS)
    return grad_gates, grad_start


def matrix_scan(drive: Tensor, matrix: Tensor, start: Tensor) -> Any:
    """The Triton form of the primitive."""
    rows, frames, size = drive.shape
    if frames > _LONGEST:
        return NotImplemented
    group = _SHARING_ROWS if rows >= _SHARING_ROWS * processors(drive.device) // 2 else 1
    states, tile = drive.new_empty(drive.shape), Tile.of(group, size, size, _WARPS)
    arguments = drive.contiguous(), matrix.contiguous(), *by_rows(start), states, rows, frames
    grid = (ceil_div(rows, tile.rows),)
    launch(_matrix_scan, grid, *arguments, size, tile, num_warps=_WARPS, num_stages=2)
    return states


@triton.jit
def _compose(first_decay, first_drive, decay, drive):
    return decay * first_decay, decay * first_drive + drive


@triton.jit(do_not_specialize=["start_stride", "frames"])
def _gated_scan(
    gates, start, start_stride, states, grad_states, grad_gates, frames,
    SIZE: tl.constexpr, FRAMES: tl.constexpr, UNITS: tl.constexpr,
):  # fmt: skip
    """With `grad_states`, it runs backward in time, and writes the gradient of the start."""
    row = tl.program_id(0).to(tl.int64)
    unit = tl.program_id(1) * UNITS + tl.arange(0, UNITS)[None, :]
    offset, first = tl.arange(0, FRAMES)[:, None], 0
    carried = tl.zeros([1, UNITS], tl.float32)
    if grad_states is None:
        carried = tl.load(start + row * start_stride + unit, unit < SIZE, 0.0)
    while first <= frames:
        step = first + offset  # how many frames have been taken in
        taken = (step > 0) & (step <= frames) & (unit < SIZE)
        wanted = (step < frames) & (unit < SIZE)
        if grad_states is None:
            frame = row * frames + step - 1
            drive = tl.load(gates + (2 * frame + 1) * SIZE + unit, taken, 0.0)
        else:
            frame = row * frames + frames - step
            drive = tl.load(grad_states + frame * SIZE + unit, taken, 0.0)
        decay = tl.load(gates + 2 * frame * SIZE + unit, taken, 1.0)
        decay, drive = tl.associative_scan((decay, drive), 0, _compose)
        values = decay * carried + drive
        if grad_states is None:
            tl.store(states + (frame + 1) * SIZE + unit, values, wanted)
        else:
            before = tl.load(states + (frame - 1) * SIZE + unit, wanted)
            tl.store(grad_gates + (2 * frame - 2) * SIZE + unit, values * before, wanted)
            tl.store(grad_gates + (2 * frame - 1) * SIZE + unit, values, wanted)
        carried = tl.sum(tl.where(offset == FRAMES - 1, values, 0.0), 0, keep_dims=True)
        first += FRAMES
    if grad_states is not None:
        tl.store(start + row * start_stride + unit, carried, unit < SIZE)


@triton.jit(do_not_specialize=["start_stride", "rows", "frames"])
def _matrix_scan(
    drive, matrix, start, start_stride, states, rows, frames, SIZE: tl.constexpr, TILE: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64) * TILE.rows + tl.arange(0, TILE.rows)
    exists, row = (row < rows)[:, None], tl.minimum(row, rows - 1)
    before, time = start + row * start_stride, 0
    while time < frames:
        frame = (row * frames + time) * SIZE
        for first in range(0, SIZE, TILE.columns):
            d = first + tl.arange(0, TILE.columns)[None, :]
            total = tl.load(drive + frame[:, None] + d, d < SIZE)
            total += product(before, matrix, first, SIZE, SIZE, SIZE, 1, TILE)
            tl.store(states + frame[:, None] + d, total, exists & (d < SIZE))
        tl.debug_barrier()
        before, time = states + frame, time + 1
