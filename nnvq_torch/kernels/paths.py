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
            self._words = self.codebooks.numpy()
            self._panels = fused.module("paths").to_panels(self._words)

    def __call__(
        self,
        target: Tensor,
        scale: Tensor,
        cost: Tensor,
        width: int,
        depth: Tensor | None = None,
        kept: int | None = None,
    ) -> Extensions:
        """The cheapest of `cost + |target - scale * (sum of one codeword a stage)|²`.

        `width` paths are kept between stages, and at the end unless `kept` asks for fewer.
        `target` and `scale` are `[rows, paths, dim]`; `cost` is `[rows, paths]`, not negative.
        With `depth`, `[rows]`, each row uses only that many stages, and has -1 for the others.
        A row with no stage keeps its first path.
        """
        if depth is not None:  # rows of every depth must be able to fill it
            width = min(width, cost.shape[1] * self.codebooks.shape[1])
        if self._panels is None:
            found = extend_in_torch(target, scale, cost, self.codebooks, width, depth)
            return Extensions(*(part[:, :kept] for part in found))
        paths = target.contiguous().numpy(), scale.contiguous().numpy(), cost.contiguous().numpy()
        depths = None if depth is None else depth.contiguous().numpy()
        arrays = fused.module("paths").extend_rows(
            *paths, self._words, self._panels, width, kept or width, depths
        )
        return Extensions(*map(torch.from_numpy, arrays))


def extend_in_torch(
    target: Tensor,
    scale: Tensor,
    cost: Tensor,
    codebooks: Tensor,
    width: int,
    depth: Tensor | None = None,
) -> Extensions:
    """`StageSearch.__call__` on any device. It never waits on the host."""
    parent = torch.arange(cost.shape[1], device=cost.device).expand_as(cost)
    codes = parent.new_empty((*cost.shape, 0))
    for stage, codebook in enumerate(codebooks.unbind()):
        weights = torch.cat([scale.square(), -2 * scale * target], -1)
        totals = weights @ torch.cat([codebook.square(), codebook], -1).T
        totals = totals + (cost + target.square().sum(-1))[..., None]
        best = cheapest(totals, width)
        words = codebook[best.codes[..., 0]]
        if depth is not None:
            done = (depth <= stage)[:, None]
            same = torch.arange(width, device=cost.device) * (stage > 0)
            best = Extensions(
                cost, same.where(done, best.parent), best.codes.masked_fill(done[..., None], -1)
            )
            words = words.masked_fill(done[..., None], 0)
        cost, parent, codes, target, scale = (
            follow(part, best.parent) for part in (cost, parent, codes, target, scale)
        )
        codes = torch.cat([codes, best.codes], -1)
        target = target - scale * words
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
    picked = values.flatten(0, 1).index_select(0, flat_parents(parent, values.shape[1]))
    return picked.unflatten(0, parent.shape)


def flat_parents(parent: Tensor, paths: int) -> Tensor:
    """`[rows, kept]` parents as indices into `[rows * paths]`."""
    return parent.add(
        torch.arange(parent.shape[0], device=parent.device)[:, None], alpha=paths
    ).flatten()
