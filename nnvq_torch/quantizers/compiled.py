"""The calls of `calls.py`, each as one operator inside `torch.compile`."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from nnvq_torch._utils.opaque import call_eagerly
from nnvq_torch.quantizers import calls
from nnvq_torch.quantizers.calls import Quantized
from nnvq_torch.quantizers.inputs import as_frames
from nnvq_torch.search.settings import Search

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer


def forward(model: "Quantizer", x: Tensor, mask: Tensor | None) -> Quantized:
    """The loss is a scalar, so the operator can return its whole gradient along with it."""
    x, mask = as_frames(x, mask, model.dim, model.template)
    inputs = _differentiated(model, x) if torch.is_grad_enabled() else []
    like = [x, _codes_like(model, x), x.new_empty(()), *inputs]
    results = call_eagerly(_forward, model._handle, [x, mask], [len(inputs)], like)
    output, codes, loss, *gradients = results
    for tensor, gradient in zip(inputs, gradients, strict=True):
        loss = loss + ((tensor - tensor.detach()) * gradient).sum()  # adds zero, with that gradient
    return Quantized(x - x.detach() + output, codes, loss)


def encode(
    model: "Quantizer", x: Tensor, mask: Tensor | None, state: Tensor | None, search: Search
) -> tuple[Tensor, Tensor]:
    """`calls.encode`."""
    like = [_codes_like(model, x), _state_like(model, x)]
    codes, state = call_eagerly(_encode, model._handle, [x, mask, state], list(search), like)
    return codes, state


def decode(model: "Quantizer", codes: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
    """`calls.decode`."""
    output = codes.new_empty((*codes.shape[:-1], model.dim), dtype=model.output_dtype)
    like = [output, _state_like(model, codes)]
    output, state = call_eagerly(_decode, model._handle, [codes, state], [], like)
    return output, state


def _forward(model: "Quantizer", x: Tensor, mask: Tensor | None, gradients: int) -> list[Tensor]:
    wants_grad = gradients > 0
    x = x.detach().requires_grad_(wants_grad)
    # A host's hooks must not see this graph, which is gone again before the operator returns.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(_unchanged, _unchanged)
    with torch.set_grad_enabled(wants_grad), own_hooks:
        calls.start_if_never_loaded(model)
        result = calls.forward(model, x, mask, in_graph=True)
        if not wants_grad:
            return list(result)
        inputs = _differentiated(model, x)
        return [*result, *torch.autograd.grad(result.loss, inputs, materialize_grads=True)]


def _encode(
    model: "Quantizer", x: Tensor, mask: Tensor | None, state: Tensor | None, *search: int
) -> list[Tensor]:
    with torch.no_grad():
        return list(calls.encode(model, x, mask, state, Search(*search)))


def _decode(model: "Quantizer", codes: Tensor, state: Tensor | None) -> list[Tensor]:
    return list(calls.decode(model, codes, state))


def _differentiated(model: "Quantizer", x: Tensor) -> list[Tensor]:
    return [x, *(parameter for parameter in model.parameters() if parameter.requires_grad)]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor.detach()


def _codes_like(model: "Quantizer", x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], model.stages), dtype=torch.int64)


def _state_like(model: "Quantizer", frames: Tensor) -> Tensor:
    return model.template.new_empty((*frames.shape[:-2], model.state_size))
