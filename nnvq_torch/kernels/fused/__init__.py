"""Numba kernels for float32 on the CPU. Each is held equal to its torch form by a test."""

import functools
import importlib.util

import torch
from torch import Tensor

from nnvq_torch.kernels.tracing import exporting


@functools.cache
def installed() -> bool:
    """Whether Numba is there to import."""
    return importlib.util.find_spec("numba") is not None


def suits(x: Tensor) -> bool:
    """Whether `x` can go to a fused kernel. Tracers must see torch operations instead."""
    return x.is_cpu and x.dtype == torch.float32 and not exporting() and installed()
