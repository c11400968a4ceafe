"""The transform layer: centre, scale, transform and rotate the channels, and code their bands."""

import copy
from functools import cache
from typing import NamedTuple, Self

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.threads import on_all_cores
from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.kernels.subbands import Layout
from nnvq_torch.kernels.trellis import STEP
from nnvq_torch.signal import estimates, rotations, transforms
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.rotations import Turns
from nnvq_torch.signal.transforms import FRAMES, Floats, product

LEAST_EXPONENT, MOST_EXPONENT = -1000, 150  # of a step or a unit, which then suit any input
_STEPS_AN_OCTAVE = 256
_MAX_MULTIPLE = 1 << 53
_NO_TURNS = Turns(*np.zeros((3, 0), np.int64))
# A band is coded if its values' squares pass the first, in sum, by more than the second.
_WORTH_A_CODE, _WORTH_A_BAND = 4.5, 3
_TRIAL_LENGTH, _TRIAL_ROWS = 1 << 12, 8
_COSINE_HANDICAP = 1.03  # `cost` does not see that a wavelet's values tell more of each other


class Bands:
    """A signal's transform, which can then be coded with any steps."""

    def __init__(self, x: Floats, frame: int = 0, segments: int = 1) -> None:
        self.frame, self.length = frame, x.shape[1]
        self.centres = np.median(estimates.sample(x), 1)
        self.segments = on_all_cores(
            lambda part: transforms.analyze(part - self.centres[:, None], frame),
            transforms.to_segments(x, max(segments, transforms.least_segments(self.length))),
        )
        self._turns, self._uses_models = _NO_TURNS, False
        self.rotation: Floats | None = None

    def sample(self) -> Floats:
        """Some of each channel's values, in the signal's units."""
        return np.hstack([estimates.sample(part, len(self.segments)) for part in self.segments])

    def bits(self, steps: Floats) -> Floats:
        """An estimate for each channel."""
        sample = self.in_steps(self.sample(), steps)
        return estimates.bits_of_bands(sample) * (self.length / sample.shape[1])

    def cost(self, steps: Floats) -> float:
        """See `estimates.cost`."""
        return sum(estimates.cost(part / steps[:, None]).sum() for part in self.segments)

    def in_steps(self, bands: Floats, steps: Floats) -> Floats:
        """Some of its values, scaled and rotated as they will be coded."""
        scaled = bands / steps[:, None]
        return scaled if self.rotation is None else product(self.rotation, scaled)

    def with_rotation(self, steps: Floats, engine: Engine) -> Self:
        """A copy that takes the model's rotation if that helps, and then any turns that pay."""
        if not 1 < len(steps) <= rotations.MAX_CHANNELS:
            return self
        other = copy.copy(self)
        sample, weight = rotations.significant(np.hstack(self.segments) / steps[:, None])
        if len(engine.rotation) == len(steps):
            turned = product(engine.rotation, sample)
            other._uses_models = estimates.cost(turned).sum() < estimates.cost(sample).sum()
            sample = turned if other._uses_models else sample
        other._turns = rotations.find_turns(sample, weight)
        other.rotation = _rotation(other._turns, other._uses_models, len(steps), engine)
        return other

    def encode(self, steps: Floats, engine: Engine) -> Coded:
        """With about these steps, one for each channel."""
        logs = np.log2(steps).clip(LEAST_EXPONENT, MOST_EXPONENT)
        step_codes = np.rint(logs * _STEPS_AN_OCTAVE).astype(np.int64)
        multiples = np.rint(self.centres / _units(step_codes)).clip(-_MAX_MULTIPLE, _MAX_MULTIPLE)
        count = len(self.segments)
        synthesis = _Synthesis(self.frame, self.length, count, step_codes, multiples, self.rotation)
        # What the stored origins miss of the centres goes into the lowest band.
        missed = (self.centres - synthesis.origins)[:, None] * synthesis.constant()

        def encode_segment(bands: Floats) -> tuple[Ints, bytes, Ints]:
            targets = self.in_steps(bands, synthesis.steps)
            targets[:, : missed.shape[1]] += self.in_steps(missed, synthesis.steps)
            counts = _band_counts(targets, synthesis.edges)
            return counts, *engine.encode(targets, synthesis.layout(counts))

        counts, contents, values = zip(*on_all_cores(encode_segment, self.segments), strict=True)
        fields = FieldWriter().number(FRAMES.index(self.frame)).number(count).number(self._uses_models)
        self._turns.write(fields, len(steps))
        fields.integers(step_codes).integers(multiples.astype(np.int64)).integers(np.stack(counts))
        for content in contents:
            fields.content(content)
        return Coded(fields, cache(lambda: synthesis.joined(on_all_cores(synthesis.segment, values))))


