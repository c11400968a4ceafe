"""Brings each segment to one level, so that quiet and loud recordings are coded alike."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nnvq_torch.errors import InputError
from nnvq_torch.speech import spectra
from nnvq_torch.speech.envelope import FRAME

LEVEL_BITS = 8
_LEVELS_AN_OCTAVE, _UNIT_LEVEL = 4, 128
_MAX_INPUT = 2.0**31
_MAX_SAMPLE = 1e3  # at the usual level
_OFFSET_WINDOW, _OFFSET_HOP = 480, 40


def normalize(x: Tensor) -> tuple[Tensor, Tensor]:
    """The level and the peak, `[rows, 2]`, of rows of whole frames; and them at the usual level."""
    if not (largest := float(x.abs().amax())) <= _MAX_INPUT:
        raise InputError(f"speech samples must lie within ±{_MAX_INPUT:g}, got {largest:g}")
    x = _without_offset(x)
    sizes = torch.linalg.vector_norm(x.unflatten(1, (-1, FRAME)), dim=-1) / FRAME**0.5
    # A quantile ignores a click, and the peak covers a segment that is mostly silence.
    size = torch.maximum(sizes.quantile(0.9, 1), sizes.amax(1) / 10)
    levels = torch.stack([size, x.abs().amax(1)], 1).log2() * _LEVELS_AN_OCTAVE + _UNIT_LEVEL
    levels = levels.ceil().clamp(0, (1 << LEVEL_BITS) - 1).long()
    return levels, x.div_(amplitude(levels.clamp(min=1))[:, :1]).clamp_(-_MAX_SAMPLE, _MAX_SAMPLE)


def restore(levels: Tensor, x: Tensor) -> Tensor:
    """Undo `normalize`, but for the offset. The output never passes the input's peak."""
    level, peak = amplitude(levels).split(1, 1)
    return (x * level).clamp(-peak, peak)


def amplitude(level: Tensor) -> Tensor:
    """The factor that a level stands for. Level 0 is silence."""
    return torch.exp2((level - _UNIT_LEVEL).float() / _LEVELS_AN_OCTAVE) * (level > 0)


def _without_offset(x: Tensor) -> Tensor:
    """Subtract a moving average: a high-pass at about 17 Hz that shifts no phase."""
    x = x - x[:, :1]  # a constant then leaves exactly nothing
    slow = _window_sums(x) / _window_sums(torch.ones_like(x[:1]))
    ramp = torch.arange(_OFFSET_HOP, device=x.device).to(x) / _OFFSET_HOP
    return x.sub_(torch.lerp(slow[:, :-1, None], slow[:, 1:, None], ramp).flatten(1))


def _window_sums(x: Tensor) -> Tensor:
    """The sum under a Hann window centred on each hop's start, and on the end."""
    hops = pad(x, (_OFFSET_WINDOW // 2,) * 2).unflatten(1, (-1, _OFFSET_HOP))
    parts = hops @ spectra.hann(_OFFSET_WINDOW, x).view(-1, _OFFSET_HOP).T
    return parts.unfold(1, parts.shape[-1], 1).diagonal(0, 2, 3).sum(-1)
