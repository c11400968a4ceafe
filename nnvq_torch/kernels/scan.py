"""Linear recurrences over time. The torch forms halve the sequence, so T steps take log T calls."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnvq_torch.kernels.forms import primitive


def memories(gates: Tensor, start: Tensor) -> Tensor:
    """`gated_scan`, with a gradient."""
    if torch.is_grad_enabled() and (gates.requires_grad or start.requires_grad):
        return _GatedScan.apply(gates, start)
    return gated_scan(gates, start)


def advance(gates: Tensor, memory: Tensor) -> Tensor:
    """One step: `decay * memory + drive`, for `gates` `[..., 2, size]`."""
    decay, drive = gates.unbind(-2)
    return torch.addcmul(drive, decay, memory)


@primitive(lambda gates, start: gates.new_empty(gates[:, :, 0].shape))
def gated_scan(gates: Tensor, start: Tensor) -> Tensor:
    """The memory before each frame, `[rows, T, size]`, where h[t+1] = decay[t] h[t] + drive[t].

    `gates`, `[rows, T, 2, size]`, holds `decay` and `drive`; `start`, `[rows, size]`, is h[0].
    """
    if gates.shape[1] == 1:
        return start[:, None].clone()
    first, second = _pairs(gates)
    both = torch.stack([second[:, :, 0] * first[:, :, 0], advance(second, first[:, :, 1])], 2)
    even = gated_scan(both, start)
    return _interleave(even, advance(first, even), gates.shape[1])


@primitive(
    lambda gates, states, _: (gates.new_empty(gates.shape), gates.new_empty(states[:, 0].shape))
)
def gated_scan_gradient(
    gates: Tensor, states: Tensor, grad_states: Tensor
) -> tuple[Tensor, Tensor]:
    """The gradients of `gates` and `start`: the same recurrence, run backward in time."""
    backward = torch.stack([gates[:, :, 0], grad_states], 2).flip(1)
    grad_drive = gated_scan(backward, torch.zeros_like(states[:, 0])).flip(1)
    grad_start = advance(backward[:, -1], grad_drive[:, 0])
    return torch.stack([grad_drive * states, grad_drive], 2), grad_start


@primitive(lambda drive, matrix, start: drive.new_empty(drive.shape))
def matrix_scan(drive: Tensor, matrix: Tensor, start: Tensor) -> Tensor:
    """All `y[t] = y[t-1] @ matrix + drive[t]`, `[rows, T, size]`, from `y[-1] = start`."""
    return matrix_scan_by_halving(drive, matrix, start)


def matrix_scan_by_halving(drive: Tensor, matrix: Tensor, start: Tensor) -> Tensor:
    """The torch form of `matrix_scan`, which suits one very long sequence on any device."""
    if drive.shape[1] == 1:
        return drive + (start @ matrix)[:, None]
    first, second = _pairs(drive)
    # High powers of a stable matrix reach subnormal numbers, which a CPU multiplies slowly.
    square = torch.nn.functional.hardshrink(matrix @ matrix, 1e-18)
    odd = matrix_scan_by_halving(second + first @ matrix, square, start)
    before = torch.cat([start[:, None], odd[:, :-1]], 1)
    return _interleave(first + before @ matrix, odd, drive.shape[1])


class _GatedScan(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gates: Tensor, start: Tensor) -> Tensor:
        states = gated_scan(gates, start)
        context.save_for_backward(gates, states)
        return states

    @staticmethod
    @once_differentiable
    def backward(context: Any, grad_states: Tensor) -> tuple[Tensor, Tensor]:
        gates, states = context.saved_tensors
        return gated_scan_gradient(gates, states, grad_states)


def _pairs(values: Tensor) -> tuple[Tensor, ...]:
    """The even frames and the odd ones; a last frame with no partner is its own."""
    if values.shape[1] % 2:
        values = torch.cat([values, values[:, -1:]], 1)
    return values.unflatten(1, (-1, 2)).unbind(2)


def _interleave(even: Tensor, odd: Tensor, length: int) -> Tensor:
    return torch.stack([even, odd], 2).flatten(1, 2)[:, :length].contiguous()
