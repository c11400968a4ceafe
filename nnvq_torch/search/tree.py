"""A tree of codewords in flat tensors."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from nnvq_torch.errors import InputError
from nnvq_torch.kernels.descent import TreeSearch

MAX_CHILDREN = 32
MAX_DEPTH = 1024


@dataclass(frozen=True)
class Tree:
    """Node 0 is the root. Every other node follows its parent, and siblings are side by side."""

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
    def search(self) -> TreeSearch:
        """The tree, laid out for descent."""
        return TreeSearch(self.centres, self.penalties, self.parents, self.child_counts)

    def descend(self, x: Tensor, beam: int) -> Tensor:
        """The leaf node, `[N]`, of each of `[N, dim]` vectors."""
        return self.search(x, beam, len(self.levels))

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
        families = parents.unique_consecutive()
        if len(families) != len(families.unique()) or self.child_counts.max() > MAX_CHILDREN:
            raise InputError(f"a node's children must be side by side, and {MAX_CHILDREN} at most")
        if not (self.centres.isfinite().all() and self.penalties.abs().max() < 1e30):
            raise InputError("its codewords hold NaN or infinity")
        _ = self.levels
