"""Changing parameters in place when FSDP2 has sharded them.

During a forward, FSDP gives each module a gathered copy of its parameters, and drops it afterwards.
A change lasts only if it also reaches this rank's shard.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class Shardable(nn.Module):
    """A module that remembers its parameters' shards, which FSDP sets as attributes."""

    def __init__(self) -> None:
        self._shards: dict[str, Tensor] = {}
        super().__init__()

    def __setattr__(self, name: str, value: Any) -> None:
        if _is_sharded(value):
            self._shards[name] = value
        super().__setattr__(name, value)

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP holds this module's parameters."""
        return bool(self._shards)

    def copy_to_shards(self) -> None:
        """Keep the present values of the gathered parameters."""
        for name, shard in self._shards.items():
            if not _is_sharded(gathered := getattr(self, name)):
                assign(shard, gathered)

    def add_to_shard(self, name: str, change: Tensor) -> None:
        """Keep a change to a gathered parameter, which may be a rounded copy of the shard."""
        self._shards[name].add_(_own_part(change, self._shards[name]))


@torch.no_grad()
def assign(parameter: Tensor, values: Tensor) -> None:
    """`parameter.copy_(values)`, also for a sharded parameter."""
    parameter.copy_(_own_part(values, parameter) if _is_sharded(parameter) else values)


@contextmanager
def parameter_copies(model: nn.Module) -> Iterator[None]:
    """A block in which a model has copies of its gathered parameters. Gradients pass to those.

    The copies are float32 at least, whatever FSDP's mixed precision says. And a kernel may view
    them as arrays, which would stop FSDP from freeing the originals.
    """
    swaps = []
    with torch.enable_grad():
        for module in model.modules():
            for name, original in list(module.named_parameters(recurse=False)):
                copy: Any = original.to(
                    torch.promote_types(original.dtype, torch.float32), copy=True
                )
                module._parameters[name] = copy
                swaps.append((module, name, original, copy))
    try:
        yield
    finally:
        for module, name, original, copy in swaps:
            module._parameters[name] = original
            if not copy.is_inference() and copy._version:
                assign(original, copy)


def _is_sharded(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def _own_part(values: Tensor, shard: Any) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    values = values.detach().to(shard.device, shard.dtype)
    return distribute_tensor(values, shard.device_mesh, shard.placements, src_data_rank=None)
