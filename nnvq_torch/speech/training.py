"""Training inside the CELP loop, and of the post-filter, on the quantizers' own `Trainer`."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch.data.sequences import Sequences
from nnvq_torch.layers.frames import masked_mean
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.speech import spectra
from nnvq_torch.speech.base import SEGMENTS_AT_ONCE, Speech
from nnvq_torch.speech.celp import Analysis, Celp, Side
from nnvq_torch.speech.envelope import SUBFRAME
from nnvq_torch.speech.postfilter import REACH, PostFilter
from nnvq_torch.training.context import FitContext
from nnvq_torch.training.loop import Outcome, Phase, Trainer
from nnvq_torch.training.sampling import Batch, WindowSampler

_LOOP_ROWS, _LOOP_WINDOW, _LOOP_RATE = 128, 8, 6e-3
_POST_ROWS, _POST_WINDOW, _POST_RATE = 24, 64, 3e-3
_BEST_SNR = 100.0  # a subframe that is coded this well has nothing more to teach
_SOFTENING = 0.2  # at 1, a few loud vectors would make up the whole gradient
_RESOLUTIONS = ((256, 24), (128, 12))  # the loss's windows, and its bands for each
_COMPRESSION = 0.15  # of the power
_BIN_WEIGHT, _PHASE_WEIGHT = 0.6, 0.12  # against the bands


class Examples(NamedTuple):
    """Fields of shape `[rows, T, ...]`, side by side for a `WindowSampler` to walk through."""

    values: Tensor
    fields: list[Tensor]  # empty, of each field's dtype and last shape
    held_out: int  # the first rows, which are for validation

    @staticmethod
    def of(speech: Speech, fields: Callable[[Tensor], list[Tensor]], like: Tensor) -> "Examples":
        """The `fields` of each batch of segments, which are worked out on the device of `like`."""
        values = None
        for first in range(0, len(speech.segments), SEGMENTS_AT_ONCE):
            parts = fields(speech.segments[first : first + SEGMENTS_AT_ONCE].to(like))
            joined = torch.cat([part.reshape(*part.shape[:2], -1).float() for part in parts], -1)
            values = (
                torch.empty(
                    len(speech.segments), *joined.shape[1:], device="cpu", dtype=torch.float32
                )
                if values is None
                else values
            )
            values[first : first + len(joined)] = joined
        assert values is not None
        return Examples(values, [part[:0, :0].clone() for part in parts], speech.held_out)

    def split(self, values: Tensor) -> list[Tensor]:
        """The fields of `[rows, T, width]` values."""
        parts = values.split([math.prod(field.shape[2:]) for field in self.fields], -1)
        return [
            part.reshape(*part.shape[:2], *field.shape[2:]).to(field)
            for part, field in zip(parts, self.fields, strict=True)
        ]

    def sampler(self, rows: int, window: int, seed: int) -> WindowSampler:
        """Cursors into the rows for training. `window` divides their length."""
        width = self.values.shape[-1]
        data = Sequences.from_arrays([self.values[self.held_out :].numpy()], width)
        return WindowSampler(
            data, Normalizer(width).to(self.fields[0].device), rows, window, 0, seed
        )


def train_loop(
    owner: nn.Module,
    celp: Celp,
    examples: Examples,
    beam: int,
    measure: Callable[[Analysis, Tensor], Tensor],
    steps: int,
    context: FitContext,
) -> None:
    """Search with the present weights, then lower the `measure` of the errors found.

    The fields of `examples` are the arguments of `Celp.search`. Snapshots hold all of `owner`.
    """
    codewords = celp.excitation.codewords

    def analyse(values: Tensor, state: Tensor | None) -> Analysis:
        residual, estimates, *side = examples.split(values)
        return celp.search(residual, estimates, Side(*side), beam, state)

    def objective(batch: Batch, state: Tensor, _: int) -> Outcome:
        found = analyse(batch.z, state)
        memory = state[:, celp.state_size - celp.excitation.state_size :]
        output = celp.excitation(found.choice, found.context, memory)
        if celp.pitch.codebook is not None:
            taps = nn.functional.embedding(found.pitch.code, celp.pitch.codebook)
            output = output + (taps[..., None] * found.pitch.filtered).sum(-2)
        errors = found.errors - (output - output.detach())
        codewords.observe(found.choice.codes.flatten(0, 1), context.ranks)
        loss = measure(found, errors)
        used, perplexity = codewords.usage()
        metrics = {"train_snr_db": _decibels(loss), "code_usage": used.mean()}
        return Outcome(loss, found.state, metrics | {"perplexity": perplexity.mean()})

    def validate() -> float:
        found = analyse(examples.values[: examples.held_out], None)
        return float(_decibels(measure(found, found.errors)))

    tables = [
        p for name, p in celp.named_parameters() if ".cell." not in name and ".head." not in name
    ]
    network = [p for p in celp.parameters() if not any(p is table for table in tables)]
    phase = Phase(steps, network, tables, objective, celp.state_size, validate)
    sampler = examples.sampler(_LOOP_ROWS, _LOOP_WINDOW, context.seed)
    Trainer(owner, [phase], sampler, _LOOP_RATE, 0.0, context).run()


def softened_error(found: Analysis, errors: Tensor) -> Tensor:
    """Like `relative_error`, but loud vectors count a little more, as they do in a plain SNR."""
    error, signal = errors.square().sum(-1) + 1e-6, found.target.square().sum(-1) + 1e-6
    signal = signal * (len(signal) / len(error))
    return (error.pow(_SOFTENING).mean() / signal.pow(_SOFTENING).mean()).log() / _SOFTENING


def relative_error(found: Analysis, errors: Tensor) -> Tensor:
    """The mean log of each coded subframe's relative error: loud and quiet ones count alike."""
    subframes = len(found.target)
    error = errors.square().sum(-1).unflatten(0, (subframes, -1)).sum(1)
    relative = error / found.target.square().sum(-1).clamp(min=1e-12)
    coded = found.context.stages.unflatten(0, (subframes, -1))[:, 0] > 0
    return masked_mean((relative + 1 / _BEST_SNR).log(), coded)


