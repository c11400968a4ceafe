"""A quantizer whose memory of past codes moves and scales its codebook."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from nnvq_torch.errors import check_int
from nnvq_torch.kernels.paths import Extensions, StageSearch, follow
from nnvq_torch.kernels.scan import gated_scan, matrix_scan, previous
from nnvq_torch.kernels.tracing import exporting
from nnvq_torch.quantizers.base import COMMITMENT, RATE_PENALTY, Decoded, Search
from nnvq_torch.quantizers.neural import MAX_HIDDEN, NeuralQuantizer, draw_linear, last_present
from nnvq_torch.quantizers.predictor import LinearPredictor
from nnvq_torch.quantizers.search import Step
from nnvq_torch.ranks import Ranks

_MEMORY_RANGE = 3.0
_OUTPUT_RANGE = 4.0  # of the shift, and of the log of the scale
_MAX_KEEP = 0.999
_STAGE_BEAM = 4  # partial sums kept between stages for each path; this needs no look-ahead


def _soft_limit(values: Tensor, limit: float) -> Tensor:
    return (values / limit).tanh() * limit


class _Block(nn.Module):
    """A linear map plus one hidden layer."""

    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.direct = nn.Linear(inputs, outputs)
        self.hidden = nn.Linear(inputs, width)
        self.output = nn.Linear(width, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.direct(x) + self.output(self.hidden(x).relu())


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
        self.cell = _Block(self.dim, 2 * self.hidden, 2 * self.hidden)
        self.head = _Block(1 + self.hidden, 2 * self.hidden, 2 * self.dim)
        self._draw_first_weights()

    def arguments(self) -> dict[str, Any]:
        names = "dim codebook_size stages hidden beam lookahead stage_dropout"
        return self._attributes(names)

    def _predict(self, memory: Tensor) -> tuple[Tensor, Tensor]:
        """The shift and scale, each `[..., dim]`, that `memory` gives the codebook."""
        # Unbounded, one repeated code could drive a shift that only that code cancels: a lock-up.
        outputs = self.head(_soft_limit(memory, _MEMORY_RANGE))
        shift, log_scale = _soft_limit(outputs, _OUTPUT_RANGE).chunk(2, -1)
        # A stream's first frame has nothing to be predicted from, so it gets the data's own scale.
        unit = 1 + (self.predictor.innovation - 1) * memory[..., :1].detach()
        return unit * shift, unit * log_scale.exp()

    def _memory_update(self, frames: int) -> Callable[[Tensor], tuple[Tensor, ...]]:
        """From first-stage codes to the `keep` and `drive` of h' = keep * h + drive."""
        words = self.codewords.weight[0]

        def gates(chosen: Tensor) -> Tensor:
            keep, value = self.cell(chosen).chunk(2, -1)
            # Gates of either sign keep different paths apart, which is what a wide beam needs.
            keep = _MAX_KEEP * keep.tanh()
            started = torch.ones_like(keep[..., :1])  # h[0] is 0 in a fresh stream, then 1
            drive = (1 - keep.square()).sqrt() * value
            return torch.cat([0 * started, keep, started, drive], -1)

        if exporting() or frames < self.codebook_size:
            return lambda codes: gates(nn.functional.embedding(codes, words)).chunk(2, -1)
        table = gates(words.clone())
        return lambda codes: nn.functional.embedding(codes, table).chunk(2, -1)

    def _drives(self, codes: Tensor, shift: Tensor, scale: Tensor) -> list[Tensor]:
        """What `[..., n]` codes add to the first-stage loop and to the later one, if any."""
        words = self.codewords(codes)
        first = torch.addcmul(shift, scale, words[..., 0, :])
        return [first, scale * words[..., 1:, :].sum(-2)] if self.stages > 1 else [first]

    def _emphasis(self, search: Search) -> Tensor | float:
        # A search that looks ahead sees for itself what an error will cost later.
        return 1.0 if search.lookahead else self.predictor.emphasis

    def _unpredicted(self, offsets: Tensor) -> Tensor:
        carried = offsets[:, :-1] @ self.predictor.matrices[0].clone()
        return offsets - nn.functional.pad(carried, (0, 0, 1, 0))

    def _stepper(self, search: Search, frames: int) -> Step:
        extend = StageSearch(self.codewords.weight[: search.stages])
        update = self._memory_update(frames * search.beam)
        matrices = self.predictor.matrices.unbind()
        kept = search.beam if search.lookahead else 1
        width = max(search.beam, _STAGE_BEAM * kept) if search.stages > 1 else kept

        emphasis = self._emphasis(search)

        def step(x: Tensor, state: Tensor, cost: Tensor) -> tuple[Extensions, Tensor]:
            memory, *loops = state.split(self._state_sizes, -1)
            shift, scale = self._predict(memory)
            loops = [loop @ matrix for loop, matrix in zip(loops, matrices, strict=False)]
            paths = extend(emphasis * (x - sum(loops, shift)), emphasis * scale, cost, width)
            if width > kept:
                paths = Extensions(*(part[:, :kept] for part in paths))
            if state.shape[1] > 1:
                carried = follow(torch.cat([shift, scale, memory, *loops], -1), paths.parent)
                shift, scale, memory, *loops = carried.split([self.dim] * 2 + self._state_sizes, -1)
            keep, drive = update(paths.codes[..., 0])
            loops = list(map(torch.add, loops, self._drives(paths.codes, shift, scale)))
            return paths, torch.cat([torch.addcmul(drive, keep, memory), *loops], -1)

        return step

    def _decode_block(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        codes = codes.transpose(0, 1).contiguous()
        memory, *starts = state.split(self._state_sizes, -1)
        keep, drive = self._memory_update(codes[..., 0].numel())(codes[..., 0].clamp(min=0))
        memories = gated_scan(keep, drive, memory)
        shift, scale = self._predict(previous(memories, memory))
        drives = self._drives(codes, shift, scale)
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

    def _track(self, x: Tensor, mask: Tensor, rate: float, ranks: Ranks) -> None:
        super()._track(x, mask, rate, ranks)
        self.predictor.observe(self.units.tame(x), mask, rate, ranks)
        seen = int(self.batches_seen)
        # Solving costs dim³, so wide latents do it less often once they have begun to settle.
        if seen % min(1 + seen // 8, 1 + self.dim // 16) == 0:
            self.predictor.refit()
            ranks.copy_from(0, self.predictor.state_dict().values())
