"""Starting a Triton kernel."""

import functools
from typing import Any

import torch
from torch import Tensor

_INTERPRETER_PROCESSORS = 2


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument; Triton itself takes the current device."""
    first = args[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            kernel[grid](*args, **options)
    else:
        kernel[grid](*args, **options)


@functools.cache
def processors(device: torch.device) -> int:
    """How many multiprocessors share the programs."""
    if device.type != "cuda":
        return _INTERPRETER_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


def by_rows(matrix: Tensor) -> tuple[Tensor, int]:
    """A matrix whose rows are contiguous, and their stride. A slice of columns needs no copy."""
    matrix = matrix if matrix.stride(1) == 1 else matrix.contiguous()
    return matrix, matrix.stride(0)


def power_of_two(count: int, least: int = 1, most: int = 1 << 30) -> int:
    """The least power of two that holds `count`, within two others."""
    return min(max(1 << max(count - 1, 0).bit_length(), least), most)
