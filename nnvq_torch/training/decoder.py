"""What the neural quantizers share: the search through their decoder, and `fit`."""

import functools
from abc import abstractmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch._utils.ranks import Ranks
from nnvq_torch._utils.seeding import generator
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import check_int
from nnvq_torch.kernels.forms import block_elements
from nnvq_torch.quantizers.base import Decoded, Search, masked_mean
from nnvq_torch.training.context import Fitting
from nnvq_torch.training.loop import Outcome, Phase, Trainer
from nnvq_torch.training.online import AdaptiveQuantizer, draw_stages
from nnvq_torch.training.sampling import Batch, Streams
from nnvq_torch.training.scoring import recovers, score
from nnvq_torch.training.settings import FitSettings

MAX_HIDDEN = 1 << 13
_VALIDATION_SHARE = 0.05
_VALIDATION_VECTORS = 1 << 15
_MIN_VECTORS_TO_SPLIT = 1000
_START_VECTORS = 1 << 16  # what the data-dependent weights start from
_PIECE = 512  # the longest sequence used for those two
_BATCH_FRAMES, _WINDOW = 2048, 32
_SMALL_STEP = 1 << 28  # multiply-adds
_EPOCHS = 100
_MIN_STEPS, _MAX_STEPS = 300, 6000
_WORK_BUDGET = 2 * 10**12  # in distance terms: a few minutes of one core
_FRAME_OVERHEAD = 20_000  # the cost of a frame's gradient, in the same terms
_ROBUST_FROM = 4  # times the mean error


class Plan(NamedTuple):
    """`FitSettings` with every choice made."""

    steps: int
    temperature: float
    batch_size: int
    window: int
    learning_rate: float
    beam: int
    stage_dropout: float
    augment: float


