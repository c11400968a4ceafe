"""Quick guesses at what coding would give. They steer the encoder, and no file depends on them."""

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.signal.transforms import Floats

# These were fitted to what the trellis does on the training signals, to 0.4 dB and 8% of the bits.
DEAD_ZONE = 1.3  # steps, under which a value costs no bits
NOISE = 0.25  # squared steps, on a value that is coded
_DROPPED, _DROPPED_NOISE = 0.89, 1.64  # a value under so many steps adds so many times its square
_BITS_OF_A_CODE, _BITS_OF_A_PLACE = 2.6, 0.13  # beside log2 of its size; and for log2 of its rarity
_SAMPLE_VALUES, _MIN_SAMPLE = 1 << 15, 512


def cost(bands: Floats) -> Floats:
    """Of each row of values in steps: bits, with its noise counted as bits too."""
    squares = np.square(bands, dtype=np.float32)
    return 0.5 * np.log2(1 + 0.5 * squares).sum(-1, dtype=np.float64)


def sample(bands: Floats, parts: int = 1) -> Floats:
    """Evenly spaced columns of `[channels, n]`, which is one of so many parts."""
    wanted = ceil_div(max(_MIN_SAMPLE, _SAMPLE_VALUES // len(bands)), parts)
    stride = ceil_div(bands.shape[1], wanted)
    return bands[:, stride // 2 :: stride]


def step_for_noise(bands: Floats, noise: Floats) -> Floats:
    """For each row, the step that leaves a mean squared error of `noise`."""
    sizes, count = np.sort(np.abs(bands)), bands.shape[1]
    dropped = _DROPPED_NOISE * (np.cumsum(sizes**2, 1) - sizes**2)
    kept = np.arange(count, 0, -1) * NOISE
    wanted = count * noise[:, None]
    first_kept = (dropped + kept * (sizes / _DROPPED) ** 2 < wanted).sum(1).clip(max=count - 1)
    left = wanted[:, 0] - dropped[np.arange(len(sizes)), first_kept]
    return np.sqrt(left.clip(0) / kept[first_kept])


def step_for_bits(bands: Floats, bits: float) -> float:
    """The step that spends so many bits on a value, in the mean."""
    logs = np.log2(np.sort(np.abs(bands), None)[::-1] + np.finfo(np.float64).tiny)
    kept, log_steps = np.arange(1, len(logs) + 1), logs - np.log2(DEAD_ZONE)
    spent = _bits(kept, np.cumsum(logs) - kept * log_steps, len(logs))
    last = max(0, int(np.searchsorted(spent, bits * len(logs))) - 1)
    return float(np.exp2(log_steps[last] - (bits * len(logs) - spent[last]) / kept[last]))


def bits_of_bands(bands: Floats) -> Floats:
    """Of each row of values in steps."""
    sizes = np.abs(bands)
    kept = sizes > DEAD_ZONE
    return _bits(kept.sum(1), np.log2(np.where(kept, sizes, 1)).sum(1), bands.shape[1])


def noise_of_bands(bands: Floats) -> Floats:
    """The mean squared error of each row of values in steps."""
    return np.where(np.abs(bands) < _DROPPED, _DROPPED_NOISE * np.square(bands), NOISE).mean(1)


def _bits(kept: Floats, summed_logs: Floats, count: int) -> Floats:
    rarity = np.log2(count / np.maximum(kept, 1))
    return summed_logs + kept * (_BITS_OF_A_CODE + _BITS_OF_A_PLACE * rarity)
