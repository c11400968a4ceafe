"""Short-time spectra, and bands on the mel scale."""

import torch
from torch import Tensor
from torch.nn.functional import pad

RATE = 8000
FFT_SIZE = 256
_MEL_CORNER = 700.0


def windows(x: Tensor, length: int, hop: int) -> Tensor:
    """`[..., samples]` to `[..., samples // hop, length]`, each centred on its hop."""
    margin = (length - hop) // 2
    return pad(x, (margin, margin)).unfold(-1, length, hop)


def hann(length: int, like: Tensor) -> Tensor:
    """A symmetric Hann window of unit energy, so that power spectra average to the power."""
    times = torch.arange(length, device=like.device, dtype=like.dtype) + 0.5
    window = (times * torch.pi / length).sin().square()
    return (window / window.norm()).to(like)


def stft(x: Tensor, length: int, hop: int, size: int = FFT_SIZE) -> Tensor:
    """`[..., samples]` to complex `[..., samples // hop, size // 2 + 1]`."""
    return torch.fft.rfft(windows(x, length, hop) * hann(length, x), size)


def inverse_stft(spectra: Tensor, length: int, hop: int) -> Tensor:
    """Undo `stft`, for a `length` that is an odd number of hops."""
    pieces = torch.fft.irfft(spectra)[..., :length]
    window = hann(length, pieces)
    weights = window.square().expand(pieces.shape[-2], -1)
    return (_overlap_add(pieces * window, hop) / _overlap_add(weights, hop)).flatten(-2)


def _overlap_add(pieces: Tensor, hop: int) -> Tensor:
    parts = pieces.split(hop, -1)
    middle = len(parts) // 2
    shifted = [pad(part, (0, 0, i - middle, middle - i)) for i, part in enumerate(parts)]
    return sum(shifted[1:], shifted[0])


def power(spectra: Tensor) -> Tensor:
    """The squared magnitude, without the square root that `abs` takes."""
    return torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)


def mel_positions(like: Tensor, size: int = FFT_SIZE) -> Tensor:
    """Where each bin lies on the mel scale, from 0 to 1."""
    mels = torch.log1p(
        torch.fft.rfftfreq(size, 1 / RATE, device=like.device, dtype=like.dtype) / _MEL_CORNER
    )
    return (mels / mels[-1]).to(like)


def interpolation(bands: int, positions: Tensor) -> Tensor:
    """`[bands, positions]`, which interpolates between bands spread evenly from 0 to 1."""
    centres = torch.arange(bands, device=positions.device)[:, None]
    return (1 - (positions * (bands - 1) - centres).abs()).clamp(min=0)


def band_means(values: Tensor, bands: int) -> Tensor:
    """`[..., bins]` to `[..., bands]`, as means under triangles on the mel scale."""
    triangles = interpolation(bands, mel_positions(values, 2 * values.shape[-1] - 2))
    return values @ (triangles / triangles.sum(1, keepdim=True)).T


def to_bins(values: Tensor) -> Tensor:
    """`[..., bands]` to `[..., FFT_SIZE // 2 + 1]`."""
    return values @ interpolation(values.shape[-1], mel_positions(values))
