"""Extend search paths through residual codebooks, keeping the cheapest after each stage."""

import torch
from torch import Tensor

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.kernels.beam import Extensions, cheapest, follow
from nnvq_torch.kernels.forms import block_elements, primitive


def path_counts(
    paths: int, codebooks: Tensor, width: int, kept: int, ragged: bool
) -> tuple[int, int]:
    """`width` and `kept`, cut to the paths that exist. `ragged` rows may end after one stage."""
    stages, size, _ = codebooks.shape
    width = min(width, paths * size ** (1 if ragged else min(stages, width.bit_length())))
    return width, min(kept, width)


def _empty_result(
    target: Tensor,
    scale: Tensor | None,
    cost: Tensor,
    codebooks: Tensor,
    width: int,
    kept: int,
    depth: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    shape = len(cost), path_counts(cost.shape[1], codebooks, width, kept, depth is not None)[1]
    codes = cost.new_empty((*shape, len(codebooks)), dtype=torch.int64)
    return cost.new_empty(shape), codes.new_empty(shape), codes


@primitive(_empty_result)
def extend_paths(
    target: Tensor,
    scale: Tensor | None,
    cost: Tensor,
    codebooks: Tensor,
    width: int,
    kept: int,
    depth: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The cheapest of `cost + |target - scale * (sum of one codeword a stage)|²`, as `Extensions`.

    Args:
        target: `[rows, paths, dim]`.
        scale: `[rows, paths, dim]`; None is ones.
        cost: `[rows, paths]`, not negative; infinite for a path that has been dropped.
        codebooks: `[stages, codebook_size, dim]`.
        width: How many paths are kept between stages.
        kept: How many are kept at the end; at most `width`.
        depth: `[rows]`, how many stages each row uses, if not all. It has -1 for the others, and
            a row with no stage keeps its first path.
    """
    width, kept = path_counts(cost.shape[1], codebooks, width, kept, depth is not None)
    rows = max(1, 8 * block_elements(cost.device) // (width * sum(codebooks.shape[1:])))
    if not exporting() and len(cost) > rows:
        found = []
        for block in (slice(first, first + rows) for first in range(0, len(cost), rows)):
            gain, stages = (None if part is None else part[block] for part in (scale, depth))
            found.append(
                extend_paths(target[block], gain, cost[block], codebooks, width, kept, stages)
            )
        cost, parent, codes = map(torch.cat, zip(*found, strict=True))
        return cost, parent, codes
    scale = torch.ones_like(target) if scale is None else scale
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
    cost = cost + target.square().sum(-1)
    return cost[:, :kept].contiguous(), parent[:, :kept].contiguous(), codes[:, :kept].contiguous()
