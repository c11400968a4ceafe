"""`kernels/decoder.py`, for the few rows of one frame of a search."""

from typing import Any, NamedTuple

import numpy as np

from nnvq_torch.kernels.decoder import MAX_DECAY, MEMORY_RANGE, OUTPUT_RANGE
from nnvq_torch.kernels.numba.compiling import (
    Floats,
    allocating_kernel,
    inlined,
    inner_kernel,
)
from nnvq_torch.kernels.numba.lanes import (
    LANES,
    exponential,
    if_less,
    load,
    splat,
    square_root,
    store,
)
from nnvq_torch.kernels.numba.panels import (
    add_product,
    buffer,
    fill_rows,
    padded_row,
    round_up,
    to_panels,
)


class Perceptron(NamedTuple):
    """Its weights in panels, and room for its values. Each half of `out` starts on a register."""

    direct: Floats
    direct_bias: Floats
    hidden: Floats
    hidden_bias: Floats
    output: Floats
    inputs: Floats
    inner: Floats
    out: Floats


@allocating_kernel
def _pad_halves(matrix: Floats) -> Floats:
    """Pad each half of the rows to whole registers."""
    half, depth = len(matrix) // 2, matrix.shape[1]
    if half % LANES == 0:
        return matrix
    padded = np.zeros((2 * round_up(half, LANES), depth), np.float32)
    for row in range(2 * half):
        place = np.uint64(row // half * len(padded) // 2 + row % half)
        for d in range(depth):
            padded[place, d] = matrix[row, d]
    return padded


@allocating_kernel
def new_perceptron(weights: tuple[Floats, ...], rows: int) -> Perceptron:
    """For up to `rows` rows at a time."""
    direct, direct_bias, hidden, hidden_bias, output = weights
    bias = _pad_halves(direct_bias.reshape(-1, 1))
    return Perceptron(
        to_panels(_pad_halves(direct)),
        bias.reshape(1, -1),
        to_panels(hidden),
        padded_row(hidden_bias),
        to_panels(_pad_halves(output)),
        buffer(rows, direct.shape[1]),
        buffer(rows, len(hidden)),
        buffer(rows, len(bias)),
    )


@inlined
def _soft_limit(values: Any, limit: float) -> Any:
    return splat(limit) - splat(2 * limit) / (exponential(values * splat(2 / limit)) + splat(1))


@inner_kernel
def _apply(network: Perceptron, rows: int) -> None:
    inner, out = network.inner, network.out
    fill_rows(inner, network.hidden_bias, rows)
    add_product(inner, network.inputs, network.hidden, rows)
    for at in range(0, rows * inner.shape[1], LANES):
        store(inner, at, if_less(splat(0), load(inner, at), load(inner, at), splat(0)))
    fill_rows(out, network.direct_bias, rows)
    add_product(out, network.inputs, network.direct, rows)
    add_product(out, inner, network.output, rows)


@inner_kernel
def predict(head: Perceptron, memory: Floats, rows: int, innovation: float) -> None:
    """Leave the shift and the scale in the two halves of `head.out`."""
    pitch, half = memory.shape[1], head.out.shape[1] // 2
    for row in range(rows):
        for at in range(row * pitch, row * pitch + head.direct.shape[1], LANES):
            store(head.inputs, at, _soft_limit(load(memory, at), MEMORY_RANGE))
    _apply(head, rows)
    for row in range(rows):
        size = splat(innovation if memory[row, 0] > 0 else 1)
        for at in range(2 * row * half, (2 * row + 1) * half, LANES):
            store(head.out, at, size * _soft_limit(load(head.out, at), OUTPUT_RANGE))
            log_scale = _soft_limit(load(head.out, at + half), OUTPUT_RANGE)
            store(head.out, at + half, size * exponential(log_scale))


@inner_kernel
def memory_gates(cell: Perceptron, word: Floats, gates: Floats) -> None:
    """Write one codeword's `decay` and `drive` to `gates`, whose rows have a register to spare."""
    for d in range(len(word)):
        cell.inputs[0, d] = word[d]
    _apply(cell, np.int64(1))
    half = cell.out.shape[1] // 2
    for at in range(0, half, LANES):
        decay = splat(MAX_DECAY) * _soft_limit(load(cell.out, at), 1.0)
        store(gates[0], 1 + at, decay)
        store(gates[1], 1 + at, square_root(splat(1) - decay * decay) * load(cell.out, half + at))
    gates[0, 0], gates[1, 0] = 0, 1
    for unit in range(1 + half, gates.shape[1]):
        gates[0, unit] = gates[1, unit] = 0