def _decibels(log_error: Tensor) -> Tensor:
    return -10 / math.log(10) * log_error.detach()


def train_postfilter(
    owner: nn.Module, postfilter: PostFilter, examples: Examples, steps: int, context: FitContext
) -> None:
    """The fields of `examples` are the clean speech and the post-filter's arguments."""

    def loss_of(values: Tensor) -> Tensor:
        clean, speech, excitation, envelopes, cues = examples.split(values)
        output = postfilter(speech.flatten(1), excitation.flatten(1), envelopes, cues)
        inner = slice(REACH * SUBFRAME // 2, -REACH * SUBFRAME // 2)
        return spectral_loss(output[:, inner], clean.flatten(1)[:, inner])

    def objective(batch: Batch, state: Tensor, _: int) -> Outcome:
        loss = loss_of(batch.z)
        return Outcome(loss, state, {"train_snr_db": _decibels(loss.log())})

    def validate() -> float:
        with torch.no_grad():
            return float(_decibels(loss_of(examples.values[: examples.held_out]).log()))

    phase = Phase(steps, list(postfilter.parameters()), [], objective, 0, validate)
    sampler = examples.sampler(_POST_ROWS, _POST_WINDOW, context.seed)
    Trainer(owner, [phase], sampler, _POST_RATE, 0.0, context).run()


def spectral_loss(output: Tensor, clean: Tensor) -> Tensor:
    """Squared differences of compressed spectra: by band, by bin, and with their phase."""
    loss = output.new_zeros(())
    for length, bands in _RESOLUTIONS:
        ours, theirs = (spectra.stft(x, length, length // 2, length) for x in (output, clean))
        powers = [spectra.power(part) + 1e-7 for part in (ours, theirs)]
        loss = loss + _relative(*(_compress(spectra.band_means(p, bands)) for p in powers))
        if length == spectra.FFT_SIZE:
            sizes = [_compress(p) for p in powers]
            agreement = (ours * theirs.conj()).real * (powers[0] * powers[1]).rsqrt()
            phase = 2 * sizes[0] * sizes[1] * (1 - agreement) / sizes[1].square().mean()
            loss = loss + _BIN_WEIGHT * _relative(*sizes) + _PHASE_WEIGHT * phase.mean()
    return loss


def _compress(power: Tensor) -> Tensor:
    return (_COMPRESSION * power.log()).exp()


def _relative(ours: Tensor, theirs: Tensor) -> Tensor:
    """The squared difference, with each frequency measured against its own mean size."""
    return ((ours - theirs).square().mean((0, 1)) / theirs.square().mean((0, 1))).mean()
