"""Linear recurrences, step by step."""

import numpy as np
from torch import Tensor

from nnvq_torch.kernels.numba.compiling import Floats, array, kernel
from nnvq_torch.kernels.numba.panels import add_product, buffer, to_panels
from nnvq_torch.kernels.numba.threads import share_rows
from nnvq_torch.kernels.numba.tiles import transpose

_GROUP = 8  # rows that share each pass over the matrix


def gated_scan(gates: Tensor, start: Tensor) -> Tensor:
    """The Numba form of the primitive."""
    states = gates.new_empty((*gates.shape[:2], gates.shape[3]))
    _gated_scan(array(gates), array(start), states.numpy())
    return states


def gated_scan_gradient(
    gates: Tensor, states: Tensor, grad_states: Tensor
) -> tuple[Tensor, Tensor]:
    """The Numba form of the primitive."""
    grad_gates, grad_start = gates.new_empty(gates.shape), states.new_empty(states[:, 0].shape)
    given = array(gates), array(states), array(grad_states)
    _gated_scan_gradient(*given, grad_gates.numpy(), grad_start.numpy())
    return grad_gates, grad_start


def matrix_scan(drive: Tensor, matrix: Tensor, start: Tensor) -> Tensor:
    """The Numba form of the primitive."""
    states = drive.new_empty(drive.shape)
    arguments = array(drive), lay_out_matrix(array(matrix)), array(start), states.numpy()
    share_rows(_matrix_scan, len(drive), drive.numel() * len(matrix), *arguments)
    return states


@kernel
def lay_out_matrix(matrix: Floats) -> Floats:
    """The panels of `y @ matrix`."""
    transposed = np.empty_like(matrix)
    transpose(matrix, transposed)
    return to_panels(transposed)


@kernel
def _gated_scan(gates: Floats, start: Floats, states: Floats) -> None:
    rows, frames, size = states.shape
    for row in range(rows):
        memory = start[row].copy()
        for time in range(frames):
            for unit in range(size):
                states[row, time, unit] = memory[unit]
                memory[unit] = gates[row, time, 0, unit] * memory[unit] + gates[row, time, 1, unit]


@kernel
def _gated_scan_gradient(
    gates: Floats, states: Floats, grad_states: Floats, grad_gates: Floats, grad_start: Floats
) -> None:
    rows, frames, size = states.shape
    for row in range(rows):
        grad = np.zeros(size, np.float32)
        for time in range(frames - 1, -1, -1):
            decay, state, given = gates[row, time, 0], states[row, time], grad_states[row, time]
            grad_decay, grad_drive = grad_gates[row, time, 0], grad_gates[row, time, 1]
            # A loop for each array that is written, or they would not be vectorised.
            for unit in range(size):
                grad_decay[unit] = grad[unit] * state[unit]
            for unit in range(size):
                grad_drive[unit] = grad[unit]
            for unit in range(size):
                grad[unit] = decay[unit] * grad[unit] + given[unit]
        for unit in range(size):
            grad_start[row, unit] = grad[unit]


@kernel
def _matrix_scan(
    first: int, stop: int, drive: Floats, panels: Floats, start: Floats, states: Floats
) -> None:
    _, frames, size = drive.shape
    halves = buffer(2 * _GROUP, size).reshape(2, _GROUP, -1)
    before, after = halves[0], halves[1]
    for group in range(first, stop, _GROUP):
        rows = min(_GROUP, stop - group)
        for row in range(rows):
            for d in range(size):
                before[row, d] = start[group + row, d]
        for time in range(frames):
            for row in range(rows):
                for d in range(size):
                    after[row, d] = drive[np.uint64(group + row), time, d]
            add_product(after, before, panels, rows)
            for row in range(rows):
                for d in range(size):
                    states[np.uint64(group + row), time, d] = before[row, d] = after[row, d]
