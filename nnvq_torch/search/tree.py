"""A tree of codewords in flat tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnvq_torch.errors import InputError
from nnvq_torch.kernels.descent import FARTHEST, TreeSearch
from nnvq_torch.kernels.forms import block_elements

MAX_CHILDREN = 32
MAX_DEPTH = 1024


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root. Every other node follows its parent. Codes number the leaves in order."""

    centres: Tensor  # [nodes, dim]
    parents: Tensor  # [nodes], -1 for the root
    penalties: Tensor  # [nodes], as in `TreeSearch`

    @staticmethod
    def root(centre: Tensor) -> "Tree":
        """A tree of one leaf."""
        return Tree(centre[None], centre.new_full((1,), -1, dtype=torch.int64), centre.new_zeros(1))

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def child_counts(self) -> Tensor:
        """`[nodes]`; zero for a leaf."""
        return torch.bincount(self.parents[1:], minlength=len(self))

    @cached_property
    def leaves(self) -> Tensor:
        """The node of each code."""
        return (self.child_counts == 0).nonzero()[:, 0]

    @property
    def codebook(self) -> Tensor:
        """A copy of the codewords, `[leaves, dim]`, in the order of their codes."""
        return self.centres[self.leaves]

    @cached_property
    def codes(self) -> Tensor:
        """`[nodes]`: the code of each leaf."""
        return (self.child_counts == 0).cumsum(0) - 1

    @cached_property
    def levels(self) -> list[Tensor]:
        """The nodes at each depth below the root."""
        depths, above = torch.zeros_like(self.parents), self.parents
        while (above >= 0).any():
            depths += above >= 0
            above = self.parents[above.clamp(min=0)]
            if depths.max() > MAX_DEPTH:
                raise InputError(f"a tree may be at most {MAX_DEPTH} levels deep")
        return list(depths.argsort(stable=True).split(depths.bincount().tolist()))[1:]

    @cached_property
    def _families_together(self) -> Tensor | None:
        """An order of the nodes that puts siblings side by side; None if they already are."""
        families = self.parents.unique_consecutive()
        return (
            None if len(families) == len(families.unique()) else self.parents.argsort(stable=True)
        )

    @cached_property
    def search(self) -> TreeSearch:
        """The tree, laid out for descent. A tree that is growing keeps its numbers there."""
        order = self._families_together
        if order is None:
            return TreeSearch(self.centres, self.penalties, self.parents, self.child_counts)
        parents = order.argsort()[self.parents[order]]
        return TreeSearch(
            self.centres[order], self.penalties[order], parents, self.child_counts[order]
        )

    def descend(self, x: Tensor, beam: int) -> Tensor:
        """The leaf node, `[N]`, of each of `[N, dim]` vectors."""
        nodes, order = self.search(x, beam, len(self.levels)), self._families_together
        return nodes if order is None else order.index_select(0, nodes)

    def paths(self, codes: Tensor) -> Tensor:
        """The nodes from the root to each code's leaf, `[..., 1 + depth]`, filled up with -1."""
        table = self.parents.new_full((len(self), 1 + len(self.levels)), -1)
        table[0, 0] = 0
        for depth, nodes in enumerate(self.levels, 1):
            table[nodes] = table[self.parents[nodes]]
            table[nodes, depth] = nodes
        return table[self.leaves[codes]].masked_fill(codes[..., None] < 0, -1)

    def nearest_leaves(self, x: Tensor, count: int, beam: int) -> tuple[Tensor, Tensor]:
        """The squared distances and codes, `[N, count]`, of the nearest leaves that a beam finds.

        A leaf stays in the beam, and competes with the nodes of the next level.
        """
        children = self._children
        rows = max(1, 4 * block_elements(x.device) // (beam * children.shape[1] * x.shape[1]))
        distances, codes = [], []
        for block in x.split(rows):
            nodes = self.parents.new_zeros((len(block), 1))
            for _ in range(max(1, len(self.levels))):
                nodes = children[nodes].flatten(1)
                errors = (
                    torch.embedding(self.centres, nodes.clamp(min=0)) - block[:, None]
                ).square()
                errors = errors.sum(-1).clamp(max=FARTHEST).masked_fill(nodes < 0, torch.inf)
                errors, best = errors.topk(min(beam, nodes.shape[1]), largest=False)
                nodes = nodes.gather(1, best)
            distances.append(errors[:, :count])
            codes.append(self.codes[nodes[:, :count]])
        return torch.cat(distances), torch.cat(codes)

    @cached_property
    def _children(self) -> Tensor:
        """`[nodes + 1, widest]`, filled up with -1. A leaf is its own child; -1 has none."""
        counts = self.child_counts
        table = counts.new_full((len(self) + 1, max(1, int(counts.max()))), -1)
        parents, nodes = self.parents[1:].sort(stable=True)
        ranks = torch.arange(len(nodes), device=nodes.device) - (counts.cumsum(0) - counts)[parents]
        table[parents, ranks] = nodes + 1
        table[self.leaves, 0] = self.leaves
        return table

    def encode(self, x: Tensor, beam: int) -> Tensor:
        """`[rows, T, dim]` vectors to their codes, `[rows, T, 1]`."""
        nodes = self.descend(x.flatten(0, 1), beam)
        return self.codes.index_select(0, nodes).reshape(*x.shape[:2], 1)

    def decode(self, codes: Tensor) -> Tensor:
        """`[..., 1]` codes to their codewords, `[..., dim]`. An absent code gives any."""
        return torch.embedding(self.centres, self.leaves[codes[..., 0].clamp(min=0)])

    def totals(self, values: Tensor) -> Tensor:
        """`[nodes, ...]` values, each added to all the nodes above it."""
        values = values.clone()
        for nodes in reversed(self.levels):
            values.index_add_(0, self.parents[nodes], values[nodes])
        return values

    def with_children(self, parents: Tensor, centres: Tensor) -> "Tree":
        """The tree with new leaves. Equal `parents` are side by side."""
        return Tree(
            torch.cat([self.centres, centres]),
            torch.cat([self.parents, parents]),
            torch.cat([self.penalties, centres.new_zeros(len(centres))]),
        )

    def only(self, kept: Tensor) -> "Tree":
        """The nodes where `kept` is true, which must include the parent of each."""
        numbers = torch.cat([kept.cumsum(0) - 1, self.parents[:1]])  # the root's -1 maps to itself
        return Tree(self.centres[kept], numbers[self.parents[kept]], self.penalties[kept])

    def check(self) -> None:
        """Refuse tensors that do not form a tree: the kernels trust them."""
        parents = self.parents
        nodes = torch.arange(len(self), device=parents.device)
        if not len(self) or parents[0] != -1 or (parents[1:] < 0).any() or (parents >= nodes).any():
            raise InputError("each node but the root must follow its parent")
        if self.child_counts.max() > MAX_CHILDREN:
            raise InputError(f"a node may have {MAX_CHILDREN} children at most")
        if not (self.centres.isfinite().all() and self.penalties.abs().max() < 1e30):
            raise InputError("its codewords hold NaN or infinity")
        _ = self.levels
