"""Training batches: many streams that walk through the data, a window at a time."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.data.sequences import Sequences
from nnvq_torch.layers.normalizer import Normalizer
from nnvq_torch.training.augmentation import Augmentation

_MEAN_VISIT = 1000  # frames that a stream stays in one place
_MAX_JUMP_SHARE = 0.5  # of the moves, which keep their state and so look like a jump in the signal


class Batch(NamedTuple):
    """One normalized window from each stream."""

    z: Tensor  # [rows, T, dim]
    mask: Tensor  # [rows, T]
    restarts: Tensor  # [rows], true where the stream's state starts again
    is_outlier: Tensor  # [rows], true where augmentation took the stream far outside the data


class Sampler(Protocol):
    """What the training loop needs. `WindowSampler` describes the methods."""

    def __len__(self) -> int: ...

    def cursors(self) -> dict[str, np.ndarray]: ...

    def batch(self, step: int, rows: slice) -> Batch: ...


class WindowSampler:
    """Streams whose windows follow each other, so that a decoder's state can be carried over.

    Now and then a stream moves to a random place, and gets new conditions from `Augmentation`. All
    ranks draw the same numbers, and read their own rows.
    """

    def __init__(
        self,
        data: Sequences,
        normalizer: Normalizer,
        streams: int,
        window: int,
        augment: float,
        seed: int,
    ) -> None:
        self._data, self._normalizer, self._window, self._seed = data, normalizer, window, seed
        self._augmentation = Augmentation(data, normalizer, augment, seed)
        self._sequence = np.zeros(streams, np.int64)
        self._position = np.full(streams, data.lengths[0])  # at the end, so that all move at once
        self._gain = np.ones((streams, data.dim), np.float32)
        self._offset = np.zeros((streams, data.dim), np.float32)
        self._is_outlier = np.zeros(streams, bool)

    def __len__(self) -> int:
        return len(self._sequence)

    def cursors(self) -> dict[str, np.ndarray]:
        """The arrays that say where the streams are, under their names in a snapshot."""
        return {
            "sequence": self._sequence,
            "offset": self._position,
            "gain": self._gain,
            "level": self._offset,
            "shocked": self._is_outlier,
        }

    def batch(self, step: int, rows: slice) -> Batch:
        """The next window of the streams `rows`."""
        restarts = self._move(np.random.default_rng([self._seed, step]))
        template = self._normalizer.mean
        windows = self._data.parts(self._sequence[rows], self._position[rows], self._window)
        x, mask = windows.padded(template)
        self._position += self._window
        # Stacked, so that each pair takes one copy to a GPU.
        conditions = np.stack([self._gain[rows], self._offset[rows]])[:, :, None]
        flags = np.stack([restarts[rows], self._is_outlier[rows]])
        gain, offset = torch.from_numpy(conditions).to(template)
        z = torch.addcmul(offset, self._normalizer.normalize(x), gain)
        return Batch(z, mask, *torch.from_numpy(flags).to(template.device))

    def _move(self, rng: np.random.Generator) -> np.ndarray:
        """Send some streams to new places. Returns which ones also forget their state."""
        ended = self._position >= self._data.lengths[self._sequence]
        chance = max(1, self._augmentation.gain_strength) * self._window / _MEAN_VISIT
        moves = ended | (rng.random(len(self)) < chance)
        count = int(moves.sum())
        if not count:
            return moves
        self._sequence[moves], start = self._data.locate(rng.integers(self._data.total, size=count))
        self._position[moves] = start // self._window * self._window
        conditions = self._augmentation.draw(count, rng)
        self._gain[moves], self._offset[moves], self._is_outlier[moves] = conditions
        jumps = rng.random(len(self)) < min(_MAX_JUMP_SHARE, self._augmentation.strength)
        return ended | (moves & ~jumps)
