"""Whether a channel is cheaper to round and code by its changes than to transform."""

import math
from typing import NamedTuple

import numpy as np

from nnvq_torch.kernels.adaptive import adaptive_bytes
from nnvq_torch.signal import estimates, lattices, transforms
from nnvq_torch.signal.goals import FINE_STEP, ErrorGoal, Goal
from nnvq_torch.signal.lattices import Lattices
from nnvq_torch.signal.transforms import Floats

_TRIAL_VALUES, _MIN_TRIAL_ROWS, _PIECES = 1 << 14, 1 << 9, 4
_LEAST_WIDTH = 2.0**-8  # in steps; the lattice then reaches as far as the transform
# A trial takes time, so a channel gets one only if so many of its values repeat the one before, or
# its grid is at least this share of the spacing, or its values take so many bits each.
_FLAT_SHARE, _COARSE_GRID, _DENSE_BITS = 0.12, 0.5, 1.0


class Stepping(NamedTuple):
    """How each channel would be rounded, and the bits that it would take then, and otherwise."""

    grids: Lattices
    widths: Floats  # the spacing, in steps, that leaves as much noise as the transform
    stepped_bits: Floats  # infinity if it is not worth a trial
    smooth_bits: Floats

    def lattices(self, x: Floats, steps: Floats, goal: Goal) -> Lattices:
        """For the stepped channels of a signal, at these steps."""
        origins = np.where(self.grids.spacings > 0, self.grids.origins, x[:, 0])
        if isinstance(goal, ErrorGoal):
            return Lattices(origins, 2 * goal.tolerances)
        return Lattices(origins, np.maximum(self.widths * steps, self.grids.spacings))


def try_stepping(x: Floats, grids: Lattices, steps: Floats, goal: Goal) -> Stepping:
    """Code a few stretches by their changes, and estimate what their transform would take."""
    trial = _stretches(x)
    is_bounded, scale = isinstance(goal, ErrorGoal), x.shape[1] / trial.shape[1]
    trial_steps = FINE_STEP * goal.tolerances if isinstance(goal, ErrorGoal) else steps
    bands = transforms.analyze(trial - trial.mean(1, keepdims=True), 0) / trial_steps[:, None]
    bits, noise = estimates.bits_of_bands(bands), estimates.noise_of_bands(bands)
    if is_bounded:
        bits += trial.shape[1] * _bits_of_rest(noise * FINE_STEP**2)
    found = Stepping(
        grids, np.sqrt(12 * noise).clip(_LEAST_WIDTH), np.full(len(x), np.inf), scale * bits
    )
    own = found.lattices(x, steps, goal)
    is_worth = (np.diff(trial) == 0).sum(1) > _FLAT_SHARE * trial.shape[1]
    is_worth |= grids.spacings >= _COARSE_GRID * own.spacings
    is_worth |= is_bounded & (bits > _DENSE_BITS * trial.shape[1])
    own = own.of(is_worth)
    points = own.points(trial[is_worth]).astype(np.int64)
    bits = 8 * scale * adaptive_bytes(np.diff(points, prepend=points[:, :1]))
    # A lattice that cannot reach a channel's values would leave them all to patches.
    reaches = np.abs(own.values(points) - trial[is_worth]).max(1) <= own.spacings
    bits = bits + lattices.STORED_BITS
    found.stepped_bits[is_worth] = np.where(reaches, bits, np.inf)
    return found


def _stretches(x: Floats) -> Floats:
    """A few, from all over the signal, each moved to start where the one before ends."""
    length = max(_MIN_TRIAL_ROWS, _TRIAL_VALUES // len(x)) // _PIECES
    if x.shape[1] <= _PIECES * (length + 1):
        return x
    starts = ((np.arange(_PIECES) + 0.5) / _PIECES * (x.shape[1] - length - 1)).astype(np.int64)
    changes = np.hstack([np.diff(x[:, start : start + length + 1]) for start in starts])
    return x[:, starts[0], None] + changes.cumsum(1)


def _bits_of_rest(noise: Floats) -> Floats:
    """A value, to correct Gaussian errors of this variance that pass 1."""
    shares = np.array([math.erfc(1 / math.sqrt(2 * each + 1e-9)) for each in noise]).clip(1e-9)
    return shares - shares * np.log2(shares) - (1 - shares) * np.log2(1 - shares)
