"""The complete speech codec, for a batch of independent segments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nnvq_torch._utils.precision import full_precision
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.quantizers.base import MAX_BEAM
from nnvq_torch.quantizers.predictive import PredictiveNNVQ
from nnvq_torch.speech import envelope, lpc, spectra
from nnvq_torch.speech.base import Part, Speech, SpeechModel
from nnvq_torch.speech.celp import Celp, Side, in_batches
from nnvq_torch.speech.envelope import BANDS, FLOOR, FRAME, ORDER, SUBFRAME
from nnvq_torch.speech.excitation import Choice
from nnvq_torch.speech.level import LEVEL_BITS, amplitude, normalise, restore
from nnvq_torch.speech.pitch import LAG_BITS, NEAR_BITS, PitchPredictor, estimate_lags
from nnvq_torch.speech.postfilter import PostFilter
from nnvq_torch.speech.staged_excitation import StagedExcitation
from nnvq_torch.speech.training import Examples, relative_error, train_loop, train_postfilter
from nnvq_torch.training.context import Fitting

CODE_BITS = 8
_TILT = 0.3  # of the weighting, toward low frequencies: the post-filter can make up the high ones
_SUBFRAMES_AT_ONCE = 32
_LAG_WEIGHTING = 0.7
# Bits follow the log power from 100 Hz to 1 kHz, and its rise: later frames copy from an onset.
_LOW_BANDS, _RISE_WEIGHT = slice(1, 8), 0.8
_LOG_POWER_A_USUAL_FRAME = 12.0
_AUDIBLE = 10 * FLOOR


class SpeechCodes(NamedTuple):
    """All that is sent, as integers. A frame has two subframes."""

    level: Tensor  # [rows, 2], with the peak; 0 is silence
    envelope: Tensor  # [rows, frames, envelope_stages]
    mode: Tensor  # [rows, frames], an index into `stage_choices`
    lag: Tensor  # [rows, subframes]
    taps: Tensor  # [rows, subframes]
    gain: Tensor  # [rows, subframes]
    excitation: Tensor  # [rows, subframes, stages]; -1 in the stages that a mode leaves out


class Prepared(NamedTuple):
    """A batch of segments, ready for the search of their excitation."""

    envelope: Tensor
    mode: Tensor
    residual: Tensor
    estimates: Tensor
    side: Side


class SpeechCodec(SpeechModel):
    """CELP for 8 kHz speech at `bit_rate` bits a second, with every parameter quantized.

    Each 20 ms frame sends its spectral envelope in `envelope_stages` bytes, and each half of it a
    pitch lag, taps, a gain and one of `stage_choices` bytes of excitation. The error is weighed
    by A(z) / A(z / `weighting`). `hidden` is the post-filter's width.
    """

    _usual_steps, _usual_copies = 24_000, 7

    def __init__(
        self,
        bit_rate: int = 4800,
        *,
        envelope_stages: int = 3,
        stage_choices: Sequence[int] = (0, 1, 2, 3, 4, 5, 6, 7),
        tap_bits: int = 3,
        gain_bits: int = 1,
        weighting: float = 0.85,
        hidden: int = 128,
        beam: int = 2,
    ) -> None:
        super().__init__()
        self.envelope_stages = check_int("envelope_stages", envelope_stages, 1, 16)
        self.stage_choices = [check_int("stage_choices", n, 0, 32) for n in stage_choices]
        if self.stage_choices != sorted({0, *stage_choices}) or len(stage_choices) < 2:
            raise InputError(f"stage_choices must rise from 0, got {list(stage_choices)}")
        self.tap_bits = check_int("tap_bits", tap_bits, 1, 8)
        self.gain_bits = check_int("gain_bits", gain_bits, 1, 5)
        self.mode_bits = (len(stage_choices) - 1).bit_length()
        least = self.frame_bits()[0] * spectra.RATE // FRAME
        self.bit_rate = check_int("bit_rate", bit_rate, least + 100, 32_000)
        self.weighting = check_float("weighting", weighting, 0, 0.98)
        self.hidden, self.beam = (
            check_int("hidden", hidden, 1, 1024),
            check_int("beam", beam, 1, MAX_BEAM),
        )
        size = 1 << CODE_BITS
        self.envelope = PredictiveNNVQ(FRAME // SUBFRAME * BANDS, size, stages=envelope_stages)
        excitation = StagedExcitation(SUBFRAME, size, self.stage_choices[-1], 1 << gain_bits)
        self.celp = Celp(ORDER + 1, PitchPredictor(SUBFRAME, 1 << tap_bits), excitation)
        self.postfilter = PostFilter(hidden)
        if not self.like.is_meta:
            self._draw_weights(None)

    def arguments(self) -> dict[str, Any]:
        names = "bit_rate envelope_stages stage_choices tap_bits gain_bits weighting hidden beam"
        return {name: getattr(self, name) for name in names.split()}

    def frame_bits(self) -> list[int]:
        """The size of a frame in each mode."""
        always = self.mode_bits + CODE_BITS * self.envelope_stages
        voiced = LAG_BITS + NEAR_BITS + 2 * (self.tap_bits + self.gain_bits)
        return [always + (n > 0) * voiced + 2 * n * CODE_BITS for n in self.stage_choices]

    @torch.no_grad()
    def encode(self, x: Tensor, bits: int | None = None, beam: int | None = None) -> SpeechCodes:
        """Codes for `[rows, samples]` in whole frames, in at most `bits` bits in all.

        `bits` defaults to what `bit_rate` allows. The envelopes are sent even if they exceed it.
        """
        beam = beam or self.beam
        with full_precision(self.like.device, convolves=True):
            level, x = normalise(x)
            codes, mode, residual, estimates, side = self._prepare(x, bits, beam)
            return SpeechCodes(level, codes, mode, *self._search(residual, estimates, side, beam))

    @torch.no_grad()
    def decode(self, codes: SpeechCodes) -> Tensor:
        """`[rows, samples]` from the codes alone."""
        with full_precision(self.like.device, convolves=True):
            return restore(codes.level, in_batches(self.postfilter, *self.synthesise(codes)))

    def synthesise(self, codes: SpeechCodes) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The post-filter's inputs: speech at the usual level, its excitation, envelopes, cues."""
        envelopes = envelope.by_subframe(self.envelope.decode(codes.envelope))
        filters, side = self._side(envelopes, codes.mode)
        assert self.celp.pitch.codebook is not None
        taps, choice = self.celp.pitch.codebook[codes.taps], Choice(codes.excitation, codes.gain)
        excitation = self.celp.excite(codes.lag, taps, choice, side)
        return lpc.synthesise(filters, excitation), excitation.flatten(1), envelopes, side.cues

    def _prepare(self, x: Tensor, bits: int | None, beam: int) -> Prepared:
        """Code the envelopes of normalised segments, and share out the other bits."""
        bits = x.numel() * self.bit_rate // spectra.RATE if bits is None else bits
        codes = self.envelope.encode(in_batches(envelope.measure, x), beam=beam)
        envelopes = envelope.by_subframe(self.envelope.decode(codes))
        mode = self._allot(envelopes, bits - 2 * LEVEL_BITS * len(x))
        filters, side = self._side(envelopes, mode)
        estimates = in_batches(_estimates, filters, x)
        return Prepared(codes, mode, lpc.residual(filters, x), estimates, side)

    def _search(self, residual: Tensor, estimates: Tensor, side: Side, beam: int) -> list[Tensor]:
        """Lags, taps, gains and codes. A span at a time, as the loop also records its signals."""
        spans, state = [], None
        inputs = (part.split(_SUBFRAMES_AT_ONCE, 1) for part in (residual, estimates, *side))
        for wanted, near, *known in zip(*inputs, strict=True):
            found = self.celp.search(wanted, near, Side(*known), beam, state)
            spans.append((found.pitch.lag, found.pitch.code, found.choice.gain, found.choice.codes))
            state = found.state
        return [torch.cat(parts).transpose(0, 1) for parts in zip(*spans, strict=True)]

    def _side(self, envelopes: Tensor, mode: Tensor) -> tuple[Tensor, Side]:
        filters, log_size = envelope.predictors(envelopes)
        widened = lpc.widen(filters, self.weighting)
        weighting = pad(widened, (0, 1)) - _TILT * pad(widened, (1, 0))
        stages = mode.new_tensor(self.stage_choices)[mode].repeat_interleave(2, 1)
        loudness = envelopes.logsumexp(-1) / 4
        rises = pad(loudness, (1, 1), value=-2.0).diff() * 4
        cues = [loudness, rises[:, :-1], rises[:, 1:], stages / 4, (stages > 0).to(loudness)]
        return filters, Side(weighting, log_size, torch.stack(cues, -1).clamp(-4, 4), stages)

    def _allot(self, envelopes: Tensor, bits: int) -> Tensor:
        """Each frame's mode: those with strong or rising low bands move up first."""
        loudness = envelopes[..., _LOW_BANDS].unflatten(1, (-1, 2)).logsumexp((2, 3))
        rise = pad(loudness, (1, 0), value=-8.0).diff().clamp(-3, 3)
        costs, choices = (loudness.new_tensor(v) for v in (self.frame_bits(), self.stage_choices))
        usual = (self.bit_rate * FRAME / spectra.RATE - costs[0]) / (2 * CODE_BITS)
        merit = (loudness + _RISE_WEIGHT * rise)[..., None] - _LOG_POWER_A_USUAL_FRAME * choices[
            :-1
        ] / usual
        order = merit.flatten().argsort(descending=True, stable=True)
        spent = costs.diff().long()[order % merit.shape[-1]].cumsum(0)
        taken = (
            torch.empty_like(order).scatter_(0, order, spent)
            <= bits - self.frame_bits()[0] * rise.numel()
        )
        audible = envelopes.unflatten(1, (-1, 2)).amax((2, 3)).exp() > _AUDIBLE
        return taken.view_as(merit).sum(-1) * audible

    def _draw_weights(self, source: torch.Generator | None) -> None:
        self.celp.draw_weights(source)
        self.postfilter.draw_weights(source)

    def _parts(self) -> Sequence[Part]:
        return [
            Part("envelope", 0.25, self._train_envelope),
            Part("excitation", 0.15, self._train_excitation),
            Part("postfilter", 0.6, self._train_postfilter),
        ]

    def _train_envelope(self, speech: Speech, steps: int, fitting: Fitting) -> None:
        examples = Examples.of(speech, lambda x: [envelope.measure(x)], self.like)
        options: dict[str, Any] = {"steps": steps, "augment": 0.3, "stage_dropout": 0}
        options |= {"checkpoints": fitting.checkpoints, "distributed": fitting.ranks.count > 1}
        self.envelope.fit(
            examples.values[speech.held_out :], fitting.seed, fitting.callback, **options
        )
        _round_to_half(self.envelope)

    def _train_excitation(self, speech: Speech, steps: int, fitting: Fitting) -> None:
        def fields(x: Tensor) -> list[Tensor]:
            prepared = self._prepare(x, None, self.beam)
            return [prepared.residual, prepared.estimates, *prepared.side]

        train_loop(
            self,
            self.celp,
            Examples.of(speech, fields, self.like),
            self.beam,
            relative_error,
            steps,
            fitting,
        )
        _round_to_half(self.celp)

    def _train_postfilter(self, speech: Speech, steps: int, fitting: Fitting) -> None:
        def fields(x: Tensor) -> list[Tensor]:
            codes = self.encode(x)
            *signals, envelopes, cues = self.synthesise(codes)
            clean = x / amplitude(codes.level.clamp(min=1))[:, :1]
            return [
                *(part.unflatten(1, (-1, SUBFRAME)) for part in (clean, *signals)),
                envelopes,
                cues,
            ]

        train_postfilter(
            self, self.postfilter, Examples.of(speech, fields, self.like), steps, fitting
        )
        _round_to_half(self.postfilter)


def _estimates(filters: Tensor, x: Tensor) -> Tensor:
    """A lag for the first subframe of each frame; 0 for the second, which stays near the first."""
    weighted = lpc.residual(lpc.widen(filters, _LAG_WEIGHTING), x).flatten(1)
    return pad(estimate_lags(weighted, SUBFRAME, 2)[..., None], (0, 1)).flatten(1)


def _round_to_half(module: nn.Module) -> None:
    """Weights that float16 holds exactly are saved in it, which halves the model's file."""
    for parameter in module.parameters():
        parameter.copy_(parameter.half())
