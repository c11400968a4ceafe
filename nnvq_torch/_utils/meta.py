"""Buffers for a module that is built on the meta device, and filled in later by some loader.

Loaders such as `from_pretrained` set each tensor directly, so a module's own hooks never run.
"""

from typing import Any

import torch
from torch import Tensor

NOT_LOADED = -1


class LoadMarker(Tensor):
    """A count that becomes `NOT_LOADED` where a loader leaves it uninitialized."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        if func is torch.empty_like:
            return result.fill_(NOT_LOADED)
        return result.as_subclass(cls) if func is Tensor.to and result.is_meta else result


class _AnySize:
    def __init__(self, size: torch.Size) -> None:
        self.size = size

    def __eq__(self, other: object) -> bool:
        return True

    def __getitem__(self, index: Any) -> Any:
        return self.size[index]

    def __len__(self) -> int:
        return len(self.size)


class SizedByLoader(Tensor):
    """A buffer whose size only the stored tensor knows, so that it passes for any size."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            plain = [arg.as_subclass(Tensor) if isinstance(arg, cls) else arg for arg in args]
            return func(*plain, **(kwargs or {}))

    @property
    def shape(self) -> Any:  # type: ignore[override]
        return _AnySize(self.size())


def if_meta(kind: type[Tensor], buffer: Tensor) -> Tensor:
    """`buffer`, as a `kind` if it is on the meta device."""
    return buffer.as_subclass(kind) if buffer.is_meta else buffer