class NeuralQuantizer(AdaptiveQuantizer):
    """A quantizer whose decoder is a network with state."""

    def _fit(self, data: Sequences, settings: FitSettings, fitting: Fitting) -> None:
        plan = self._plan(data, settings)
        check_int("batch_size", plan.batch_size, fitting.ranks.count)
        seed, rng = fitting.seed, np.random.default_rng(fitting.seed)
        held_out = data
        if data.total >= _MIN_VECTORS_TO_SPLIT:
            data, held_out = data.split(_VALIDATION_SHARE, rng)
        held_out = held_out.subset(_VALIDATION_VECTORS, _PIECE, rng)
        self._start(data.subset(_START_VECTORS, _PIECE, rng), generator(seed), fitting.ranks)
        streams = Streams(data, self.units, plan.batch_size, plan.window, plan.augment, seed)
        phases = self._phases(plan, held_out, fitting.ranks)
        with torch.enable_grad():
            Trainer(self, phases, streams, plan.learning_rate, plan.temperature, fitting).run()
        self.codewords.pending.zero_()

    @abstractmethod
    def _decode_block(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        """`_decode`, for few enough frames to hold every state."""

    @abstractmethod
    def _decoder_parameters(self) -> list[nn.Parameter]:
        """The decoder's weights, without the codebook."""

    @abstractmethod
    def _path_work(self) -> int:
        """About how many distance terms the search computes for each path and frame."""

    def _search_work(self, beam: int) -> int:
        return beam * self._path_work()

    def _emphasis(self, search: Search) -> Tensor | float:
        """Weights on each dimension's error, in this search and in training with it."""
        return 1.0

    def _default_settings(self) -> FitSettings:
        """This model's own choices for `fit`."""
        return FitSettings()

    def _fits_in_small_steps(self, settings: FitSettings) -> bool:
        frames = (
            settings.batch_size * (settings.window or _WINDOW)
            if settings.batch_size
            else _BATCH_FRAMES
        )
        return super()._fits_in_small_steps(settings) and frames * self._torch_work() <= _SMALL_STEP

    def _torch_work(self) -> int:
        """About how many multiply-adds a frame of `fit` leaves to torch."""
        return sum(parameter.numel() for parameter in self._decoder_parameters())

    def _decode(self, codes: Tensor, mask: Tensor | None, state: Tensor) -> Decoded:
        at_once = 1 + 8 * block_elements(codes.device) // max(self.state_size, self.dim)
        if exporting() or codes[..., 0].numel() <= at_once:
            return self._decode_block(codes, mask, state)
        if len(codes) > at_once:
            halves = slice(len(codes) // 2), slice(len(codes) // 2, None)
            parts = [self._decode(codes[h], _part(mask, h), state[h]) for h in halves]
            return _join(parts, 0, torch.cat([part.state for part in parts]))
        frames, parts = at_once // len(codes), []
        for first in range(0, codes.shape[1], frames):
            span = np.s_[:, first : first + frames]
            parts.append(self._decode_block(codes[span], _part(mask, span), state))
            state = parts[-1].state
        return _join(parts, 1, state)

    def _plan(self, data: Sequences, settings: FitSettings) -> Plan:
        chosen = self._default_settings().given() | settings.given()
        window = min(chosen.pop("window", _WINDOW), int(data.lengths.max()))
        batch_size = chosen.get("batch_size", _BATCH_FRAMES // window or 1)
        work = self._search_work(chosen.get("beam", self.beam)) + _FRAME_OVERHEAD
        steps = min(_EPOCHS * data.total, _WORK_BUDGET // work) // (batch_size * window)
        plan = Plan(
            steps=min(max(steps, _MIN_STEPS), _MAX_STEPS),
            temperature=0.0,
            batch_size=batch_size,
            window=window,
            learning_rate=5e-3,
            beam=self.beam,
            stage_dropout=max(self.stage_dropout, 0.1),
            augment=1.0,
        )
        return plan._replace(**chosen)

    @torch.no_grad()
    def _start(self, sample: Sequences, source: torch.Generator, ranks: Ranks) -> None:
        self._draw_weights(source)
        self._initialise(*sample.padded(self.like), source)
        self._mark_settled()
        ranks.copy_from(0, self.state_dict().values())

    def _phases(self, plan: Plan, held_out: Sequences, ranks: Ranks) -> list[Phase]:
        def encode(x: Tensor, mask: Tensor) -> Tensor:
            return self.encode(x, mask, plan.beam)

        decoder = Phase(
            plan.steps,
            network=self._decoder_parameters(),
            codebook=list(self.codewords.parameters()),
            objective=functools.partial(self._decoder_objective, plan, ranks),
            state_size=self.state_size,
            validate=lambda: score(self, held_out, encode).snr_db,
            is_sound=lambda: not self.state_size or recovers(self, held_out),
            draw_stages=functools.partial(draw_stages, self.stages, plan.stage_dropout),
        )
        return [decoder]

    def _decoder_objective(
        self, plan: Plan, ranks: Ranks, batch: Batch, state: Tensor, stages: int
    ) -> Outcome:
        """Search for codes, then measure the error with those codes held fixed."""
        z, mask = batch.z, batch.mask
        self.codewords.apply_pending()
        search = self.search_settings(plan.beam, plan.window, stages)
        codes, decoded = self._quantize(z, mask, state, search)
        usual = mask & ~batch.shocked[:, None]
        self._tend_codewords(z, usual, codes, decoded, ranks, follow=False, revive=True)
        errors = decoded.output - z
        counted = usual.where(usual.any(), mask)
        typical = masked_mean(errors.detach().square().mean(-1), counted).clamp(min=1e-10)
        relative = (errors * self._emphasis(search)).square().mean(-1) / typical
        # Rare large errors are mostly noise, so past a point a frame pulls no harder. Shocked
        # frames, however badly coded, pull less still.
        size = relative.detach()
        weights = torch.where(usual, (size / _ROBUST_FROM).clamp(min=1).rsqrt(), 1 / (1 + size))
        loss = masked_mean(weights * relative, mask)
        used, perplexity = self.usage()
        metrics = {
            "loss": typical,
            "train_snr_db": -10 * typical.log10(),
            "code_usage": used.mean(),
            "perplexity": perplexity.mean(),
        }
        return Outcome(loss, decoded.state, metrics)


def _part(mask: Tensor | None, index: Any) -> Tensor | None:
    return None if mask is None else mask[index]


def _join(parts: list[Decoded], axis: int, state: Tensor) -> Decoded:
    # Only training reads the gains.
    gains = [part.gain for part in parts if part.gain is not None and torch.is_grad_enabled()]
    output = torch.cat([part.output for part in parts], axis)
    return Decoded(output, state, torch.cat(gains, axis) if gains else None)


def last_present(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's value, of `[rows, T, ...]`, at its last present frame, or else at its first."""
    if mask is None:
        return values[:, -1]
    rows = torch.arange(values.shape[0], device=values.device)
    return values[rows, (mask.long().sum(1) - 1).clamp(min=0)]


def next_state(reached: Tensor, state: Tensor, mask: Tensor | None) -> Tensor:
    """`reached`, `[rows, state_size]`, but `state` still in the rows that have no frame."""
    return reached if mask is None else reached.where(mask[:, :1], state)
