"""Sums by code, each in one pass over the vectors."""

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.kernels.numba.compiling import Floats, Ints, array, kernel, summing_kernel


def sum_codewords(codebooks: Tensor, codes: Tensor) -> Tensor:
    """The Numba form of the primitive."""
    sums = codebooks.new_empty((codes.shape[0], codebooks.shape[2]))
    _sum_codewords(array(codebooks), array(codes), sums.numpy())
    return sums


def cell_sums(values: Tensor, codes: Tensor, size: int) -> tuple[Tensor, ...]:
    """The Numba form of the primitive."""
    return tuple(map(torch.from_numpy, _cell_sums(array(values), array(codes), size)))


def add_up_cells(x: Tensor, labels: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """The Numba form of the primitive."""
    return tuple(map(torch.from_numpy, _add_up_cells(array(x), array(labels), array(centres))))


@kernel
def _sum_codewords(codebooks: Floats, codes: Ints, sums: Floats) -> None:
    for row in range(len(codes)):
        for d in range(sums.shape[1]):
            sums[row, d] = 0
        for stage in range(codes.shape[1]):
            if 0 <= codes[row, stage] < codebooks.shape[1]:
                code = np.uint64(codes[row, stage])
                for d in range(sums.shape[1]):
                    sums[row, d] += codebooks[stage, code, d]


@kernel
def _cell_sums(values: Floats, codes: Ints, size: int) -> tuple[Floats, Ints]:
    sums = np.zeros((codes.shape[1], size, values.shape[1]), np.float32)
    counts = np.zeros((codes.shape[1], size), np.int64)
    for row in range(len(codes)):
        for stage in range(codes.shape[1]):
            if codes[row, stage] >= 0:
                code = np.uint64(codes[row, stage])
                counts[stage, code] += 1
                for d in range(values.shape[1]):
                    sums[stage, code, d] += values[row, d]
    return sums, counts


@summing_kernel
def _add_up_cells(x: Floats, labels: Ints, centres: Floats) -> tuple[np.ndarray, ...]:
    counts, distortions = np.zeros(len(centres), np.int64), np.zeros(len(centres), np.float64)
    offset_sums, errors = np.zeros_like(centres), np.zeros(len(x), np.float32)
    for row in range(len(x)):
        if labels[row] < 0:
            continue
        cell, error = np.uint64(labels[row]), np.float32(0)
        for d in range(x.shape[1]):
            offset = x[row, d] - centres[cell, d]
            offset_sums[cell, d] += offset
            error += offset * offset
        errors[row] = error
        counts[cell] += 1
        distortions[cell] += error
    return counts, offset_sums, errors, distortions
