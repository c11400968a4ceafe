"""What CELP's loop needs of a codebook for what the pitch predictor leaves."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch.kernels.scan import memories
from nnvq_torch.layers.codebook import ResidualCodebook

CUES = 5  # numbers that a codec tells the excitation about each subframe


class Context(NamedTuple):
    """What the decoder knows of a vector before it reads its code. Leading shapes agree."""

    log_scale: Tensor  # [..., vector], the size to expect of each sine in the weighted signal
    cues: Tensor  # [..., CUES]
    stages: Tensor  # [...]
    lag: Tensor  # [...]
    taps: Tensor  # [..., 3]
    response: Tensor  # [..., vector], of the weighting filter
    so_far: Tensor  # [..., 2 * vector]: the last vector's excitation, and this one's pitch part


class Choice(NamedTuple):
    """What is sent for a vector."""

    codes: Tensor  # [..., stages]
    gain: Tensor  # [...]: a code, or the gain itself where gains are not quantized


Searcher = Callable[[Tensor, Context, Tensor], tuple[Choice, Tensor, Tensor]]


class Excitation(nn.Module, ABC):
    """Its outputs are excitation vectors as they leave the weighting filter, started from rest."""

    state_size = 0
    codewords: ResidualCodebook

    @abstractmethod
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start afresh."""

    @abstractmethod
    def searcher(self, beam: int) -> Searcher:
        """From a target, its context and the state to the choice, its output and the next state."""

    @abstractmethod
    def forward(self, choice: Choice, context: Context, state: Tensor) -> Tensor:
        """The outputs, `[T, rows, vector]`, of choices that follow `state`."""


def memories_by_time(gates: Tensor, state: Tensor) -> Tensor:
    """The memory before each vector, `[T, rows, size]`, from its gates `[T, rows, 2, size]`."""
    if state.shape[1] == 0:
        return gates[:, :, 0]
    return memories(gates.transpose(0, 1), state).transpose(0, 1)


def log_response(filters: Tensor, vector: int) -> Tensor:
    """ln |1 / A(z)| at the frequency of each of a vector's sines."""
    delays = torch.arange(filters.shape[-1], device=filters.device)[:, None]
    angles = delays * frequencies(vector, filters)
    real, imaginary = filters @ angles.cos(), filters @ angles.sin()
    return real.square_().addcmul_(imaginary, imaginary).log_().mul_(-0.5)


def sines(vector: int, like: Tensor) -> Tensor:
    """`[samples, frequencies]`: the DST-IV, nearly the axes of noise that is filtered from rest."""
    times = torch.arange(0.5, vector, dtype=torch.float64, device=like.device)[:, None]
    return ((times * frequencies(vector, times)).sin() * math.sqrt(2 / vector)).to(like)


def frequencies(vector: int, like: Tensor) -> Tensor:
    """Of a vector's sines, in radians a sample."""
    return torch.arange(0.5, vector, device=like.device, dtype=like.dtype) * (torch.pi / vector)
