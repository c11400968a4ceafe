"""The design of residual codebooks, in which each stage codes what the others leave."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.clustering.annealing import anneal
from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import Watch, centroids, growth, lbg
from nnvq_torch.clustering.shrinkage import AMPLE, is_scarce, shrink
from nnvq_torch.kernels.cells import sum_codewords
from nnvq_torch.search.stages import search_stages

_EXACT = 1e-12  # a distortion, for data of unit variance, that is only rounding
_OPEN_STAGES, _SETTLED_AT_ONCE = 5, 4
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
        self,
        data: "Residuals",
        codebooks: Tensor,
        generator: torch.Generator,
        watch: Watch | None = None,
    ) -> Tensor:
        """`[stages + 1, size, dim]`: `codebooks` and one more."""
        left, (count, dim) = data.after(codebooks, self.beam), data.shape
        codebook = lbg(left, self.size, generator, steps=self.steps, watch=watch)
        if self.temperature:
            steps = _ANNEAL_FACTOR * self.steps
            codebook = anneal(
                left, codebook, generator, steps=steps, temperature=self.temperature, watch=watch
            )
        if is_scarce(count, dim, self.size):
            for _ in range(min(self.steps, _SHRINK_STEPS)):
                cells = Cells.of(left, codebook)
                codebook = shrink(centroids(left, cells), cells.counts, cells.offsets(left), count)
        return torch.cat([codebooks, codebook[None]])


class Residuals:
    """What the stages so far leave of shuffled `[N, dim]` vectors, as more stages are added.

    Only the latest stages are searched again each time, so the work grows with the stages and not
    with their square. By then a beam's paths mostly agree on the earlier codes.
    """

    def __init__(self, x: Tensor) -> None:
        self.shape = x.shape
        self._x, self._settled = x, 0  # what that many first stages leave

    def after(self, codebooks: Tensor, beam: int) -> Tensor:
        """The residuals. Scarce data also gives those of the beam's runners-up."""
        while len(codebooks) - self._settled > _OPEN_STAGES:
            window = codebooks[self._settled :][:_OPEN_STAGES]
            codes = search_stages(self._x, window, beam)[:, 0, :_SETTLED_AT_ONCE]
            self._x = self._x - sum_codewords(window[:_SETTLED_AT_ONCE], codes)
            self._settled += _SETTLED_AT_ONCE
        x, codebooks = self._x, codebooks[self._settled :]
        if len(codebooks) == 0:
            return x
        kept = max(1, min(beam, AMPLE * codebooks.shape[1] // len(x)))
        codes = search_stages(x, codebooks, beam, kept)
        left = x[:, None].repeat(1, codes.shape[1], 1)
        for codebook, column in zip(codebooks, codes.unbind(-1), strict=True):
            left -= codebook[column]
        return left[:, 0] if left[:, 0].square().mean() < _EXACT else left.flatten(0, 1)
