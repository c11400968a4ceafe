"""The transform layer: centre, transform, scale and rotate the channels, and code their bands."""

from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.threads import on_all_cores
from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.kernels.subbands import Layout
from nnvq_torch.kernels.trellis import STEP
from nnvq_torch.signal import estimates, transforms
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.rotations import Rotation
from nnvq_torch.signal.transforms import FRAMES, Floats

LEAST_EXPONENT, _MOST_EXPONENT = -900, 150  # of a scale, which then suits any input
_SCALES_AN_OCTAVE, _STEPS_AN_OCTAVE, _MAX_STEP_OCTAVES = 8, 256, 48
_MAX_ORIGIN = 1 << 53
# A band is coded if its values' squares pass the first, in sum, by more than the second.
_WORTH_A_CODE, _WORTH_A_BAND = 4.5, 3


class Spectrum:
    """The bands of each segment of a signal, less each channel's centre, in the signal's units."""

    def __init__(self, x: Floats, frame: int = 0, segments: int = 1) -> None:
        self.frame, self.length = frame, x.shape[1]
        self.centres = np.median(estimates.sample(x), 1)
        self.segments = on_all_cores(
            lambda part: transforms.analyze(part - self.centres[:, None], frame),
            transforms.to_segments(x, max(segments, transforms.least_segments(self.length))),
        )

    def cost(self, steps: Floats) -> float:
        """See `estimates.cost`."""
        return sum(estimates.cost(part / steps[:, None]).sum() for part in self.segments)


