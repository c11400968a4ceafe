"""The spectral envelope and gain, as log band powers, and the filters that they stand for."""

import math

import torch
from torch import Tensor

from nnvq_torch.speech import lpc, spectra

SUBFRAME, FRAME = 80, 160
BANDS = 16
ORDER = 16
FLOOR = 2e-6  # of the power, for a segment at its usual level
_WINDOW = 200
_NOISE = 1e-6
_MAX_LOG_POWER = 14.0


def measure(x: Tensor) -> Tensor:
    """`[rows, samples]` to `[rows, frames, 2 * BANDS]`: both subframes of each frame."""
    powers = spectra.band_means(spectra.power(spectra.stft(x, _WINDOW, SUBFRAME)), BANDS)
    return (powers + FLOOR).log().reshape(len(x), -1, FRAME // SUBFRAME * BANDS)


def by_subframe(envelopes: Tensor) -> Tensor:
    """`[rows, subframes, BANDS]`, within the range that `measure` can give."""
    envelopes = envelopes.reshape(len(envelopes), -1, BANDS)
    return envelopes.clamp(math.log(FLOOR), _MAX_LOG_POWER)


def predictors(envelopes: Tensor) -> tuple[Tensor, Tensor]:
    """A stable A(z) for each `[..., BANDS]` envelope, and ln of its residual's deviation."""
    # In float64, since a steep spectrum magnifies rounding, and machines round differently.
    powers = spectra.to_bins(envelopes.double()).exp()
    unit = torch.eye(powers.shape[-1], dtype=powers.dtype, device=powers.device)
    filters, error = lpc.levinson(powers @ torch.fft.irfft(unit)[:, : ORDER + 1], _NOISE)
    return filters.to(envelopes), (0.5 * error.log()).to(envelopes)
