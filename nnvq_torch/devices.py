"""The device that a command runs on."""

import os

import torch

from nnvq_torch.errors import InputError


def choose_device(name: str) -> torch.device:
    """The device `name`, if this machine has it. "auto" takes a CUDA GPU where there is one."""
    name = name.strip().lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"  # torchrun gives each process a GPU
    kind, _, index = name.partition(":")
    if name != "cpu" and not (kind == "cuda" and index.isdecimal()):
        raise InputError(f"device must be auto, cpu, cuda or cuda:N, got {name!r}")
    if kind == "cuda" and int(index) >= torch.cuda.device_count():
        found = torch.cuda.device_count() or "no"
        raise InputError(f"device is {name}, but torch finds {found} CUDA GPU(s): use device=cpu")
    return torch.device(name)
