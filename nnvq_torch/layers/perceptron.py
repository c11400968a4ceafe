"""The parts of a recurrent quantizer's memory, which reads codes and never outputs."""

import math

import torch
from torch import Tensor, nn

from nnvq_torch.kernels.decoder import perceptron


@torch.no_grad()
def draw_linear(layer: nn.Linear, source: torch.Generator | None, gain: float = 1.0) -> None:
    """Draw a layer's weights as torch does, times `gain`, from `source`."""
    bound = gain / math.sqrt(layer.in_features)
    for parameter in layer.parameters():
        drawn = torch.empty(parameter.shape, device="cpu").uniform_(-bound, bound, generator=source)
        parameter.copy_(drawn)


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
        return perceptron(x.reshape(-1, x.shape[-1]), self.weights()).unflatten(0, x.shape[:-1])

    def weights(self) -> list[Tensor]:
        """As `perceptron` takes them."""
        direct, hidden = self.direct, self.hidden
        return [direct.weight, direct.bias, hidden.weight, hidden.bias, self.output.weight]
