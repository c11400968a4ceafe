"""Search a tree of codewords from the root, keeping a few paths at each level."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch.kernels import fused
from nnvq_torch.kernels.nearest import block_elements
from nnvq_torch.kernels.tracing import exporting

_FARTHEST = 1e12  # in units of the tree's size: scores stay finite in float32


class _Table(NamedTuple):
    """The inner nodes, padded to one width. Row 0 stands for a path that has ended."""

    weights: Tensor  # [rows * dim, width]
    offsets: Tensor  # [rows, width], infinite where there is no child
    children: Tensor  # [rows, width]
    row: Tensor  # [nodes], 0 for a leaf


class TreeSearch:
    """A tree laid out for search. Node i has `counts[i]` children, numbered from `first[i]`.

    At each level the `beam` nearest children of the current nodes are kept. Those that are leaves
    stop there, and the nearest of them wins. `penalties` are added to the squared distances, in
    units of `unit(centres)` squared.
    """

    def __init__(self, centres: Tensor, penalties: Tensor, first: Tensor, counts: Tensor) -> None:
        self.unit = unit(centres)
        self._scale = 1 / self.unit
        self._centres, self._penalties = centres * self._scale, penalties
        self._first, self._counts, self._widest = first, counts, max(1, int(counts.max()))

    def __call__(self, x: Tensor, beam: int, levels: int, start: Tensor | None = None) -> Tensor:
        """The leaf, `[N]`, of each of `[N, dim]` vectors; none is over `levels` below `start`."""
        nodes = x.new_zeros(x.shape[0], dtype=torch.int64) if start is None else start.clone()
        if fused.suits(x):
            from nnvq_torch.kernels.fused.descent import descend_rows

            rows = x.detach().contiguous().numpy()
            descend_rows(rows, nodes.numpy(), self._layout, self._scale, beam, self._widest)
            return nodes
        if exporting():
            return self.in_torch(x, beam, levels, nodes)
        step = max(1, 2 * block_elements(x.device) // (beam * max(x.shape[1], self._widest)))
        blocks = zip(x.split(step), nodes.split(step), strict=True)
        return torch.cat([self.in_torch(block, beam, levels, at) for block, at in blocks])

    def in_torch(self, x: Tensor, beam: int, levels: int, nodes: Tensor) -> Tensor:
        """The search on any device. It never waits on the host."""
        table, dim = self.table, x.shape[1]
        z = (x * self._scale - self._centres[0]).clamp_(-_FARTHEST, _FARTHEST)
        leaves, best = nodes, torch.full_like(z[:, 0], torch.inf)
        index = torch.int64 if exporting() or len(table.weights) >> 31 else torch.int32
        rows, dims = table.row[nodes][:, None], torch.arange(dim, dtype=index, device=x.device)
        for level in range(levels):
            # A weighted bag of table rows is the product with each vector's own node, ungathered.
            products = torch.nn.functional.embedding_bag(
                ((rows * dim).to(index)[..., None] + dims).flatten(0, 1),
                table.weights,
                mode="sum",
                per_sample_weights=z[:, None].expand(-1, rows.shape[1], -1).flatten(0, 1),
            )
            scores = products + table.offsets.index_select(0, rows.flatten())
            scores, paths = scores.reshape(-1, rows.shape[1] * self._widest), []
            for _ in range(1 if level == levels - 1 else min(beam, scores.shape[1])):
                low, place = scores.min(1, keepdim=True)
                scores.scatter_(1, place, torch.inf)
                parent = rows.gather(1, place // self._widest)
                node = table.children[parent, place % self._widest][:, 0]
                row = torch.where(low[:, 0] < torch.inf, table.row[node], 0)
                wins = (row == 0) & (low[:, 0] < best)
                leaves, best = torch.where(wins, node, leaves), torch.where(wins, low[:, 0], best)
                paths.append(row)
            rows = torch.stack(paths, 1)
        return leaves

    @cached_property
    def _layout(self) -> tuple[Any, ...]:
        from nnvq_torch.kernels.fused.descent import lay_out

        parts = self._centres, self._penalties, self._first, self._counts
        return lay_out(*(part.contiguous().numpy() for part in parts))

    @cached_property
    def table(self) -> _Table:
        """The layout of `in_torch`."""
        inner = self._counts > 0
        first, counts = (
            torch.nn.functional.pad(values[inner], (1, 0))[:, None]
            for values in (self._first, self._counts)
        )
        slots = torch.arange(self._widest, device=inner.device)
        children = torch.where(slots < counts, first + slots, 0)
        centres = self._centres - self._centres[0]
        offsets = (centres.square().sum(1) + self._penalties)[children]
        weights = (-2 * centres)[children].transpose(1, 2).flatten(0, 1).contiguous()
        offsets = offsets.masked_fill(slots >= counts, torch.inf)
        return _Table(weights, offsets, children, inner.cumsum(0) * inner)


def unit(vectors: Tensor) -> float:
    """A power of two about as large as the vectors' spread; dividing by it rounds nothing."""
    low, high = vectors.aminmax(dim=0)
    spread, size = float((high - low).max()), float(torch.maximum(-low, high).max())
    return 2.0 ** min(max(math.frexp(max(spread, size * 1e-12) or 1)[1], -120), 120)
