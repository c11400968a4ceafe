"""Quick guesses at what coding would give. They steer the encoder, and no file depends on them."""

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.signal.transforms import Floats, analyze, frames_for

# These were fitted to what the trellis does on the training signals, to 0.4 dB and 8% of the bits.
DEAD_ZONE = 1.3  # steps, under which a value costs no bits
NOISE = 0.25  # squared steps, on a value that is coded
_DROPPED, _DROPPED_NOISE = 0.89, 1.64  # a value under so many steps adds so many times its square
_BITS_OF_A_CODE, _BITS_OF_A_PLACE = 2.6, 0.13  # beside log2 of its size; and for log2 of its rarity
_SAMPLE_VALUES, _MIN_SAMPLE = 3 << 13, 512
_TRIAL_VALUES, _TRIAL_LENGTH, _MAX_TRIALS = 1 << 15, 1 << 12, 256
_COSINE_HANDICAP = 1.03  # `cost` does not see that a wavelet's values tell more of each other


def cost(bands: Floats) -> Floats:
    """Of each row of values in steps: bits, with its noise counted as bits too."""
    squares = np.square(bands, dtype=np.float32)
    return 0.5 * np.log2(1 + 0.5 * squares).sum(-1, dtype=np.float64)


def sample(*segments: Floats) -> Floats:
    """Evenly spaced columns of some `[channels, n]`, side by side."""
    wanted = max(_MIN_SAMPLE, _SAMPLE_VALUES // len(segments[0]))
    stride = ceil_div(segments[0].shape[1], ceil_div(wanted, len(segments)))
    return np.hstack([part[:, stride // 2 :: stride] for part in segments])


def best_frame(x: Floats, steps: Floats) -> int:
    """The transform that costs least on a few stretches of the signal."""
    length = min(x.shape[1], _TRIAL_LENGTH)
    count = min(_TRIAL_VALUES // length, _MAX_TRIALS)
    channels = np.arange(count) * len(x) // count
    # The golden ratio spreads the stretches evenly, whatever the number of channels.
    starts = (np.arange(count) * 0.618 % 1 * (x.shape[1] - length)).astype(np.int64)
    places = np.unique([channels, starts], axis=1).T
    rows = np.stack(
        [x[channel, start : start + length] / steps[channel] for channel, start in places]
    )
    rows -= rows.mean(1, keepdims=True)
    frames = frames_for(x.shape[1])
    costs = np.array([cost(analyze(rows.copy(), frame)).sum() for frame in frames])
    costs[1:] *= _COSINE_HANDICAP
    return frames[costs.argmin()]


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
