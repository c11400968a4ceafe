"""Padded batches `[rows, T, ...]`, whose mask is true for the leading frames of each row."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch._utils.tracing import exporting
from nnvq_torch.kernels.forms import block_elements

ABSENT = -1  # the code of a masked frame, or of a stage that is not used


class Decoded(NamedTuple):
    """A decoder's pass over `[rows, T, stages]` codes, in normalized units.

    Args:
        output: `[rows, T, dim]`.
        state: `[rows, state_size]`, after each row's last present frame.
        gain: `[rows, T, dim]`, the factor by which a codeword enters the output, if it is not 1.
    """

    output: Tensor
    state: Tensor
    gain: Tensor | None = None


def decode_in_blocks(
    decode: Callable[[Tensor, Tensor | None, Tensor], Decoded],
    codes: Tensor,
    mask: Tensor | None,
    state: Tensor,
    dim: int,
) -> Decoded:
    """`decode`, on few enough frames at a time that all their states fit in memory."""
    most_frames = 1 + 8 * block_elements(codes.device) // max(state.shape[1], dim)
    if exporting() or state.shape[1] == 0 or codes.shape[:2].numel() <= most_frames:
        return decode(codes, mask, state)
    parts = []
    if len(codes) > most_frames:
        for rows in slice(len(codes) // 2), slice(len(codes) // 2, None):
            present = None if mask is None else mask[rows]
            parts.append(decode_in_blocks(decode, codes[rows], present, state[rows], dim))
        return _join(parts, 0, torch.cat([part.state for part in parts]))
    length = most_frames // len(codes)
    for first in range(0, codes.shape[1], length):
        span = slice(first, first + length)
        parts.append(decode(codes[:, span], None if mask is None else mask[:, span], state))
        state = parts[-1].state
    return _join(parts, 1, state)


def _join(parts: list[Decoded], axis: int, state: Tensor) -> Decoded:
    # Only training reads the gains.
    gains = [part.gain for part in parts if part.gain is not None and torch.is_grad_enabled()]
    output = torch.cat([part.output for part in parts], axis)
    return Decoded(output, state, torch.cat(gains, axis) if gains else None)


def last_present(values: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's value, of `[rows, T, ...]`, at its last present frame, or else at its first."""
    if mask is None:
        return values[:, -1]
    rows = torch.arange(values.shape[0], device=values.device)
    return values[rows, (mask.long().sum(1) - 1).clamp(min=0)]


def next_state(reached: Tensor, state: Tensor, mask: Tensor | None) -> Tensor:
    """`reached`, `[rows, state_size]`, but `state` still in the rows that have no frame."""
    return reached if mask is None else reached.where(mask[:, :1], state)


def with_stages(codes: Tensor, stages: int) -> Tensor:
    """Widen `[..., n]` codes to `[..., stages]` with absent codes."""
    missing = stages - codes.shape[-1]
    return nn.functional.pad(codes, (0, missing), value=ABSENT) if missing else codes


def mean_error(first: Tensor, second: Tensor, mask: Tensor | None) -> Tensor:
    """The mean squared difference of the `[rows, T, dim]` frames that are present."""
    if mask is None:
        return nn.functional.mse_loss(first, second)
    return masked_mean((first - second).square().mean(-1), mask)


def masked_mean(values: Tensor, mask: Tensor | None) -> Tensor:
    """The mean of `values` where `mask` is true; zero if it never is."""
    if mask is None:
        return values.mean()
    return torch.where(mask, values, 0).sum() / mask.sum().clamp(min=1)
