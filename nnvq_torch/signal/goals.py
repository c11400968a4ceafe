"""What one block must achieve. Each goal guesses the steps, which a search then corrects."""

import math
from typing import NamedTuple

import numpy as np

from nnvq_torch.signal import estimates
from nnvq_torch.signal.transforms import Floats

_STEPS_A_SPACING = math.sqrt(12 * estimates.NOISE)  # rounding then adds as much noise as the trellis


class NoiseGoal(NamedTuple):
    """The sums of squared errors: `[channels]`, or `[1]` for all channels together."""

    allowed: Floats

    def steps(self, sample: Floats, length: int) -> Floats:
        """For each channel, from a sample of the bands of a signal of this length."""
        groups = sample.reshape(len(self.allowed), -1)
        noise = self.allowed * len(self.allowed) / (len(sample) * length)
        return np.resize(estimates.step_for_noise(groups, noise), len(sample))

    def spacings(self, steps: Floats) -> Floats:
        """Those of the channels that are rounded in place of being transformed."""
        return _STEPS_A_SPACING * steps


class SizeGoal(NamedTuple):
    """The bytes of the payload. Each channel's step is in proportion to its scale."""

    allowed: int
    scales: Floats

    def steps(self, sample: Floats, length: int) -> Floats:
        """As for `NoiseGoal`."""
        bits = 8 * max(self.allowed, 1) / (len(sample) * length)
        return self.scales * estimates.step_for_bits(sample / self.scales[:, None], bits)

    def spacings(self, steps: Floats) -> Floats:
        """As for `NoiseGoal`."""
        return _STEPS_A_SPACING * steps


class ErrorGoal(NamedTuple):
    """The largest error. Values within their channel's tolerance keep it once they are finished."""

    allowed: float
    tolerances: Floats

    def steps(self, sample: Floats, length: int) -> Floats:
        """As for `NoiseGoal`."""
        return self.tolerances

    def spacings(self, steps: Floats) -> Floats:
        """As for `NoiseGoal`."""
        return 2 * self.tolerances


Goal = NoiseGoal | SizeGoal | ErrorGoal
