"""The LBG algorithm: Lloyd steps on a codebook that grows by splitting."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from nnvq_torch.clustering.cells import Cells
from nnvq_torch.kernels.cells import cell_sums

_FIRST_SHARE = 1 / 16  # of the codewords start on random vectors: growing from fewer gains nothing
_GROWTH_STEPS = 2  # Lloyd steps between splits
_GROWTH_VECTORS = 32  # vectors a codeword that those steps look at
_BATCH_VECTORS = 32  # the same, in a step of `settle`
_SETTLING_STEPS, SETTLING_PASSES = 96, 8  # it ends after either
_FIRST_RATE = 2.0  # times the move of a Lloyd step
_INERTIA = 16  # in vectors: a rare cell must not leap after the one or two that a batch gives it
_MAX_REFILLS = 50
_TOLERANCE = 1e-4  # relative gain below which Lloyd steps have converged

Watch = Callable[[Cells, float], None]  # sees each step's cells and temperature


def centroids(x: Tensor, cells: Cells) -> Tensor:
    """The mean of each cell. An empty cell's codeword moves to a badly coded vector."""
    means = cells.centroids()
    if not cells.counts.all():
        empty = (cells.counts == 0).nonzero()[: len(x), 0]
        means[empty] = x[cells.errors.topk(len(empty)).indices]
    return means


def growth(size: int) -> list[int]:
    """The sizes that a codebook passes through on its way to `size`."""
    sizes = [math.ceil(_FIRST_SHARE * size)]
    while sizes[-1] < size:
        # Growing by half, not doubling, lets the cells with the most distortion split more often.
        sizes.append(min(size, sizes[-1] + max(1, sizes[-1] // 2)))
    return sizes


def lbg(
    x: Tensor, size: int, generator: torch.Generator, *, steps: int, watch: Watch | None = None
) -> Tensor:
    """Design `[size, dim]` codewords for `[N, dim]` vectors in random order.

    It ends with at most `steps` Lloyd steps on all of them.
    """
    sizes = growth(size)
    codebook = x[torch.arange(sizes[0], device=x.device) % len(x)]
    for grown in sizes:
        sample = x[: _GROWTH_VECTORS * max(grown, _GROWTH_VECTORS)]
        if grown > len(codebook):
            codebook = _split(sample, Cells.of(sample, codebook), grown - len(codebook), generator)
        for _ in range(_GROWTH_STEPS):
            codebook = centroids(sample, cells := Cells.of(sample, codebook))
        if watch:
            watch(cells, 0.0)
    return lloyd(x, settle(x, codebook), steps, watch)


def settle(x: Tensor, codebook: Tensor) -> Tensor:
    """Lloyd steps on small batches, which overshoot at first and then die away.

    They reach what Lloyd steps on all the vectors converge to, in a few passes.
    """
    batches = x.tensor_split(
        max(1, len(x) // (_BATCH_VECTORS * max(len(codebook), _BATCH_VECTORS)))
    )
    steps = min(_SETTLING_STEPS, SETTLING_PASSES * len(batches))
    for step in range(steps):
        cells = Cells.of(batches[step % len(batches)], codebook)
        rate = _FIRST_RATE * (1 - step / steps) ** 1.5
        codebook = codebook.addcdiv(cells.offset_sums, cells.counts[:, None] + _INERTIA, value=rate)
    return codebook


def lloyd(x: Tensor, codebook: Tensor, steps: int, watch: Watch | None = None) -> Tensor:
    """Move the codewords to their cells' means until that stops helping.

    Steps that refill empty cells come on top of `steps`.
    """
    before = torch.inf
    for step in range(steps + _MAX_REFILLS):
        cells = Cells.of(x, codebook)
        codebook, distortion = centroids(x, cells), cells.distortion
        if watch and step < steps:
            watch(cells, 0.0)
        converged = distortion >= before * (1 - _TOLERANCE)
        is_done = converged or step + 1 >= steps
        cannot_refill = converged and step >= steps
        if distortion == 0 or cannot_refill or (is_done and cells.counts.all()):
            break
        before = distortion
    return codebook


def _split(x: Tensor, cells: Cells, count: int, generator: torch.Generator) -> Tensor:
    """Split the `count` cells with the most distortion, each across a wide direction."""
    offsets, centres = cells.offsets(x), cells.centroids()
    along = offsets @ torch.randn(x.shape[1], generator=generator, device="cpu").to(x)
    axes = cell_sums(offsets.mul_(along[:, None]), cells.labels[:, None], len(centres))[0][0]
    chosen = cells.distortions.topk(count).indices
    half_std = (cells.distortions / cells.counts.clamp(min=1) / (4 * x.shape[1])).sqrt().to(x)
    nudge = (torch.nn.functional.normalize(axes, eps=1e-30) * half_std[:, None])[chosen]
    return torch.cat([centres.index_add(0, chosen, nudge), centres[chosen] - nudge])
