"""A quantizer whose memory of past codes moves and scales its codebook."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch.errors import check_int
from nnvq_torch.kernels.paths import Extensions, StageSearch, flat_parents
from nnvq_torch.kernels.scan import gated_scan, matrix_scan, previous
from nnvq_torch.kernels.tracing import exporting
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Decoded, Search
from nnvq_torch.quantizers.memory import Block, draw_linear, gates
from nnvq_torch.quantizers.neural import MAX_HIDDEN, NeuralQuantizer, last_present
from nnvq_torch.quantizers.predictor import LinearPredictor
from nnvq_torch.quantizers.search import State, Step
from nnvq_torch.ranks import Ranks

_MEMORY_RANGE = 3.0
_OUTPUT_RANGE = 4.0  # of the shift, and of the log of the scale
_STAGE_BEAM = 4  # partial sums kept between stages for each path; this needs no look-ahead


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

    def _prediction(self) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """From memories, `[N, 1 + hidden]`, to the shift and scale that they give the codebook."""
        # Unbounded, one repeated code could drive a shift that only that code cancels: a lock-up.
        head = self.head.bound(2 * _MEMORY_RANGE, 2 / _OUTPUT_RANGE)
        innovation = self.predictor.innovation.clone()
        constants = [1, 2 / _MEMORY_RANGE, 0.5, -_OUTPUT_RANGE, 1 / math.log(2)]
        one, slope, half, lowest, to_binary = innovation.new_tensor(constants).unbind()

        def predict(memory: Tensor) -> tuple[Tensor, Tensor]:
            # Both are `soft_limit`, with its factors folded into the head.
            outputs = head((memory * slope).sigmoid_() - half).sigmoid_()
            shift, log_scale = lowest.add(outputs, alpha=2 * _OUTPUT_RANGE).chunk(2, 1)
            # A stream's first frame has nothing to be predicted from, so it gets the data's scale.
            unit = torch.lerp(one, innovation, memory.detach().narrow(1, 0, 1))
            return unit * shift, unit * (log_scale * to_binary).exp2_()

        return predict

    def _memory_update(self, frames: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """From first-stage codes to the `keep` and `drive` of h' = keep * h + drive."""
        words = self.codewords.weight[0]

        def update(chosen: Tensor) -> tuple[Tensor, Tensor]:
            keep, drive = gates(self.cell(chosen))
            # h[0] is 0 in a fresh stream, then 1.
            return nn.functional.pad(keep, (1, 0)), nn.functional.pad(drive, (1, 0), value=1.0)

        if exporting() or frames < self.codebook_size:
            return lambda codes: update(torch.embedding(words, codes))
        keeps, drives = update(words.clone())
        return lambda codes: (torch.embedding(keeps, codes), torch.embedding(drives, codes))

    def _drives(self, words: Tensor, shift: Tensor, scale: Tensor) -> list[Tensor]:
        """What `[..., n, dim]` codewords add to the first-stage loop and the later one, if any."""
        first, *later = words.unbind(-2)
        drives = [torch.addcmul(shift, scale, first)]
        if self.stages > 1:
            drives.append(scale * (sum(later[1:], later[0]) if later else 0))
        return drives

    def _emphasis(self, search: Search) -> Tensor | float:
        # A search that looks ahead sees for itself what an error will cost later.
        return 1.0 if search.lookahead else self.predictor.emphasis

    def _expected(self, x: Tensor) -> Tensor:
        carried = (x[:, :-1] - self.like) @ self.predictor.matrices[0].clone()
        return nn.functional.pad(carried, (0, 0, 1, 0)).add_(self.like)

    def _stepper(self, search: Search, frames: int) -> Step:
        weight = self.codewords.weight
        extend, predict = StageSearch(weight[: search.stages]), self._prediction()
        update = self._memory_update(frames * search.beam)
        words, dim = weight.flatten(0, 1), self.dim
        firsts = torch.arange(
            0, search.stages * weight.shape[1], weight.shape[1], device=weight.device
        )
        matrices, emphasis = self.predictor.matrices.unbind(), self._emphasis(search)
        kept = search.beam if search.lookahead else 1
        width = max(search.beam, _STAGE_BEAM * kept) if search.stages > 1 else kept

        def step(x: Tensor, state: State, cost: Tensor) -> tuple[Extensions, State]:
            shape = *cost.shape, dim
            memory, first, *later = state
            shift, scale = predict(memory)
            centres = [
                torch.addmm(shift, first, matrices[0]),
                *(part @ matrices[1] for part in later),
            ]
            target, gain = x - sum(centres[1:], centres[0]).view(shape), scale.view(shape)
            if isinstance(emphasis, Tensor):
                target, gain = target.mul_(emphasis), gain * emphasis
            paths = extend(target, gain, cost, width, kept=kept)
            if kept > 1:
                parents = flat_parents(paths.parent, shape[1])
                memory, scale, *centres = (
                    v.index_select(0, parents) for v in (memory, scale, *centres)
                )
            codes = paths.codes.flatten(0, 1)
            keep, drive = update(codes.select(1, 0))
            chosen = torch.embedding(words, codes + firsts if search.stages > 1 else codes)
            first, *later = self._drives(chosen, centres[0], scale)
            parts = [torch.addcmul(drive, keep, memory), first, *map(torch.add, later, centres[1:])]
            return paths, parts

        return step

    def _decode_block(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        codes = codes.transpose(0, 1).contiguous()
        memory, *starts = state.split(self._state_sizes, -1)
        first = codes[..., 0].clamp(min=0)  # where it is absent, nothing reads the output
        keep, drive = self._memory_update(first.numel())(first)
        memories = gated_scan(keep, drive, memory)
        predicted = self._prediction()(previous(memories, memory).flatten(0, 1))
        shift, scale = (part.unflatten(0, codes.shape[:2]) for part in predicted)
        weight = self.codewords.weight
        words = (
            self.codewords(codes)
            if self.stages > 1
            else torch.embedding(weight[0], first[..., None])
        )
        drives = self._drives(words, shift, scale)
        with torch.no_grad():
            loops = list(map(matrix_scan, self.predictor.matrices, drives, starts))
        output = sum(loops[1:], loops[0])
        if torch.is_grad_enabled():
            # No gradient passes through the loops: it would describe errors that pile up, while
            # the search corrects them at the next frame.
            total = sum(drives[1:], drives[0])
            output = output + (total - total.detach())
        parts = zip([memories.detach(), *loops], [memory, *starts], strict=True)
        state = torch.cat([last_present(values, start, mask) for values, start in parts], -1)
        return Decoded(output.transpose(0, 1), state, scale.detach().transpose(0, 1))

    def _path_elements(self) -> int:
        return _STAGE_BEAM * (self.codebook_size + self.dim) + self.state_size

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
        self.cell.direct.bias[: self.hidden] = torch.linspace(0, 1, self.hidden)
        super()._draw_weights(source)

    @torch.no_grad()
    def _initialise(self, x: Tensor, mask: Tensor, source: torch.Generator) -> None:
        self.units.reset(x[mask])
        z = self.units.tame(x)
        self.predictor.observe(z, mask, 1.0, Ranks())
        self.predictor.refit()
        z[:, 1:] -= z[:, :-1] @ self.predictor.matrices[0]
        z[:, 1:] /= self.predictor.innovation
        self.codewords.design(z[mask], source)

    def _track(self, x: Tensor, mask: Tensor | None, rate: float, ranks: Ranks) -> None:
        super()._track(x, mask, rate, ranks)
        self.predictor.observe(self.units.tame(x), mask, rate, ranks)
        seen = int(self.batches_seen)
        # Solving costs dim³, so wide latents do it less often once they have begun to settle.
        if seen % min(1 + seen // 8, 1 + self.dim // 16) == 0:
            self.predictor.refit()
            ranks.copy_from(0, self.predictor.state_dict().values())
