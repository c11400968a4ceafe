"""Full float32 precision, whatever the host has chosen for its own layers."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from nnvq_torch._utils.tracing import compiling, exporting

HALF_DTYPES = (torch.float16, torch.bfloat16)
_PRODUCTS = frozenset(
    "matmul __matmul__ __rmatmul__ mm bmm addmm addmm_ baddbmm linear einsum conv1d".split()
)


def full_precision(device: torch.device, *, convolves: bool = False) -> AbstractContextManager[Any]:
    """A block in which neither autocast nor TF32 rounds anything on `device`."""
    autocast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    rounds = not (compiling() or exporting()) and _rounds_products(device, convolves)
    if not rounds:
        return torch.autocast(device.type, enabled=False) if autocast else nullcontext()
    stack = ExitStack()
    stack.enter_context(torch.autocast(device.type, enabled=False))
    stack.enter_context(_WideProducts())
    return stack


def keeping_float32(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A module's conversion, but with float32 in place of half precision.

    Rounded weights would decode stored codes wrongly. Only an empty tensor takes the new dtype,
    which is how a module remembers it for its output.
    """

    def at_least_float32(tensor: Tensor) -> Tensor:
        converted = convert(tensor)
        if tensor.numel() and converted.dtype in HALF_DTYPES:
            return tensor.to(converted.device, torch.float32)
        return converted

    return at_least_float32


def upcast_stored(_: object, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """A hook before `load_state_dict`, whose `assign=True` would keep a half-precision dtype."""
    for name, tensor in state.items():
        if name.startswith(prefix) and getattr(tensor, "dtype", None) in HALF_DTYPES:
            state[name] = tensor.float()


def _rounds_products(device: torch.device, convolves: bool) -> bool:
    backends: Any = torch.backends
    if device.type == "cuda":
        operators = backends.cuda.matmul, backends.cudnn.conv
    else:
        operators = backends.mkldnn.matmul, backends.mkldnn.conv
    return any(op.fp32_precision in ("tf32", "bf16") for op in operators[: 2 if convolves else 1])


class _WideProducts(TorchFunctionMode):
    """Runs float32 products in float64.

    The switch for TF32 is one for the whole process, so turning it off would reach the host's other
    threads. A mode holds in this thread alone.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _PRODUCTS or not any(map(_is_float32, args)):
            return func(*args, **kwargs)
        result = func(*(arg.double() if _is_float32(arg) else arg for arg in args), **kwargs)
        return args[0].copy_(result) if name == "addmm_" else result.float()


def _is_float32(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.float32
