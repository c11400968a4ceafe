"""Quick guesses at what coding would give. They steer the encoder, and no file depends on them."""

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.signal.transforms import Floats

# The trellis behaves like a quantizer that drops what is under so many steps, and leaves so many
# squared steps of noise on the rest.
DEAD_ZONE, NOISE = 1.3, 0.3
_BITS_OF_A_CODE, _BITS_OF_A_PLACE = 1.9, 0.55  # beside log2 of its size, and of its rarity
_SAMPLE_VALUES, _MIN_SAMPLE = 1 << 16, 512


def cost(bands: Floats) -> Floats:
    """Of each row of values in steps: bits, with its noise counted as bits too."""
    squares = np.square(bands, dtype=np.float32)
    return 0.5 * np.log2(1 + 0.5 * squares).sum(-1, dtype=np.float64)


def sample(bands: Floats) -> Floats:
    """Evenly spaced columns of `[channels, n]`."""
    wanted = max(_MIN_SAMPLE, _SAMPLE_VALUES // len(bands))
    stride = ceil_div(bands.shape[1], wanted)
    return bands[:, stride // 2 :: stride]


def step_for_noise(bands: Floats, noise: Floats) -> Floats:
    """For each row, the step that leaves a mean squared error of `noise`."""
    sizes, count = np.sort(np.abs(bands)), bands.shape[1]
    dropped = np.cumsum(sizes**2, 1) - sizes**2
    kept = np.arange(count, 0, -1) * NOISE
    wanted = count * noise[:, None]
    first_kept = (dropped + kept * (sizes / DEAD_ZONE) ** 2 < wanted).sum(1).clip(max=count - 1)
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


def _bits(kept: Floats, summed_logs: Floats, count: int) -> Floats:
    rarity = np.log2(count / np.maximum(kept, 1))
    return summed_logs + kept * (_BITS_OF_A_CODE + _BITS_OF_A_PLACE * rarity)
