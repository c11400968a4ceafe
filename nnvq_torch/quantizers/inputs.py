"""Checks and reshaping between what callers pass and the `[rows, T, ...]` that models see."""

import math
from typing import Any

import torch
from torch import Tensor

from nnvq_torch._utils.host import may_hold
from nnvq_torch._utils.tracing import compiling, exporting
from nnvq_torch.data.sequences import MAX_MAGNITUDE
from nnvq_torch.errors import InputError
from nnvq_torch.kernels.nearest import search_dtype
from nnvq_torch.layers.frames import ABSENT, with_stages


class Layout:
    """Flattens leading dimensions, and moves each row's present frames to its front.

    So a model sees unbroken sequences followed by padding, wherever the mask had its gaps.
    """

    def __init__(self, shape: torch.Size, mask: Tensor | None) -> None:
        self.leading, self.frames = shape[:-1], shape[-1]
        self.rows = math.prod(self.leading)
        self.mask: Tensor | None = None  # [rows, T] after packing; None if all are present
        if mask is not None and (exporting() or may_hold(~mask)):
            mask = mask.reshape(self.rows, self.frames)
            present = mask.long().cumsum(1)
            time = torch.arange(self.frames, device=mask.device)
            self._places = torch.where(mask, present - 1, present[:, -1:] + time - present)
            self.mask = time < present[:, -1:]

    def pack(self, values: Tensor) -> Tensor:
        """`[..., T, width]` to `[rows, T, width]`."""
        values = _shaped(values, self.rows, self.frames)
        if self.mask is None:
            return values
        return values.scatter(1, self._places[..., None].expand_as(values), values)

    def unpack(self, values: Tensor, fill: int) -> Tensor:
        """`[rows, T, width]` to `[..., T, width]`, with `fill` in the absent frames."""
        if self.mask is not None:
            values = values.masked_fill(~self.mask[..., None], fill)
            values = values.gather(1, self._places[..., None].expand_as(values))
        return _shaped(values, *self.leading, self.frames)

    def pack_state(self, state: Tensor | None, size: int, template: Tensor) -> Tensor:
        """A stream's `[..., size]` state as `[rows, size]`; zeros start a stream."""
        if state is None:
            return template.new_zeros((self.rows, size))
        state = as_state(state, self.leading, size, template)
        check_finite("state", state)
        return _shaped(state, self.rows)

    def unpack_state(self, state: Tensor) -> Tensor:
        """`[rows, size]` to `[..., size]`."""
        return _shaped(state, *self.leading)


def check_input(x: Any, mask: Any, dim: int, template: Tensor) -> tuple[Tensor, Layout]:
    """`as_frames`, with the mask turned into a layout."""
    x, mask = as_frames(x, mask, dim, template)
    return x, Layout(x.shape[:-1], mask)


def as_frames(x: Any, mask: Any, dim: int, template: Tensor) -> tuple[Tensor, Tensor | None]:
    """`x` as `[..., T, dim]` in the dtype of `template`, with zeros under the boolean mask."""
    x = _as_tensor("x", x, template)
    if x.ndim < 2 or x.shape[-1] != dim:
        raise InputError(f"x must be [..., T, {dim}], got shape {tuple(x.shape)}")
    x = _converted(x, template)
    if mask is not None:
        mask = _as_tensor("mask", mask, template)
        if mask.shape != x.shape[:-1]:
            raise InputError(f"mask must have shape {tuple(x.shape[:-1])}, got {tuple(mask.shape)}")
        is_traced = compiling() or exporting()
        if mask.dtype != torch.bool and not is_traced and (mask != mask.bool()).any():
            raise InputError(f"mask must hold only 0 and 1, got {mask[mask != mask.bool()][0]}")
        mask = mask.bool()
        x = x.masked_fill(~mask[..., None], 0)
    return x, mask


def as_state(state: Any, leading: tuple[int, ...], size: int, template: Tensor) -> Any:
    """`state` as `[*leading, size]` in the dtype of `template`; None stays None."""
    if state is None:
        return None
    state = _as_tensor("state", state, template)
    if state.shape != (*leading, size):
        raise InputError(f"state must have shape {(*leading, size)}, got {tuple(state.shape)}")
    return _converted(state, template)


