"""A quantizer whose memory of past codes moves and scales its codebook."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch._utils.devices import cpu_seconds
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_float, check_int
from nnvq_torch.kernels.cells import look_up
from nnvq_torch.kernels.decoder import memory_gates, predict
from nnvq_torch.kernels.forms import small_steps
from nnvq_torch.kernels.recurrent_search import recurrent_search
from nnvq_torch.kernels.scan import advance, matrix_scan, memories
from nnvq_torch.layers.codebook import ResidualCodebook
from nnvq_torch.layers.frames import Decoded, last_present, next_state
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.layers.perceptron import Perceptron, reset_linear
from nnvq_torch.layers.predictor import LinearPredictor
from nnvq_torch.quantizers.base import COMMITMENT, MAX_HIDDEN, RATE_PENALTY, Quantizer
from nnvq_torch.quantizers.composite import split
from nnvq_torch.search.settings import Search
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.decoder import DecoderFit, Plan
from nnvq_torch.training.online import OnlineUpdater
from nnvq_torch.training.settings import FitSettings

_STAGE_BEAM = 4  # partial sums kept between stages for each path; this needs no look-ahead
# Of the prediction, in the rate penalty. At 1, whatever can be predicted of a host's latents would
# be free to grow, and the straight-through gradient always pushes them outward.
_CREDITED_SHARE = 0.3
_LEARNING_RATE = 5e-3
_STEP_OVERHEAD = 0.005  # seconds that a CPU spends on a step beside its multiply-adds


class _DecoderRun(NamedTuple):
    """The decoder's values at every frame, `[rows, T, ...]`."""

    gates: Tensor
    memory: Tensor  # before the frame
    shift: Tensor
    scale: Tensor
    loops: list[Tensor]  # `first` and, if there are later stages, `later`


