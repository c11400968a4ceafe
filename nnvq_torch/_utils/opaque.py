"""Running eager code as one operator of a `torch.compile` graph.

A training call follows a schedule in Python, and changes weights in place. A graph can hold neither
of those, but it can hold an operator that does both, and returns all that the graph needs of it.
"""

import importlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

_modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_numbers = itertools.count()


class Handle:
    """Names a module by a tensor, so that one graph serves every module of its kind."""

    def __init__(self, module: nn.Module) -> None:
        number = next(_numbers)
        _modules[number] = module
        self.number = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, (
            _modules[int(self.number)],
        )  # a copy of the module gets a number of its own


def call_eagerly(
    function: Callable[..., list[Tensor]],
    handle: Handle,
    tensors: list[Tensor | None],
    numbers: list[int],
    results_like: list[Tensor],
) -> list[Tensor]:
    """`function(module, *tensors, *numbers)`, with no gradient. It must be a module's global."""
    name = f"{function.__module__}:{function.__name__}"
    detached = [None if tensor is None else tensor.detach() for tensor in tensors]
    templates = [template.detach() for template in results_like]
    return torch.ops.nnvq.call_eagerly(name, handle.number, detached, numbers, templates)


def _run(
    name: str, number: Tensor, tensors: list[Any], numbers: list[int], like: list[Tensor]
) -> list[Tensor]:
    module_name, function_name = name.split(":")
    function = getattr(importlib.import_module(module_name), function_name)
    keys, set_excluded = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    # An operator runs with autograd switched off in the dispatcher, but the function may need it.
    with set_excluded(keys.AutogradFunctionality, False), set_excluded(keys.ADInplaceOrView, False):
        results = function(_modules[int(number)], *tensors, *numbers)
    # Copies: the graph may reuse the memory of what an operator returns.
    return [out.copy_(result.detach()) for out, result in zip(_empty(like), results, strict=True)]


def _empty(like: list[Tensor]) -> list[Tensor]:
    return [template.new_empty(template.shape) for template in like]


_library = torch.library.Library("nnvq", "FRAGMENT")
_library.define(
    "call_eagerly(str name, Tensor number, Tensor?[] tensors, int[] numbers, Tensor[] like)"
    " -> Tensor[]",
    tags=(torch.Tag.cudagraph_unsafe,),
)
_library.impl("call_eagerly", _run, "CompositeExplicitAutograd")
torch.library.register_fake("nnvq::call_eagerly", lambda *args: _empty(args[-1]), lib=_library)
