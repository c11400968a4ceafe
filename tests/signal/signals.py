"""Made-up `[T, channels]` signals, each of which calls for one of the codec's layers."""

import numpy as np


def noise(rows, channels=1, seed=0):
    return np.random.default_rng(seed).standard_normal((rows, channels))


def walk(rows, channels=2, seed=0):
    return noise(rows, channels, seed).cumsum(0)


def beats(rows):
    """Irregular pulses of one shape, over a little noise."""
    starts = np.cumsum(np.random.default_rng(0).integers(55, 70, rows))
    shape = np.sin(np.arange(24) ** 1.5 / 6) * np.hanning(24)
    train = np.convolve(np.isin(np.arange(rows), starts), shape)[:rows, None]
    return train * [1, -0.6] + 0.003 * noise(rows, 2)


def tones(rows):
    return np.sin(np.arange(rows)[:, None] * [0.7, 1.9]).sum(1, keepdims=True) + 0.003 * noise(rows)


def mixed(rows, channels=6, seed=0):
    """Channels that are mixtures of two sources."""
    return walk(rows, 2, seed) @ noise(2, channels, 99) + 0.01 * noise(rows, channels, seed + 1)


def levels(rows):
    return np.repeat(noise(rows // 100 + 1, 2), 100, 0)[:rows].round(1)
