"""The excitations of the paper's Table 3: one codebook, at whatever gain fits best."""

import torch
from torch import Tensor

from nnvq_torch.kernels.decoder import gates, soft_limit
from nnvq_torch.kernels.scan import advance
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.perceptron import Perceptron
from nnvq_torch.speech.excitation import (
    Choice,
    Context,
    Excitation,
    Searcher,
    memories_by_time,
    sines,
)
from nnvq_torch.speech.lpc import convolution_matrix

_MEMORY, _WIDTH = 16, 256
_OUTPUT_RANGE = 4.0


class PlainExcitation(Excitation):
    """Gaussian codewords, which training may move."""

    def __init__(self, vector: int, size: int, *, trained: bool = True) -> None:
        super().__init__()
        self.codewords = ResidualCodebook(1, size, vector, learnable=trained)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.codewords.reset_parameters(generator)

    def searcher(self, beam: int) -> Searcher:
        def search(
            target: Tensor, context: Context, state: Tensor
        ) -> tuple[Choice, Tensor, Tensor]:
            shift, matrix = self._transform(state, context)
            shapes = self.codewords.weight[0] @ matrix
            products = (shapes @ (target - shift)[..., None])[..., 0]
            gains = products / (shapes.square().sum(-1) + 1e-20)
            codes = (gains * products).argmax(1, keepdim=True)
            choice = Choice(codes, gains.gather(1, codes)[:, 0])
            state = advance(self._gates(choice, context), state)
            return choice, self._output(choice, shift, matrix), state

        return search

    def forward(self, choice: Choice, context: Context, state: Tensor) -> Tensor:
        memories = memories_by_time(self._gates(choice, context), state)
        return self._output(choice, *self._transform(memories, context))

    def _output(self, choice: Choice, shift: Tensor, matrix: Tensor) -> Tensor:
        return shift + choice.gain[..., None] * (self.codewords(choice.codes) @ matrix)[..., 0, :]

    def _transform(self, memory: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """A codeword's output is `shift + gain * codeword @ matrix`."""
        return torch.zeros_like(context.response), convolution_matrix(context.response)

    def _gates(self, choice: Choice, context: Context) -> Tensor:
        """The `decay` and `drive` of the memory, of which a plain codebook has none."""
        return context.taps.new_empty((*context.taps.shape[:-1], 2, 0))


class RecurrentExcitation(PlainExcitation):
    """An NNVQ: a recurrent network moves the codebook, and shapes it in time and in frequency.

    The network reads past codes, the excitation so far, and the filters.
    """

    state_size = _MEMORY

    def __init__(self, vector: int, size: int) -> None:
        super().__init__(vector, size)
        self.cell = Perceptron(vector + 1, 2 * _MEMORY, 2 * _MEMORY)
        self.head = Perceptron(_MEMORY + 5 * vector + 5, _WIDTH, 3 * vector)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        super().reset_parameters(generator)
        self.cell.reset_parameters(generator)
        self.head.reset_parameters(generator, silent=True)

    def _transform(self, memory: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        size = _size(context)
        so_far = context.so_far / size
        known = [soft_limit(memory), context.log_scale, so_far, so_far.abs(), context.taps]
        inputs = torch.cat([*known, 50 / context.lag[..., None].to(size), size.log() / 2 + 1], -1)
        shift, by_sine, by_sample = soft_limit(self.head(inputs), _OUTPUT_RANGE).chunk(3, -1)
        filtered = convolution_matrix(context.response)
        shaping = (
            by_sine.exp()[..., None]
            * sines(shift.shape[-1], shift).T
            * by_sample.exp()[..., None, :]
        )
        return 0.1 * size * (shift[..., None, :] @ filtered)[..., 0, :], shaping @ filtered

    def _gates(self, choice: Choice, context: Context) -> Tensor:
        gain = choice.gain[..., None]
        word = gain.sign() * self.codewords(choice.codes)[..., 0, :]
        return gates(self.cell(torch.cat([word, (gain.abs() / _size(context)).tanh()], -1)))


def _size(context: Context) -> Tensor:
    return (context.so_far.square().mean(-1, keepdim=True) + 1e-8).sqrt()
