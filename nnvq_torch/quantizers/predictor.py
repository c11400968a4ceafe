"""The linear part of the prediction: fitted by least squares, and stable by construction."""

import torch
from torch import Tensor, nn

from nnvq_torch.quantizers.base import present
from nnvq_torch.ranks import Ranks

# The predictor is fed quantized values. Fitting it as if they held this much noise, as a share of
# the innovation, keeps it from amplifying the quantizer's errors.
_NOISE = 0.1
_MAX_POLE = 0.995
# Later stages fade faster. The first stage then takes over what they leave, so a stream that is
# cut to fewer stages after encoding keeps a bounded error instead of drifting.
_MAX_LATER_POLE = 0.85
_CARRY, _MAX_CARRY = 0.15, 1.5  # the share of a carried error that the next frame fails to remove
_MIN_INNOVATION = 1e-2


class LinearPredictor(nn.Module):
    """Matrices that carry one output to the next, and the size of what they cannot predict.

    `matrices[0]` serves the first stage and `matrices[1]` the later ones. `emphasis`, `[dim]`,
    weighs each dimension's error by how much of it is carried into the next frame.
    """

    matrices: Tensor
    innovation: Tensor
    emphasis: Tensor
    moments: Tensor
    pairs: Tensor

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.register_buffer("matrices", torch.zeros(2, dim, dim))
        self.register_buffer("innovation", torch.ones(()))
        self.register_buffer("emphasis", torch.ones(dim))
        self.register_buffer("moments", torch.zeros(3, dim, dim))  # before², before·after, after²
        self.register_buffer("pairs", torch.zeros(()))  # how many the moments rest on

    @torch.no_grad()
    def observe(self, z: Tensor, mask: Tensor | None, rate: float, ranks: Ranks) -> None:
        """Take in normalised sequences `[rows, T, dim]`, forgetting a share `rate` of the past."""
        paired = None if mask is None else mask[:, 1:]
        before, after = present(z[:, :-1], paired), present(z[:, 1:], paired)
        sums = torch.stack([before.T @ before, before.T @ after, after.T @ after])
        count = z.new_full((), len(before))
        ranks.add_up([sums, count])
        self.pairs.mul_(1 - rate).add_(count)
        self.moments.lerp_(sums / count.clamp(min=1), count / self.pairs.clamp(min=1))

    @torch.no_grad()
    def refit(self) -> None:
        """Solve for the matrices.

        In whitened coordinates the predictor's singular values are correlations. Capping them
        below one makes the loop a contraction, and dropping those that chance explains leaves
        unordered data with no prediction at all.
        """
        before, cross, after = self.moments.cpu().double()
        dim, pairs = len(before), float(self.pairs)
        if pairs <= 4 * dim or before.trace() <= 0:
            self.matrices.zero_()
            self.innovation.fill_(1)
            self.emphasis.fill_(1)
            return
        covariance = (before + after) / 2
        floor = _MIN_INNOVATION**2 * covariance.trace() / dim * torch.eye(dim)
        noise = _NOISE * _error(torch.linalg.solve(covariance + floor, cross), before, cross, after)
        root = torch.linalg.cholesky(covariance + floor + noise / dim * torch.eye(dim))
        whiten = root.inverse()
        left, correlations, right = torch.linalg.svd(whiten @ cross @ whiten.T)
        chance = 4 * dim / pairs
        correlations = ((correlations.square() - chance).clamp(min=0) / (1 - chance)).sqrt()
        first, later = (
            whiten.T @ (left * correlations.clamp(max=pole)) @ right @ root.T
            for pole in (_MAX_POLE, _MAX_LATER_POLE)
        )
        share = _error(first, before, cross, after) / covariance.trace()
        self.matrices.copy_(torch.stack([first, later]))
        self.emphasis.copy_((1 + _CARRY * first.square().sum(1)).clamp(max=_MAX_CARRY).sqrt())
        self.innovation.copy_(share.sqrt().clamp(_MIN_INNOVATION, 1))


def _error(matrix: Tensor, before: Tensor, cross: Tensor, after: Tensor) -> Tensor:
    """The mean squared norm of what `matrix` fails to predict."""
    return (after.trace() + (matrix * (before @ matrix - 2 * cross)).sum()).clamp(min=0)
