"""The linear part of the prediction: fitted by least squares, and stable by construction."""

from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch._utils.host import HostCopy, to_device
from nnvq_torch._utils.ranks import Ranks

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
        self._on_host = HostCopy()

    def reset_parameters(self) -> None:
        """Predict nothing, and forget what was observed."""
        for buffer in (self.matrices, self.moments, self.pairs):
            buffer.zero_()
        self.innovation.fill_(1)
        self.emphasis.fill_(1)
        self._on_host.forget()

    def fit(self, z: Tensor, mask: Tensor) -> None:
        """Start afresh from normalized sequences, `[rows, T, dim]`."""
        self.reset_parameters()
        self.observe(z, mask, 1.0, Ranks())
        self.refit()

    def innovations(self, z: Tensor) -> Tensor:
        """What each frame adds to its prediction from the one before, scaled to unit variance."""
        later = (z[:, 1:] - z[:, :-1] @ self.matrices[0]) / self.innovation
        return torch.cat([z[:, :1], later], 1)

    @torch.no_grad()
    def observe(self, z: Tensor, counted: Tensor, rate: float, ranks: Ranks) -> None:
        """Take in normalized sequences `[rows, T, dim]`, forgetting a share `rate` of the past.

        Only each row's leading frames that are `counted` matter. With no pair, nothing changes.
        """
        paired = counted[:, 1:, None]
        before, after = (part.where(paired, 0).flatten(0, 1) for part in (z[:, :-1], z[:, 1:]))
        sums = torch.stack([before.T @ before, before.T @ after, after.T @ after])
        count = paired.sum(dtype=z.dtype)
        ranks.add_up([sums, count])
        self.pairs.addcmul_(self.pairs, count.sign(), value=-rate).add_(count)
        self.moments.lerp_(sums / count.clamp(min=1), count / self.pairs.clamp(min=1))
        self._on_host.forget()

    def prepare_refit(self) -> None:
        """Send the moments to the host, so that a later `refit` need not wait for a GPU."""
        self._on_host.send_for(self.moments, self.pairs)

    @torch.no_grad()
    def refit(self, wanted: Tensor | None = None) -> None:
        """Solve for the matrices, and take them unless the flag `wanted` is false."""
        moments, pairs = self._on_host.take(self.moments, self.pairs)
        solution = _solve(*moments.double(), pairs.tolist())  # type: ignore[call-arg]
        for buffer, value in zip(
            (self.matrices, self.emphasis, self.innovation), solution, strict=True
        ):
            value = to_device(value, buffer)
            buffer.copy_(value if wanted is None else value.where(wanted, buffer))

    def _load_from_state_dict(self, *args: Any) -> None:
        self._on_host.forget()
        super()._load_from_state_dict(*args)


def _solve(before: Tensor, cross: Tensor, after: Tensor, pairs: float) -> tuple[Tensor, ...]:
    """The matrices, emphasis and innovation, from moments in float64 on the CPU.

    In whitened coordinates the predictor's singular values are correlations. Capping them
    below one makes the loop a contraction, and dropping those that chance explains leaves
    unordered data with no prediction at all.
    """
    dim = len(before)
    if pairs <= 4 * dim or not before.numpy().any():
        return before.new_zeros((2, dim, dim)), before.new_ones(dim), before.new_ones(())
    covariance, identity = (before + after) / 2, before.new_ones(dim).diag()
    floor = _MIN_INNOVATION**2 * covariance.trace() / dim * identity
    noise = _NOISE * _error(torch.linalg.solve(covariance + floor, cross), before, cross, after)
    root = torch.linalg.cholesky(covariance + floor + noise / dim * identity)
    whiten = torch.linalg.solve_triangular(root, identity, upper=False)
    white = whiten @ cross @ whiten.T
    squares, axes = torch.linalg.eigh(white.T @ white)  # several times as fast as an SVD
    chance = 4 * dim / pairs
    correlations = ((squares - chance).clamp(min=0) / (1 - chance)).sqrt()
    left, right = whiten.T @ white @ (axes / squares.clamp(min=chance).sqrt()), (root @ axes).T
    first, later = (
        left * correlations.clamp(max=pole) @ right for pole in (_MAX_POLE, _MAX_LATER_POLE)
    )
    share = _error(first, before, cross, after) / covariance.trace()
    emphasis = (1 + _CARRY * first.square().sum(1)).clamp(max=_MAX_CARRY).sqrt()
    return torch.stack([first, later]), emphasis, share.sqrt().clamp(_MIN_INNOVATION, 1)


def _error(matrix: Tensor, before: Tensor, cross: Tensor, after: Tensor) -> Tensor:
    """The mean squared norm of what `matrix` fails to predict."""
    return (after.trace() + (matrix * (before @ matrix - 2 * cross)).sum()).clamp(min=0)
