"""Improving a grown tree for the search that will be used on it."""

from dataclasses import replace

import torch
from torch import Tensor

from nnvq_torch.clustering.shrinkage import is_scarce, shrink
from nnvq_torch.clustering.trees.growth import Growth
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.descent import unit
from nnvq_torch.search.tree import Tree

_COVARIANCE_VECTORS = 1 << 14


def refine(growth: Growth, beam: int, steps: int) -> None:
    """Lloyd steps on the leaves, through the tree's own search."""
    for _ in range(steps):
        tree = _recentred(growth)
        growth.adopt(tree, tree.descend(growth.x, beam))


def trade_for_bits(growth: Growth, beam: int, steps: int, allowance: float) -> None:
    """Shorten the Huffman code, at a cost of at most a share `allowance` more distortion.

    Each leaf is charged for the bits of its code. Left to itself that feeds back until a few leaves
    take everything, so a step that costs too much is undone and the price comes down.
    """
    mean_error = float(growth.cells.errors.mean())
    most, price = mean_error * (1 + allowance), allowance**0.5 * mean_error
    for _ in range(steps):
        before, tree = (growth.tree, growth.labels), _recentred(growth)
        penalties = price / unit(tree.centres) ** 2 * _extra_bits(tree, growth.cells.counts)
        tree = replace(tree, penalties=penalties)
        growth.adopt(tree, tree.descend(growth.x, beam))
        if growth.cells.errors.mean() > most:
            growth.adopt(*before)
            price *= 0.75
        else:
            price *= 1.1


def enforce_goal(growth: Growth, beam: int, max_leaves: int | None) -> None:
    """Split leaves until, under the real search, none is too coarse or there are `max_leaves`."""
    while not growth.stuck:
        nodes = growth.too_coarse().nonzero()[:, 0]
        if max_leaves is not None:
            worst = growth.cells.distortions[nodes].argsort(descending=True, stable=True)
            nodes = nodes[worst[: max_leaves - len(growth.tree.leaves)]]
        if not len(nodes):
            return
        growth.split(nodes, torch.full_like(nodes, 2))
        growth.adopt(growth.tree, growth.tree.descend(growth.x, beam))
    raise InputError("max_distortion is finer than the precision of the data: raise it")


def _recentred(growth: Growth) -> Tree:
    """Leaves move to their means. With no goal to keep on the training data, they also shrink."""
    tree, cells = growth.tree, growth.cells
    centres = cells.centroids()
    if growth.goal is None and is_scarce(len(growth.x), growth.x.shape[1], len(tree.leaves)):
        reached = cells.counts > 0
        rows = slice(None, None, 1 + len(growth.x) // _COVARIANCE_VECTORS)
        offsets = growth.x[rows] - centres[growth.labels[rows]]
        centres[reached] = shrink(centres[reached], cells.counts[reached], offsets, len(growth.x))
    return replace(tree, centres=centres)


def _extra_bits(tree: Tree, counts: Tensor) -> Tensor:
    """How much longer than the mean each leaf's code is; zero for an inner node."""
    lengths = -(counts + 0.5).log2().to(tree.centres.dtype)
    return (lengths - (lengths * counts).sum() / counts.sum()) * (tree.child_counts == 0)
