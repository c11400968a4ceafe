"""A quantizer whose memory of past codes moves and scales its codebook."""

from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch._utils.devices import cpu_seconds
from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_int
from nnvq_torch.kernels.cells import look_up
from nnvq_torch.kernels.decoder import memory_gates, predict
from nnvq_torch.kernels.recurrent_search import recurrent_search
from nnvq_torch.kernels.scan import advance, matrix_scan, memories
from nnvq_torch.layers.perceptron import Block, draw_linear
from nnvq_torch.layers.predictor import LinearPredictor
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Decoded, Search
from nnvq_torch.training.decoder import MAX_HIDDEN, NeuralQuantizer, last_present, next_state
from nnvq_torch.training.online import PREDICTOR_TURN, ROUND, tracking_rate
from nnvq_torch.training.settings import FitSettings

_STAGE_BEAM = 4  # partial sums kept between stages for each path; this needs no look-ahead
_STEP_SAVING = 0.005  # seconds that a CPU spends on a step beside its multiply-adds
_REFIT_CALLS = 64  # between solutions of the linear predictor, once it has begun to settle


class PredictiveNNVQ(NeuralQuantizer):
    """Residual codebooks, centred and scaled for each frame by what came before it.

    With memory h, first-stage codeword c and the sum r of the later stages' codewords:

        shift, scale = head(h)
        first' = first @ A + shift + scale * c
        later' = later @ B + scale * r
        output = first' + later'
        h' = keep(c) * h + sqrt(1 - keep(c)²) * value(c),  with -1 < keep < 1

    The memory reads codes, not outputs, and A and B are contractions. So the decoder cannot
    diverge, forgets any difference in rounding, and runs in parallel over time.

    `beam` and `lookahead` are the defaults of `encode` and `forward`; at beam 1 nothing looks
    ahead. `stage_dropout` is how often a training `forward` uses only some of the stages. See
    `Quantizer` for `commitment` and `rate_penalty`.
    """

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
        commitment: float = COMMITMENT,
        rate_penalty: float = RATE_PENALTY,
    ) -> None:
        super().__init__(
            dim,
            codebook_size,
            stages=stages,
            beam=beam,
            stage_dropout=stage_dropout,
            commitment=commitment,
            rate_penalty=rate_penalty,
        )
        self.hidden = check_int("hidden", hidden, 1, MAX_HIDDEN)
        self.lookahead = check_int("lookahead", lookahead, 0)
        self._state_sizes = [1 + self.hidden] + [self.dim] * min(self.stages, 2)
        self.state_size = sum(self._state_sizes)
        self.predictor = LinearPredictor(self.dim)
        self.cell = Block(self.dim, 2 * self.hidden, 2 * self.hidden)
        self.head = Block(1 + self.hidden, 2 * self.hidden, 2 * self.dim)
        self._draw_first_weights()

    def arguments(self) -> dict[str, Any]:
        names = "dim codebook_size stages hidden beam lookahead stage_dropout"
        return self._attributes(names)

    def gpu_saving_to_fit(self, data: Sequences, settings: FitSettings) -> float:
        plan = self._plan(data, settings)
        work = self._search_work(plan.beam) + 3 * self._torch_work()  # forward and backward
        return plan.steps * (_STEP_SAVING + cpu_seconds(plan.batch_size * plan.window * work))

    def _emphasis(self, search: Search) -> Tensor:
        # A search that looks ahead sees for itself what an error will cost later.
        emphasis = self.predictor.emphasis
        return torch.ones_like(emphasis) if search.lookahead else emphasis

    def _expected(self, x: Tensor) -> Tensor:
        carried = (x[:, :-1] - self.like) @ self.predictor.matrices[0].clone()
        return nn.functional.pad(carried, (0, 0, 1, 0)).add_(self.like)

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

    def _decode_block(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        memory, *starts = state.split(self._state_sizes, -1)
        gates = self._gates(codes[..., :1])
        before = memories(gates, memory)
        predicted = predict(before.flatten(0, 1), self.head.weights(), self.predictor.innovation)
        shift, scale = (part.unflatten(0, codes.shape[:2]) for part in predicted)
        weight = self.codewords.weight
        with torch.no_grad():
            drives = [torch.addcmul(shift, scale, look_up(weight[:1], codes[..., :1]))]
            if self.stages > 1:
                drives.append(look_up(weight[1:], codes[..., 1:]).mul_(scale))
            loops = list(map(matrix_scan, drives, self.predictor.matrices, starts))
            output = sum(loops[1:], loops[0])
            last_gates, last_memory, *outputs = (
                last_present(values, mask) for values in (gates, before, *loops)
            )
            reached = torch.cat([advance(last_gates, last_memory), *outputs], -1)
        if torch.is_grad_enabled():
            # No gradient passes through the loops: it would describe errors that pile up, while
            # the search corrects them at the next frame.
            output = _AsIfDrivenBy.apply(output, shift, scale, look_up(weight, codes))
        return Decoded(output, next_state(reached, state, mask), scale.detach())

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

    def _path_work(self) -> int:
        searches = 1 + _STAGE_BEAM * (self.stages - 1)
        return self.dim * (self.codebook_size * searches + self.dim) + self.hidden**2

    def _decoder_parameters(self) -> list[nn.Parameter]:
        return [*self.cell.parameters(), *self.head.parameters()]

    @torch.no_grad()
    def _draw_weights(self, source: torch.Generator | None) -> None:
        for layer in (self.cell.direct, self.cell.hidden, self.cell.output, self.head.hidden):
            draw_linear(layer, source, gain=2)
        # A silent head makes the untrained model a linear predictive quantizer.
        draw_linear(self.head.direct, source, gain=0)
        draw_linear(self.head.output, source, gain=0)
        self.cell.direct.bias[: self.hidden] = torch.linspace(0, 1, self.hidden, device="cpu")
        super()._draw_weights(source)

    @torch.no_grad()
    def _initialise(self, x: Tensor, mask: Tensor, source: torch.Generator) -> None:
        self.units.reset(x[mask])
        z = self.units.tame(x)
        self.predictor.pairs.zero_()
        self.predictor.observe(z, mask, 1.0, Ranks())
        self.predictor.refit()
        z[:, 1:] -= z[:, :-1] @ self.predictor.matrices[0]
        z[:, 1:] /= self.predictor.innovation
        self.codewords.design(z[mask], source)

    def _track(
        self, call: int, x: Tensor, mask: Tensor | None, usable: Tensor, ranks: Ranks
    ) -> None:
        super()._track(call, x, mask, usable, ranks)
        if call % ROUND == PREDICTOR_TURN:
            counted = usable.expand(x.shape[:2]) if mask is None else mask & usable
            self.predictor.observe(self.units.tame(x), counted, tracking_rate(call), ranks)
            if self._refits(call - PREDICTOR_TURN + ROUND):
                self.predictor.prepare_refit()
        elif self._refits(call):
            self.predictor.refit(usable)
            ranks.copy_from(0, self.predictor.state_dict().values())

    def _refits(self, call: int) -> bool:
        """Four times in each doubling of the calls; less often if wide, as solving costs dim³."""
        period = min(max(ROUND, 2 ** call.bit_length() // 8), _REFIT_CALLS)
        return call % (period * (1 + self.dim // 128)) == 0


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
