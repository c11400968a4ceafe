"""Splitting many leaves of a tree at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.genetic import Evolution, to_sets
from nnvq_torch.kernels.forms import block_elements
from nnvq_torch.search.tree import Tree

_SAMPLE, _SAMPLE_PER_CHILD = 128, 24  # vectors of a node that the genetic search sees
_LLOYD_VECTORS = 400  # for each child, in the Lloyd steps that follow
_LLOYD_STEPS, _LLOYD_TOLERANCE = 12, 5e-4
_MAX_FAILURES = 20

Watch = Callable[[dict[str, float]], None]
# Chooses the search for a level's children, from the cost of one Lloyd step of one of its strings.
SplitRule = Callable[[int], Evolution]


class _Members(NamedTuple):
    """The training vectors of some leaves: `rows[starts[i] :][: sizes[i]]` are those of leaf i."""

    rows: Tensor
    starts: Tensor
    sizes: Tensor

    def first(self, counts: Tensor) -> Tensor:
        """The rows of each leaf's first `counts` vectors, end to end."""
        stops = (self.starts + counts).repeat_interleave(self.sizes, output_size=len(self.rows))
        return self.rows[torch.arange(len(self.rows), device=stops.device) < stops]


class Growth:
    """A tree, and the leaf of each training vector.

    Args:
        x: The training vectors, `[N, dim]`.
        rule: Proposes the children of the leaves that are split.
        goal: The mean squared norm of the error that each leaf must reach; None if there is none.
        generator: For every random choice.
        watch: Gets the metrics of each new tree, and of each generation.
    """

    def __init__(
        self,
        x: Tensor,
        rule: SplitRule,
        goal: float | None,
        generator: torch.Generator,
        watch: Watch,
    ) -> None:
        self.x, self.goal, self.generator = x, goal, generator
        self._rule, self._watch, self._failures = rule, watch, 0
        labels = x.new_zeros(len(x), dtype=torch.int64)
        self.adopt(Tree.root(Cells.of(x, x[:1], labels).centroids()[0]), labels)

    def adopt(self, tree: Tree, labels: Tensor) -> None:
        """Go on from `tree`, in which vector i lies in leaf `labels[i]`."""
        self.tree, self.labels = tree, labels
        self.cells = Cells.of(self.x, tree.centres, labels)
        self._watch({"loss": self.cells.distortion, "leaves": len(tree.leaves)})

    @property
    def stuck(self) -> bool:
        """Whether splitting keeps failing, as it can on vectors that differ only by rounding."""
        return self._failures > _MAX_FAILURES

    def too_coarse(self) -> Tensor:
        """`[nodes]`, true for the leaves whose mean distortion is above the goal."""
        return self.cells.distortions > (self.goal or 0.0) * self.cells.counts.double()

    def split(self, leaves: Tensor, limits: Tensor) -> None:
        """Give each of `leaves` up to `limits` children, which are added after the other nodes.

        A leaf whose vectors are all the same gets none, and moves onto them instead.
        """
        # By limit and then by size, so that the leaves of one batch need little padding.
        keys = limits * len(self.x) + self.cells.counts[leaves]
        order = keys.argsort(descending=True, stable=True)
        leaves, limits = leaves[order], limits[order]
        members = self._members(leaves)
        tree = self.tree.with_children(*self._propose_children(leaves, limits, members))
        tree = self._settle_children(tree, members.first(_LLOYD_VECTORS * limits))
        labels = tree.search(self.x, beam=1, levels=1, start=self.labels)

        # A child is kept if it has vectors, and so has a sibling.
        is_new = torch.arange(len(tree), device=leaves.device) >= len(self.tree)
        is_used = is_new & (torch.bincount(labels, minlength=len(tree)) > 0)
        was_split = torch.bincount(tree.parents[is_used], minlength=len(tree)) > 1
        kept = ~is_new | (is_used & was_split[tree.parents])
        failed = ~was_split[leaves]
        tree.centres[leaves[failed]] = self.x[members.rows[members.starts[failed]]]
        self._failures = self._failures + 1 if failed.all() else 0
        new_numbers = kept.cumsum(0) - 1
        self.adopt(tree.only(kept), torch.where(kept[labels], new_numbers[labels], self.labels))

    def _members(self, leaves: Tensor) -> _Members:
        """Each leaf's vectors are shuffled, but its farthest comes first.

        So a sample of a leaf that is nearly all duplicates still holds something to split off.
        """
        place_of_node = torch.full_like(self.tree.parents, -1)
        place_of_node[leaves] = torch.arange(len(leaves), device=leaves.device)
        rows = (place_of_node[self.labels] >= 0).nonzero()[:, 0]
        rows = rows[
            torch.randperm(len(rows), generator=self.generator, device="cpu").to(rows.device)
        ]
        places = place_of_node[self.labels[rows]]
        keys = 2 * places + 1
        keys[_argmax_by_group(self.cells.errors[rows], places, len(leaves))] -= 1
        sizes = self.cells.counts[leaves]
        return _Members(rows[keys.argsort(stable=True)], sizes.cumsum(0) - sizes, sizes)

    def _propose_children(
        self, leaves: Tensor, limits: Tensor, members: _Members
    ) -> tuple[Tensor, Tensor]:
        """The parents and centres of the children that the rule finds in a sample of each leaf."""
        dim, device = self.x.shape[1], self.x.device
        sizes = members.sizes.minimum(_SAMPLE + _SAMPLE_PER_CHILD * limits)
        evolution = self._rule(int((sizes * limits).sum()) * dim)
        parents, centres, first = [], [], 0
        while first < len(leaves):
            width = max(dim, evolution.population * int(limits[first]))
            leaves_at_once = 4 * block_elements(device) // (width * int(sizes[first:].max()))
            batch = slice(first, first + max(1, leaves_at_once))
            places = torch.arange(int(sizes[batch].max()), device=device)
            present = places < sizes[batch, None]
            sample = self.x[members.rows[members.starts[batch, None] + places * present]]
            sets, denormalize = to_sets(sample, present, limits[batch], self.goal or 0.0)
            watch = None if first else lambda fitness: self._watch({"fitness": fitness})
            found, used = evolution.run(sets, self.generator, watch)
            parents.append(leaves[batch, None].expand_as(used)[used])
            centres.append(denormalize(found)[used])
            first = batch.stop
        return torch.cat(parents), torch.cat(centres)

    def _settle_children(self, tree: Tree, rows: Tensor) -> Tree:
        """Lloyd steps on the vectors `rows`, each among the children of its old leaf."""
        x, old_leaves, before = self.x[rows], self.labels[rows], torch.inf
        for _ in range(_LLOYD_STEPS):
            cells = Cells.of(x, tree.centres, tree.search(x, beam=1, levels=1, start=old_leaves))
            tree = replace(tree, centres=cells.centroids())
            distortion = float(cells.distortions.sum())
            if distortion > before * (1 - _LLOYD_TOLERANCE):
                break
            before = distortion
        return tree


def _argmax_by_group(values: Tensor, groups: Tensor, count: int) -> Tensor:
    """The index of the largest of each group's values, which are not negative."""
    largest = values.new_zeros(count).scatter_reduce_(0, groups, values, "amax")
    ties = (values == largest[groups]).nonzero()[:, 0]
    return ties.new_zeros(count).scatter_reduce_(0, groups[ties], ties, "amax")
