"""Which leaves to split, and how many ways: a general tree, and the two binary ones."""

import math

import torch
from torch import Tensor

from nnvq_torch.clustering.trees.growth import Growth
from nnvq_torch.search.tree import MAX_CHILDREN, Tree

FAN_OUT = 16  # what the widest SIMD registers compare at once
_SHARE_POWER = 0.3  # leaves go with distortion / count ** this: sparse nodes need more of them
_OVERGROWTH = 3  # how many times too many leaves are grown for pruning


def grow_general(growth: Growth, max_leaves: int | None) -> Tree:
    """Split level by level. Each node shares out its quota of leaves among its children."""
    quotas = growth.labels.new_full((1,), max_leaves or 0)
    while (coarse := growth.too_coarse()).any() and not growth.stuck:
        if max_leaves is None:
            nodes = coarse.nonzero()[:, 0]
            growth.split(nodes, growth.cells.counts[nodes].clamp(2, FAN_OUT))
            continue
        spare = max_leaves - len(growth.tree.leaves)
        if spare == 0:
            break
        if not (coarse & (quotas > 1)).any():  # quota that some nodes could not use
            worst = (growth.cells.distortions * coarse).topk(min(spare, int(coarse.sum()))).indices
            quotas = torch.ones_like(quotas).index_fill_(0, worst, 2)
        nodes = (coarse & (quotas > 1)).nonzero()[:, 0]
        growth.split(nodes, _fan_out(quotas[nodes]))
        quotas = _share_out(quotas, growth)
    return growth.tree


def grow_binary(growth: Growth, max_leaves: int | None, prune: bool) -> Tree:
    """The greedy tree, which always takes the split that gains most, or its BFOS-pruned form."""
    splits = None if max_leaves is None else max_leaves * (_OVERGROWTH if prune else 1) - 1
    distortions = growth.cells.distortions  # of each node, from when it was a leaf
    while True:
        # A node's gain is known once it is split. So every child of a chosen node is split, all at
        # once, and that is enough to tell the order in which a one-by-one growth would go.
        tree = growth.tree
        kept = _greedy(tree, _gains(tree, distortions), splits)
        nodes = (kept & growth.too_coarse()).nonzero()[:, 0]
        if not len(nodes) or growth.stuck:
            break
        growth.split(nodes, torch.full_like(nodes, 2))
        distortions = torch.cat([distortions, growth.cells.distortions[len(distortions) :]])
    gains = _gains(tree, distortions)
    if prune and max_leaves is not None:
        gains = gains.masked_fill(_bfos(tree, gains, max_leaves - 1), torch.inf)
        kept = _greedy(tree, gains, max_leaves - 1)
    return tree.only(kept)


def _fan_out(quotas: Tensor) -> Tensor:
    """Children for each quota, so as to reach it in few levels of about equal width."""
    narrowed = quotas / (MAX_CHILDREN / FAN_OUT)  # the last level may be twice as wide
    levels = (narrowed.log2() / math.log2(FAN_OUT)).ceil()
    even = (quotas ** (1 / levels.clamp(min=1))).round().long().clamp(max=FAN_OUT)
    return torch.where(quotas <= MAX_CHILDREN, quotas, even)


def _share_out(quotas: Tensor, growth: Growth) -> Tensor:
    """`quotas`, extended to the nodes that the last split added."""
    new = slice(len(quotas), None)
    parents, family, sizes = growth.tree.parents[new].unique_consecutive(
        return_inverse=True, return_counts=True
    )
    weights = growth.cells.distortions[new] / growth.cells.counts[new] ** _SHARE_POWER + 1e-300
    weights = weights / weights.new_zeros(len(sizes)).index_add_(0, family, weights)[family]
    # Rounding the running total keeps each family's sum exact.
    running = (weights * (quotas[parents] - sizes)[family]).cumsum(0).round().long()
    shares = 1 + running.diff(prepend=running.new_zeros(1))
    return torch.cat([quotas, shares.minimum(growth.cells.counts[new])])


def _gains(tree: Tree, distortions: Tensor) -> Tensor:
    """The distortion that each node's split removes; minus infinity for a leaf."""
    gains = distortions.index_add(0, tree.parents[1:], -distortions[1:]).clamp(min=0)
    return gains.masked_fill(tree.child_counts == 0, -torch.inf)


def _greedy(tree: Tree, gains: Tensor, splits: int | None) -> Tensor:
    """`[nodes]`, true for those present after the best split at hand is taken `splits` times."""
    priority = gains.clone()
    for nodes in tree.levels:
        priority[nodes] = priority[nodes].minimum(priority[tree.parents[nodes]])
    taken = torch.zeros_like(gains, dtype=torch.bool)
    taken[priority.argsort(descending=True, stable=True)[:splits]] = True
    return taken[tree.parents] | (tree.parents < 0)


def _bfos(tree: Tree, gains: Tensor, splits: int) -> Tensor:
    """The inner nodes of the largest optimally pruned subtree with at most `splits` of them.

    The subtree that is best at a price for each leaf is what pruning the weakest branch, again and
    again, passes through. The price is found by bisection.
    """

    def best_at(price: float) -> Tensor:
        worth = gains - price
        for nodes in reversed(tree.levels):
            worth.index_add_(0, tree.parents[nodes], worth[nodes].clamp(min=0))
        inner = worth > 0
        for nodes in tree.levels:
            inner[nodes] &= inner[tree.parents[nodes]]
        return inner

    low, high = 0.0, max(0.0, float(gains.max()))
    for _ in range(50):
        middle = (low + high) / 2
        low, high = (middle, high) if best_at(middle).sum() > splits else (low, middle)
    return best_at(high)
