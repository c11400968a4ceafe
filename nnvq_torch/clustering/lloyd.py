"""The LBG algorithm: Lloyd steps on a codebook that grows by splitting, and its annealed form."""

from collections.abc import Callable

import torch
from torch import Tensor

from nnvq_torch.kernels.nearest import nearest
from nnvq_torch.optim.annealed import cooled

_GROWTH_STEPS = 4  # Lloyd steps between splits
_GROWTH_VECTORS = 128  # vectors a codeword that those steps look at
_TOLERANCE = 1e-4  # relative gain below which Lloyd steps have converged


class Cells:
    """The partition of `x`, `[N, dim]`, by the nearest of the codewords `[size, dim]`."""

    def __init__(self, x: Tensor, codebook: Tensor) -> None:
        self.codebook = codebook
        self.labels = nearest(x, codebook)
        self.offsets = x - codebook.index_select(0, self.labels)
        self.errors = torch.linalg.vector_norm(self.offsets, dim=1).square()
        self.counts = torch.bincount(self.labels, minlength=len(codebook))
        self.distortion = float(self.errors.mean()) / x.shape[1]

    def sums(self, values: Tensor) -> Tensor:
        """`[N, ...]` values, added up in each cell."""
        return cell_sums(values, self.labels, len(self.codebook))

    def centroids(self) -> Tensor:
        """The mean of each cell. An empty cell's codeword moves to a badly coded vector."""
        centroids = self.codebook + self.sums(self.offsets) / self.counts.clamp(min=1)[:, None]
        empty = (self.counts == 0).nonzero()[:, 0][: len(self.errors)]
        if len(empty):
            worst = self.errors.topk(len(empty)).indices
            centroids[empty] = self.codebook[self.labels[worst]] + self.offsets[worst]
        return centroids


Watch = Callable[[Cells, float], None]  # sees each step's cells and temperature


def cell_sums(values: Tensor, labels: Tensor, size: int) -> Tensor:
    """`[N, ...]` values to `[size, ...]` sums by label, the same in every run."""
    sums = values.new_zeros((size, *values.shape[1:]))
    if values.is_cuda:  # index_add_ adds in a different order each time there
        return sums.index_put_((labels,), values, accumulate=True)
    return sums.index_add_(0, labels, values)


def growth(size: int) -> list[int]:
    """The sizes that a codebook passes through on its way from one codeword to `size`."""
    sizes = [1]
    while sizes[-1] < size:
        # Growing by half, not doubling, lets the cells with the most distortion split more often.
        sizes.append(min(size, sizes[-1] + max(1, sizes[-1] // 2)))
    return sizes[1:]


def lbg(
    x: Tensor, size: int, generator: torch.Generator, *, steps: int, watch: Watch | None = None
) -> Tensor:
    """Design `[size, dim]` codewords for `[N, dim]` vectors, with at most `steps` final steps."""
    x = x[torch.randperm(len(x), generator=generator).to(x.device)]
    codebook = x.mean(0, keepdim=True)
    for grown in growth(size):
        sample = x[: _GROWTH_VECTORS * grown]
        cells = Cells(sample, codebook)
        codebook = _split(cells, grown - len(codebook), generator)
        codebook = lloyd(sample, codebook, min(steps, _GROWTH_STEPS))
        if watch:
            watch(cells, 0.0)
    return lloyd(x, codebook, steps, watch)


def lloyd(x: Tensor, codebook: Tensor, steps: int, watch: Watch | None = None) -> Tensor:
    """Move the codewords to their cells' means until that stops helping."""
    before = torch.inf
    for _ in range(steps):
        cells = Cells(x, codebook)
        codebook = cells.centroids()
        if watch:
            watch(cells, 0.0)
        settled = cells.distortion >= before * (1 - _TOLERANCE) and cells.counts.all()
        if settled or cells.distortion == 0:
            break
        before = cells.distortion
    return codebook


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
    start = Cells(x, codebook).distortion
    annealed = codebook
    for step in range(steps):
        variance = cooled(temperature * start, step, steps)
        noise = torch.randn(codebook.shape, generator=generator).to(codebook)
        cells = Cells(x, annealed + variance**0.5 * noise)
        annealed = cells.centroids()
        if watch:
            watch(cells, variance)
    annealed = lloyd(x, annealed, steps)
    return annealed if Cells(x, annealed).distortion < start else codebook


def _split(cells: Cells, count: int, generator: torch.Generator) -> Tensor:
    """Split the `count` cells with the most distortion, each along its principal axis."""
    axes = torch.randn(cells.codebook.shape, generator=generator).to(cells.codebook)
    for _ in range(3):  # power iteration, in all cells at once
        along = (cells.offsets * axes.index_select(0, cells.labels)).sum(1, keepdim=True)
        axes = torch.nn.functional.normalize(cells.sums(cells.offsets * along), eps=1e-30)
    distortions = cells.sums(cells.errors)
    chosen = distortions.topk(count).indices
    spread = (distortions / cells.counts.clamp(min=1) / axes.shape[1]).sqrt()
    nudge = (axes * spread[:, None])[chosen] / 2
    moved = cells.codebook.index_add(0, chosen, nudge)
    return torch.cat([moved, cells.codebook[chosen] - nudge])
