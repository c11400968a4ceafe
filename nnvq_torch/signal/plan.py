"""Which layers a signal gets: the choices that are made once, before the search for its steps."""

import math

import numpy as np
import torch

from nnvq_torch.data.gaps import bridged
from nnvq_torch.signal import estimates, rounding
from nnvq_torch.signal.bands import LEAST_EXPONENT, Bands, best_frame
from nnvq_torch.signal.block import Layers
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.pulses import encode_pulses
from nnvq_torch.signal.rounding import Lattices, encode_rounded
from nnvq_torch.signal.transforms import MIN_SEGMENT, Floats

_REACH = 2.0**28  # steps from a channel's centre; what lies farther is left to patches
_REST_REACH = 2.0**8  # how much finer than the finest step a spacing may be
_BITS_TO_SPLIT = 2000  # a channel; two segments then cost under 1%, and take half the time
_BITS_A_COST = 1.8  # what a fall in `estimates.cost` turns out to save
_SPACING = math.sqrt(12 * estimates.NOISE)  # in steps; rounding then adds the trellis's noise


class Plan:
    """For a `[channels, T]` signal with NaN in its gaps. `steps` is its guess for the goal."""

    def __init__(self, signal: Floats, goal: Goal, engine: Engine) -> None:
        self._signal, self._goal, self._engine = signal, goal, engine
        columns = torch.from_numpy(signal).T[None]
        self._x = x = np.ascontiguousarray(bridged(columns, columns.new_zeros(len(signal)))[0].T)
        self._bands = Bands(x)
        # Finer steps could not reach the usual values, or would be lost in float64's rounding.
        centres = self._bands.centres
        usual = np.quantile(np.abs(estimates.sample(x) - centres[:, None]), 0.99, 1)
        self._least_steps = usual / _REACH + np.abs(centres) * 2.0**-52 + 2.0**LEAST_EXPONENT
        self._sample, self._is_silent = self._bands.sample(), ~x.any(1)
        self.steps = self._guess(goal)
        self._choose_lattices()
        self._pulses: Coded | None = None
        if self._is_smooth.any():
            reach = _REACH * self.steps
            self._choose_transform(x.clip((centres - reach)[:, None], (centres + reach)[:, None]))

    def slope(self) -> float:
        """How the log of the goal's noise or size is expected to change with that of the steps."""
        goal, change = self._goal, 1.25
        looser = self._guess(goal._replace(allowed=change * goal.allowed))  # type: ignore[arg-type]
        sign = -1 if isinstance(goal, SizeGoal) else 1
        moved = sign * np.log(looser / self.steps).mean()
        return sign * float(np.clip(math.log(change) / max(moved, 1e-9), 0.02, 2))

    def encode(self, steps: Floats) -> Layers:
        """With these steps, one for each channel."""
        smooth, engine, steps = self._is_smooth, self._engine, np.maximum(steps, self._least_steps)
        layers, spacings = Layers(~smooth, None, self._pulses), self._spacings(steps)
        if not smooth.all():
            lattices = Lattices(self._grids.origins, spacings).of(~smooth)
            layers = layers._replace(stepped=encode_rounded(self._x[~smooth], lattices, True, engine))
        if smooth.any():
            layers = layers._replace(bands=self._bands.encode(steps[smooth], engine))
        if smooth.any() and isinstance(self._goal, ErrorGoal):
            rest = np.nan_to_num(self._signal[smooth] - layers._replace(stepped=None).output())
            lattices = Lattices(np.zeros(len(rest)), spacings[smooth])
            grids = self._grids._replace(origins=self._grids.origins * (self._grids.spacings > 0))
            coded = encode_rounded(rest, lattices, False, engine)
            layers = layers._replace(rest=coded, grids=grids.of(smooth))
        return layers

    def _guess(self, goal: Goal) -> Floats:
        steps = np.maximum(goal.steps(self._sample, self._x.shape[1]), self._least_steps)
        # Any step suits a channel of zeros, and a usual one is the cheapest to store.
        return np.where(self._is_silent, np.median(steps[~self._is_silent].tolist() or 1), steps)

    def _guess_again(self, sample: Floats) -> None:
        """From a newer sample of the smooth channels' bands."""
        places = np.linspace(0, sample.shape[1] - 1, self._sample.shape[1]).astype(np.int64)
        self._sample[self._is_smooth] = sample[:, places]
        self.steps = self._guess(self._goal)

    def _spacings(self, steps: Floats) -> Floats:
        """Those of the rounding layer."""
        if isinstance(self._goal, ErrorGoal):
            return np.maximum(2 * self._goal.tolerances, self._least_steps / _REST_REACH)
        return np.maximum(_SPACING * steps, self._grids.spacings)

    def _choose_lattices(self) -> None:
        """Find the grids that the values lie on, and the channels that are stepped."""
        goal, x = self._goal, self._x
        if isinstance(goal, ErrorGoal):
            self._grids, tolerances = rounding.helpful_grids(self._signal, *goal)
            self._goal = goal._replace(tolerances=tolerances)
            self.steps = self._guess(self._goal)
        else:
            self._grids = rounding.find_grids(self._signal, _SPACING * self.steps)[0]
        self._grids.origins[:] = np.where(self._grids.spacings > 0, self._grids.origins, x[:, 0])
        spacings = self._spacings(self.steps)
        stepped = rounding.bits_by_differences(x, self._grids, spacings)
        steps = spacings / _SPACING if isinstance(goal, ErrorGoal) else self.steps
        self._is_smooth = stepped >= self._bands.bits(steps)

    def _choose_transform(self, x: Floats) -> None:
        """Choose pulses, a transform and a rotation. Each saves bits, and so changes the steps."""
        smooth = self._is_smooth
        x = x[smooth]
        bands = self._bands if np.array_equal(x, self._x) else Bands(x)
        if pulses := encode_pulses(x, steps := self.steps[smooth], self._engine):
            rest = Bands(left := x - pulses.output())
            if _BITS_A_COST * (bands.cost(steps) - rest.cost(steps)) > len(pulses.fields.bits):
                self._pulses, x, bands = pulses, left, rest
                self._guess_again(bands.sample())
        frame, bits = best_frame(x, self.steps[smooth]), bands.bits(self.steps[smooth]).sum()
        splits = bits > _BITS_TO_SPLIT * len(x) and x.shape[1] >= 2 * MIN_SEGMENT
        if frame or (splits and len(bands.segments) == 1):
            bands = Bands(x, frame, 1 + splits)
            self._guess_again(bands.sample())
        steps, self._bands = self.steps[smooth], bands
        bands.choose_rotation(steps, self._engine)
        # A rotation mixes the channels' noise, so it says little of what each one will have.
        is_by_channel = isinstance(self._goal, NoiseGoal) and len(self._goal.allowed) > 1
        if bands.rotation is not None and not is_by_channel:
            self._guess_again(bands.rotated(bands.sample() / steps[:, None]) * steps[:, None])
