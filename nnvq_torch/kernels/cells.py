"""Sums over the vectors that share a label."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.kernels import fused
from nnvq_torch.kernels.nearest import block_elements, nearest


class Cells(NamedTuple):
    """What each centre holds of `[N, dim]` vectors."""

    centres: Tensor  # [cells, dim]
    labels: Tensor  # [N]
    counts: Tensor  # [cells]
    pull: Tensor  # [cells, dim], the sum of the vectors' offsets from their centre
    errors: Tensor  # [N], each vector's squared distance from that centre
    distortions: Tensor  # [cells], the sum of those, in float64

    @staticmethod
    def of(x: Tensor, centres: Tensor, labels: Tensor | None = None) -> "Cells":
        """Vector i is in cell `labels[i]`; by default, in that of the nearest centre."""
        labels = nearest(x, centres) if labels is None else labels
        if not fused.suits(x):
            return Cells(centres, labels, *add_up_in_torch(x, labels, centres))
        arrays = (part.contiguous().numpy(force=True) for part in (x, labels, centres))
        return Cells(
            centres, labels, *map(torch.from_numpy, fused.module("cells").add_up_cells(*arrays))
        )

    @property
    def distortion(self) -> float:
        """The mean squared error of an element."""
        return float(self.distortions.sum()) / (len(self.labels) * self.pull.shape[1])

    def centroids(self) -> Tensor:
        """Each cell's mean; an empty cell keeps its centre."""
        return self.centres.addcdiv(self.pull, self.counts.clamp(min=1)[:, None])

    def offsets(self, x: Tensor) -> Tensor:
        """Each of the vectors `x`, less its centre."""
        return self.centres.index_select(0, self.labels).neg_().add_(x)


def add_up_in_torch(x: Tensor, labels: Tensor, centres: Tensor) -> tuple[Tensor, ...]:
    """The sums of `Cells` on any device, in blocks, so that the vectors are never copied whole."""
    pull, errors = torch.zeros_like(centres), x.new_empty(len(x))
    step = max(len(centres), 2 * block_elements(x.device) // x.shape[1])
    for start in range(0, len(x), step):
        span = slice(start, start + step)
        offsets = centres.index_select(0, labels[span]).neg_().add_(x[span])
        pull += cell_sums(offsets, labels[span], len(centres))
        errors[span] = torch.linalg.vector_norm(offsets, dim=1).square_()
    distortions = cell_sums(errors.double(), labels, len(centres))
    return torch.bincount(labels, minlength=len(centres)), pull, errors, distortions


def cell_sums(values: Tensor, labels: Tensor, size: int) -> Tensor:
    """`[N, ...]` values to `[size, ...]` sums by label, the same in every run."""
    sums = values.new_zeros((size, *values.shape[1:]))
    if values.is_cuda:  # index_add_ adds in a different order each time there
        return sums.index_put_((labels,), values, accumulate=True)
    return sums.index_add_(0, labels, values)
