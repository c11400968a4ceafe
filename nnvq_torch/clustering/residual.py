"""The design of residual codebooks, in which each stage codes what the others leave."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.clustering.annealing import anneal
from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import Watch, centroids, growth, lbg
from nnvq_torch.clustering.shrinkage import AMPLE, is_scarce, shrink
from nnvq_torch.search.stages import search_stages

_EXACT = 1e-12  # a distortion, for data of unit variance, that is only rounding
_SHRINK_STEPS = 12
_ANNEAL_FACTOR = 4  # annealing steps for each plain Lloyd step


class Design(NamedTuple):
    """How each stage is designed."""

    size: int
    beam: int
    steps: int
    temperature: float = 0.0

    @property
    def steps_in_all(self) -> int:
        """The most steps that `add_stage` shows to its `watch`."""
        annealing = _ANNEAL_FACTOR * self.steps if self.temperature else 0
        return len(growth(self.size)) + self.steps + annealing

    def add_stage(
        self, x: Tensor, codebooks: Tensor, generator: torch.Generator, watch: Watch | None = None
    ) -> Tensor:
        """`[stages + 1, size, dim]`: `codebooks` and one more, for shuffled `[N, dim]` vectors."""
        left = self._residuals(x, codebooks)
        codebook = lbg(left, self.size, generator, steps=self.steps, watch=watch)
        if self.temperature:
            steps = _ANNEAL_FACTOR * self.steps
            codebook = anneal(
                left, codebook, generator, steps=steps, temperature=self.temperature, watch=watch
            )
        if is_scarce(len(x), x.shape[1], self.size):
            for _ in range(min(self.steps, _SHRINK_STEPS)):
                cells = Cells.of(left, codebook)
                codebook = shrink(centroids(left, cells), cells.counts, cells.offsets(left), len(x))
        return torch.cat([codebooks, codebook[None]])

    def _residuals(self, x: Tensor, codebooks: Tensor) -> Tensor:
        """What the stages so far leave. Scarce data also gives that of the beam's runners-up."""
        if len(codebooks) == 0:
            return x
        kept = max(1, min(self.beam, AMPLE * self.size // len(x)))
        codes = search_stages(x, codebooks, self.beam, kept)
        left = x[:, None].repeat(1, codes.shape[1], 1)
        for codebook, column in zip(codebooks, codes.unbind(-1), strict=True):
            left -= codebook[column]
        return left[:, 0] if left[:, 0].square().mean() < _EXACT else left.flatten(0, 1)
