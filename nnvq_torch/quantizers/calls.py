"""The path of a call: check the input, pack its frames, run the model, and unpack the result.

A model's own methods see only checked, normalized `[rows, T, ...]` batches that are not empty.
"""

from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.tracing import exporting
from nnvq_torch.layers.frames import ABSENT, decode_in_blocks, mean_error, with_stages
from nnvq_torch.quantizers.inputs import check_codes, check_finite, check_input, is_finite
from nnvq_torch.search.settings import Search

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer


class Quantized(NamedTuple):
    """What a quantizer's `forward` returns.

    Args:
        quantized: `[..., T, dim]`. Its gradient passes straight through to the input.
        codes: int64 `[..., T, stages]`.
        loss: A scalar to add to the host's loss.
    """

    quantized: Tensor
    codes: Tensor
    loss: Tensor


def forward(model: "Quantizer", x: Tensor, mask: Tensor | None) -> Quantized:
    """`Quantizer.forward`."""
    x, layout = check_input(x, mask, model.dim, model.template)
    if x.numel() == 0:
        # One absent frame keeps the loss attached to the weights, and the ranks in step.
        absent = x.new_zeros(1, dtype=torch.bool)
        loss = forward(model, x.new_zeros((1, model.dim)), absent).loss
        codes = x.new_empty((*x.shape[:-1], model.stages), dtype=torch.int64)
        return Quantized(x.to(model.output_dtype), codes, loss)
    finite = None
    if model.training and not exporting():
        finite = is_finite(x.detach())
    else:
        check_finite("x", x)
    with full_precision(x.device):
        output, codes, loss = _forward_frames(model, layout.pack(x), layout.mask, finite)
    if finite is not None:
        loss = loss / finite  # so that no gradient is finite either, and the step is skipped
    straight_through = (x - x.detach()).add_(layout.unpack(output, 0))
    return Quantized(straight_through.to(model.output_dtype), layout.unpack(codes, ABSENT), loss)


def encode(
    model: "Quantizer", x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
) -> tuple[Tensor, Tensor]:
    """The codes of `x`, and the state after them."""
    template = model.template
    x, layout = check_input(x, mask, model.dim, template)
    check_finite("x", x)
    state = layout.pack_state(state, model.state_size, template)
    if x.numel() == 0:
        codes = x.new_empty((layout.rows, layout.frames, model.stages), dtype=torch.int64)
    else:
        with full_precision(x.device):
            z = _normalize(model, layout.pack(x))
            codes, state = model._search(z, layout.mask, state, search)
    return layout.unpack(with_stages(codes, model.stages), ABSENT), layout.unpack_state(state)


def decode(model: "Quantizer", codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The vectors of `codes`, and the state after them."""
    model.check_trained()
    template = model.template
    codes, layout = check_codes(codes, model.codebook_size, model.stages, template)
    state = layout.pack_state(state, model.state_size, template)
    if codes.numel() == 0:
        output = state.new_empty((layout.rows, layout.frames, model.dim))
    else:
        with torch.no_grad(), full_precision(template.device):
            codes = layout.pack(codes)
            output, state, _ = decode_in_blocks(model._decode, codes, layout.mask, state, model.dim)
            output = _denormalize(model, output)
    output = layout.unpack(output, 0).contiguous()
    return output.to(model.output_dtype), layout.unpack_state(state)


def _forward_frames(
    model: "Quantizer", x: Tensor, mask: Tensor | None, finite: Tensor | None
) -> Quantized:
    """In training mode, `finite` says whether `x` is. The output has no gradient."""
    frames, updater, call = x.detach(), model.updater, None
    if updater is not None and finite is not None and not model.frozen:
        call = updater.begin(model, frames, mask, finite)
    z = _normalize(model, frames)
    search = model.search_settings(stages=None if call is None else call.stages)
    codes, decoded = model._quantize(z, mask, z.new_zeros((len(z), model.state_size)), search)
    if updater is not None and call is not None:
        updater.finish(call, z, codes, decoded)
    output = _denormalize(model, decoded.output.detach())
    loss = model._loss(z, mask, codes, decoded)
    loss = loss.add(mean_error(x, output, mask), alpha=model.commitment)
    loss = loss.add(mean_error(x, model._prediction(x), mask), alpha=model.rate_penalty)
    return Quantized(output, codes, loss)


def _normalize(model: "Quantizer", x: Tensor) -> Tensor:
    normalizer = model.units
    return x if normalizer is None else normalizer.normalize(x)


def _denormalize(model: "Quantizer", output: Tensor) -> Tensor:
    normalizer = model.units
    return output if normalizer is None else normalizer.denormalize(output)