def as_codes(codes: Any, stages: int, template: Tensor) -> Tensor:
    """`codes` as int64 `[..., T, n]`, where n is at most `stages`."""
    codes = _as_tensor("codes", codes, template)
    if codes.is_floating_point() or codes.dtype == torch.bool:
        raise InputError(f"codes must be integers, got {codes.dtype}")
    if codes.ndim < 2 or not 1 <= codes.shape[-1] <= stages:
        raise InputError(f"codes must be [..., T, {stages}], got shape {tuple(codes.shape)}")
    return codes.long()


def check_codes(codes: Any, size: int, stages: int, template: Tensor) -> tuple[Tensor, Layout]:
    """`as_codes`, each within the codebook; stages that were cut off become absent."""
    codes = as_codes(codes, stages, template)
    low = ABSENT
    if not exporting() and codes.numel():
        low, high = map(int, codes.aminmax())
        if low < ABSENT or high >= size:
            bad = low if low < ABSENT else high
            raise InputError(f"codes must be from {ABSENT} (absent) to {size - 1}, got {bad}")
    mask = codes[..., 0] != ABSENT if low == ABSENT else None
    return with_stages(codes, stages), Layout(codes.shape[:-1], mask)


def as_codebooks(name: str, codebooks: Any, *, staged: bool) -> Tensor:
    """A copy of codewords that a user gave, as `[stages, size, dim]` in float32 or float64."""
    try:
        if isinstance(codebooks, list | tuple):
            codebooks = torch.stack([torch.as_tensor(part) for part in codebooks])
        words = torch.as_tensor(codebooks).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor or an array: {error}") from None
    is_stack = words.ndim == 3 and (staged or len(words) == 1)
    if not (words.ndim == 2 or is_stack) or words.numel() == 0:
        wanted = "[size, dim] or [stages, size, dim]" if staged else "[size, dim]"
        raise InputError(f"{name} must be {wanted}, got shape {tuple(words.shape)}")
    if words.is_complex():
        raise InputError(f"{name} must be real, got {words.dtype}")
    words = words.to(search_dtype(words.dtype), memory_format=torch.contiguous_format, copy=True)
    check_finite(name, words)
    return words if is_stack else words[None]


def _shaped(values: Tensor, *leading: int) -> Tensor:
    """Here and in `_converted`, a call that changes nothing would slow a one-frame chunk."""
    if len(leading) == values.ndim - 1 and values.shape[:-1] == leading:
        return values
    return values.reshape(*leading, values.shape[-1])


def _converted(values: Tensor, template: Tensor) -> Tensor:
    return values if values.dtype is template.dtype else values.to(template.dtype)


def _as_tensor(name: str, value: Any, template: Tensor) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, device=template.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{name} must be a tensor or an array: {error}") from None
    if value.device != template.device:
        raise InputError(f"{name} is on {value.device} but the model is on {template.device}")
    if value.is_complex():
        raise InputError(f"{name} must be real, got {value.dtype}")
    return value


def is_finite(values: Tensor) -> Tensor:
    """Whether `check_finite` would pass, as a flag that stays on the device."""
    # One pass is quicker on a GPU, and two that use whole registers on a CPU.
    peak = values.abs().amax() if values.is_cpu else torch.linalg.vector_norm(values, torch.inf)
    return peak <= MAX_MAGNITUDE


def check_finite(name: str, values: Tensor) -> None:
    """Refuse NaN, and values too large for float32's sums."""
    if exporting() or values.numel() == 0:
        return
    values = values.detach() if values.requires_grad else values
    low, high = map(Tensor.item, values.aminmax())
    if not -MAX_MAGNITUDE <= low <= high <= MAX_MAGNITUDE:
        index = (~(values.abs() <= MAX_MAGNITUDE)).nonzero()[0].tolist()
        value = float(values[tuple(index)])
        raise InputError(
            f"{name} holds {'NaN' if math.isnan(value) else value} at index {index}; "
            f"values must be finite and within ±{MAX_MAGNITUDE:g}"
        )
