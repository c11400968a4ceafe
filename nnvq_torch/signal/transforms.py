"""The transforms over time, along the last axis. Both keep energy, the wavelet nearly so.

A `frame` of 0 is the CDF 9/7 wavelet, to its full depth. Any other is the MDCT with frames of that
many values and a sine window, which suits tones.
"""

import numpy as np
from numpy.typing import NDArray

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.entropy.bits import Ints

Floats = NDArray[np.float64]

FRAMES = (0, 16, 64, 256, 1024)
# Daubechies and Sweldens's lifting steps: predict, update, predict, update; and their gain.
_LIFTS = (-1.586134342059924, -0.052980118572961, 0.882911075530934, 0.443506852043971)
_GAIN = 1.149604398860241
_SHORTEST_SEGMENT, _LONGEST_SEGMENT = 1 << 12, 1 << 16


def segment_shape(length: int) -> tuple[int, int]:
    """The count and the length of the segments that are coded apart, and so on several cores."""
    count = 1 if length < 2 * _SHORTEST_SEGMENT else 2 * ceil_div(length, 2 * _LONGEST_SEGMENT)
    return count, ceil_div(length, count)


def to_segments(x: Floats) -> list[Floats]:
    """Equal parts. The last value is repeated to fill the last."""
    count, length = segment_shape(x.shape[-1])
    if missing := count * length - x.shape[-1]:
        x = np.pad(x, [(0, 0), (0, missing)], "edge")
    return np.split(x, count, -1)


def band_edges(length: int, frame: int) -> Ints:
    """Where each band starts, from the lowest, and where the last ends."""
    if frame:
        return np.arange(frame + 1) * ceil_div(length, frame)
    levels = range((length - 1).bit_length(), -1, -1)
    return np.array([0, *(ceil_div(length, 1 << level) for level in levels)])


def analyze(x: Floats, frame: int) -> Floats:
    """`[channels, length]` values to their bands, end to end."""
    if frame:
        frames = np.pad(x, [(0, 0), (0, -x.shape[1] % frame)], "symmetric")
        frames = _dct(_folded(frames.reshape(len(x), -1, frame), 1))
        return frames.swapaxes(1, 2).reshape(len(x), -1)
    bands = x.copy()
    for stop in band_edges(x.shape[1], 0)[:1:-1]:
        even, odd = bands[:, :stop:2].copy(), bands[:, 1:stop:2].copy()
        for step, weight in enumerate(_LIFTS):
            _lift(even, odd, step, weight)
        np.multiply(even, _GAIN, bands[:, : even.shape[1]])
        np.multiply(odd, 1 / _GAIN, bands[:, even.shape[1] : stop])
    return bands


def synthesize(bands: Floats, frame: int, length: int) -> Floats:
    """Undo `analyze`, overwriting `bands`."""
    if frame:
        frames = _dct(bands.reshape(len(bands), frame, -1).swapaxes(1, 2))
        return _folded(frames, -1).reshape(len(bands), -1)[:, :length]
    for stop in band_edges(length, 0)[2:]:
        middle = ceil_div(stop, 2)
        even, odd = bands[:, :middle] * (1 / _GAIN), bands[:, middle:stop] * _GAIN
        for step, weight in reversed(list(enumerate(_LIFTS))):
            _lift(even, odd, step, -weight)
        bands[:, :stop:2], bands[:, 1:stop:2] = even, odd
    return bands


def _lift(even: Floats, odd: Floats, step: int, weight: float) -> None:
    """Add to each odd value, or on odd steps to each even one, its two neighbours' share."""
    source, target = (odd, even) if step % 2 else (even, odd)
    first = step % 2  # the first even value has only one neighbour, which counts twice
    sums = source[:, :-1] + source[:, 1:]
    sums *= weight
    target[:, first : first + sums.shape[1]] += sums
    target[:, :first] += 2 * weight * source[:, :1]
    target[:, first + sums.shape[1] :] += 2 * weight * source[:, -1:]


def _folded(frames: Floats, direction: int) -> Floats:
    """Turn the values on both sides of each edge between frames into each other, in place."""
    half = frames.shape[2] // 2
    angles = (np.arange(half) + half + 0.5) * np.pi / (4 * half)
    own, other = np.sin(angles), direction * np.cos(angles)
    before, after = frames[:, :-1, : half - 1 : -1], frames[:, 1:, :half]
    before[:], after[:] = own * before - other * after, own * after + other * before
    return frames


def _dct(frames: Floats) -> Floats:
    """The DCT-IV, which is its own inverse."""
    from scipy.fft import dct  # slow to import, and often not needed

    return dct(frames, 4, norm="ortho")
