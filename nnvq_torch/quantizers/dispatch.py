"""Where a call goes: to a composite's quantizers, into a compiled graph, or to `calls.py`.

A model that was trained on a table first has each column's offset and scale taken out here.
"""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from nnvq_torch._utils.precision import HALF_DTYPES
from nnvq_torch._utils.tracing import compiling
from nnvq_torch.layers.frames import ABSENT
from nnvq_torch.quantizers import calls, compiled
from nnvq_torch.quantizers.calls import DecoderStates, Quantized
from nnvq_torch.quantizers.inputs import as_codes, as_frames, as_state, check_finite
from nnvq_torch.search.settings import Search

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer


def forward(model: "Quantizer", x: Any, mask: Any) -> Quantized:
    """`Quantizer.forward`."""
    calls.start_if_never_loaded(model)
    if model.framing.scales is not None:
        scaled = forward(model.without_scales(), *_scaled(model, x, mask))
        result = scaled._replace(quantized=_unscaled(model, scaled.quantized, scaled.codes))
    elif model.inner is None:
        result = (compiled if compiling() else calls).forward(model, x, mask)
    else:
        x, mask = as_frames(x, mask, model.dim, model.template)
        if not (model.training or compiling()):
            check_finite("x", x)
        result = model.inner(x, mask)
    # FSDP's mixed precision casts the parameters, and expects output to match them.
    weight = next(model.parameters(), None)
    dtype = model.output_dtype
    if weight is not None and weight.dtype in HALF_DTYPES and not model._is_inner:
        dtype = weight.dtype
    return Quantized(result.quantized.to(dtype), result.codes, result.loss)


def encode(
    model: "Quantizer", x: Any, mask: Any, state: Any, search: Search
) -> tuple[Tensor, Tensor]:
    """The codes of `x`, and the state after them."""
    calls.start_if_never_loaded(model)
    if model.framing.scales is not None:
        x, mask = _scaled(model, x, mask)
    if model.inner is None:
        return (compiled if compiling() else calls).encode(model, x, mask, state, search)
    x, mask = as_frames(x, mask, model.dim, model.template)
    if not compiling():
        check_finite("x", x)
    state = as_state(state, x.shape[:-2], model.state_size, model.template)
    return model.inner.encode(x, mask, state, search)


def decode(model: "Quantizer", codes: Any, state: Any) -> tuple[Tensor, Tensor]:
    """The vectors of `codes`, and the state after them."""
    calls.start_if_never_loaded(model)
    if model.framing.scales is not None:
        output, state = decode(model.without_scales(), codes, state)
        return _unscaled(model, output, codes), state
    if model.inner is None:
        return (compiled if compiling() else calls).decode(model, codes, state)
    codes = as_codes(codes, model.codes_per_frame, model.template)
    state = as_state(state, codes.shape[:-2], model.state_size, model.template)
    output, state = model.inner.decode(codes, state)
    return output.to(model.output_dtype), state


def decoder_states(model: "Quantizer", codes: Any) -> DecoderStates:
    """`Quantizer.decoder_states`."""
    if model.framing.scales is not None:
        states, predictions = decoder_states(model.without_scales(), codes)
        return DecoderStates(states, _unscaled(model, predictions, codes))
    if model.inner is None:
        return calls.decoder_states(model, codes)
    codes = as_codes(codes, model.codes_per_frame, model.template)
    return DecoderStates(*model.inner.decoder_states(codes))


def _scaled(model: "Quantizer", x: Any, mask: Any) -> tuple[Tensor, Tensor | None]:
    x, mask = as_frames(x, mask, model.dim, model.template)
    return model.framing.to_model_units(x), mask


def _unscaled(model: "Quantizer", output: Tensor, codes: Any) -> Tensor:
    is_absent = as_codes(codes, model.codes_per_frame, model.template)[..., :1] == ABSENT
    return model.framing.to_file_units(output).masked_fill(is_absent, 0)
