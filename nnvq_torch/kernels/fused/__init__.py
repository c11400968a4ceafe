"""Numba kernels for float32 on the CPU. Each is held equal to its torch form by a test."""

import functools
import importlib.util
from typing import Any

import torch
from torch import Tensor

from nnvq_torch.kernels.tracing import exporting


@functools.cache
def installed() -> bool:
    """Whether Numba is there to import."""
    return importlib.util.find_spec("numba") is not None


@functools.cache
def module(name: str) -> Any:
    """A module of kernels. Importing it, and Numba, waits for the first use."""
    return importlib.import_module(f"{__name__}.{name}")


def suits(x: Tensor) -> bool:
    """Whether `x` can go to a fused kernel. Tracers must see torch operations instead."""
    return x.is_cpu and x.dtype is torch.float32 and not exporting() and installed()
