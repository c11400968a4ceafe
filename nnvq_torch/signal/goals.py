"""What one block must achieve. Each goal guesses the steps, which a search then corrects.

A *leeway* is how far off the block may be, either way and as a log. Later blocks make up for it.
"""

from typing import NamedTuple

import numpy as np

from nnvq_torch.signal import estimates
from nnvq_torch.signal.transforms import Floats

# In tolerances. Fine steps leave few values for the rounding layer to correct. But where nearly all
# of the bands are coded, it is cheaper to stop at the noise floor, and round all that is left.
FINE_STEP, _COARSE_STEPS = 1.1, (3.5, 8)
_FLOOR_SHARE, _STEPS_A_FLOOR = 0.3, 1.5  # the floor is the size that this share of values is under


class NoiseGoal(NamedTuple):
    """The sums of squared errors: `[channels]`, or `[1]` for all channels together."""

    allowed: Floats
    leeway: float = 0

    @property
    def most(self) -> Floats:
        """What is allowed, with the leeway."""
        return self.allowed * np.exp(self.leeway)

    def steps(self, sample: Floats, length: int) -> Floats:
        """For each channel, from a sample of the bands of a signal of this length."""
        groups = sample.reshape(len(self.allowed), -1)
        noise = self.allowed * len(self.allowed) / (len(sample) * length)
        return np.resize(estimates.step_for_noise(groups, noise), len(sample))


class SizeGoal(NamedTuple):
    """The bytes of the payload. Each channel's step is in proportion to its scale."""

    allowed: int
    scales: Floats
    leeway: float = 0

    def steps(self, sample: Floats, length: int) -> Floats:
        """As for `NoiseGoal`."""
        bits = 8 * max(self.allowed, 1) / (len(sample) * length)
        return self.scales * estimates.step_for_bits(sample / self.scales[:, None], bits)


class ErrorGoal(NamedTuple):
    """The largest error. Values within their channel's tolerance keep it as they are written."""

    allowed: float
    tolerances: Floats

    def steps(self, sample: Floats, length: int) -> Floats:
        """As for `NoiseGoal`."""
        floor = np.quantile(np.abs(sample) / self.tolerances[:, None], _FLOOR_SHARE)
        coarse = np.clip(_STEPS_A_FLOOR * floor, *_COARSE_STEPS)
        return self.tolerances * (coarse if floor > 1 else FINE_STEP)


Goal = NoiseGoal | SizeGoal | ErrorGoal
