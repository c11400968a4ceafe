"""The beam search through any recurrent decoder, in torch."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

_FRAMES_AT_ONCE = 32
_MAX_PIECES = 1024  # a tensor for each frame of a long stream would outweigh the stream


State = Sequence[Tensor]  # its parts, each `[rows * paths, size]`


class Extensions(NamedTuple):
    """The paths that survive one frame, cheapest first."""

    cost: Tensor  # [rows, kept]
    parent: Tensor  # [rows, kept], the path that each one continues
    codes: Tensor  # [rows, kept, stages]


class Step(Protocol):
    """One frame of a decoder, tried with every code on every path."""

    def __call__(self, x: Tensor, state: State, cost: Tensor) -> tuple[Extensions, State]:
        """The best extensions, cheapest first, and their states.

        `x` is `[rows, 1, dim]`, and `cost` is `[rows, paths]`.
        """


def beam_search(
    step: Step,
    x: Tensor,
    mask: Tensor | None,
    state: State,
    lookahead: int,
    rows_at_once: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes `[rows, T, stages]` for `x`, `[rows, T, dim]`, and the state after the last frame.

    No code depends on more than `lookahead` later frames, which also bounds the memory held.
    `mask` is true for the leading frames of each row; the padding after them decides nothing.
    """
    if rows_at_once is not None and len(x) > rows_at_once:
        found = []
        for first in range(0, len(x), rows_at_once):
            rows = slice(first, first + rows_at_once)
            present, parts = None if mask is None else mask[rows], [part[rows] for part in state]
            found.append(beam_search(step, x[rows], present, parts, lookahead))
        return torch.cat([codes for codes, _ in found]), torch.cat([last for _, last in found])
    cost, last_state = x.new_zeros((x.shape[0], 1)), x if mask is None else _best(state, len(x))
    undecided: list[Extensions] = []
    decided: list[Tensor] = []
    joined: list[Tensor] = []
    for time, frame in enumerate(_frames(x)):
        if len(decided) >= _MAX_PIECES:
            joined.append(torch.cat(decided, 1))
            decided.clear()
        paths, state = step(frame, state, cost)
        if mask is not None:
            last_state = torch.where(mask[:, time, None], _best(state, len(x)), last_state)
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
    return torch.cat(joined + decided, 1), _best(state, x.shape[0]) if mask is None else last_state


def cheapest(totals: Tensor, width: int) -> Extensions:
    """The `width` smallest of `totals`, `[rows, paths, codebook_size]`, in each row."""
    _, paths, size = totals.shape
    if width == 1:
        cost, position = totals.flatten(1).min(1, keepdim=True)
    else:
        cost, position = totals.flatten(1).topk(min(width, paths * size), largest=False)
    return Extensions(cost, position // size, (position % size)[..., None])


def follow(values: Tensor, parent: Tensor) -> Tensor:
    """`values[row, parent[row, i]]`: `[rows, paths, ...]` to `[rows, kept, ...]`."""
    picked = values.flatten(0, 1).index_select(0, flat_parents(parent, values.shape[1]))
    return picked.unflatten(0, parent.shape)


def flat_parents(parent: Tensor, paths: int) -> Tensor:
    """`[rows, kept]` parents as indices into `[rows * paths]`."""
    return parent.add(
        torch.arange(parent.shape[0], device=parent.device)[:, None], alpha=paths
    ).flatten()


def _best(state: State, rows: int) -> Tensor:
    """The state of each row's cheapest path, `[rows, state_size]`."""
    return torch.cat(
        [part if part.shape[0] == rows else part[:: len(part) // rows] for part in state], 1
    )


def _frames(x: Tensor) -> Iterator[Tensor]:
    """Each `[rows, 1, dim]` frame, laid out a few at a time so that its rows lie together."""
    if x.shape[1] == 1:
        yield x
        return
    for span in x.split(_FRAMES_AT_ONCE, 1):
        yield from span.transpose(0, 1).contiguous().unsqueeze(2).unbind()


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
