"""The CDF 9/7 wavelet, to its full depth. It is plain Python, which Numba compiles as it stands."""

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.kernels.forms import run_on_arrays

Floats = NDArray[np.float64]

# The lifting steps, which predict, update, predict and update; and the gain that keeps energy.
_LIFTS = (-1.586134342059924, -0.052980118572961, 0.882911075530934, 0.443506852043971)
_GAIN = 1.149604398860241


def wavelet(rows: Floats, is_inverse: bool) -> Floats:
    """Each row of values to its bands, the coarsest first; or back. It may work in place."""
    rows = np.ascontiguousarray(rows)
    levels = (rows.shape[1] - 1).bit_length()
    run_on_arrays(transform_rows, rows, levels, is_inverse, np.empty(rows.shape[1]))
    return rows


def transform_rows(rows: Floats, levels: int, is_inverse: bool, work: Floats) -> None:
    """Each level splits the lowest band into its even values and its odd ones, and lifts those."""
    for index in range(len(rows)):
        row = rows[index]
        for level in range(levels):
            length = (len(row) - 1 >> (levels - 1 - level if is_inverse else level)) + 1
            even, odd = work[: (length + 1) // 2], work[(length + 1) // 2 : length]
            if is_inverse:
                _merge(row, even, odd)
            else:
                _split(row, even, odd)


def _split(row: Floats, even: Floats, odd: Floats) -> None:
    for i in range(len(odd)):
        even[i], odd[i] = row[2 * i], row[2 * i + 1]
    even[-1] = row[2 * len(even) - 2]
    for step in (0, 2):
        _predict(even, odd, _LIFTS[step])
        _update(even, odd, _LIFTS[step + 1])
    _scale(even, _GAIN, row)
    _scale(odd, 1 / _GAIN, row[len(even) :])


def _merge(row: Floats, even: Floats, odd: Floats) -> None:
    _scale(row[: len(even)], 1 / _GAIN, even)
    _scale(row[len(even) : len(even) + len(odd)], _GAIN, odd)
    for step in (2, 0):
        _update(even, odd, -_LIFTS[step + 1])
        _predict(even, odd, -_LIFTS[step])
    for i in range(len(odd)):
        row[2 * i], row[2 * i + 1] = even[i], odd[i]
    row[2 * len(even) - 2] = even[-1]


def _predict(even: Floats, odd: Floats, weight: float) -> None:
    """Add to each odd value a share of its neighbours. The row is mirrored at its ends."""
    for i in range(len(even) - 1):
        odd[i] += weight * (even[i] + even[i + 1])
    if len(odd) == len(even):
        odd[-1] += 2 * weight * even[-1]


def _update(even: Floats, odd: Floats, weight: float) -> None:
    """The same for each even value."""
    even[0] += 2 * weight * odd[0]
    for i in range(len(odd) - 1):
        even[i + 1] += weight * (odd[i] + odd[i + 1])
    if len(odd) < len(even):
        even[-1] += 2 * weight * odd[-1]


def _scale(source: Floats, gain: float, target: Floats) -> None:
    for i in range(len(source)):
        target[i] = gain * source[i]


COMPILED = _split, _merge, _predict, _update, _scale  # what `transform_rows` calls
