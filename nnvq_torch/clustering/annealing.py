"""Simulated annealing of a codebook, and the paper's cooling schedule."""

import torch
from torch import Tensor

from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import Watch, centroids, lloyd


def cooled(temperature: float, step: int, total_steps: int) -> float:
    """The schedule T_n = T_0 (1 - n/N)³, which stays at zero past N."""
    return temperature * max(0.0, 1 - step / total_steps) ** 3


def anneal(
    x: Tensor,
    codebook: Tensor,
    generator: torch.Generator,
    *,
    steps: int,
    temperature: float,
    watch: Watch | None = None,
) -> Tensor:
    """Lloyd steps with noise on the codewords, T_0 being `temperature` times their distortion.

    Returns `codebook` itself if annealing does not improve on it.
    """
    start = Cells.of(x, codebook).distortion
    annealed = codebook
    for step in range(steps):
        variance = cooled(temperature * start, step, steps)
        noise = torch.randn(codebook.shape, generator=generator, device="cpu").to(codebook)
        cells = Cells.of(x, annealed + variance**0.5 * noise)
        annealed = centroids(x, cells)
        if watch:
            watch(cells, variance)
    annealed = lloyd(x, annealed, steps)
    return annealed if Cells.of(x, annealed).distortion < start else codebook
