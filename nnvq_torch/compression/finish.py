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
            errors[column] = np.fmax(
                errors[column], np.abs(y[column].astype(dtype) - self.x[column])
            )
        return np.fmax(errors, 0, out=errors)

    def tolerances(self, largest: float) -> Floats:
        """How far each column may be decoded from its values, for errors of `largest` at most.

        That holds for its usual values. Patches see to the few that are written more coarsely.
        """
        sizes = np.quantile(np.abs(np.nan_to_num(sample(self.x))), 0.99, 1)
        epsilons = np.full(len(sizes), np.finfo(self._float).eps, np.float64)
        for column, dtype in self.narrow_columns.items():
            epsilons[column] = np.finfo(dtype).eps
        units: Any = 2.0 ** (1 - self.sample_bits) if self.sample_bits else 0
        units = units if self.precision is None else self.precision.units(sizes)
        # Rounding at most doubles an error, since the true value is among those that it can give.
        tolerances = np.maximum(largest - (sizes * epsilons + units) / 2, largest / 2)
        # Equal ones are cheaper to store.
        return np.where(tolerances > 0.999 * largest, 0.999 * largest, tolerances)

    @property
    def _float(self) -> np.dtype[Any]:
        """Whole numbers are rounded by the precision already."""
        return self.dtype if self.dtype.kind == "f" else np.dtype(np.float64)
