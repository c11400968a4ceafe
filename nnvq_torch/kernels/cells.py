"""Sums over the vectors that share a code, as k-means needs, and over a vector's codewords."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnvq_torch.kernels.forms import block_elements, primitive


def look_up(codebooks: Tensor, codes: Tensor) -> Tensor:
    """`sum_codewords` for `[..., n]` codes, with a gradient."""
    flat = codes.reshape(-1, codes.shape[-1])
    needs_grad = torch.is_grad_enabled() and codebooks.requires_grad
    sums = _LookUp.apply(codebooks, flat) if needs_grad else sum_codewords(codebooks, flat)
    return sums.view(*codes.shape[:-1], sums.shape[-1])


@primitive(lambda codebooks, codes: codebooks.new_empty((codes.shape[0], codebooks.shape[2])))
def sum_codewords(codebooks: Tensor, codes: Tensor) -> Tensor:
    """`[N, stages]` codes to `[N, dim]` sums of their codewords; one out of range adds nothing."""
    sums = codebooks.new_zeros((codes.shape[0], codebooks.shape[2]))
    for codebook, column in zip(codebooks.unbind(), codes.unbind(1), strict=True):
        nearest_row = column.clamp(0, len(codebook) - 1)
        sums = sums + codebook[nearest_row] * (nearest_row == column)[:, None]
    return sums


def _empty_sums(values: Tensor, codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    stages = codes.shape[1]
    return values.new_empty((stages, size, values.shape[1])), codes.new_empty((stages, size))


@primitive(_empty_sums)
def cell_sums(values: Tensor, codes: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For each stage and code, the sum of the `[N, dim]` values that have it, and their count.

    `codes` is `[N, stages]`, in which -1 is left out. The sums, `[stages, size, dim]`, are the same
    in every run.
    """
    columns = codes.T + 1
    counts = columns.new_zeros((len(columns), size + 1))
    counts.scatter_add_(1, columns, torch.ones_like(columns))
    sums = torch.stack([_add_by_label(values, column, size + 1)[1:] for column in columns])
    return sums, counts[:, 1:].contiguous()


def _empty_cells(x: Tensor, labels: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    counts, distortions = labels.new_empty(len(centres)), x.new_empty(len(centres)).double()
    return counts, centres.new_empty(centres.shape), x.new_empty(len(x)), distortions


@primitive(_empty_cells)
def add_up_cells(
    x: Tensor, labels: Tensor, centres: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What a Lloyd step needs of `[N, dim]` vectors, of which the i-th is in cell `labels[i]`.

    Returns each cell's count and the sum of its vectors' offsets from its centre; each vector's
    squared distance from that centre; and each cell's sum of those, in float64.
    """
    offset_sums, errors = torch.zeros_like(centres), x.new_empty(len(x))
    step = max(len(centres), 2 * block_elements(x.device) // x.shape[1])  # never a whole copy
    for start in range(0, len(x), step):
        span = slice(start, start + step)
        offsets = x[span] - centres[labels[span]]
        offset_sums += _add_by_label(offsets, labels[span], len(centres))
        errors[span] = offsets.square().sum(1)
    distortions = _add_by_label(errors.double(), labels, len(centres))
    return torch.bincount(labels, minlength=len(centres)), offset_sums, errors, distortions


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, codebooks: Tensor, codes: Tensor) -> Tensor:
        context.save_for_backward(codes)
        context.size = codebooks.shape[1]
        return sum_codewords(codebooks, codes)

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_sums: Tensor) -> tuple[Tensor, None]:
        return cell_sums(grad_sums, context.saved_tensors[0], context.size)[0], None


def _add_by_label(values: Tensor, labels: Tensor, size: int) -> Tensor:
    sums = values.new_zeros((size, *values.shape[1:]))
    if values.is_cuda:  # index_add_ adds in a different order each time there
        return sums.index_put_((labels,), values, accumulate=True)
    return sums.index_add_(0, labels, values)
