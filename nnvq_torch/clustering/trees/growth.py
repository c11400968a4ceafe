"""Splitting many leaves of a tree at once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor

from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.genetic import Evolution, to_sets
from nnvq_torch.kernels.forms import block_elements
from nnvq_torch.search.tree import Tree

_SAMPLE, _SAMPLE_PER_CHILD = 128, 24  # vectors of a node that its split rule sees
_LLOYD_VECTORS = 400  # for each child, in the Lloyd steps that follow
_MAX_FAILURES = 20
_LLOYD_STEPS = 12

Watch = Callable[[dict[str, float]], None]


class SplitRule(Protocol):
    """Chooses the search that proposes a node's children."""

    def __call__(self, work: int) -> Evolution:
        """`work` is what one Lloyd step of one string costs over all the nodes being split."""


class Growth:
    """A tree, and the leaf of each training vector. `goal` is a mean squared norm of the error."""

    def __init__(
        self, x: Tensor, rule: SplitRule, goal: float, source: torch.Generator, watch: Watch
    ) -> None:
        self.x, self.goal, self.watch = x, goal, watch
        self._rule, self.source, self._failures = rule, source, 0
        labels = x.new_zeros(len(x), dtype=torch.int64)
        self.adopt(Tree.root(Cells.of(x, x[:1], labels).centroids()[0]), labels)

    def adopt(self, tree: Tree, labels: Tensor) -> None:
        """Go on from `tree`, in which vector i lies in leaf `labels[i]`."""
        self.tree, self.labels = tree, labels
        self.cells = Cells.of(self.x, tree.centres, labels)
        self.watch({"loss": self.cells.distortion, "leaves": len(tree.leaves)})

    @property
    def stuck(self) -> bool:
        """Whether splitting keeps failing, as it can on vectors that differ only by rounding."""
        return self._failures > _MAX_FAILURES

    def too_coarse(self) -> Tensor:
        """`[nodes]`, true for the leaves whose mean distortion is above the goal."""
        return self.cells.distortions > self.goal * self.cells.counts.double()

    def split(self, nodes: Tensor, limits: Tensor) -> None:
        """Give each of the leaves `nodes` up to `limits` children, which are added at the end.

        A leaf whose vectors are all the same gets none, and moves onto them instead.
        """
        order = (limits * len(self.x) + self.cells.counts[nodes]).argsort(
            descending=True, stable=True
        )
        nodes, limits = nodes[order], limits[order]
        rows, slots = self._rows_of(nodes)
        sizes = self.cells.counts[nodes]
        starts = sizes.cumsum(0) - sizes
        tree = self.tree.with_children(*self._propose(nodes, limits, rows, starts))
        rank = torch.arange(len(rows), device=rows.device) - starts[slots]
        tree, labels = self._settle(tree, rows[rank < _LLOYD_VECTORS * limits[slots]])
        kept = torch.bincount(labels, minlength=len(tree)) > 0
        kept[: len(self.tree)] = False
        families = torch.bincount(tree.parents[kept], minlength=len(tree))
        kept &= families[tree.parents] > 1
        kept[: len(self.tree)] = True
        lone = families[nodes] < 2
        tree.centres[nodes[lone]] = self.x[rows[starts[lone]]]
        labels = torch.where(kept[labels], (kept.cumsum(0) - 1)[labels], self.labels)
        self._failures = self._failures + 1 if lone.all() else 0
        self.adopt(tree.only(kept), labels)

    def _rows_of(self, nodes: Tensor) -> tuple[Tensor, Tensor]:
        """The vectors of `nodes`, node by node, and each one's position in `nodes`.

        A node's vectors are shuffled, but its farthest is first: a sample of one that is nearly
        all duplicates must still hold something to split off.
        """
        slot = torch.full_like(self.tree.parents, -1)
        slot[nodes] = torch.arange(len(nodes), device=nodes.device)
        rows = (slot[self.labels] >= 0).nonzero()[:, 0]
        rows = rows[torch.randperm(len(rows), generator=self.source, device="cpu").to(rows.device)]
        slots, errors = slot[self.labels[rows]], self.cells.errors[rows]
        worst = errors.new_zeros(len(nodes)).scatter_reduce_(0, slots, errors, "amax")
        ties = (errors == worst[slots]).nonzero()[:, 0]
        keys = 2 * slots + 1
        keys[torch.zeros_like(nodes).scatter_reduce_(0, slots[ties], ties, "amax")] -= 1
        order = keys.argsort(stable=True)
        return rows[order], slots[order]

    def _propose(
        self, nodes: Tensor, limits: Tensor, rows: Tensor, starts: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The parents and centres of the children that the rule finds in a sample of each node."""
        dim = self.x.shape[1]
        sizes = self.cells.counts[nodes].minimum(_SAMPLE + _SAMPLE_PER_CHILD * limits)
        evolution = self._rule(int((sizes * limits).sum()) * dim)
        parents, centres, first = [], [], 0
        while first < len(nodes):
            width = max(dim, evolution.population * int(limits[first]))
            room = 4 * block_elements(rows.device) // (width * int(sizes[first:].max()))
            batch = slice(first, first + max(1, room))
            places = torch.arange(int(sizes[batch].max()), device=rows.device)
            present = places < sizes[batch, None]
            sample = self.x[rows[starts[batch, None] + places * present]]
            sets, restore = to_sets(sample, present, limits[batch], self.goal)
            watch = None if first else lambda fitness: self.watch({"fitness": fitness})
            found, used = evolution.run(sets, self.source, watch)
            parents.append(nodes[batch, None].expand_as(used)[used])
            centres.append(restore(found)[used])
            first = batch.stop
        return torch.cat(parents), torch.cat(centres)

    def _settle(self, tree: Tree, rows: Tensor) -> tuple[Tree, Tensor]:
        """Lloyd steps on the vectors `rows` among their new siblings; then every vector's leaf."""
        x, start, before = self.x[rows], self.labels[rows], torch.inf
        for _ in range(_LLOYD_STEPS):
            cells = Cells.of(x, tree.centres, tree.search(x, 1, 1, start))
            tree = replace(tree, centres=cells.centroids())
            if (distortion := float(cells.distortions.sum())) > before * (1 - 5e-4):
                break
            before = distortion
        return tree, tree.search(self.x, 1, 1, self.labels)
