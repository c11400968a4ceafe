"""Evenly spaced points, and finding the *grid* of them that a sensor's readings lie on."""

from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.kernels.adaptive import MAX_VALUE
from nnvq_torch.signal import estimates
from nnvq_torch.signal.transforms import Floats

STORED_BITS = 130  # of one channel's lattice, roughly
_MAX_POINT = MAX_VALUE // 2  # so that the change between any two can be coded
_LARGEST = 2.0**150
_FINEST_GRID = 1 / 32  # of the largest error; a finer one could gain under 0.03 bits


class Lattices(NamedTuple):
    """For each channel, the points `origin + k * spacing`."""

    origins: Floats
    spacings: Floats

    def points(self, x: Floats) -> Floats:
        """The nearest k to each value."""
        reach, points = _MAX_POINT * self.spacings[:, None], x - self.origins[:, None]
        points.clip(-reach, reach, out=points)
        points /= self.spacings[:, None]
        return np.rint(points, out=points)

    def values(self, points: Floats | Ints) -> Floats:
        """Undo `points`."""
        return points * self.spacings[:, None] + self.origins[:, None]

    def nearest(self, x: Floats) -> Floats:
        """Each value's nearest point, in place. A spacing of 0 leaves its channel as it is."""
        some = self.of(has_points := self.spacings > 0)
        x[has_points] = some.values(some.points(x[has_points]))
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


def find_grids(x: Floats, finest: Floats) -> tuple[Lattices, Floats]:
    """The lattice that each channel's values lie on, and how far they stray. NaN is left out.

    Its origin and spacing are 0 where there is none that is coarser than `finest`.
    """
    ordered = np.sort(estimates.sample(x))
    gaps = np.nan_to_num(np.diff(ordered, prepend=ordered[:, :1]))
    least = np.where(gaps > 0, gaps, np.inf).min(1)
    some = np.flatnonzero((least > finest) & (least < np.inf))
    lowest, highest = ordered[some, 0], np.fmax.reduce(ordered[some], 1)
    guess = Lattices(lowest, (highest - lowest) / np.rint(gaps[some] / least[some, None]).sum(1))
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
    helps = x.shape[1] * (np.log2(wider) - np.log2(tolerances)) > STORED_BITS
    return Lattices(*(np.where(helps, part, 0) for part in grids)), np.where(
        helps, wider, tolerances
    )
