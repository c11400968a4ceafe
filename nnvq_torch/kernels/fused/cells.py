"""The sums that a Lloyd step needs, in one pass over the vectors."""

import numpy as np

from nnvq_torch.kernels.fused.direct import Floats, Ints
from nnvq_torch.kernels.fused.launch import summing_kernel


@summing_kernel
def add_up_cells(x: Floats, labels: Ints, centres: Floats) -> tuple[Ints, Floats, Floats, Floats]:
    """The arrays of `Cells`: counts, pull, errors and distortions."""
    counts, distortions = np.zeros(len(centres), np.int64), np.zeros(len(centres), np.float64)
    pull, errors = np.zeros_like(centres), np.empty(len(x), np.float32)
    for row in range(len(x)):
        cell, error = np.uint64(labels[row]), np.float32(0)
        for d in range(x.shape[1]):
            offset = x[row, d] - centres[cell, d]
            pull[cell, d] += offset
            error += offset * offset
        errors[row] = error
        counts[cell] += 1
        distortions[cell] += error
    return counts, pull, errors, distortions  # type: ignore[return-value]
