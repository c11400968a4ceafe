"""The parts of a recurrent quantizer's memory, which reads codes and never outputs."""

import math

import torch
from torch import Tensor, nn

from nnvq_torch.kernels.perceptron import Perceptron

_MAX_KEEP = 0.999


def soft_limit(values: Tensor, limit: float = 1.0) -> Tensor:
    """`limit * tanh(values / limit)`, by a sigmoid, which torch computes several times as fast."""
    return (values * (2 / limit)).sigmoid_().mul(2 * limit).sub_(limit)


@torch.no_grad()
def draw_linear(layer: nn.Linear, source: torch.Generator | None, gain: float = 1.0) -> None:
    """Draw a layer's weights as torch does, times `gain`, from `source`."""
    bound = gain / math.sqrt(layer.in_features)
    for parameter in layer.parameters():
        parameter.copy_(torch.empty(parameter.shape).uniform_(-bound, bound, generator=source))


class Block(nn.Module):
    """A linear map plus one hidden layer."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, outputs)
        self.hidden = nn.Linear(inputs, width)
        self.output = nn.Linear(width, outputs, bias=False)

    def draw_weights(self, source: torch.Generator | None, *, silent: bool = False) -> None:
        """A silent block starts by giving zeros."""
        for layer in (self.direct, self.hidden, self.output):
            draw_linear(layer, source, gain=0 if silent and layer is not self.hidden else 1)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return self.bound()(x)
        return self.bound()(x.reshape(-1, x.shape[-1])).unflatten(0, x.shape[:-1])

    def bound(self, before: float = 1.0, after: float = 1.0) -> Perceptron:
        """`after * forward(before * x)` for `[N, inputs]`, ready for the many calls of a search."""
        direct, hidden = self.direct, self.hidden
        weights = direct.weight, direct.bias, hidden.weight, hidden.bias, self.output.weight
        return Perceptron(weights, before, after)


def gates(cell_output: Tensor) -> tuple[Tensor, Tensor]:
    """The `keep` and `drive` of h' = keep * h + drive, a contraction, from `[..., 2 * size]`."""
    keep, value = cell_output.chunk(2, -1)
    # Gates of either sign keep different paths apart, which is what a wide beam needs.
    keep = (keep + keep).sigmoid_().mul(2 * _MAX_KEEP).sub_(_MAX_KEEP)  # that times tanh
    return keep, (1 - keep * keep).sqrt_() * value
