"""Made-up signals of kinds for which there is no real data at hand. Each is `[T, channels]`."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy.signal import lfilter

Signal = NDArray[np.float64]


def coloured(rng: np.random.Generator, shape: tuple[int, int], exponent: float) -> Signal:
    """Noise of unit variance, whose power falls as frequency ** -exponent."""
    spectrum = np.fft.rfft(rng.standard_normal(shape), axis=0)
    x = np.fft.irfft(
        spectrum / (np.arange(len(spectrum))[:, None] + 3) ** (exponent / 2), shape[0], 0
    )
    return x / x.std(0)


def resonance(rng: np.random.Generator, shape: tuple[int, int], cycles: float, q: float) -> Signal:
    """Noise of unit variance around so many cycles a sample."""
    radius = np.exp(-np.pi * cycles / q)
    poles = [1, -2 * radius * np.cos(2 * np.pi * cycles), radius**2]
    x = lfilter([1], poles, rng.standard_normal(shape), 0)
    return x / x.std(0)


def eeg(rng: np.random.Generator, rows: int) -> Signal:
    """Electrodes over 1/f sources, with an alpha rhythm, blinks and mains hum."""
    channels, rate = rng.choice([8, 16, 32]), rng.choice([128, 256, 500])
    places, time = rng.random((3, channels)), np.arange(rows)[:, None] / rate
    spread = np.exp(-np.abs(places[0][:, None] - places[1]) * rng.uniform(3, 10))
    sources = coloured(rng, (rows, channels), rng.uniform(1.2, 2.2))
    sources[:, :3] += resonance(rng, (rows, 3), 10 / rate, 8)
    blinks = lfilter(np.hanning(rate // 3), 1, rng.random(rows) < 0.2 / rate)
    x = sources @ spread + 8 * blinks[:, None] * np.exp(-5 * places[0])
    x += rng.uniform(0, 0.4) * places[2] * np.sin(2 * np.pi * (50 * time + 0.2 * places[1]))
    return x + rng.uniform(0.01, 0.1) * rng.standard_normal(x.shape)


def sensors(rng: np.random.Generator, rows: int) -> Signal:
    """A plant's log: cycles, drift, set points, lags, flags and spikes, read in coarse steps."""
    columns = []
    for kind in rng.integers(5, size=8):
        changes = rng.random(rows) < 10 ** rng.uniform(-3.5, -1.5)
        levels = rng.standard_normal(rows + 1)[changes.cumsum()]
        if kind == 0:
            x = np.sin(np.arange(rows) * 2 * np.pi / rng.uniform(100, 2000))
            x += coloured(rng, (rows, 1), 2)[:, 0]
        elif kind == 1:
            x = coloured(rng, (rows, 1), rng.uniform(1.5, 3))[:, 0]
        elif kind == 2:
            x = lfilter([share := 10 ** rng.uniform(-2, 0)], [1, share - 1], levels)
        else:
            x = levels if kind == 3 else 1.0 * (levels > 0)
        if kind < 3:
            x += 10 ** rng.uniform(-3, -1) * rng.standard_normal(rows)
            x += (rng.random(rows) < 2e-4) * rng.standard_normal(rows)
        columns.append(np.round(x / (step := rng.choice([0.001, 0.01, 0.05, 0.1]))) * step)
    return np.stack(columns, 1)


def vibration(rng: np.random.Generator, rows: int) -> Signal:
    """Three axes of a machine: a shaft's harmonics, a resonance and noise."""
    phase = np.cumsum(rng.uniform(0.003, 0.03) * (1 + 0.002 * coloured(rng, (rows, 1), 2)), 0)
    x = sum(
        rng.standard_normal(3) / n * np.sin(2 * np.pi * (n * phase + rng.random(3)))
        for n in range(1, 9)
    )
    x += rng.uniform(0, 0.5) * resonance(rng, (rows, 3), rng.uniform(0.05, 0.4), 20)
    return x + 10 ** rng.uniform(-2.5, -1) * rng.standard_normal((rows, 3))


def noise(rng: np.random.Generator, rows: int) -> Signal:
    """Independent channels, from white to very smooth."""
    return coloured(rng, (rows, rng.integers(1, 5)), max(0, rng.uniform(-1, 4)))


KINDS: dict[str, Callable[[np.random.Generator, int], Signal]] = {
    make.__name__: make for make in (eeg, sensors, vibration, noise)
}
