"""`.npy` files, read in place so that they may be larger than memory."""

import functools
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.errors import InputError


def map_npy(path: Path) -> NDArray[Any]:
    """The file as `[sequences, T, columns]`, without reading it."""
    array = open_npy(path)
    return array[None, :, None] if array.ndim == 1 else array.reshape(-1, *array.shape[-2:])


def open_npy(path: Path) -> NDArray[Any]:
    """The file in its own shape, which is not empty, without reading it."""
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except (ValueError, EOFError, SyntaxError, OverflowError, tokenize.TokenError) as error:
        raise InputError(f"{path} is damaged or not a .npy array of numbers: {error}") from None
    if array.ndim == 0:
        raise InputError(f"{path} must be [T] or [..., T, dim], but holds a single number")
    if array.size == 0:
        raise InputError(f"{path} is empty: its shape is {array.shape}")
    return array


@dataclass(frozen=True)
class MappedVectors:
    """A `.npy` file indexed as `[sequences, T, dim]`, where a vector is `group` of its rows."""

    path: Path
    version: int  # the modification time, so that a rewritten file is mapped again
    shape: tuple[int, int, int]
    group: int
    columns: list[int] | None

    def __getitem__(self, index: tuple[NDArray[np.int64], NDArray[np.int64]]) -> NDArray[Any]:
        sequence, time = (part[..., None] for part in index)
        rows = _recent_maps(self.path, self.version)[
            sequence, time * self.group + np.arange(self.group)
        ]
        rows = rows if self.columns is None else rows[..., self.columns]
        return rows.reshape(*index[0].shape, self.shape[2])


@functools.lru_cache(maxsize=128)  # each map holds a file descriptor
def _recent_maps(path: Path, _version: int) -> NDArray[Any]:
    return map_npy(path)
