"""Restores the energy that matching the waveform leaves out."""

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch.kernels.decoder import soft_limit
from nnvq_torch.speech import spectra
from nnvq_torch.speech.envelope import BANDS, FLOOR, SUBFRAME
from nnvq_torch.speech.excitation import CUES

_BANDS = 40
_WINDOW = 3 * SUBFRAME
_DILATIONS = (1, 2, 1)
REACH = sum(_DILATIONS) + 2  # subframes either side on which an output depends
_LOG_GAIN_RANGE = 5.0
_START_LOG_GAINS = (0.0, -1.5, -1.5)


class PostFilter(nn.Module):
    """Mixes the decoded speech, harmonics made from its excitation, and noise, band by band.

    A small convolutional network sets the gains from the decoded spectrum and the envelope.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.input = nn.Conv1d(2 * _BANDS + BANDS + CUES, width, 1)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation),
                nn.ReLU(),
                nn.Conv1d(width, width, 1),
            )
            for dilation in _DILATIONS
        )
        self.output = nn.Conv1d(width, 3 * _BANDS, 1)

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start by passing the speech on, with a little of the other two."""
        for layer in self.modules():
            if isinstance(layer, nn.Conv1d):
                size = layer.weight[0].numel() ** -0.5 * (layer is not self.output)
                layer.weight.copy_(
                    0.7 * size * torch.randn(layer.weight.shape, generator=generator, device="cpu")
                )
                nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def forward(
        self, speech: Tensor, excitation: Tensor, envelopes: Tensor, cues: Tensor
    ) -> Tensor:
        """`[rows, samples]`; `envelopes` and `cues` have a row for each subframe."""
        sources = [speech, excitation.abs(), _noise(speech.shape[1]).to(speech)]
        decoded, harmonics, noise = (spectra.stft(x, _WINDOW, SUBFRAME) for x in sources)
        centres = torch.linspace(0, 1, _BANDS, device=speech.device, dtype=speech.dtype)
        wanted = envelopes @ spectra.interpolation(BANDS, centres)
        have = (spectra.band_means(spectra.power(decoded), _BANDS) + FLOOR).log()
        features = [have / 4 + 1.5, (have - wanted) / 2, envelopes / 4 + 1.5, cues]
        hidden = self.input(torch.cat(features, -1).mT)
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logs = soft_limit(self.output(hidden).mT, _LOG_GAIN_RANGE).chunk(3, -1)
        own, harmonic, noisy = (
            (log + start).exp() for log, start in zip(logs, _START_LOG_GAINS, strict=True)
        )
        size = (wanted / 2).exp()
        spare = spectra.band_means(spectra.power(harmonics), _BANDS) + 1e-3 * size.square() + FLOOR
        gains = own, harmonic * size * spare.rsqrt(), noisy * size
        parts = zip(map(spectra.to_bins, gains), (decoded, harmonics, noise), strict=True)
        mixed = [gain * part for gain, part in parts]
        return spectra.inverse_stft(sum(mixed[1:], mixed[0]), _WINDOW, SUBFRAME)


def _noise(samples: int) -> Tensor:
    """White, of unit power, and the same in every release: NumPy fixes PCG64's raw stream."""
    uniform = (np.random.PCG64(0).random_raw(samples) >> np.uint64(40)) / (1 << 24)
    return torch.from_numpy((uniform - 0.5) * 12**0.5)
