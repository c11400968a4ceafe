"""The small network from which the gated memories are built."""

import math

import torch
from torch import Tensor, nn

from nnvq_torch._utils.sharding import assign
from nnvq_torch.kernels.decoder import perceptron


@torch.no_grad()
def reset_linear(
    layer: nn.Linear,
    generator: torch.Generator | None,
    gain: float = 1.0,
    first_biases: Tensor | None = None,
) -> None:
    """Draw a layer's weights as torch does, times `gain`. `first_biases` replace drawn ones."""
    bound = gain / math.sqrt(layer.in_features)
    for parameter in layer.parameters():
        drawn = torch.empty(parameter.shape, device="cpu", dtype=torch.float32)
        drawn.uniform_(-bound, bound, generator=generator)
        if parameter is layer.bias and first_biases is not None:
            drawn[: len(first_biases)] = first_biases
        assign(parameter, drawn)


class Perceptron(nn.Module):
    """A linear map plus one hidden layer."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, outputs)
        self.hidden = nn.Linear(inputs, width)
        self.output = nn.Linear(width, outputs, bias=False)

    def reset_parameters(
        self, generator: torch.Generator | None = None, *, silent: bool = False
    ) -> None:
        """A silent perceptron starts by giving zeros."""
        output_gain = 0 if silent else 1
        reset_linear(self.direct, generator, output_gain)
        reset_linear(self.hidden, generator)
        reset_linear(self.output, generator, output_gain)

    def forward(self, x: Tensor) -> Tensor:
        return perceptron(x.reshape(-1, x.shape[-1]), self.weights()).unflatten(0, x.shape[:-1])

    def weights(self) -> list[Tensor]:
        """As `perceptron` takes them."""
        direct, hidden = self.direct, self.hidden
        return [direct.weight, direct.bias, hidden.weight, hidden.bias, self.output.weight]
