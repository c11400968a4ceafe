"""Search a tree of codewords from the root, keeping a few paths at each level."""

import math

import torch
from torch import Tensor

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.kernels.forms import block_elements, primitive

FARTHEST = 1e38  # an overflowed distance must still rank before a missing child
_SPARE = 32  # numbers after the last block, so that a kernel may load a whole register there


class TreeSearch:
    """A tree laid out for search. Node i has `counts[i]` children, numbered from `first[i]`.

    At each level the `beam` nearest children of the current nodes are kept. Those that are leaves
    stop there, and the nearest of them wins. `penalties` are added to the squared distances, in
    units of `unit(centres)` squared.
    """

    def __init__(self, centres: Tensor, penalties: Tensor, parents: Tensor, counts: Tensor) -> None:
        nodes, dim = centres.shape
        scale = 1 / unit(centres)
        centres, penalties = centres * scale, torch.nn.functional.pad(penalties, (0, _SPARE))
        node, above = torch.arange(1, nodes, device=counts.device), parents[1:]
        first = torch.zeros_like(counts).scatter_reduce_(0, above, node, "amin", include_self=False)
        deeper = torch.zeros_like(counts).scatter_reduce_(0, above, counts[1:], "amax")
        links = torch.stack([first, counts, deeper], 1).int()
        places = torch.arange(dim, device=counts.device) * counts[above, None]
        places += (first[above] * (dim - 1) + node)[:, None]
        blocks = centres.new_zeros(nodes * dim + _SPARE)
        blocks.scatter_(0, places.flatten(), centres[1:].flatten())
        self.layout = centres, blocks, penalties, links, scale, max(1, int(counts.max()))

    def __call__(self, x: Tensor, beam: int, levels: int, start: Tensor | None = None) -> Tensor:
        """The leaf, `[N]`, of each of `[N, dim]` vectors; none is over `levels` below `start`."""
        return descend(x, start, *self.layout, beam, levels)


@primitive(lambda x, *_: x.new_empty(x.shape[0], dtype=torch.int64))
def descend(
    x: Tensor,
    start: Tensor | None,
    centres: Tensor,
    blocks: Tensor,
    penalties: Tensor,
    links: Tensor,
    scale: float,
    widest: int,
    beam: int,
    levels: int,
) -> Tensor:
    """The leaves that `x * scale` reaches from the nodes `start`, or from the root.

    A row of `links` holds a node's first child, how many it has (at most `widest`), and the most
    that any of those has. `blocks` is `centres` with each family transposed, for the kernels.
    """
    leaves = x.new_zeros(x.shape[0], dtype=torch.int64) if start is None else start.clone()
    step = max(1, 2 * block_elements(x.device) // (beam * widest * x.shape[1]))
    if not exporting() and len(x) > step:
        tree = centres, blocks, penalties, links, scale, widest, beam, levels
        pieces = zip(x.split(step), leaves.split(step), strict=True)
        return torch.cat([descend(rows, nodes, *tree) for rows, nodes in pieces])
    first, counts, _ = links.long().unbind(1)
    z, slots = (x * scale)[:, None], torch.arange(widest, device=x.device)
    paths, best = leaves[:, None], torch.full_like(x[:, 0], torch.inf)
    sizes = counts[paths]
    for _ in range(levels):
        exists = (slots < sizes[..., None]).flatten(1)
        children = (first[paths][..., None] + slots).flatten(1) * exists
        errors = (torch.embedding(centres, children) - z).square().sum(-1)
        scores = (errors + penalties[children]).clamp(max=FARTHEST).where(exists, torch.inf)
        kept = []
        for _ in range(min(beam, scores.shape[1])):  # unlike topk, min settles ties by position
            least, place = scores.min(1, keepdim=True)
            scores = scores.scatter(1, place, torch.inf)
            node, least = children.gather(1, place)[:, 0], least[:, 0]
            wins = (counts[node] == 0) & (least < best)
            leaves, best = node.where(wins, leaves), least.where(wins, best)
            kept.append((node, counts[node] * (least < torch.inf)))
        paths, sizes = (torch.stack(part, 1) for part in zip(*kept, strict=True))
    return leaves


def unit(vectors: Tensor) -> float:
    """A power of two about as large as the vectors' spread; dividing by it rounds nothing."""
    low, high = vectors.aminmax(dim=0)
    spread, size = float((high - low).max()), float(torch.maximum(-low, high).max())
    return 2.0 ** min(max(math.frexp(max(spread, size * 1e-12) or 1)[1], -120), 120)