class _Synthesis(NamedTuple):
    """All that turns a segment's values into a signal, but for their steps."""

    frame: int
    length: int
    segments: int
    scale_codes: Ints
    origin_codes: Ints  # in units of the power of two at or below the scale
    rotation: Rotation

    @property
    def scales(self) -> Floats:
        return np.exp2(self.scale_codes / _SCALES_AN_OCTAVE)

    @property
    def origins(self) -> Floats:
        return np.ldexp(self.origin_codes, self.scale_codes // _SCALES_AN_OCTAVE)

    @property
    def edges(self) -> Ints:
        return transforms.band_edges(ceil_div(self.length, self.segments), self.frame)

    def layout(self, band_counts: Ints) -> Layout:
        return Layout(int(not self.frame), self.edges, band_counts)

    def segment(self, values: Ints, step_codes: Ints) -> Floats:
        bands = self.rotation.undone(values * (_steps(step_codes)[:, None] / STEP))
        bands *= self.scales[:, None]
        x = transforms.synthesize(bands, self.frame, ceil_div(self.length, self.segments))
        x += self.origins[:, None]
        return x


class Bands:
    """A spectrum, scaled and rotated for about these steps. It can then be coded with any."""

    def __init__(self, spectrum: Spectrum, steps: Floats, engine: Engine, rotates: bool) -> None:
        logs = np.log2(steps).clip(LEAST_EXPONENT, _MOST_EXPONENT)
        scale_codes = np.rint(logs * _SCALES_AN_OCTAVE).astype(np.int64)
        origins = np.ldexp(spectrum.centres, -(scale_codes // _SCALES_AN_OCTAVE))
        origin_codes = np.rint(origins).clip(-_MAX_ORIGIN, _MAX_ORIGIN).astype(np.int64)
        shape = spectrum.frame, spectrum.length, len(spectrum.segments)
        synthesis = _Synthesis(*shape, scale_codes, origin_codes, Rotation.none())
        self.scales, self._engine = synthesis.scales, engine
        scaled = [part / self.scales[:, None] for part in spectrum.segments]
        self.rotation = Rotation.find(scaled, engine.rotation) if rotates else Rotation.none()
        self._synthesis = synthesis._replace(rotation=self.rotation)
        # What the stored origins miss of the centres is a constant, which only the lowest band has.
        edges, missed = synthesis.edges, (spectrum.centres - synthesis.origins) / self.scales
        for part in scaled:
            part[:, : edges[1]] += missed[:, None] * np.sqrt(
                spectrum.frame or 2.0 ** (len(edges) - 2)
            )
        self.segments = list(map(self.rotation.applied, scaled))

    @cached_property
    def sample(self) -> Floats:
        """Of the bands as they are coded."""
        return estimates.sample(*self.segments)

    def noise(self, steps: Floats) -> Floats:
        """An estimate of each channel's mean squared error, if `encode` is given these steps."""
        rotated = _steps(self._step_codes(steps))
        noise = estimates.noise_of_bands(self.sample / rotated[:, None]) * np.square(rotated)
        return self.rotation.spread(noise) * np.square(self.scales)

    def encode(self, steps: Floats) -> Coded:
        """With these steps, one for each channel."""
        step_codes, synthesis = self._step_codes(steps), self._synthesis

        def encode_segment(bands: Floats) -> tuple[Ints, bytes, Ints]:
            targets = bands / _steps(step_codes)[:, None]
            counts = _band_counts(targets, synthesis.edges)
            return counts, *self._engine.encode(targets, synthesis.layout(counts))

        def output() -> Floats:
            parts = on_all_cores(lambda each: synthesis.segment(each, step_codes), values)
            return np.hstack(parts)[:, : synthesis.length]

        counts, contents, values = zip(*on_all_cores(encode_segment, self.segments), strict=True)
        fields = FieldWriter().number(FRAMES.index(synthesis.frame)).number(synthesis.segments)
        fields.integers(synthesis.scale_codes).integers(synthesis.origin_codes)
        self.rotation.write(fields, len(steps))
        fields.integers(step_codes).integers(np.stack(counts))
        for content in contents:
            fields.content(content)
        return Coded(lambda: fields, cache(output))

    def _step_codes(self, steps: Floats) -> Ints:
        """A rotated channel's step is a mean of those of the channels that it draws on."""
        logs = -np.log2(self.rotation.shared(np.square(self.scales / steps))) / 2
        logs = logs.clip(-_MAX_STEP_OCTAVES, _MAX_STEP_OCTAVES)
        return np.rint(logs * _STEPS_AN_OCTAVE).astype(np.int64)


def decode_bands(fields: FieldReader, shape: tuple[int, int], engine: Engine) -> Floats:
    """Undo `Bands.encode`, for a signal of this shape."""
    channels, length = shape
    frame = FRAMES[fields.number("transform", 0, len(transforms.frames_for(length)) - 1)]
    count = transforms.read_segment_count(fields, length)
    limits = (exponent * _SCALES_AN_OCTAVE for exponent in (LEAST_EXPONENT, _MOST_EXPONENT))
    scale_codes = fields.integers("scale", channels, *limits)
    origin_codes = fields.integers("origin", channels, -_MAX_ORIGIN, _MAX_ORIGIN)
    rotation = Rotation.read(fields, channels, engine.rotation)
    synthesis = _Synthesis(frame, length, count, scale_codes, origin_codes, rotation)
    limit = _MAX_STEP_OCTAVES * _STEPS_AN_OCTAVE
    step_codes = fields.integers("step", channels, -limit, limit)
    counts = fields.integers("number of bands", count * channels, 0, len(synthesis.edges) - 1)
    jobs = [(fields.content(), synthesis.layout(row)) for row in counts.reshape(count, channels)]
    parts = on_all_cores(lambda job: synthesis.segment(engine.decode(*job), step_codes), jobs)
    return np.hstack(parts)[:, :length]


def _steps(step_codes: Ints) -> Floats:
    return np.exp2(step_codes / _STEPS_AN_OCTAVE)


def _band_counts(targets: Floats, edges: Ints) -> Ints:
    """For each channel, up to the last band that is worth coding."""
    squares = np.square(targets)
    sums = np.add.reduceat(np.maximum(squares, _WORTH_A_CODE, out=squares), edges[:-1], 1)
    is_worth = sums > _WORTH_A_CODE * np.diff(edges) + _WORTH_A_BAND
    return (is_worth * np.arange(1, len(edges))).max(1)
