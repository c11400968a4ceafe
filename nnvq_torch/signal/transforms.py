"""The transforms over time, along the last axis. Both keep energy, the wavelet nearly so.

A `frame` of 0 is the CDF 9/7 wavelet, to its full depth. Any other is the MDCT with frames of that
many values and a sine window, which suits tones.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader
from nnvq_torch.kernels.subbands import MAX_SEGMENT
from nnvq_torch.kernels.wavelet import wavelet

Floats = NDArray[Any]  # float64, but where a rough estimate is quicker in float32

FRAMES = (0, 16, 64, 256, 1024)
MIN_SEGMENT = 256  # unless it is the only one
_MOST_SEGMENTS = 64  # that a block may have, unless its length needs more


def least_segments(length: int) -> int:
    """Segments are coded apart, and so on several cores. Long signals get an even number."""
    return 1 if length <= MAX_SEGMENT else 2 * ceil_div(length, 2 * MAX_SEGMENT)


def to_segments(x: Floats, count: int) -> list[Floats]:
    """Equal parts. The last value is repeated to fill the last."""
    if missing := -x.shape[1] % count:
        x = np.pad(x, [(0, 0), (0, missing)], "edge")
    return np.split(x, count, 1)


def read_segment_count(fields: FieldReader, length: int) -> int:
    """A stored number of segments."""
    least = least_segments(length)
    most = max(least, min(length // MIN_SEGMENT, _MOST_SEGMENTS))
    return fields.number("number of segments", least, most)


def frames_for(length: int) -> tuple[int, ...]:
    """Those of `FRAMES` that a signal of this length may use."""
    return tuple(frame for frame in FRAMES if 4 * frame <= length)


def product(a: Floats, b: Floats) -> Floats:
    """`a @ b`, by torch: NumPy's threads cannot be kept from spinning beside the kernels'."""
    return (torch.from_numpy(a) @ torch.from_numpy(b)).numpy()


def band_edges(length: int, frame: int) -> Ints:
    """Where each band starts, from the lowest, and where the last ends."""
    if frame:
        return np.arange(frame + 1) * ceil_div(length, frame)
    levels = range((length - 1).bit_length(), -1, -1)
    return np.array([0, *(ceil_div(length, 1 << level) for level in levels)])


def analyze(x: Floats, frame: int) -> Floats:
    """`[channels, length]` values to their bands, end to end, overwriting `x`."""
    if frame:
        frames = np.pad(x, [(0, 0), (0, -x.shape[1] % frame)], "symmetric")
        frames = _dct(_folded(frames.reshape(len(x), -1, frame), 1))
        return frames.swapaxes(1, 2).reshape(len(x), -1)
    return wavelet(x, False)


def synthesize(bands: Floats, frame: int, length: int) -> Floats:
    """Undo `analyze`, overwriting `bands`."""
    if frame:
        frames = _dct(bands.reshape(len(bands), frame, -1).swapaxes(1, 2))
        return _folded(frames, -1).reshape(len(bands), -1)[:, :length]
    return wavelet(bands, True)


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
