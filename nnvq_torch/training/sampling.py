"""Training batches: many cursors that walk through the data, a window at a time."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnvq_torch.data.sequences import Sequences
from nnvq_torch.layers.normalizer import Units

_MEAN_VISIT = 1000  # frames that a cursor stays in one place
_SHOCK_SHARE = 0.02  # of visits: silence, overload or a level far outside the data
_LEVEL_FRAMES = 256  # the span over which a level is measured
_MAX_LOG_GAIN = 1.6
_MAX_FLIP_SHARE = 0.15
_FEW_SEQUENCES, _MAX_REACH = 30, 3.0


class Batch(NamedTuple):
    """One window from each cursor, in the model's units."""

    z: Tensor  # [rows, T, dim]
    mask: Tensor  # [rows, T]
    fresh: Tensor  # [rows], true where the stream's state starts again
    shocked: Tensor  # [rows], true where the stream has been taken far outside the data


class Streams:
    """Cursors into `data`, whose windows follow each other so that state can be carried over.

    Each visit gets a random level and gains. They vary about as much as they do within the data,
    times `augment`, so a stationary source is left alone. A few recordings show only part of what
    later ones will hold, so their gains reach further, and may flip the sign. A few visits are far
    outside the data, to teach the model to recover. All ranks draw the same numbers, and read their
    own `rows`.
    """

    def __init__(
        self, data: Sequences, units: Units, count: int, window: int, augment: float, seed: int
    ) -> None:
        self._data, self._units = data, units
        self._window, self._augment, self._seed = window, augment, seed
        self._levels, self._activities = self._measure_variety()
        self._reach = augment * min(max(_FEW_SEQUENCES / len(data), 0.5), _MAX_REACH)
        self.cursors = {
            "sequence": np.zeros(count, np.int64),
            "offset": np.full(count, data.lengths[0]),
            "gain": np.ones((count, data.dim), np.float32),
            "level": np.zeros((count, data.dim), np.float32),
            "shocked": np.zeros(count, bool),
        }

    def batch(self, step: int, rows: slice) -> Batch:
        """The next window of the cursors `rows`."""
        fresh = self._move(np.random.default_rng([self._seed, step]))
        sequence, offset, gain, level, shocked = (values[rows] for values in self.cursors.values())
        like = self._units.mean
        x, mask = self._data.parts(sequence, offset, self._window).padded(like)
        self.cursors["offset"] += self._window
        gains, levels = torch.from_numpy(np.stack([gain, level])).to(like)
        z = torch.addcmul(levels[:, None], self._units.normalise(x), gains[:, None])
        return Batch(z, mask, *torch.from_numpy(np.stack([fresh[rows], shocked])).to(like.device))

    def _move(self, rng: np.random.Generator) -> np.ndarray:
        """Send some cursors to new places. Returns which ones also forget their state."""
        sequence, offset, gain, level, shocked = self.cursors.values()
        ended = offset >= self._data.lengths[sequence]
        moves = ended | (rng.random(len(ended)) < max(1, self._reach) * self._window / _MEAN_VISIT)
        count = int(moves.sum())
        if not count:
            return moves
        sequence[moves], start = self._data.locate(rng.integers(self._data.total, size=count))
        offset[moves] = start // self._window * self._window
        gain[moves], level[moves], shocked[moves] = self._draw_conditions(count, rng)
        # Keeping the state across a move makes it a sudden jump within one stream.
        return ended | (moves & (rng.random(len(moves)) >= min(0.5, self._augment)))

    def _draw_conditions(self, count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        first, second = rng.integers(len(self._levels), size=(2, count))
        level = (
            self._augment * (self._levels[first] - self._levels[second]) * rng.random((count, 1))
        )
        log_gain = (self._activities[first] - self._activities[second]) * rng.random((count, 1))
        log_gain = (self._reach * log_gain).clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)
        shocked = rng.random(count) < _SHOCK_SHARE * self._augment
        log_gain[shocked] = rng.uniform(-4, 2, (shocked.sum(), 1))
        level[shocked] = rng.standard_normal(level[shocked].shape)
        level[shocked] *= rng.uniform(0, 3, (shocked.sum(), 1))
        flip_share = (self._reach - 1) * self._activities.std(0).mean() / 3
        flipped = rng.random((count, 1)) < min(flip_share, _MAX_FLIP_SHARE)
        return np.where(flipped, -1, 1) * np.exp(log_gain), level, shocked

    def _measure_variety(self) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the log activity of each dimension, in long pieces of the data."""
        rng = np.random.default_rng(self._seed)
        pieces = self._data.subset(256 * _LEVEL_FRAMES, _LEVEL_FRAMES, rng)
        pieces = pieces.select(pieces.lengths == _LEVEL_FRAMES)
        if len(pieces) < 2:
            return np.zeros((1, self._data.dim)), np.zeros((1, self._data.dim))
        z = self._units.tame(pieces.padded(self._units.mean)[0])
        activity = z.diff(dim=1).square().mean(1).clamp(min=1e-8).log() / 2
        return z.mean(1).cpu().numpy(), activity.cpu().numpy()
