"""The offset and scale that bring any input to the units in which the models work."""

import torch
from torch import Tensor, nn

from nnvq_torch.ranks import Ranks

_OUTLIER = 30.0  # in standard deviations: one wild value must not set the scale for many batches
_FARTHEST = 1e12  # in units: squared distances stay finite in float32
_PROBE = 1024  # vectors that tell what is wild
_TINY = 1e-30


class Units(nn.Module):
    """Running `mean`, `[dim]`, and standard deviation `spread` of the training input."""

    mean: Tensor
    spread: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("spread", torch.ones(()))

    def normalise(self, x: Tensor) -> Tensor:
        """From the input's units to the model's."""
        return (x - self.mean).div_(self.spread).clamp_(-_FARTHEST, _FARTHEST)

    def restore(self, y: Tensor) -> Tensor:
        """From the model's units to the input's."""
        # A copy, since a second training call may update the buffer before this one's backward.
        return torch.addcmul(self.mean, y, self.spread.clone())

    @torch.no_grad()
    def reset(self, vectors: Tensor) -> None:
        """Measure `[N, dim]` vectors, with rare wild values cut back."""
        probe = vectors[:: 1 + len(vectors) // _PROBE]
        centre = probe.median(0).values
        sizes = (probe - centre).abs().amax(1)
        limit = _OUTLIER * float(sizes.kthvalue(len(sizes) - len(sizes) // 500).values)
        offsets = (vectors - centre).clamp_(-limit or None, limit or torch.inf)
        self.mean.copy_(centre + offsets.mean(0))
        offsets -= offsets.mean(0)
        peak = offsets.abs().max().clamp(min=_TINY)  # the squares themselves could overflow
        spread = peak * (offsets / peak).square().mean().sqrt()
        self.spread.copy_(torch.where(spread > _TINY, spread, 1))

    @torch.no_grad()
    def update(self, vectors: Tensor, rate: float, ranks: Ranks) -> None:
        """Move a share `rate` of the way toward the statistics of `[N, dim]` vectors."""
        z = self.tame(vectors)
        totals = torch.cat(
            [
                z.sum(0),
                torch.linalg.vector_norm(z).square()[None] / z.shape[1],
                z.new_full((1,), len(z)),
            ]
        )
        ranks.add_up([totals])
        shift, power = rate * totals[:-2] / totals[-1], totals[-2] / totals[-1]
        self.mean.add_(shift * self.spread)
        variance = (1 - rate) + rate * power - shift.square().mean()
        self.spread.mul_(variance.clamp(min=1 - rate).sqrt()).clamp_(min=_TINY)

    def tame(self, x: Tensor) -> Tensor:
        """`normalise`, with outliers cut back for use in statistics."""
        limit = _OUTLIER * len(self.mean) ** 0.5  # one dimension may hold all of the variance
        return (x - self.mean).div_(self.spread).clamp_(-limit, limit)
