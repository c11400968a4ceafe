"""What the container needs of a model."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from nnvq_torch.entropy.bits import Cursor

Progress = Callable[[float], object]  # is told the share of the work that is done


class Coder(Protocol):
    """Turns one block, `[sequences, rows, columns]`, into bytes and back."""

    overlap: int  # rows that consecutive blocks share, and cross-fade

    def block_rows(self, sequences: int, columns: int, width: int) -> int:
        """The rows of a full block of `sequences`, whose file has `width` values a row."""

    def encode(self, x: Tensor, progress: Progress) -> bytes:
        """The block's payload."""

    def decode(self, cursor: Cursor, shape: tuple[int, ...], rows: slice) -> Tensor:
        """The `rows` of a block of this shape."""

    def compared(self, x: Tensor, payload: bytes) -> tuple[Tensor, Tensor]:
        """The values of a block on which the SNR is measured, and what they decode to."""


def cross_fade(ending: Tensor, starting: Tensor, first: int, length: int) -> Tensor:
    """Two versions of `[rows, n]` samples, from sample `first` of a fade that takes `length`."""
    places = torch.arange(first, first + ending.shape[1], device=ending.device).to(ending) + 0.5
    return torch.lerp(ending, starting, (places * (torch.pi / 2 / length)).sin().square())
