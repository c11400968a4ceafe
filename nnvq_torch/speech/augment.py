"""Training speech as other voices, microphones and rooms would give it."""

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.speech import spectra

_GAP = 2003  # samples of digital silence, out of step with the frames
_SPEEDS = (0.82, 1.22)
_ROOM_SHARE, _NOISE_SHARE, _TELEPHONE_SHARE = 0.15, 0.25, 0.1
_TONE_SHARE, _GAP_SHARE, _CLIPPED_SHARE = 0.05, 0.1, 0.03


def vary(x: Tensor, rng: np.random.Generator) -> Tensor:
    """`[samples]` at another speed and polarity, coloured, at times with echo, noise or tones."""
    size = 1 << (len(x) + spectra.RATE).bit_length()
    stretched = 2 * round(size / np.exp(rng.uniform(*np.log(_SPEEDS))) / 2048) * 1024
    bins = stretched // 2 + 1
    spectrum = torch.fft.rfft(x, size)
    # Slowed speech would leave the top of the band empty, so that is filled with a mirror image.
    spectrum = torch.cat([spectrum, spectrum.flip(0)])[:bins] * _colour(bins, 0.5, rng)
    if rng.random() < _ROOM_SHARE:
        spectrum = spectrum * torch.fft.rfft(_room(rng), stretched)
    if rng.random() < _TELEPHONE_SHARE:
        hertz = torch.linspace(1, spectra.RATE / 2, bins, device="cpu")
        spectrum = spectrum / (1 + (rng.uniform(150, 350) / hertz) ** 6 + (hertz / 3500) ** 30)
    x = torch.fft.irfft(spectrum, stretched)[: ceil_div(len(x) * stretched, size)] * rng.choice(
        [-1, 1]
    )
    if rng.random() < _NOISE_SHARE:
        tilt = torch.linspace(0.03, 1, bins, device="cpu") ** -rng.uniform(0, 1)
        noise = torch.fft.rfft(_white(stretched, rng)) * tilt * _colour(bins, 0.7, rng)
        noise = torch.fft.irfft(noise, stretched)[: len(x)]
        x = x + noise * (x.norm() / noise.norm().clamp(min=1e-9) * 10 ** (-rng.uniform(5, 35) / 20))
    if rng.random() < _TONE_SHARE:
        x = _tones(len(x), rng) * x.std(correction=0) + x * 10 ** rng.uniform(-4, 0)
    if rng.random() < _GAP_SHARE:
        x = x * torch.from_numpy(np.repeat(rng.random(1 + len(x) // _GAP) > 0.2, _GAP)[: len(x)])
    if rng.random() < _CLIPPED_SHARE:
        limit = rng.uniform(0.5, 3) * float(x.std(correction=0))
        x = x.clamp(-limit, limit)
    return x


def _tones(samples: int, rng: np.random.Generator) -> Tensor:
    """Beeps, chords and sweeps, with and without overtones, as on a telephone line."""
    notes: list[np.ndarray] = []
    while sum(map(len, notes)) < samples:
        time = np.arange(int(rng.uniform(0.1, 1.2) * spectra.RATE)) / spectra.RATE
        partials = np.exp(rng.uniform(np.log(100), np.log(3900), rng.integers(1, 3)))
        partials = np.outer(partials, np.arange(1, rng.choice([2, 2, 4, 12]))).ravel()
        hertz = partials[:, None] * np.exp(rng.choice([0, 0, rng.normal(0, 0.4)]) * time)
        waves = np.sin(2 * np.pi * hertz.cumsum(1) / spectra.RATE) * (hertz < spectra.RATE / 2)
        notes.append(
            rng.lognormal(0, 0.7, len(partials)) @ waves * np.exp(-rng.choice([0, 4]) * time)
        )
    return torch.from_numpy(np.concatenate(notes)[:samples]).float()


def _white(samples: int, rng: np.random.Generator) -> Tensor:
    return torch.from_numpy(rng.standard_normal(samples, np.float32))


def _colour(bins: int, depth: float, rng: np.random.Generator) -> Tensor:
    knots = depth * _white(6, rng)
    return (knots @ spectra.interpolation(6, spectra.mel_positions(knots, 2 * bins - 2))).exp()


def _room(rng: np.random.Generator) -> Tensor:
    samples = int(rng.uniform(0.15, 0.7) * spectra.RATE)
    echo = _white(samples, rng) * torch.logspace(0, -3, samples)
    echo *= rng.uniform(0.2, 0.8) / echo.norm()
    echo[0] = 1
    return echo
