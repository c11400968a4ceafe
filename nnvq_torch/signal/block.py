"""A block's layers: which ones a signal gets, and how they are stored. See docs/format.md."""

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.errors import DamagedError
from nnvq_torch.signal import estimates, rounding
from nnvq_torch.signal.bands import LEAST_EXPONENT, Bands, best_frame, decode_bands
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.pulses import decode_pulses, encode_pulses
from nnvq_torch.signal.rounding import Lattices, decode_rounded, encode_rounded
from nnvq_torch.signal.transforms import Floats

_REACH = 2.0**28  # steps from a channel's middle; what lies farther is left to patches
_LARGEST = 2.0**110  # of an output value, which float32 then holds


class Plan:
    """The choices that are made once for a signal. It can then be coded with any steps."""

    def __init__(self, x: Floats, goal: Goal, engine: Engine) -> None:
        self._x, self._goal, self._engine = x, goal, engine
        bands = Bands(x)
        middles = bands.centres[:, None]
        # Finer steps could not reach the usual values, or would be lost in the rounding of float64.
        usual = np.quantile(np.abs(estimates.sample(x) - middles), 0.99, 1) / _REACH
        self._least_steps = np.maximum(usual, np.abs(middles[:, 0]) * 2.0**-52 + 2.0**LEAST_EXPONENT)
        self._sample, self._is_silent = bands.sample(), ~x.any(1)
        self.steps = self._guess(goal)
        self._lattices = rounding.own_lattices(x, self._spacings(self.steps))
        self._is_rounded = self._choose_rounded(bands)
        self._pulses: Coded | None = None
        smooth = ~self._is_rounded
        if smooth.any():
            reach = _REACH * self.steps[:, None]
            self._transform(x.clip(middles - reach, middles + reach)[smooth], smooth, bands)

    def slope(self) -> float:
        """How the log of the goal's noise or size is expected to change with that of the steps."""
        change = 1.25
        looser = self._guess(self._goal._replace(allowed=change * self._goal.allowed))
        sign = -1 if isinstance(self._goal, SizeGoal) else 1
        moved = sign * np.log(looser / self._guess(self._goal)).mean()
        return sign * float(np.clip(np.log(change) / max(moved, 1e-9), 0.02, 2))

    def encode(self, steps: Floats) -> Coded:
        """All layers but the patches."""
        x, engine, rounded, smooth = self._x, self._engine, self._is_rounded, ~self._is_rounded
        steps, layers = np.maximum(steps, self._least_steps), []
        spacings = self._spacings(steps)
        fields = FieldWriter().integers(rounded.astype(np.int64))
        if rounded.any():
            own = Lattices(*(part[rounded] for part in self._lattices))
            lattices = Lattices(own.origins, np.maximum(own.spacings, spacings[rounded]))
            layers.append((rounded, encode_rounded(x[rounded], lattices, True, engine)))
        if smooth.any():
            layers.append((smooth, self._encode_smooth(steps[smooth], spacings[smooth])))
        for _, layer in layers:
            fields.extend(layer.fields)
        return Coded(fields, lambda: _merged([(rows, part.output()) for rows, part in layers]))

    def _guess(self, goal: Goal) -> Floats:
        steps = np.maximum(goal.steps(self._sample, self._x.shape[1]), self._least_steps)
        # Any step suits a channel of zeros, and a usual one is the cheapest to store.
        return np.where(self._is_silent, np.median(steps[~self._is_silent].tolist() or 1), steps)

    def _spacings(self, steps: Floats) -> Floats:
        return np.maximum(self._goal.spacings(steps), self._least_steps)

    def _choose_rounded(self, bands: Bands) -> NDArray[np.bool_]:
        bits = rounding.bits_by_differences(self._x, self._lattices, self._spacings(self.steps))
        some = np.flatnonzero(bits < np.inf)
        steps = self.steps[some, None]
        bits[some] -= sum(estimates.bits_of_bands(part[some] / steps) for part in bands.segments)
        return bits < 0

    def _transform(self, x: Floats, smooth: NDArray[np.bool_], bands: Bands) -> None:
        """Choose pulses, a transform and a rotation. Each saves bits, and so changes the steps."""
        if not np.array_equal(x, self._x):
            bands = Bands(x)
        if pulses := encode_pulses(x, self.steps[smooth], self._engine):
            train = pulses.output()
            rest = Bands(x - train)
            if rest.cost(self.steps[smooth]) + len(pulses.fields.bits) < bands.cost(self.steps[smooth]):
                self._pulses, x, bands = Coded(pulses.fields, lambda: train), x - train, rest
                self._guess_again(bands.sample(), smooth)
        if frame := best_frame(x, self.steps[smooth]):
            bands = Bands(x, frame)
            self._guess_again(bands.sample(), smooth)
        steps = self.steps[smooth, None]
        bands.choose_rotation(steps[:, 0], self._engine)
        self._bands = bands
        # A rotation mixes the channels' noise, so it says little of what each one will have.
        if not (isinstance(self._goal, NoiseGoal) and len(self._goal.allowed) > 1):
            self._guess_again(bands.rotated(bands.sample() / steps) * steps, smooth)

    def _guess_again(self, sample: Floats, smooth: NDArray[np.bool_]) -> None:
        places = np.linspace(0, sample.shape[1] - 1, self._sample.shape[1]).astype(np.int64)
        self._sample[smooth] = sample[:, places]
        self.steps = self._guess(self._goal)

    def _encode_smooth(self, steps: Floats, spacings: Floats) -> Coded:
        bounds_errors, pulses = isinstance(self._goal, ErrorGoal), self._pulses
        fields = FieldWriter().number(pulses is not None).number(bounds_errors)
        layers = [*filter(None, [pulses]), self._bands.encode(steps, self._engine)]
        if bounds_errors:
            found = _summed(layers)
            lattices = Lattices(np.zeros(len(steps)), spacings)
            rest = encode_rounded(self._x[~self._is_rounded] - found, lattices, False, self._engine)
        for layer in layers:
            fields.extend(layer.fields)
        if bounds_errors:
            return Coded(fields.extend(rest.fields), lambda: found + rest.output())
        return Coded(fields, lambda: _summed(layers))


