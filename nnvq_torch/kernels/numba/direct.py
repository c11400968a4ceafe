"""The nearest codeword by plain distances: for a few vectors, and to settle close calls."""

import numpy as np

from nnvq_torch.kernels.nearest import UNDERFLOW
from nnvq_torch.kernels.numba.compiling import Floats, Ints, kernel, summing_kernel


@summing_kernel
def compare_exactly(
    vector: Floats, codebook: Floats, first: int, stop: int, winner: int, least: float
) -> tuple[int, float]:
    """The winner and its distance in float64, after the codewords from `first` to `stop`."""
    for word in range(first, min(stop, len(codebook))):
        distance = 0.0
        for d in range(len(vector)):
            offset = np.float64(vector[d]) - np.float64(codebook[np.uint64(word), d])
            distance += offset * offset
        if distance < least:
            winner, least = word, distance
    return winner, least


@summing_kernel
def _rank(vector: Floats, codebook: Floats) -> tuple[int, np.float32, np.float32, np.float32]:
    winner, best, second, total = -1, np.float32(np.inf), np.float32(np.inf), np.float32(0)
    for word in range(len(codebook)):
        distance = np.float32(0)
        for d in range(len(vector)):
            offset = vector[d] - codebook[word, d]
            distance += offset * offset
        total += distance
        if distance < second:
            second = max(best, distance)
            if distance < best:
                winner, best = word, distance
    return winner, best, second, total


@kernel
def compare_all(x: Floats, codebook: Floats, rounding: float, indices: Ints) -> None:
    """Fill `indices`, with -1 where a value is not finite."""
    for row in range(len(x)):
        indices[row], best, second, total = _rank(x[row], codebook)
        if not (total < np.inf or np.isfinite(codebook).all()):
            indices[row] = -1
        elif not (total < np.inf and second - best > rounding * best + UNDERFLOW):
            indices[row], _ = compare_exactly(x[row], codebook, 0, len(codebook), -1, np.inf)
