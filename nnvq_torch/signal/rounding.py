"""The rounding layer: each value goes to its nearest point of a lattice, which is coded exactly.

It bounds the error of what the transform layer leaves. By its differences it also codes a channel
that no transform suits: a flag, a set point, or a sensor that reads in coarse steps.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnvq_torch._utils.integers import ceil_div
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
_WORTH_TWO_CORES = 1 << 10  # rows
_LATTICE_BITS = 130  # an origin and a spacing
_FINEST_GRID = 1 / 32  # of the largest error; a finer one could gain under 0.02 bits
_BITS_OF_A_CHANGE = 1.5  # its sign, and the rest of its size


class Lattices(NamedTuple):
    """For each channel, the points `origin + k * spacing`."""

    origins: Floats
    spacings: Floats

    def points(self, x: Floats) -> Floats:
        """The nearest k to each value."""
        points = (x - self.origins[:, None]) / self.spacings[:, None]
        return np.rint(points, out=points).clip(-_MAX_POINT, _MAX_POINT, out=points)

    def values(self, points: Floats | Ints) -> Floats:
        """Undo `points`."""
        return points * self.spacings[:, None] + self.origins[:, None]

    def nearest(self, x: Floats) -> Floats:
        """Each value's nearest point, in place. A spacing of 0 leaves its channel as it is."""
        some = self.of(self.spacings > 0)
        x[self.spacings > 0] = some.values(some.points(x[self.spacings > 0]))
        return x

    def of(self, channels: NDArray[Any]) -> "Lattices":
        """Those of some channels."""
        return Lattices(self.origins[channels], self.spacings[channels])

    def write(self, fields: FieldWriter) -> FieldWriter:
        """Append them."""
        return fields.floats(self.origins).floats(self.spacings)

    @classmethod
    def read(cls, fields: FieldReader, channels: int) -> Self:
        """Undo `write`."""
        return cls(*(fields.floats("lattice", channels, _LARGEST) for _ in range(2)))


def encode_rounded(x: Floats, lattices: Lattices, by_differences: bool, engine: Engine) -> Coded:
    """Each value comes back within half its channel's spacing."""
    points = lattices.points(x)
    count = max(transforms.least_segments(x.shape[1]), 1 + (x.shape[1] >= _WORTH_TWO_CORES))
    segments = transforms.to_segments(np.diff(points, prepend=0) if by_differences else points, count)
    counts = np.stack([segment.any(1) for segment in segments]).astype(np.int64)
    jobs = [(2 * part, _layout(part.shape[1], row)) for part, row in zip(segments, counts, strict=True)]
    fields = lattices.write(FieldWriter()).number(count).integers(counts)
    for content, _ in on_all_cores(lambda job: engine.encode(*job), jobs):
        fields.content(content)
    return Coded(fields, lambda: lattices.values(points))


def decode_rounded(
    fields: FieldReader, shape: tuple[int, int], by_differences: bool, engine: Engine
) -> Floats:
    """Undo `encode_rounded`, for a signal of this shape."""
    channels, length = shape
    lattices = Lattices.read(fields, channels)
    count = transforms.read_segment_count(fields, length)
    counts = fields.integers("number of bands", count * channels, 0, 1).reshape(count, channels)
    jobs = [(fields.content(), _layout(ceil_div(length, count), row)) for row in counts]
    values = np.concatenate(on_all_cores(lambda job: engine.decode(*job), jobs), 1)
    points = values[:, :length] // (2 * STEP)
    return lattices.values(points.cumsum(1) if by_differences else points)


def find_grids(x: Floats, finest: Floats) -> tuple[Lattices, Floats]:
    """The lattice that each channel's values lie on, and how far they stray. NaN is left out.

    The spacing is 0 where there is none that is coarser than `finest`.
    """
    ordered = np.sort(estimates.sample(x))
    gaps = np.nan_to_num(np.diff(ordered, prepend=ordered[:, :1]))
    least = np.where(gaps > 0, gaps, np.inf).min(1)
    some = np.flatnonzero((least > finest) & (least < np.inf))
    counts = np.rint(gaps[some] / least[some, None]).sum(1)
    guess = Lattices(ordered[some, 0], (np.fmax.reduce(ordered[some], 1) - ordered[some, 0]) / counts)
    found, strays = Lattices(np.zeros(len(x)), np.zeros(len(x))), np.full(len(x), np.inf)
    strays[some] = np.fmax.reduce(np.abs(guess.nearest(x[some]) - x[some]), 1)
    fits = strays < finest / 8
    found.origins[fits], found.spacings[fits] = guess.of(fits[some])
    return found, strays


def helpful_grids(x: Floats, largest: float, tolerances: Floats) -> tuple[Lattices, Floats]:
    """The grids that allow wider tolerances for a largest error, and the tolerances with them.

    Output that is moved to its grid may first be off by half a spacing more.
    """
    grids, strays = find_grids(x, np.full(len(x), _FINEST_GRID * largest))
    units = np.where(grids.spacings > 0, grids.spacings, np.nan)
    is_exact = (strays == 0) & (np.frexp(units)[0] == 0.5)  # as whole numbers are
    reach = np.where(is_exact, largest, largest * (1 - 1e-9) - 4 * strays)
    wider = (np.floor(reach / units) + 0.5) * units
    helps = x.shape[1] * np.log2(wider / tolerances) > _LATTICE_BITS
    return Lattices(*(part * helps for part in grids)), np.where(helps, wider, tolerances)


def bits_by_differences(x: Floats, grids: Lattices, spacings: Floats) -> Floats:
    """An estimate for each channel; infinity for one that is not worth estimating."""
    bits, length = np.full(len(x), np.inf), x.shape[1]
    is_flat = (x[:, 1:] == x[:, :-1]).sum(1) > _MIN_FLAT_SHARE * length
    some = np.flatnonzero(is_flat | (grids.spacings > 0))
    lattices = Lattices(grids.origins, spacings).of(some)
    changes = np.abs(np.diff(lattices.points(x[some])))
    count = np.count_nonzero(changes, 1)
    shares = np.stack([count, length - count]) / length
    places = -length * (shares * np.log2(np.where(shares > 0, shares, 1))).sum(0)
    sizes = np.log2(np.maximum(changes, 1)).sum(1) + _BITS_OF_A_CHANGE * count
    bits[some] = places + sizes + _LATTICE_BITS
    return bits


def _layout(length: int, band_counts: Ints) -> Layout:
    return Layout(BandKind.EXACT, np.array([0, length]), band_counts)
