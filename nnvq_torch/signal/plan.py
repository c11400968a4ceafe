"""Which layers a signal gets: the choices that are made once, before the search for its steps."""

import math

import numpy as np
import torch

from nnvq_torch.data.gaps import bridged
from nnvq_torch.signal import estimates
from nnvq_torch.signal.bands import LEAST_EXPONENT, Bands, Spectrum
from nnvq_torch.signal.block import Channels, Layers
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.lattices import Lattices, find_grids, helpful_grids
from nnvq_torch.signal.pulses import encode_pulses
from nnvq_torch.signal.rounding import encode_rounded
from nnvq_torch.signal.stepped import try_stepping
from nnvq_torch.signal.transforms import MIN_SEGMENT, Floats

_REACH = 2.0**28  # steps from a channel's centre; what lies farther is left to later layers
_SQUARABLE = 2.0**-400  # float64 holds the square of its inverse, times `_REACH`
_BITS_TO_SPLIT = 1500  # a channel; two segments then cost about 1%, and take half the time
_BITS_A_COST = 1.8  # what a fall in `estimates.cost` turns out to save
# Under this share of their bits, the channels gain so much from each other that they stay together.
_COUPLED = 0.85


class Plan:
    """For a `[channels, T]` signal with NaN in its gaps. `steps` is its guess for the goal."""

    def __init__(self, signal: Floats, goal: Goal, engine: Engine) -> None:
        if isinstance(goal, ErrorGoal):
            grids, tolerances = helpful_grids(signal, *goal)
            goal = goal._replace(tolerances=tolerances)
        self._signal, self._goal, self._engine = signal, goal, engine
        self.length = signal.shape[1]
        columns = torch.from_numpy(signal).T[None]
        self._x = x = np.ascontiguousarray(bridged(columns, columns.new_zeros(len(signal)))[0].T)
        self._plain = Spectrum(x)
        self._least_steps = _least_steps(x, self._plain.centres, goal)
        self._is_silent = ~x.any(1)
        self._start(np.zeros(len(x), bool))
        if not isinstance(goal, ErrorGoal):
            grids = find_grids(signal, self.steps / 2)[0]
        self._stepping = try_stepping(x, grids, self.steps, goal)
        self._choose_layers()

    def slope(self) -> float:
        """How the log of the goal's noise or size is expected to change with that of the steps."""
        goal, change = self._goal, 1.25
        looser = self._guess(goal._replace(allowed=change * goal.allowed))  # type: ignore[arg-type]
        sign = -1 if isinstance(goal, SizeGoal) else 1
        moved = sign * np.log(looser / self.steps).mean()
        return sign * float(np.clip(math.log(change) / max(moved, 1e-9), 0.02, 2))

    def noise(self, steps: Floats) -> Floats:
        """An estimate of each channel's sum of squared errors with these steps."""
        smooth, steps = self._is_smooth, np.maximum(steps, self._least_steps)
        noise, x = np.empty(len(steps)), self._x[~smooth]
        lattices = self._stepping.lattices(self._x, steps, self._goal).of(~smooth)
        noise[~smooth] = np.square(lattices.values(lattices.points(x)) - x).mean(1)
        if smooth.any():
            noise[smooth] = self._bands.noise(steps[smooth])
        return self.length * noise

    def encode(self, steps: Floats) -> Layers:
        """With these steps, one for each channel."""
        smooth, steps = self._is_smooth, np.maximum(steps, self._least_steps)
        lattices = self._stepping.lattices(self._x, steps, self._goal)
        stepped = (
            None if smooth.all() else encode_rounded(self._x[~smooth], lattices.of(~smooth), True)
        )
        if not smooth.any():
            return Layers(~smooth, stepped)
        layers = Layers(~smooth, None, self._pulses, self._bands.encode(steps[smooth]))
        if isinstance(self._goal, ErrorGoal):
            left = np.nan_to_num(self._signal[smooth] - layers.output())
            rest = encode_rounded(
                left, Lattices(np.zeros(len(left)), lattices.spacings[smooth]), False
            )
            layers = layers._replace(rest=rest, grids=self._stepping.grids.of(smooth))
        return layers._replace(stepped=stepped)

    def _choose_layers(self) -> None:
        """What pulses and rotation save shows only once they are chosen, so that comes first."""
        stepped, smooth = self._stepping.stepped_bits, self._stepping.smooth_bits
        steps, before = self.steps, self._bits(self._sample / self.steps[:, None])
        self._choose_transform(np.ones(len(steps), bool))
        after = self._bits(self._rotated_sample() / steps[:, None])
        after += len(self._pulses.fields().bits) if self._pulses else 0
        smooth = smooth * (share := min(1, (after + 1) / (before + 1)))
        is_smooth = smooth <= stepped
        if share < _COUPLED and self._bands.rotation.matrix is not None:
            is_smooth[:] = smooth.sum() <= stepped.sum()
        if not is_smooth.all():
            self._start(is_smooth)
            if is_smooth.any():
                self._choose_transform(is_smooth)

    def _start(self, is_smooth: Channels) -> None:
        """Forget any transform that was chosen."""
        self._is_smooth, self._sample = is_smooth, estimates.sample(*self._plain.segments)
        self._pulses: Coded | None = None
        self.steps = self._guess(self._goal)

    def _choose_transform(self, smooth: Channels) -> None:
        """Choose pulses, a transform and a rotation. Each saves bits, and so changes the steps."""
        self._is_smooth, steps = smooth, self.steps[smooth]
        centres, reach = self._plain.centres[smooth, None], _REACH * steps[:, None]
        x = self._x[smooth].clip(centres - reach, centres + reach)
        spectrum = self._plain if np.array_equal(x, self._x) else Spectrum(x)
        if pulses := encode_pulses(x, steps, self._engine):
            rest = Spectrum(left := x - pulses.output())
            saved = _BITS_A_COST * (spectrum.cost(steps) - rest.cost(steps))
            if saved > len(pulses.fields().bits):
                self._pulses, x, spectrum = pulses, left, rest
                steps = self._guess_again(estimates.sample(*spectrum.segments))
        frame, bits = (
            estimates.best_frame(x, steps),
            self._bits(self._sample[smooth] / steps[:, None]),
        )
        splits = bits > _BITS_TO_SPLIT * len(x) and x.shape[1] >= 2 * MIN_SEGMENT
        if frame or (splits and len(spectrum.segments) == 1):
            spectrum = Spectrum(x, frame, 1 + splits)
        if frame:
            steps = self._guess_again(estimates.sample(*spectrum.segments))
        self._bands = Bands(spectrum, steps, self._engine, rotates=True)
        # A rotation mixes the channels' noise, so it says little of what each one will have.
        is_by_channel = isinstance(self._goal, NoiseGoal) and len(self._goal.allowed) > 1
        if self._bands.rotation.matrix is not None and not is_by_channel:
            self._guess_again(self._rotated_sample())

    def _rotated_sample(self) -> Floats:
        """Of the bands as they are coded, but in the signal's units."""
        return self._bands.sample * self._bands.scales[:, None]

    def _bits(self, sample: Floats) -> float:
        """An estimate for the whole signal, from a sample of its bands in steps."""
        return estimates.bits_of_bands(sample).sum() * self.length / sample.shape[1]

    def _guess(self, goal: Goal) -> Floats:
        steps = np.maximum(goal.steps(self._sample, self.length), self._least_steps)
        # Any step suits a channel of zeros, and a usual one is the cheapest to store.
        return np.where(self._is_silent, np.median(steps[~self._is_silent].tolist() or 1), steps)

    def _guess_again(self, sample: Floats) -> Floats:
        """From a newer sample of the smooth channels' bands. Returns their steps."""
        places = np.linspace(0, sample.shape[1] - 1, self._sample.shape[1]).astype(np.int64)
        self._sample[self._is_smooth] = sample[:, places]
        self.steps = self._guess(self._goal)
        return self.steps[self._is_smooth]


def _least_steps(x: Floats, centres: Floats, goal: Goal) -> Floats:
    """Finer ones could not reach a channel's values, or would be lost in float64's rounding."""
    reach = np.maximum(x.max(1) - centres, centres - x.min(1))
    if isinstance(goal, ErrorGoal):  # which has patches for a few far values
        usual = np.quantile(np.abs(estimates.sample(x) - centres[:, None]), 0.99, 1)
        reach = usual + reach * _SQUARABLE
    return reach / _REACH + np.abs(centres) * np.finfo(np.float64).eps + 2.0**LEAST_EXPONENT
