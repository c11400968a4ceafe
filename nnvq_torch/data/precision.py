"""The range and the digits of each column, to which its decoded values are held."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_DIGITS = 15  # any number of so many significant digits survives float64
MAX_DECIMALS = 300
_POWERS = np.array([float(f"1e{exponent}") for exponent in range(MAX_DECIMALS + 1)])
_SAMPLE_ROWS = 64
_TOLERANCE = 5e-16  # two roundings in float64


@dataclass(frozen=True)
class Precision:
    """Each field is `[columns]`. A column whose `low` is its `high` is a constant."""

    low: Floats
    high: Floats
    decimals: Ints  # 0 for whole numbers
    digits: Ints  # significant ones; 0 leaves the column unrounded

    @classmethod
    def of(cls, values: NDArray[Any]) -> Self:
        """The tightest limits that `[..., columns]` values keep. NaN is left out."""
        # NumPy is slow along short rows.
        values = np.asfortranarray(values.reshape(-1, values.shape[-1]), np.float64)
        low, high = (
            np.nan_to_num(extreme.reduce(values, initial=np.nan)) for extreme in (np.fmin, np.fmax)
        )
        sample = np.vstack([low, high, values[:: 1 + len(values) // _SAMPLE_ROWS]])
        decimals, digits = (part.max(0) for part in _count_digits(sample))
        # Those rows nearly always show the digits, and checking the rest is quicker.
        rounded = cls(low, high, decimals, digits)._rounded(values)
        missed = np.abs(rounded - values) > _TOLERANCE * np.abs(values)
        rows, columns = np.nonzero(missed & (digits < MAX_DIGITS))
        for most, found in zip(
            (decimals, digits), _count_digits(values[rows, columns]), strict=True
        ):
            np.maximum.at(most, columns, found)
        return cls(low, high, decimals, np.maximum(digits, 1))

    @classmethod
    def of_constants(cls, values: NDArray[Any]) -> Self | None:
        """Limits that bind only the constant columns; None if there are none."""
        values = values.reshape(-1, values.shape[-1])
        start = values[:_SAMPLE_ROWS]
        candidates = np.flatnonzero(~(np.fmin.reduce(start) < np.fmax.reduce(start)))
        least, most = (extreme.reduce(values[:, candidates]) for extreme in (np.fmin, np.fmax))
        constants = candidates[least == most]
        if not len(constants):
            return None
        low, high = np.full(values.shape[1], -np.inf), np.full(values.shape[1], np.inf)
        low[constants] = high[constants] = least[least == most]
        unrounded = np.zeros(values.shape[1], np.int64)
        return cls(low, high, unrounded, unrounded)

    def units(self, sizes: Floats) -> Floats:
        """What each column's values of about this size are rounded to; 0 if they are not."""
        return np.where(self.digits > 0, 10.0 ** -_places(sizes, self.decimals, self.digits), 0)

    def apply(self, values: NDArray[Any]) -> Floats:
        """`[..., columns]`, rounded and clipped."""
        values = values.astype(np.float64, copy=False)
        return np.clip(self._rounded(values) if self.digits.any() else values, self.low, self.high)

    def _rounded(self, values: Floats) -> Floats:
        largest = np.maximum(np.abs(self.low), np.abs(self.high)).clip(max=1e300)
        # Finding each value's exponent takes long, and most columns have a fixed point.
        is_fixed = (self.digits - 1 - _exponents(largest) >= self.decimals).all()
        places = self.decimals if is_fixed else _places(values, self.decimals, self.digits)
        return _to_places(values, places) + 0.0  # which makes -0 into 0


def _count_digits(values: Floats) -> tuple[Ints, Ints]:
    """The decimals and the significant digits of each value."""
    values = np.nan_to_num(values)
    exponents, digits = _exponents(values), np.full(values.shape, MAX_DIGITS)
    for count in range(MAX_DIGITS - 1, 0, -1):
        error = np.abs(_to_places(values, count - 1 - exponents) - values)
        digits[error <= _TOLERANCE * np.abs(values)] = count
    return np.clip(digits - 1 - exponents, 0, MAX_DECIMALS), digits


def _places(values: Floats, decimals: Ints, digits: Ints) -> Ints:
    """The decimal places that each value keeps."""
    return np.minimum(decimals, digits - 1 - _exponents(values))


def _exponents(values: Floats) -> Ints:
    """The power of ten of each value's first digit; 0 for zero and NaN."""
    sizes = np.abs(values)
    return np.floor(np.log10(np.where(sizes > 0, sizes, 1))).astype(np.int64)


def _to_places(values: Floats, places: Ints) -> Floats:
    """Rounded to decimal places, which may be negative. Only whole powers of ten are exact."""
    up, down = _POWERS.take(places, mode="clip"), _POWERS.take(-places, mode="clip")
    return np.rint(values * up / down) * down / up
