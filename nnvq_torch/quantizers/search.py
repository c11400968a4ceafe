"""The beam search through a recurrent decoder."""

from typing import Protocol

import torch
from torch import Tensor

from nnvq_torch.kernels.paths import Extensions, follow

_MAX_PIECES = 1024  # a tensor for each frame of a long stream would outweigh the stream


class Step(Protocol):
    """One frame of a decoder, tried with every code on every path."""

    def __call__(self, x: Tensor, state: Tensor, cost: Tensor) -> tuple[Extensions, Tensor]:
        """The best extensions, cheapest first, and their states.

        `x` is `[rows, 1, dim]`, `state` is `[rows, paths, size]`, `cost` is `[rows, paths]`.
        """


def beam_search(
    step: Step, x: Tensor, mask: Tensor | None, state: Tensor, lookahead: int
) -> tuple[Tensor, Tensor]:
    """Codes `[rows, T, stages]` for `x`, `[rows, T, dim]`, and the state after the last frame.

    No code depends on more than `lookahead` later frames, which also bounds the memory held.
    `mask` is true for the leading frames of each row; the padding after them decides nothing.
    """
    last_state, state, cost = state, state[:, None], x.new_zeros((len(x), 1))
    undecided: list[Extensions] = []
    decided: list[Tensor] = []
    joined: list[Tensor] = []
    for time in range(x.shape[1]):
        if len(decided) >= _MAX_PIECES:
            joined.append(torch.cat(decided, 1))
            decided.clear()
        paths, state = step(x[:, time, None], state, cost)
        if mask is not None:
            last_state = torch.where(mask[:, time, None], state[:, 0], last_state)
        if paths.cost.shape[1] == 1:
            decided.append(paths.codes)
            continue
        undecided.append(paths)
        # Costs are kept relative to the best, or a long sum would swamp each frame's error.
        cost = paths.cost - paths.cost[:, :1]
        if len(undecided) > lookahead:
            count = (len(undecided) + 1) // 2
            codes, agrees = _decide(undecided, count)
            decided.append(codes)
            del undecided[:count]
            cost = cost.masked_fill(~agrees, torch.inf)
        if mask is not None and time + 1 < x.shape[1]:
            cost[:, 1:].masked_fill_(~mask[:, time + 1, None], torch.inf)
    if undecided:
        decided.append(_decide(undecided, len(undecided))[0])
    return torch.cat(joined + decided, 1), state[:, 0] if mask is None else last_state


def _decide(history: list[Extensions], count: int) -> tuple[Tensor, Tensor]:
    """The best path's first `count` codes, and which of the latest paths share them."""
    latest = history[-1].parent
    ancestor = torch.arange(latest.shape[1], device=latest.device).expand_as(latest)
    for paths in reversed(history[count:]):
        ancestor = paths.parent.gather(1, ancestor)
    best = ancestor[:, :1]
    agrees = ancestor == best
    codes = []
    for paths in reversed(history[:count]):
        codes.append(follow(paths.codes, best))
        best = paths.parent.gather(1, best)
    return torch.cat(codes[::-1], 1), agrees
