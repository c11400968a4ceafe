"""The equations of `PredictiveNNVQ`'s decoder, which its search and its decoding share."""

from collections.abc import Sequence

import torch
from torch import Tensor

MEMORY_RANGE = 3.0
OUTPUT_RANGE = 4.0  # of the shift, and of the log of the scale
MAX_DECAY = 0.999


def soft_limit(values: Tensor, limit: float = 1.0) -> Tensor:
    """`limit * tanh(values / limit)`."""
    if values.is_cpu:  # where torch computes a sigmoid several times as fast
        return torch.rsub((values * (-2 / limit)).sigmoid_(), limit, alpha=2 * limit)
    return values.tanh() if limit == 1 else (values / limit).tanh_() * limit


def perceptron(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """A linear map plus one hidden layer, `[N, inputs]` to `[N, outputs]`."""
    direct, direct_bias, hidden, hidden_bias, output = weights
    inner = torch.addmm(hidden_bias, x, hidden.T).relu_()
    return torch.addmm(direct_bias, x, direct.T).addmm_(inner, output.T)


def predict(memory: Tensor, head: Sequence[Tensor], innovation: Tensor) -> tuple[Tensor, Tensor]:
    """Shift and scale of the next frame's codebook, each `[N, dim]`, from `[N, 1 + hidden]`."""
    # Unbounded, one repeated code could drive a shift that only that code cancels: a lock-up.
    outputs = soft_limit(perceptron(soft_limit(memory, MEMORY_RANGE), head), OUTPUT_RANGE)
    shift, log_scale = outputs.chunk(2, -1)
    # A stream's first frame has nothing to be predicted from, so it gets the data's own scale.
    size = innovation.where(memory[:, :1] > 0, 1.0)
    return size * shift, size * log_scale.exp()


def gates(cell_output: Tensor) -> Tensor:
    """`[..., 2 * size]` to the `decay` and `drive` of h' = decay * h + drive, `[..., 2, size]`."""
    decay, value = cell_output.chunk(2, -1)
    # Gates of either sign keep different paths apart, which is what a wide beam needs.
    decay = MAX_DECAY * soft_limit(decay)
    return torch.stack([decay, (1 - decay * decay).sqrt() * value], -2)


def memory_gates(words: Tensor, cell: Sequence[Tensor]) -> Tensor:
    """The `gates`, `[N, 2, 1 + hidden]`, of first-stage codewords `[N, dim]`.

    The memory's first unit keeps nothing and is driven to 1: it says that the stream has started.
    """
    started = torch.arange(2, dtype=words.dtype, device=words.device).expand(words.shape[0], 2)
    return torch.cat([started[..., None], gates(perceptron(words, cell))], -1)
