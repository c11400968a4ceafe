"""Tree descent for a few vectors in each program, with a node's children side by side."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.kernels import descent
from nnvq_torch.kernels.triton.launch import launch, power_of_two

_FARTHEST = tl.constexpr(descent.FARTHEST)
_MAX_SLOTS = 4096  # children that one vector compares at a level; past it, the torch form runs
_TILE = 256  # children that a program compares at once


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
) -> Any:
    """The Triton form of the primitive."""
    count, dim = x.shape
    family = power_of_two(widest, least=2)
    slots = power_of_two(beam) * family
    if slots > _MAX_SLOTS or len(blocks) >= 1 << 31:
        return NotImplemented
    leaves, rows = x.new_empty(count, dtype=torch.int64), max(1, _TILE // slots)
    starts = None if start is None else start.contiguous()
    arguments = x.contiguous(), starts, blocks, penalties, links, leaves, scale, count
    launch(_descend, (ceil_div(count, rows),), *arguments, dim, beam, family, slots, rows)
    return leaves


@triton.jit
def _compare(x, blocks, penalties, first, children, scale, DIM: tl.constexpr, FAMILY: tl.constexpr):
    """The score of each slot's child, of the `children` from `first`."""
    child = tl.arange(0, first.shape[1])[None, :] % FAMILY
    exists, words = child < children, first * DIM + child
    scores = tl.zeros(first.shape, tl.float32)
    for d in tl.range(0, DIM, loop_unroll_factor=8):
        error = tl.load(x + d) * scale - tl.load(blocks + words + d * children, exists, 0.0)
        scores += error * error
    scores += tl.load(penalties + first + child, exists, 0.0)
    return tl.where(exists, tl.where(scores < _FARTHEST, scores, _FARTHEST), float("inf"))


@triton.jit(do_not_specialize=["count"])
def _descend(
    x, start, blocks, penalties, links, leaves, scale, count, DIM: tl.constexpr,
    BEAM: tl.constexpr, FAMILY: tl.constexpr, SLOTS: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Each path has `FAMILY` slots, which all hold its node's first child and count of children."""
    row = tl.minimum(tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), count - 1)[:, None]
    slot = tl.arange(0, SLOTS)[None, :]
    leaf, best = tl.zeros([ROWS, 1], tl.int32), tl.full([ROWS, 1], float("inf"), tl.float32)
    if start is not None:
        leaf = tl.load(start + row).to(tl.int32)
    first = tl.broadcast_to(tl.load(links + 3 * leaf), [ROWS, SLOTS])
    children = tl.where(slot < FAMILY, tl.load(links + 3 * leaf + 1), 0)
    while tl.max(children) > 0:
        scores = _compare(x + row * DIM, blocks, penalties, first, children, scale, DIM, FAMILY)
        nodes = first + slot % FAMILY
        for path in range(BEAM):
            least = tl.min(scores, 1, keep_dims=True)
            taken = slot == tl.min(tl.where(scores == least, slot, SLOTS), 1, keep_dims=True)
            node = tl.sum(tl.where(taken, nodes, 0), 1, keep_dims=True)
            scores, exists = tl.where(taken, float("inf"), scores), least < float("inf")
            below = tl.load(links + 3 * node + 1, exists, 0)
            wins = (below == 0) & (least < best)
            leaf, best = tl.where(wins, node, leaf), tl.where(wins, least, best)
            first = tl.where(slot // FAMILY == path, tl.load(links + 3 * node, exists, 0), first)
            children = tl.where(slot // FAMILY == path, below, children)
    tl.store(leaves + row, leaf)
