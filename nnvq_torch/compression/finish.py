"""What becomes of a decoded signal as it is written out, which a guarantee must allow for."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from nnvq_torch.data.precision import Precision
from nnvq_torch.signal.estimates import sample
from nnvq_torch.signal.transforms import Floats


def to_samples(x: Floats, bits: int) -> Floats:
    """Rounded and clipped as integer audio samples of so many bits are; 0 bits leave it alone."""
    full_scale = 2.0 ** (bits - 1)
    return np.rint(x * full_scale).clip(-full_scale, full_scale - 1) / full_scale if bits else x


@dataclass(frozen=True)
class Finish:
    """For one block, `[columns, T]` with NaN in its gaps."""

    x: Floats
    precision: Precision | None
    sample_bits: int  # for integer audio
    dtype: np.dtype[Any]  # of the output as an array
    narrow_columns: dict[int, np.dtype[Any]]  # that are narrower floats in the input's own format

    def errors(self, decoded: Floats) -> Floats:
        """The size of each value's error, in the output where it is largest; 0 in gaps."""
        y = to_samples(decoded, self.sample_bits)
        y = y if self.precision is None else self.precision.apply(y.T).T
        errors = np.abs(y.astype(self._float, copy=False) - self.x)
        for column, dtype in self.narrow_columns.items():
            errors[column] = np.fmax(errors[column], np.abs(y[column].astype(dtype) - self.x[column]))
        return np.fmax(errors, 0, errors)

    def tolerances(self, largest: float) -> Floats:
        """How far each column may be decoded from its values, for errors of `largest` at most.

        That holds for its usual values. Patches see to the few that are written more coarsely.
        """
        sizes = np.quantile(np.abs(np.nan_to_num(sample(self.x))), 0.99, 1)
        epsilons = np.full(len(sizes), np.finfo(self._float).eps, np.float64)
        for column, dtype in self.narrow_columns.items():
            epsilons[column] = np.finfo(dtype).eps
        finest = coarsest = np.full(len(sizes), 2.0 ** (1 - self.sample_bits) * bool(self.sample_bits))
        if self.precision is not None:
            finest, coarsest = self.precision.units(0 * sizes), self.precision.units(sizes)
        # Rounding at most doubles an error, since the true value is among those that it can give.
        tolerances = np.maximum(largest - (sizes * epsilons + coarsest) / 2, largest / 2)
        is_even = (finest == coarsest) & (finest > 4 * sizes * epsilons)
        if not is_even.any():
            return np.full(len(sizes), tolerances.min()) if self.precision is None else tolerances
        # On an even grid, half a unit more rounds back. Decimal units are not exact in binary.
        units = np.where(is_even, finest, largest)
        reach = largest / units - np.where(np.frexp(units)[0] == 0.5, 0, 1e-6)
        return np.where(is_even, (np.floor(reach).clip(0) + 0.5) * units, tolerances)

    @property
    def _float(self) -> np.dtype[Any]:
        """Whole numbers are rounded by the precision already."""
        return self.dtype if self.dtype.kind == "f" else np.dtype(np.float64)
