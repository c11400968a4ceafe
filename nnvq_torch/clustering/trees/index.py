"""A search tree over codewords that are given, and stay as they are."""

import torch
from torch import Tensor

from nnvq_torch.clustering.cells import Cells
from nnvq_torch.clustering.lloyd import lbg
from nnvq_torch.kernels.descent import unit
from nnvq_torch.search.tree import MAX_CHILDREN, Tree

_FAN_OUT = 16  # what the widest SIMD registers compare at once
_LLOYD_STEPS = 25


def tree_over(codebook: Tensor, generator: torch.Generator) -> Tree:
    """Inner nodes come first, and then the leaves in the order of the rows of `[size, dim]`."""
    scale, size = unit(codebook), len(codebook)
    x = codebook / scale
    centres, parents = [x.mean(0)], [-1]
    leaf_parents = codebook.new_zeros(size, dtype=torch.int64)
    waiting = [(0, torch.randperm(size, generator=generator, device="cpu").to(codebook.device))]
    while waiting:
        node, rows = waiting.pop()
        leaf_parents[rows] = node
        if len(rows) <= MAX_CHILDREN:
            continue
        for members in _clusters(x, rows, generator):
            if len(members) > 1:  # a lone codeword is a leaf of this node
                waiting.append((len(parents), members))
                centres.append(x[members].mean(0))
                parents.append(node)
    all_centres = torch.cat([torch.stack(centres) * scale, codebook])
    all_parents = torch.cat([leaf_parents.new_tensor(parents), leaf_parents])
    return Tree(all_centres, all_parents, codebook.new_zeros(len(all_parents)))


def _clusters(x: Tensor, rows: Tensor, generator: torch.Generator) -> list[Tensor]:
    count = min(_FAN_OUT, max(2, round(len(rows) / _FAN_OUT)))
    cells = Cells.of(x[rows], lbg(x[rows], count, generator, steps=_LLOYD_STEPS))
    if cells.counts.max() > 0.95 * len(rows):  # duplicates, or a long tail: keep the tree shallow
        return list(rows[cells.errors.argsort(stable=True)].tensor_split(count))
    return list(rows[cells.labels.argsort(stable=True)].split(cells.counts.tolist()))