def with_patches(fields: FieldWriter, x: Floats, places: NDArray[np.int64]) -> bytes:
    """The payload: a plan's fields, then the exact values at these rising flat places of `x`."""
    patched = FieldWriter().extend(fields).number(len(places))
    if len(places):
        values = x.flat[places]
        is_short = np.array_equal(values.astype("<f4"), values)
        patched.integers(np.diff(places, prepend=0)).number(is_short)
        patched.content(values.astype("<f4" if is_short else "<f8").tobytes())
    return patched.bits.tobytes()


def decode_block(content: bytes | memoryview, shape: tuple[int, int], engine: Engine) -> Floats:
    """The `[channels, T]` signal in a payload."""
    fields, (channels, length), layers = FieldReader(content), shape, []
    rounded = fields.integers("choice of layer", channels, 0, 1).astype(bool)
    if count := int(rounded.sum()):
        layers.append((rounded, decode_rounded(fields, (count, length), True, engine)))
    if count < channels:
        layers.append((~rounded, _decode_smooth(fields, (channels - count, length), engine)))
    x = _merged(layers)
    if count := fields.number("number of patches", 0, min(x.size, len(content))):
        places = fields.integers("distance between patches", count, 0, x.size).cumsum()
        size, stored = 4 if fields.number("flag", 0, 1) else 8, fields.content()
        if len(stored) != count * size or places[-1] >= x.size:
            raise DamagedError("its patches do not fit its values")
        x.flat[places] = np.frombuffer(stored, f"<f{size}")
    fields.finish()
    if not -_LARGEST <= x.min() <= x.max() <= _LARGEST:
        raise DamagedError("it holds values that no signal has")
    return x


def _decode_smooth(fields: FieldReader, shape: tuple[int, int], engine: Engine) -> Floats:
    has_pulses, bounds_errors = (fields.number("flag", 0, 1) for _ in range(2))
    x = decode_pulses(fields, shape, engine) if has_pulses else 0
    x = x + decode_bands(fields, shape, engine)
    return x + decode_rounded(fields, shape, False, engine) if bounds_errors else x


def _summed(layers: list[Coded]) -> Floats:
    first, *others = (layer.output() for layer in layers)
    return sum(others, first)


def _merged(layers: list[tuple[NDArray[np.bool_], Floats]]) -> Floats:
    """One signal from those of some channels each."""
    if len(layers) == 1:
        return layers[0][1]
    x = np.empty((len(layers[0][0]), layers[0][1].shape[1]))
    for channels, values in layers:
        x[channels] = values
    return x
