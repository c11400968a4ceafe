"""How close decoded speech is to the original."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from nnvq_torch.metrics import RunningError
from nnvq_torch.speech import spectra
from nnvq_torch.speech.envelope import FRAME

_ACTIVE = 1e-4  # frames within 40 dB of a recording's loudest count
_SEGMENTAL_RANGE = (-10.0, 35.0)
_BANDS, _WINDOW = 24, 256
_FLOOR = 1e-7  # of a band's power, against the loudest frame's


class Quality(NamedTuple):
    """The last two are means over the active 20 ms frames."""

    snr_db: float
    segmental_snr_db: float
    spectral_distortion_db: float  # root mean square over mel bands


def quality(pairs: Iterable[tuple[Tensor, Tensor]]) -> Quality:
    """The figures of aligned `(original, decoded)` recordings at 8 kHz, without their offsets."""
    error, frames = RunningError(), []
    for recordings in pairs:
        pair = [x - x.mean() for x in recordings]
        error.add(*(x[:, None] for x in pair))
        both = pad(torch.stack([x.cpu().double() for x in pair]), (0, -len(pair[0]) % FRAME))
        x, x_hat = both.unflatten(1, (-1, FRAME))
        powers = x.square().mean(1) + 1e-30
        ratios = 10 * (powers / (x - x_hat).square().mean(1)).log10()
        bands = spectra.band_means(spectra.power(spectra.stft(both, _WINDOW, FRAME)), _BANDS)
        differences = 10 * (bands + _FLOOR * powers.max()).log10().diff(dim=0)[0]
        figures = [ratios.clamp(*_SEGMENTAL_RANGE), differences.square().mean(1).sqrt()]
        frames.append(torch.stack(figures, 1)[powers >= _ACTIVE * powers.max()])
    return Quality(error.snr_db, *torch.cat(frames).mean(0).tolist())
