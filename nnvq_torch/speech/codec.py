"""The complete speech codec, for a batch of independent segments."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nnvq_torch._utils.precision import full_precision
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError, check_float, check_int
from nnvq_torch.quantizers.inputs import check_finite
from nnvq_torch.quantizers.predictive import PredictiveNNVQ
from nnvq_torch.search.settings import MAX_BEAM
from nnvq_torch.speech import envelope, lpc, spectra
from nnvq_torch.speech.base import Part, Speech, SpeechModel
from nnvq_torch.speech.celp import Celp, Side, in_batches
from nnvq_torch.speech.envelope import BANDS, FLOOR, FRAME, ORDER, SUBFRAME
from nnvq_torch.speech.excitation import Choice
from nnvq_torch.speech.level import LEVEL_BITS, amplitude, normalize, restore
from nnvq_torch.speech.pitch import LAG_BITS, NEAR_BITS, PitchPredictor, estimate_lags
from nnvq_torch.speech.postfilter import PostFilter
from nnvq_torch.speech.staged_excitation import StagedExcitation
from nnvq_torch.speech.training import Examples, relative_error, train_loop, train_postfilter
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.settings import FitSettings

CODE_BITS = 8
_TILT = 0.3  # of the weighting, toward low frequencies: the post-filter can make up the high ones
_SUBFRAMES_AT_ONCE = 32
_LAG_WEIGHTING = 0.7
# Bits follow the log power from 100 Hz to 1 kHz, and its rise: later frames copy from an onset.
_LOW_BANDS, _RISE_WEIGHT = slice(1, 8), 0.8
_SILENCE, _MAX_RISE = -8.0, 3.0  # in log power: what comes before a segment, and a full onset
_LOG_POWER_A_USUAL_FRAME = 12.0  # that a frame's stages remove, at the mean rate
_AUDIBLE = 10 * FLOOR


class SpeechCodes(NamedTuple):
    """All that is sent, as integers. A frame has two subframes.

    Args:
        level: `[rows, 2]`, each segment's level and peak; 0 is silence.
        envelope: `[rows, frames, envelope_stages]`.
        mode: `[rows, frames]`, an index into `stage_choices`.
        lag: `[rows, subframes]`, of the pitch predictor.
        taps: `[rows, subframes]`, its code.
        gain: `[rows, subframes]`.
        excitation: `[rows, subframes, stages]`; -1 in the stages that a mode leaves out.
    """

    level: Tensor
    envelope: Tensor
    mode: Tensor
    lag: Tensor
    taps: Tensor
    gain: Tensor
    excitation: Tensor


class Prepared(NamedTuple):
    """A batch of segments, ready for the search of their excitation."""

    envelope: Tensor
    mode: Tensor
    residual: Tensor
    estimates: Tensor
    side: Side


class SpeechCodec(SpeechModel):
    """CELP for 8 kHz speech at `bit_rate` bits a second, with every parameter quantized.

    Each 20 ms frame sends its spectral envelope, and each half of it a pitch lag, taps, a gain and
    some bytes of excitation. `load("speech-default")` gives a trained one.

    Args:
        bit_rate: Bits a second.
        envelope_stages: The bytes of a frame's envelope.
        stage_choices: The numbers of excitation bytes that a subframe may get, rising from 0.
        tap_bits: Of a subframe's pitch taps.
        gain_bits: Of its gain.
        weighting: The error is weighed by A(z) / A(z / `weighting`).
        hidden: The post-filter's width.
        beam: The paths that the searches keep.

    Example:
        >>> from nnvq_torch import load
        >>> codec, speech = load("speech-default"), 0.1 * torch.randn(1, 1600)
        >>> codec.decode(codec.encode(speech)).shape
        torch.Size([1, 1600])
    """

    decoding_arguments = ("stage_choices", "weighting")
    stores_half = writes_files = True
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
        self.envelope._is_inner = True
        excitation = StagedExcitation(SUBFRAME, size, self.stage_choices[-1], 1 << gain_bits)
        self.celp = Celp(ORDER + 1, PitchPredictor(SUBFRAME, 1 << tap_bits), excitation)
        self.postfilter = PostFilter(hidden)
        self._finish_building()

    def frame_bits(self) -> list[int]:
        """The size of a frame.

        Returns:
            Its bits in each mode.
        """
        always = self.mode_bits + CODE_BITS * self.envelope_stages
        voiced = LAG_BITS + NEAR_BITS + 2 * (self.tap_bits + self.gain_bits)
        return [always + (n > 0) * voiced + 2 * n * CODE_BITS for n in self.stage_choices]

    @torch.no_grad()
    def encode(self, x: Tensor, bits: int | None = None, beam: int | None = None) -> SpeechCodes:
        """Code a batch of independent segments.

        Args:
            x: `[rows, samples]` at 8 kHz, in whole frames of 160 samples.
            bits: The most that all rows may take together; by default, what `bit_rate` allows. The
                envelopes are sent even if they exceed it.
            beam: By default, the model's.

        Returns:
            The codes.
        """
        beam = self.beam if beam is None else check_int("beam", beam, 1, MAX_BEAM)
        x = torch.as_tensor(x).to(self.template)
        if x.ndim != 2 or x.numel() == 0 or x.shape[1] % FRAME:
            raise InputError(
                f"x must be [rows, samples], in whole frames of {FRAME} samples, got shape "
                f"{tuple(x.shape)}; compress takes a recording of any length"
            )
        check_finite("x", x)
        with full_precision(self.template.device, convolves=True):
            level, x = normalize(x)
            codes, mode, residual, estimates, side = self._prepare(x, bits, beam)
            return SpeechCodes(level, codes, mode, *self._search(residual, estimates, side, beam))

    @torch.no_grad()
    def decode(self, codes: SpeechCodes) -> Tensor:
        """Decode a batch of segments.

        Args:
            codes: From `encode`.

        Returns:
            `[rows, samples]`.
        """
        with full_precision(self.template.device, convolves=True):
            return restore(codes.level, in_batches(self.postfilter, *self._synthesise(codes)))

    def _synthesise(self, codes: SpeechCodes) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The post-filter's inputs: speech at the usual level, its excitation, envelopes, cues."""
        envelopes = envelope.by_subframe(self.envelope.decode(codes.envelope))
        filters, side = self._side(envelopes, codes.mode)
        assert self.celp.pitch.codebook is not None
        taps, choice = self.celp.pitch.codebook[codes.taps], Choice(codes.excitation, codes.gain)
        excitation = self.celp.excite(codes.lag, taps, choice, side)
        return lpc.synthesise(filters, excitation), excitation.flatten(1), envelopes, side.cues

    def _prepare(self, x: Tensor, bits: int | None, beam: int) -> Prepared:
        """Code the envelopes of normalized segments, and share out the other bits."""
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
        rises = pad(loudness, (1, 1), value=_SILENCE / 4).diff() * 4
        cues = [
            loudness,
            rises[:, :-1],
            rises[:, 1:],
            stages.to(loudness) / 4,
            (stages > 0).to(loudness),
        ]
        return filters, Side(weighting, log_size, torch.stack(cues, -1).clamp(-4, 4), stages)

    def _allot(self, envelopes: Tensor, bits: int) -> Tensor:
        """Each frame's mode, `[rows, frames]`, for at most `bits` bits in all.

        Every frame starts in mode 0. An upgrade takes one frame up by one mode. All upgrades are
        ranked, and the best are taken until the bits run out: reverse water-filling.
        """
        by_frame = envelopes.unflatten(1, (-1, 2))
        loudness = by_frame[..., _LOW_BANDS].logsumexp((2, 3))
        rise = pad(loudness, (1, 0), value=_SILENCE).diff().clamp(-_MAX_RISE, _MAX_RISE)
        frame_bits = self.frame_bits()
        costs, stages = loudness.new_tensor(frame_bits), loudness.new_tensor(self.stage_choices)
        usual_stages = (self.bit_rate * FRAME / spectra.RATE - costs[0]) / (2 * CODE_BITS)
        # An upgrade is worth the log power that the frame's earlier stages leave uncoded.
        already_coded = _LOG_POWER_A_USUAL_FRAME * stages[:-1] / usual_stages
        worth = (loudness + _RISE_WEIGHT * rise)[..., None] - already_coded

        ranking = worth.flatten().argsort(descending=True, stable=True)
        upgrade_bits = costs.diff().long().expand_as(worth).flatten()
        spare_bits = bits - frame_bits[0] * loudness.numel()
        is_affordable = upgrade_bits[ranking].cumsum(0) <= spare_bits
        is_taken = torch.empty_like(is_affordable).scatter_(0, ranking, is_affordable)
        is_audible = by_frame.amax((2, 3)).exp() > _AUDIBLE
        return is_taken.view_as(worth).sum(-1) * is_audible

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        self.celp.reset_parameters(generator)
        self.postfilter.reset_parameters(generator)
        self.envelope.reset_parameters(generator)

    def _parts(self) -> Sequence[Part]:
        return [
            Part("envelope", 0.25, self._train_envelope),
            Part("excitation", 0.15, self._train_excitation),
            Part("postfilter", 0.6, self._train_postfilter),
        ]

    def _train_envelope(self, speech: Speech, steps: int, context: FitContext) -> None:
        examples = Examples.of(speech, lambda x: [envelope.measure(x)], self.template)
        data = Sequences.of(examples.values[speech.held_out :], self.envelope.dim)
        self.envelope._fit(data, FitSettings(steps, stage_dropout=0, augment=0.3), context)
        _round_to_half(self.envelope)

    def _train_excitation(self, speech: Speech, steps: int, context: FitContext) -> None:
        def fields(x: Tensor) -> list[Tensor]:
            prepared = self._prepare(x, None, self.beam)
            return [prepared.residual, prepared.estimates, *prepared.side]

        train_loop(
            self,
            self.celp,
            Examples.of(speech, fields, self.template),
            self.beam,
            relative_error,
            steps,
            context,
        )
        _round_to_half(self.celp)

    def _train_postfilter(self, speech: Speech, steps: int, context: FitContext) -> None:
        def fields(x: Tensor) -> list[Tensor]:
            codes = self.encode(x)
            *signals, envelopes, cues = self._synthesise(codes)
            clean = x / amplitude(codes.level.clamp(min=1))[:, :1]
            return [
                *(part.unflatten(1, (-1, SUBFRAME)) for part in (clean, *signals)),
                envelopes,
                cues,
            ]

        train_postfilter(
            self, self.postfilter, Examples.of(speech, fields, self.template), steps, context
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
