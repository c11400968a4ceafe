"""A linear map plus one hidden layer, for the many small calls of a search and for large ones."""

from typing import Any

import torch
from torch import Tensor

from nnvq_torch.kernels import fused

_FEW_ROWS = 8  # fewer would leave most of the fused kernel's lanes empty


class Perceptron:
    """`after * (direct(y) + output(relu(hidden(y))))` of `y = before * x`, `[N, inputs]`.

    `weights` are those of `direct`, its bias, those of `hidden`, its bias, and those of `output`.
    """

    def __init__(self, weights: tuple[Tensor, ...], before: float, after: float) -> None:
        self.weights, self.before, self.after = weights, before, after
        self._arrays: tuple[Any, ...] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if not fused.suits(x) or x.shape[0] < _FEW_ROWS:
            return self.in_torch(x)
        if torch.is_grad_enabled():
            return _Fused.apply(self, x, *self.weights)
        return self.fused(x)

    def in_torch(self, x: Tensor) -> Tensor:
        """On any device."""
        direct, bias, *_, output = self.weights
        linear = torch.addmm(bias, x, direct.T, alpha=self.before)
        return linear.addmm_(self.inner(x), output.T, beta=self.after, alpha=self.after)

    def inner(self, x: Tensor) -> Tensor:
        """The hidden layer's values."""
        return torch.addmm(self.weights[3], x, self.weights[2].T, alpha=self.before).relu_()

    def fused(self, x: Tensor) -> Tensor:
        """For float32 on a CPU, with no gradient."""
        if self._arrays is None:
            self._arrays = tuple(weight.detach().contiguous().numpy() for weight in self.weights)
        rows = x.contiguous().numpy()
        return torch.from_numpy(
            fused.module("perceptron").apply_rows(rows, self._arrays, self.before, self.after)
        )


class _Fused(torch.autograd.Function):
    """Training uses the same kernel, so that its output is the decoder's to the last bit."""

    @staticmethod
    def forward(context: Any, layer: Perceptron, x: Tensor, *weights: Tensor) -> Tensor:
        context.layer = layer
        context.save_for_backward(x, *weights)
        return layer.fused(x)

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        layer, (x, direct, _, hidden, _, output) = context.layer, context.saved_tensors
        inner, pull = layer.inner(x), pull * layer.after
        inward = (pull @ output).mul_(inner.sign())
        to_x = (pull @ direct).addmm_(inward, hidden, beta=layer.before, alpha=layer.before)
        to_direct, to_hidden = ((part.T @ x).mul_(layer.before) for part in (pull, inward))
        return None, to_x, to_direct, pull.sum(0), to_hidden, inward.sum(0), pull.T @ inner
