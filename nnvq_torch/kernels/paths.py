"""Extend search paths through residual codebooks, keeping the cheapest after each stage."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.kernels import fused


class Extensions(NamedTuple):
    """The paths that survive one frame, cheapest first."""

    cost: Tensor  # [rows, kept]
    parent: Tensor  # [rows, kept], the path that each one continues
    codes: Tensor  # [rows, kept, stages]


class StageSearch:
    """Codebooks `[stages, codebook_size, dim]`, laid out once for the many frames of a search."""

    def __init__(self, codebooks: Tensor) -> None:
        self.codebooks = codebooks.detach().contiguous()
        self._panels = None
        if fused.suits(codebooks):
            from nnvq_torch.kernels.fused.paths import to_panels

            self._panels = to_panels(self.codebooks.numpy())

    def __call__(self, target: Tensor, scale: Tensor, cost: Tensor, width: int) -> Extensions:
        """The `width` cheapest of `cost + |target - scale * (sum of one codeword a stage)|²`.

        `target` and `scale` are `[rows, paths, dim]`; `cost` is `[rows, paths]`, not negative.
        """
        if self._panels is None:
            return extend_in_torch(target, scale, cost, self.codebooks, width)
        from nnvq_torch.kernels.fused.paths import extend_rows

        paths = target.contiguous().numpy(), scale.contiguous().numpy(), cost.contiguous().numpy()
        found = extend_rows(*paths, self.codebooks.numpy(), self._panels, width)
        return Extensions(*map(torch.from_numpy, found))


def extend_in_torch(
    target: Tensor, scale: Tensor, cost: Tensor, codebooks: Tensor, width: int
) -> Extensions:
    """`StageSearch.__call__` on any device. It never waits on the host."""
    parent = torch.arange(cost.shape[1], device=cost.device).expand_as(cost)
    codes = parent.new_empty((*cost.shape, 0))
    for codebook in codebooks.unbind():
        weights = torch.cat([scale.square(), -2 * scale * target], -1)
        totals = weights @ torch.cat([codebook.square(), codebook], -1).T
        totals = totals + (cost + target.square().sum(-1))[..., None]
        best = cheapest(totals, width)
        cost, parent, codes, target, scale = (
            follow(part, best.parent) for part in (cost, parent, codes, target, scale)
        )
        codes = torch.cat([codes, best.codes], -1)
        target = target - scale * codebook[best.codes[..., 0]]
    return Extensions(cost + target.square().sum(-1), parent, codes)


def cheapest(totals: Tensor, width: int) -> Extensions:
    """The `width` smallest of `totals`, `[rows, paths, codebook_size]`, in each row."""
    _, paths, size = totals.shape
    if width == 1:
        cost, position = totals.flatten(1).min(1, keepdim=True)
    else:
        cost, position = totals.flatten(1).topk(min(width, paths * size), largest=False)
    return Extensions(cost, position // size, (position % size)[..., None])


def follow(values: Tensor, parent: Tensor) -> Tensor:
    """`values[row, parent[row, i]]`: `[rows, paths, ...]` to `[rows, kept, ...]`."""
    rows, paths = values.shape[:2]
    first = torch.arange(rows, device=parent.device)[:, None] * paths
    picked = values.flatten(0, 1).index_select(0, (first + parent).flatten())
    return picked.unflatten(0, parent.shape)