def decode_bands(fields: FieldReader, shape: tuple[int, int], engine: Engine) -> Floats:
    """Undo `Bands.encode`, for a signal of this shape."""
    channels, length = shape
    frame = FRAMES[fields.number("transform", 0, _frames_for(length) - 1)]
    count = transforms.read_segment_count(fields, length)
    uses_models = bool(fields.number("choice of rotation", 0, len(engine.rotation) == channels))
    rotation = _rotation(Turns.read(fields, channels), uses_models, channels, engine)
    limits = (exponent * _STEPS_AN_OCTAVE for exponent in (LEAST_EXPONENT, MOST_EXPONENT))
    step_codes = fields.integers("step", channels, *limits)
    multiples = fields.integers("origin", channels, -_MAX_MULTIPLE, _MAX_MULTIPLE)
    synthesis = _Synthesis(frame, length, count, step_codes, multiples, rotation)
    counts = fields.integers("number of bands", count * channels, 0, len(synthesis.edges) - 1)
    jobs = [(fields.content(), synthesis.layout(row)) for row in counts.reshape(count, channels)]
    return synthesis.joined(on_all_cores(lambda job: synthesis.segment(engine.decode(*job)), jobs))


def best_frame(x: Floats, steps: Floats) -> int:
    """The transform that costs least on a few stretches of the signal."""
    length = min(x.shape[1], _TRIAL_LENGTH)
    places = np.linspace(0, 1, _TRIAL_ROWS * _TRIAL_LENGTH // length, endpoint=False)[:256]
    channels = (places * len(x)).astype(np.int64)
    # The golden ratio spreads the stretches evenly, whatever the number of channels.
    starts = (np.arange(len(places)) * 0.618 % 1 * (x.shape[1] - length)).astype(np.int64)
    channels, starts = np.unique([channels, starts], axis=1)
    rows = np.stack([x[c, t : t + length] / steps[c] for c, t in zip(channels, starts, strict=True)])
    rows -= rows.mean(1, keepdims=True)
    frames = FRAMES[: _frames_for(x.shape[1])]
    costs = np.array([estimates.cost(transforms.analyze(rows.copy(), frame)).sum() for frame in frames])
    costs[1:] *= _COSINE_HANDICAP
    return frames[costs.argmin()]


class _Synthesis(NamedTuple):
    """All that turns coded values into a signal."""

    frame: int
    length: int
    segments: int
    step_codes: Ints
    multiples: Floats | Ints  # of each channel's unit, in its origin
    rotation: Floats | None

    @property
    def steps(self) -> Floats:
        return np.exp2(self.step_codes / _STEPS_AN_OCTAVE)

    @property
    def origins(self) -> Floats:
        return self.multiples * _units(self.step_codes)

    @property
    def edges(self) -> Ints:
        return transforms.band_edges(ceil_div(self.length, self.segments), self.frame)

    def constant(self) -> Floats:
        """The lowest band of a signal of ones; for the MDCT, but for its two ends."""
        if self.frame:
            return np.full(self.edges[1], np.sqrt(self.frame))
        return np.full(1, np.sqrt(2) ** (len(self.edges) - 2))

    def layout(self, band_counts: Ints) -> Layout:
        return Layout(int(not self.frame), self.edges, band_counts)

    def segment(self, values: Ints) -> Floats:
        bands = values.astype(np.float64)
        bands = bands if self.rotation is None else product(self.rotation.T, bands)
        bands *= self.steps[:, None] / STEP
        x = transforms.synthesize(bands, self.frame, ceil_div(self.length, self.segments))
        x += self.origins[:, None]
        return x

    def joined(self, segments: list[Floats]) -> Floats:
        return np.concatenate(segments, 1)[:, : self.length]


def _frames_for(length: int) -> int:
    """How many of `FRAMES` a signal of this length may use."""
    return sum(4 * frame <= length for frame in FRAMES)


def _units(step_codes: Ints) -> Floats:
    """The power of two at or below each step."""
    return np.ldexp(1.0, step_codes // _STEPS_AN_OCTAVE)


def _rotation(turns: Turns, uses_models: bool, channels: int, engine: Engine) -> Floats | None:
    if uses_models:
        return product(turns.matrix(channels), engine.rotation)
    return turns.matrix(channels) if len(turns.angles) else None


def _band_counts(targets: Floats, edges: Ints) -> Ints:
    """For each channel, up to the last band that is worth coding."""
    excess = np.square(targets)
    np.maximum(excess, _WORTH_A_CODE, out=excess)
    is_worth = np.add.reduceat(excess, edges[:-1], 1) > _WORTH_A_CODE * np.diff(edges) + _WORTH_A_BAND
    return (is_worth * np.arange(1, len(edges))).max(1)
