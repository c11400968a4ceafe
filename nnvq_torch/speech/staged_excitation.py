"""The codec's excitation: a recurrent quantizer with as many stages as each subframe is given."""

import math

import torch
from torch import Tensor, nn

from nnvq_torch.kernels.decoder import gates, soft_limit
from nnvq_torch.kernels.scan import advance
from nnvq_torch.kernels.stage_search import extend_paths
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.perceptron import Perceptron
from nnvq_torch.speech.excitation import (
    CUES,
    Choice,
    Context,
    Excitation,
    Searcher,
    frequencies,
    memories_by_time,
    sines,
)

_MEMORY, _WIDTH = 16, 96
_LOG_SCALE_RANGE = 5.0
_GAIN_SPAN = 0.3  # the first gains lie within exp(±this * their bits)


class StagedExcitation(Excitation):
    """Residual codebooks of sines, which a memory of past codes and the context scale one by one.

    It is `PredictiveNNVQ`'s decoder without the linear prediction, which CELP's filters make. As
    the codewords lie after the weighting filter, the weighted error is a plain distance, and as
    nothing reads the excitation itself, a difference in rounding cannot grow.
    """

    state_size = _MEMORY

    def __init__(self, vector: int, size: int, stages: int, gains: int) -> None:
        super().__init__()
        self.codewords = ResidualCodebook(stages, size, vector)
        self.log_gains = nn.Parameter(torch.zeros(gains))
        self.cell = Perceptron(vector + 4, 2 * _MEMORY, 2 * _MEMORY)
        self.head = Perceptron(_MEMORY + vector + CUES + 4, _WIDTH, 2 * vector)

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.cell.reset_parameters(generator)
        self.head.reset_parameters(generator, silent=True)
        weight = self.codewords.weight
        sizes = 0.25 * 0.9 ** torch.arange(len(weight), device="cpu")[:, None, None]
        self.codewords.start_from(
            sizes * torch.randn(weight.shape, generator=generator, device="cpu")
        )
        span = _GAIN_SPAN * math.log2(len(self.log_gains))
        self.log_gains.copy_(torch.linspace(-span, span, len(self.log_gains), device="cpu"))

    def searcher(self, beam: int) -> Searcher:
        words, gains = self.codewords.weight, self.log_gains.exp()[:, None]
        basis = sines(words.shape[-1], words)

        def search(
            target: Tensor, context: Context, state: Tensor
        ) -> tuple[Choice, Tensor, Tensor]:
            scale = self._scale(state, context)
            scales = scale[:, None] * gains  # each gain starts a path of its own
            targets = (target @ basis)[:, None].expand_as(scales)
            costs = scales.new_zeros(scales.shape[:2])
            _, parent, codes = extend_paths(targets, scales, costs, words, beam, 1, context.stages)
            choice = Choice(codes[:, 0], parent[:, 0])
            state = advance(self._gates(choice, context), state)
            return choice, self._output(choice, scale, basis), state

        return search

    def forward(self, choice: Choice, context: Context, state: Tensor) -> Tensor:
        scale = self._scale(memories_by_time(self._gates(choice, context), state), context)
        return self._output(choice, scale, sines(scale.shape[-1], scale))

    def _output(self, choice: Choice, scale: Tensor, basis: Tensor) -> Tensor:
        return (
            self.log_gains.exp()[choice.gain, None] * scale * self.codewords.total(choice.codes)
        ) @ basis.T

    def _gates(self, choice: Choice, context: Context) -> Tensor:
        gain = self.log_gains[choice.gain] * (context.stages > 0)
        first = self.codewords(choice.codes[..., :1])[..., 0, :]
        return gates(self.cell(torch.cat([first, gain[..., None], context.taps], -1)))

    def _scale(self, memory: Tensor, context: Context) -> Tensor:
        expected, lag = context.log_scale, context.lag[..., None].to(memory)
        shape = expected - expected.mean(-1, keepdim=True)
        inputs = torch.cat([soft_limit(memory), shape, context.cues, context.taps, 50 / lag], -1)
        offset, depth = self.head(inputs).chunk(2, -1)
        harmonics = (frequencies(shape.shape[-1], shape) * lag).cos()
        return (expected + soft_limit(offset.addcmul(depth, harmonics), _LOG_SCALE_RANGE)).exp()
