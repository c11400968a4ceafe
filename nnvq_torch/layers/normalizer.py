"""The offset and scale that bring any input to the units in which the models work."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch._utils.ranks import Ranks

_OUTLIER = 30.0  # in standard deviations: one wild value must not set the scale for many batches
_FARTHEST = 1e12  # in units: squared distances stay finite in float32
_PROBE = 1024  # vectors that tell what is wild
_TINY, _ROUNDING = 1e-30, 2.0**-24


class Normalizer(nn.Module):
    """Running `mean`, `[dim]`, and one standard deviation, `spread`, of the training input."""

    mean: Tensor
    spread: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(()))

    def reset_parameters(self) -> None:
        """Leave the input as it is."""
        self.mean.zero_()
        self.spread.fill_(1)

    def normalize(self, x: Tensor) -> Tensor:
        """From the input's units to the model's."""
        return (x - self.mean).div_(self.spread).clamp_(-_FARTHEST, _FARTHEST)

    def denormalize(self, y: Tensor) -> Tensor:
        """From the model's units to the input's."""
        return torch.addcmul(self.mean, y, self.spread)

    @torch.no_grad()
    def fit(self, vectors: Tensor, is_sample: bool = False) -> None:
        """Measure `[N, dim]` vectors, with rare wild values cut back.

        If they are all the same and stand for all the data, the scale is as small as rounding, so
        that any output comes back as that vector. Otherwise it is 1, until a batch shows more.
        """
        probe = vectors[:: 1 + len(vectors) // _PROBE]
        # On a GPU, torch's median is refused among deterministic algorithms.
        centre = probe.median(0).values if probe.is_cpu else probe.msort()[(len(probe) - 1) // 2]
        sizes = (probe - centre).abs().amax(1)
        limit = _OUTLIER * float(sizes.topk(1 + len(sizes) // 500).values[-1])
        offsets = vectors - centre
        if limit > 0:  # it is zero if nearly all the vectors are the same
            offsets.clamp_(-limit, limit)
        self.mean.copy_(centre + offsets.mean(0))
        offsets -= offsets.mean(0)
        peak = offsets.abs().max().clamp(min=_TINY)  # the squares themselves could overflow
        std = peak * (offsets / peak).square().mean().sqrt()
        if_constant = (_ROUNDING * self.mean.abs().max()).clamp(min=_TINY) if is_sample else 1.0
        self.spread.copy_(torch.where(std > _TINY, std, if_constant))

    @torch.no_grad()
    def update(
        self, x: Tensor, mask: Tensor | None, wanted: Tensor, rate: float, ranks: Ranks
    ) -> None:
        """Move a share `rate` of the way toward `[rows, T, dim]` frames, unless not `wanted`."""
        z = self.clipped(x) if mask is None else self.clipped(x).mul_(mask[..., None])
        sums, squares = z.sum((0, 1)), torch.linalg.vector_norm(z).square()
        count: Any = z.shape[:2].numel() if mask is None else mask.sum(dtype=z.dtype)
        if ranks.count > 1:
            count = z.new_zeros(()) + count
            ranks.add_up([sums, squares, count])
        # In the present units the past has mean 0 and variance 1. Mixed with the batch, it has:
        mean = sums * (rate / count)
        added = (squares * (rate / count) - mean.dot(mean)).clamp_(min=0)
        std = (added / len(mean) + (1 - rate)).sqrt_()
        torch.where(wanted, self.mean.addcmul(mean, self.spread), self.mean, out=self.mean)
        torch.where(wanted, std.mul_(self.spread).clamp_(min=_TINY), self.spread, out=self.spread)

    def clipped(self, x: Tensor) -> Tensor:
        """`normalize`, with outliers cut back for use in statistics."""
        limit = _OUTLIER * len(self.mean) ** 0.5  # one dimension may hold all of the variance
        return (x - self.mean).div_(self.spread).clamp_(-limit, limit)


def power_of_two_scale(vectors: Tensor) -> float:
    """The power of two nearest to the standard deviation of `[N, dim]` vectors; 1 if it is zero."""
    std = float(vectors.double().var(0, correction=0).mean().sqrt())
    return 2.0 ** round(math.log2(std)) if std > _TINY else 1.0
