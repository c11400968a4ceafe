"""What the file format needs of a model."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from nnvq_torch.compression.target import Target
from nnvq_torch.data.dataset import transposing_hint
from nnvq_torch.data.framing import Framing
from nnvq_torch.data.precision import Precision
from nnvq_torch.data.source import Description
from nnvq_torch.entropy.bits import Cursor

Progress = Callable[[float], object]  # is told the share of the work that is done


class Coder(Protocol):
    """Turns one block, `[sequences, rows, columns]` in the file's own units, into bytes and back.

    Everything else about a file is the pipeline's work: its gaps, text, rounding and figures.
    """

    framing: Framing  # how to read files for it
    fingerprint: bytes
    device: torch.device
    overlap: int  # rows that consecutive blocks share, and cross-fade
    # It codes mono sound for the ear, so it takes no gaps, and a low SNR is no reason to refuse.
    is_perceptual: bool
    columns: int | None  # how many it takes, if that is fixed

    @property
    def target(self) -> Target | None:
        """What it guarantees, if its rate is variable."""

    def check(self, description: Description) -> None:
        """Refuse content that it cannot code."""

    def block_rows(self, sequences: int, columns: int, width: int) -> int:
        """The rows of a full block of `sequences`, whose file has `width` values a row."""

    def encode(self, x: Tensor, progress: Progress, precision: Precision | None) -> bytes:
        """The block's payload. `x` is float32 or float64, with NaN where any value will do.

        Decoded values will be held to `precision`.
        """

    def decode(self, cursor: Cursor, shape: tuple[int, ...], rows: slice) -> Tensor:
        """The `rows` of a block of this shape, in float64 if float32 could not hold them."""


def wrong_width(description: Description, columns: int, wanted: int | None) -> str:
    """The message for content with another number of columns than a model takes."""
    listed = "; name the ones to code in data.columns" if description.width > columns else ""
    hint = transposing_hint(description.shape if description.length else ())
    return f"it has {columns} column(s), but the model takes {wanted}{listed}{hint}"


def cross_fade(ending: Tensor, starting: Tensor, first: int, length: int) -> Tensor:
    """Two versions of `[rows, n]` samples, from sample `first` of a fade that takes `length`."""
    places = torch.arange(first, first + ending.shape[1], device=ending.device).to(ending) + 0.5
    return torch.lerp(ending, starting, (places * (torch.pi / 2 / length)).sin().square())
