"""The path of a call: check the input, pack its frames, run the model, and unpack the result.

A model's own methods see only checked, normalized `[rows, T, ...]` batches that are not empty.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.meta import NOT_LOADED
from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.sharding import parameter_copies
from nnvq_torch._utils.tracing import compiling, exporting
from nnvq_torch.errors import InputError
from nnvq_torch.layers.frames import ABSENT, Decoded, decode_in_blocks, mean_error, with_stages
from nnvq_torch.quantizers.inputs import check_codes, check_finite, check_input, is_finite
from nnvq_torch.search.settings import Search
from nnvq_torch.training.recompute import in_backward, in_checkpoint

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


class DecoderStates(NamedTuple):
    """What a decoder knows after each frame. Both are zero where a frame is absent.

    Args:
        state: `[..., T, state_size]`, as `decode_chunk` would return it after that frame.
        prediction: `[..., T, dim]`, of the frame that follows: what it decodes to if its codewords
            are zero.
    """

    state: Tensor
    prediction: Tensor


def forward(
    model: "Quantizer", x: Tensor, mask: Tensor | None, in_graph: bool = False
) -> Quantized:
    """`Quantizer.forward`. `in_graph` says that a compiled graph makes this call."""
    x, layout = check_input(x, mask, model.dim, model.template)
    if x.numel() == 0:
        # One absent frame keeps the loss attached to the weights, and the ranks in step.
        absent = x.new_zeros(1, dtype=torch.bool)
        loss = forward(model, x.new_zeros((1, model.dim)), absent, in_graph).loss
        codes = x.new_empty((*x.shape[:-1], model.stages), dtype=torch.int64)
        return Quantized(x, codes, loss)
    finite = None
    if model.training and not exporting():
        finite = is_finite(x.detach())
    else:
        check_finite("x", x)
    with full_precision(x.device), _own_parameters(model):
        output, codes, loss = _adapt_and_code(model, layout.pack(x), layout.mask, finite, in_graph)
    if finite is not None:
        loss = loss / finite  # so that no gradient is finite either, and the step is skipped
    straight_through = (x - x.detach()).add_(layout.unpack(output, 0))
    return Quantized(straight_through, layout.unpack(codes, ABSENT), loss)


def encode(
    model: "Quantizer", x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
) -> tuple[Tensor, Tensor]:
    """The codes of `x`, and the state after them."""
    model.check_trained()
    template = model.template
    x, layout = check_input(x, mask, model.dim, template)
    check_finite("x", x)
    state = layout.pack_state(state, model.state_size, template)
    if x.numel() == 0:
        codes = x.new_empty((layout.rows, layout.frames, model.stages), dtype=torch.int64)
    else:
        with full_precision(x.device), _own_parameters(model):
            z = _normalize(model, layout.pack(x))
            codes, state = model._search(z, layout.mask, state, search)
    return layout.unpack(with_stages(codes, model.stages), ABSENT), layout.unpack_state(state)


def decode(model: "Quantizer", codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """The vectors of `codes`, and the state after them."""
    if not model.codebook_size:  # a tree before `fit`, for which every code would seem out of range
        model.check_trained()
    template = model.template
    codes, layout = check_codes(codes, model.codebook_size, model.stages, template)
    state = layout.pack_state(state, model.state_size, template)
    if codes.numel() == 0:
        output = state.new_empty((layout.rows, layout.frames, model.dim))
    else:
        with torch.no_grad(), full_precision(template.device), _own_parameters(model):
            codes = layout.pack(codes)
            output, state, _ = decode_in_blocks(model._decode, codes, layout.mask, state, model.dim)
            output = _denormalize(model, output)
    output = layout.unpack(output, 0).contiguous()
    return output.to(model.output_dtype), layout.unpack_state(state)


def decoder_states(model: "Quantizer", codes: Tensor) -> DecoderStates:
    """`Quantizer.decoder_states`."""
    model.check_trained()
    template = model.template
    codes, layout = check_codes(codes, model.codebook_size, model.stages, template)
    if codes.numel() == 0:
        sizes = model.state_size, model.dim
        return DecoderStates(*(template.new_empty((*codes.shape[:-1], size)) for size in sizes))
    with torch.no_grad(), full_precision(template.device), _own_parameters(model):
        states, predictions = model._decoder_states(layout.pack(codes))
    return DecoderStates(layout.unpack(states, 0), layout.unpack(predictions, 0))


def start_if_never_loaded(model: "Quantizer") -> None:
    """A model that was built on the meta device, and left out of a checkpoint, holds garbage."""
    if not model._was_built_on_meta or compiling() or model.template.is_meta:
        return
    model._was_built_on_meta = False
    counts = [count for name, count in model.named_buffers() if name.endswith("batches_seen")]
    if any(count == NOT_LOADED for count in counts):
        with torch.inference_mode(False):
            model.reset_parameters()


def _adapt_and_code(
    model: "Quantizer", x: Tensor, mask: Tensor | None, finite: Tensor | None, in_graph: bool
) -> Quantized:
    """In training mode, `finite` says whether `x` is, and the updater acts around the search."""
    updater = model.updater
    if updater is None or finite is None:
        return _code(model, x, mask)
    if getattr(model, "_is_replica", False) and not model._was_frozen:
        raise InputError(
            "DataParallel throws away what a quantizer learns in a training call: "
            "use DistributedDataParallel, or freeze() the quantizer"
        )
    if model.frozen:
        return _code(model, x, mask)
    if in_backward():  # activation checkpointing is repeating an earlier call
        with updater.repeating(x.detach()) as stages:
            return _code(model, x, mask, stages)
    will_repeat = not in_graph and in_checkpoint()
    call = updater.begin(model, x.detach(), mask, finite, will_repeat)
    if call is None:
        return _code(model, x, mask)
    return _code(model, x, mask, call.stages, functools.partial(updater.finish, call))


def _code(
    model: "Quantizer",
    x: Tensor,
    mask: Tensor | None,
    stages: int | None = None,
    observe: Callable[[Tensor, Tensor, Decoded], None] | None = None,
) -> Quantized:
    """Search, decode, and add up the loss. The output has no gradient."""
    z = _normalize(model, x.detach())
    start = z.new_zeros((len(z), model.state_size))
    codes, decoded = model._quantize(z, mask, start, model.search_settings(stages=stages))
    if observe is not None:
        observe(z, codes, decoded)
    output = _denormalize(model, decoded.output.detach())
    loss = model._loss(z, mask, codes, decoded)
    loss = loss.add(mean_error(x, output, mask), alpha=model.commitment)
    loss = loss.add(mean_error(x, model._prediction(x), mask), alpha=model.rate_penalty)
    return Quantized(output, codes, loss)


def _own_parameters(model: "Quantizer") -> AbstractContextManager[None]:
    is_sharded = model.updater is not None and model.updater.codebook.is_sharded
    return parameter_copies(model) if is_sharded else nullcontext()


def _normalize(model: "Quantizer", x: Tensor) -> Tensor:
    normalizer = model.units
    return x if normalizer is None else normalizer.normalize(x)


def _denormalize(model: "Quantizer", output: Tensor) -> Tensor:
    normalizer = model.units
    return output if normalizer is None else normalizer.denormalize(output)
