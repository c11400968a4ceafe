"""The device that a command runs on."""

import math
import os

import torch

from nnvq_torch.errors import InputError

_GPU_START_SECONDS = 15  # to set up CUDA, and to compile Triton's kernels for a new shape of model
_CORE_RATE = 2.5e10  # multiply-adds a second, in a Numba kernel


def cpu_seconds(multiply_adds: float) -> float:
    """About how long the CPU's kernels take for so much work."""
    return multiply_adds / (_CORE_RATE * torch.get_num_threads())


def choose_device(name: str, gpu_saving: float = math.inf) -> torch.device:
    """The device `name`, if this machine has it.

    "auto" takes a CUDA GPU only if the seconds that it would save are more than it takes to start.
    """
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if gpu_saving > _GPU_START_SECONDS and torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"  # torchrun gives each process a GPU
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index) >= torch.cuda.device_count():
        found = torch.cuda.device_count() or "no"
        raise InputError(f"device is {name}, but torch finds {found} CUDA GPU(s): use device=cpu")
    return torch.device(name)