class PredictiveNNVQ(Quantizer):
    """Residual codebooks, centred and scaled for each frame by what came before it.

    With memory h, first-stage codeword c and the sum r of the later stages' codewords:

        shift, scale = head(h)
        first' = first @ A + shift + scale * c
        later' = later @ B + scale * r
        output = first' + later'
        h' = decay(c) * h + sqrt(1 - decay(c)²) * value(c),  with -1 < decay < 1

    The memory reads codes, not outputs, and A and B are contractions. So the decoder cannot
    diverge, forgets any difference in rounding, and runs in parallel over time.

    Args:
        dim: The length of a vector.
        codebook_size: The codewords in each stage.
        stages: The codes of a frame.
        hidden: The size of the memory.
        beam: The paths that `encode` and `forward` keep by default. At 1, nothing looks ahead.
        lookahead: How many later frames a code may depend on, at a wider beam.
        stage_dropout: The share of training calls that use only some of the stages.
        groups: How many equal slices of the vector are coded side by side, each by a quantizer of
            its own. Code `stage * groups + group` of a frame is that pair's.
        codebook_dim: The length of a codeword, if a vector or slice is to be projected to fewer
            dimensions and back.
        commitment: See `Quantizer`.
        rate_penalty: See `Quantizer`.

    Example:
        >>> quantizer = PredictiveNNVQ(dim=16, codebook_size=32, stages=2)
        >>> quantized, codes, loss = quantizer(torch.randn(8, 100, 16))
        >>> codes.shape, torch.equal(quantizer.decode(codes), quantized)
        (torch.Size([8, 100, 2]), True)
    """

    decoding_arguments = ()
    units: Normalizer

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        *,
        stages: int = 1,
        hidden: int = 64,
        beam: int = 1,
        lookahead: int = 32,
        stage_dropout: float = 0.0,
        groups: int = 1,
        codebook_dim: int | None = None,
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        weights = {"commitment": commitment, "rate_penalty": rate_penalty}
        super().__init__(dim, codebook_size, stages=stages, beam=beam, **weights)
        self.hidden = check_int("hidden", hidden, 1, MAX_HIDDEN)
        self.lookahead = check_int("lookahead", lookahead, 0)
        self.stage_dropout = check_float("stage_dropout", stage_dropout, 0, 1)
        if split(self, PredictiveNNVQ, groups, codebook_dim):
            return
        # The memory has one more unit, which says that the stream has started.
        self._state_sizes = [1 + self.hidden] + [self.dim] * min(self.stages, 2)
        self.state_size = sum(self._state_sizes)
        self.units = Normalizer(self.dim)
        self.codewords = ResidualCodebook(self.stages, self.codebook_size, self.dim)
        self.predictor = LinearPredictor(self.dim)
        self.cell = Perceptron(self.dim, 2 * self.hidden, 2 * self.hidden)
        self.head = Perceptron(1 + self.hidden, 2 * self.hidden, 2 * self.dim)
        OnlineUpdater(self.units, self.codewords, self.predictor).attach(self)
        self._finish_building()

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        if self.inner is None:
            self._reset_networks(generator)
        super().reset_parameters(generator)

    def _reset_networks(self, generator: torch.Generator | None) -> None:
        # The memory's units start with time constants from short to long.
        decays = torch.linspace(0, 1, self.hidden, device="cpu", dtype=torch.float32)
        reset_linear(self.cell.direct, generator, gain=2, first_biases=decays)
        for layer in (self.cell.hidden, self.cell.output, self.head.hidden):
            reset_linear(layer, generator, gain=2)
        # A silent head makes the untrained model a linear predictive quantizer.
        reset_linear(self.head.direct, generator, gain=0)
        reset_linear(self.head.output, generator, gain=0)

    def gpu_saving_to_encode(self, vectors: int) -> float:
        return cpu_seconds(vectors * self.beam * self._path_work())

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        plan = Plan.of(self, data, settings, self._path_work(), _LEARNING_RATE, FitContext())
        work = plan.beam * self._path_work() + 3 * self._network_work()  # forward and backward
        return plan.steps * (_STEP_OVERHEAD + cpu_seconds(plan.frames * work))

    def _fit(self, data: Sequences, settings: FitSettings, context: FitContext) -> None:
        plan = Plan.of(self, data, settings, self._path_work(), _LEARNING_RATE, context)
        with small_steps(self.template, plan.frames * self._network_work()):
            fit = DecoderFit.start(self, data, plan, context)
            fit.run(fit.decoder_phase(plan.steps, self._network(), self._emphasis))

    def _search(
        self, z: Tensor, mask: Tensor | None, state: Tensor, search: Search
    ) -> tuple[Tensor, Tensor]:
        paths = search.beam if search.lookahead else 1
        width = max(search.beam, _STAGE_BEAM * paths) if search.stages > 1 else paths
        predictor, codebooks = self.predictor, self.codewords.weight
        return recurrent_search(
            z,
            mask,
            state,
            codebooks if search.stages == self.stages else codebooks[: search.stages],
            self.head.weights(),
            self.cell.weights(),
            predictor.matrices,
            predictor.innovation,
            self._emphasis(search),
            paths,
            width,
            search.lookahead,
        )

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        run = self._run_decoder(codes, state)
        with torch.no_grad():
            output = sum(run.loops[1:], run.loops[0])  # first + later
            last_memory = advance(last_present(run.gates, mask), last_present(run.memory, mask))
            reached = torch.cat([last_memory, *(last_present(y, mask) for y in run.loops)], -1)
        if torch.is_grad_enabled():
            # No gradient passes through A and B: it would describe errors that pile up, while the
            # search corrects them at the next frame.
            words = look_up(self.codewords.weight, codes)
            output = _AsIfDrivenBy.apply(output, run.shift, run.scale, words)
        return Decoded(output, next_state(reached, state, mask), run.scale.detach())

    def _decoder_states(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        run = self._run_decoder(codes, self.template.new_zeros((len(codes), self.state_size)))
        memory = advance(run.gates, run.memory)
        prediction, _ = self._predict(memory)
        for loop, matrix in zip(run.loops, self.predictor.matrices, strict=False):
            prediction = prediction + loop @ matrix
        return torch.cat([memory, *run.loops], -1), self.units.denormalize(prediction)

    def _run_decoder(self, codes: Tensor, state: Tensor) -> _DecoderRun:
        """The equations of the class, for all frames at once."""
        start_memory, *start_outputs = state.split(self._state_sizes, -1)
        gates = self._gates(codes[..., :1])
        memory = memories(gates, start_memory)
        shift, scale = self._predict(memory)
        weight = self.codewords.weight
        with torch.no_grad():
            drives = [torch.addcmul(shift, scale, look_up(weight[:1], codes[..., :1]))]
            if self.stages > 1:
                drives.append(look_up(weight[1:], codes[..., 1:]).mul_(scale))
            loops = list(map(matrix_scan, drives, self.predictor.matrices, start_outputs))
        return _DecoderRun(gates, memory, shift, scale, loops)

    def _predict(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        shift, scale = predict(memory.flatten(0, 1), self.head.weights(), self.predictor.innovation)
        return shift.unflatten(0, memory.shape[:2]), scale.unflatten(0, memory.shape[:2])

    def _prediction(self, x: Tensor) -> Tensor:
        mean = self.units.mean
        carried = (x[:, :-1] - mean) @ (_CREDITED_SHARE * self.predictor.matrices[0])
        return nn.functional.pad(carried, (0, 0, 1, 0)).add_(mean)

    def _gates(self, codes: Tensor) -> Tensor:
        """The `memory_gates` of each frame, from its first-stage code, `[rows, T, 1]`."""
        codebook, cell = self.codewords.weight[:1], self.cell.weights()
        if exporting() or codes.numel() < self.codebook_size:
            gates = memory_gates(look_up(codebook, codes).flatten(0, 1), cell)
        else:
            # A copy: a second training call may move the codewords before this one's backward.
            table = memory_gates(codebook.flatten(0, 1).clone(), cell)
            gates = look_up(table.view(1, self.codebook_size, -1), codes)
        return gates.view(*codes.shape[:2], 2, 1 + self.hidden)

    def _emphasis(self, search: Search) -> Tensor:
        """Weights on each dimension's error, in this search and in training with it."""
        # A search that looks ahead sees for itself what an error will cost later.
        emphasis = self.predictor.emphasis
        return torch.ones_like(emphasis) if search.lookahead else emphasis

    def _network(self) -> list[nn.Parameter]:
        return [*self.cell.parameters(), *self.head.parameters()]

    def _network_work(self) -> int:
        """About how many multiply-adds the networks take for a frame."""
        return 6 * self.hidden * (self.dim + self.hidden) + 4 * self.hidden * self.dim

    def _path_work(self) -> int:
        """The same, of the search, for each path."""
        searches = 1 + _STAGE_BEAM * (self.stages - 1)
        return self.dim * (self.codebook_size * searches + self.dim) + self.hidden**2


class _AsIfDrivenBy(torch.autograd.Function):
    """`output`, with the gradient of `shift + scale * words`."""

    @staticmethod
    def forward(
        context: Any, output: Tensor, shift: Tensor, scale: Tensor, words: Tensor
    ) -> Tensor:
        context.save_for_backward(scale, words)
        return output.detach()

    @staticmethod
    def backward(context: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        scale, words = context.saved_tensors
        return None, grad_output, grad_output * words, grad_output * scale
