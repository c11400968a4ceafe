"""The rounding layer: each value goes to its nearest point of a lattice, which is coded exactly.

It bounds the error of what the transform layer leaves. By its differences it also codes a channel
that no transform suits: a flag, a set point, or a sensor that reads in coarse steps.
"""

from typing import NamedTuple

import numpy as np

from nnvq_torch._utils.threads import on_all_cores
from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.kernels.subbands import BandKind, Layout
from nnvq_torch.kernels.trellis import STEP
from nnvq_torch.signal import estimates, transforms
from nnvq_torch.signal.bands import MOST_EXPONENT
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.transforms import Floats

_MAX_POINT = 1 << 37  # twice the difference of two still fits the trellis's values
_LARGEST = 2.0**MOST_EXPONENT
_MIN_FLAT_SHARE = 0.3  # of a channel's values, that repeat the one before
_LATTICE_BITS = 130  # an origin and a spacing
_BITS_OF_A_CHANGE = 1.5  # its sign, and the rest of its size


class Lattices(NamedTuple):
    """For each channel, the points `origin + k * spacing`."""

    origins: Floats
    spacings: Floats

    def points(self, x: Floats) -> Floats:
        """The nearest k to each value."""
        points = (x - self.origins[:, None]) / self.spacings[:, None]
        return np.rint(points, points).clip(-_MAX_POINT, _MAX_POINT, points)

    def values(self, points: Floats | Ints) -> Floats:
        """Undo `points`."""
        return points * self.spacings[:, None] + self.origins[:, None]


def encode_rounded(x: Floats, lattices: Lattices, by_differences: bool, engine: Engine) -> Coded:
    """Each value comes back within half its channel's spacing."""
    points = lattices.points(x)
    segments = transforms.to_segments(np.diff(points, prepend=0) if by_differences else points)
    counts = np.stack([segment.any(1) for segment in segments]).astype(np.int64)
    jobs = [(2 * part, _layout(x.shape[1], row)) for part, row in zip(segments, counts, strict=True)]
    fields = FieldWriter().floats(lattices.origins).floats(lattices.spacings).integers(counts)
    for content, _ in on_all_cores(lambda job: engine.encode(*job), jobs):
        fields.content(content)
    return Coded(fields, lambda: lattices.values(points))


def decode_rounded(
    fields: FieldReader, shape: tuple[int, int], by_differences: bool, engine: Engine
) -> Floats:
    """Undo `encode_rounded`, for a signal of this shape."""
    channels, length = shape
    lattices = Lattices(*(fields.floats("lattice", channels, _LARGEST) for _ in range(2)))
    count = transforms.segment_shape(length)[0]
    counts = fields.integers("number of bands", count * channels, 0, 1).reshape(count, channels)
    jobs = [(fields.content(), _layout(length, row)) for row in counts]
    values = np.concatenate(on_all_cores(lambda job: engine.decode(*job), jobs), 1)
    points = values[:, :length] // (2 * STEP)
    return lattices.values(points.cumsum(1) if by_differences else points)


def own_lattices(x: Floats, spacings: Floats) -> Lattices:
    """The lattice that each channel's values lie on, if it is coarser than these spacings.

    Where there is none, the spacing is 0 and the origin is the first value.
    """
    ordered = np.sort(estimates.sample(x))
    gaps = np.diff(ordered, prepend=ordered[:, :1])
    least = np.where(gaps > 0, gaps, np.inf).min(1)
    found = Lattices(x[:, 0].copy(), np.zeros(len(x)))
    some = np.flatnonzero((least > spacings) & (least < np.inf))
    counts = np.rint(gaps[some] / least[some, None]).sum(1)
    guess = Lattices(found.origins[some], (ordered[some, -1] - ordered[some, 0]) / counts)
    fits = np.abs(guess.values(guess.points(x[some])) - x[some]).max(1) < spacings[some] / 8
    found.spacings[some[fits]] = guess.spacings[fits]
    return found


def bits_by_differences(x: Floats, own: Lattices, spacings: Floats) -> Floats:
    """An estimate for each channel; infinity for one that is not worth estimating."""
    bits, length = np.full(len(x), np.inf), x.shape[1]
    is_flat = (x[:, 1:] == x[:, :-1]).sum(1) > _MIN_FLAT_SHARE * length
    some = np.flatnonzero(is_flat | (own.spacings > 0))
    lattices = Lattices(own.origins[some], np.maximum(own.spacings, spacings)[some])
    changes = np.abs(np.diff(lattices.points(x[some])))
    count = np.count_nonzero(changes, 1)
    shares = np.stack([count, length - count]) / length
    places = -length * (shares * np.log2(np.where(shares > 0, shares, 1))).sum(0)
    sizes = np.log2(np.maximum(changes, 1)).sum(1) + _BITS_OF_A_CHANGE * count
    bits[some] = places + sizes + _LATTICE_BITS
    return bits


def _layout(length: int, band_counts: Ints) -> Layout:
    return Layout(BandKind.EXACT, np.array([0, transforms.segment_shape(length)[1]]), band_counts)
