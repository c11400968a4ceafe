"""Random offsets and gains, so that a model trained on some recordings also suits others."""

from typing import NamedTuple

import numpy as np

from nnvq_torch.data.sequences import Sequences
from nnvq_torch.layers.normalizer import Normalizer

_PIECES, _PIECE_FRAMES = 256, 256  # of the data, in which its own variety is measured
_MAX_LOG_GAIN = 1.6
_MAX_FLIP_SHARE = 0.15
_AMPLE_SEQUENCES = 30  # fewer show only part of what later ones will hold
_MIN_GAIN_STRENGTH, _MAX_GAIN_STRENGTH = 0.5, 3.0
# Outliers teach the model to recover from silence, overload and large offsets.
_OUTLIER_SHARE, _OUTLIER_LOG_GAINS, _OUTLIER_OFFSET = 0.02, (-4, 2), 3


class Conditions(NamedTuple):
    """Each stream's normalized frames become `gain * z + offset`."""

    gain: np.ndarray  # [streams, dim]
    offset: np.ndarray  # [streams, dim]
    is_outlier: np.ndarray  # [streams]


class Augmentation:
    """Draws conditions that vary about as much as pieces of the data do, times `strength`.

    So a stationary source is left alone.
    """

    def __init__(self, data: Sequences, normalizer: Normalizer, strength: float, seed: int) -> None:
        self.strength = strength
        scarcity = np.clip(_AMPLE_SEQUENCES / len(data), _MIN_GAIN_STRENGTH, _MAX_GAIN_STRENGTH)
        self.gain_strength = strength * float(scarcity)
        self._means, self._log_activities = _measure_pieces(data, normalizer, seed)

    def draw(self, count: int, rng: np.random.Generator) -> Conditions:
        """Each goes a random part of the way from one random piece of the data to another."""
        first, second = rng.integers(len(self._means), size=(2, count))
        offset = self.strength * (self._means[first] - self._means[second]) * rng.random((count, 1))
        log_ratio = self._log_activities[first] - self._log_activities[second]
        log_gain = self.gain_strength * (log_ratio * rng.random((count, 1)))
        log_gain = log_gain.clip(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)

        is_outlier = rng.random(count) < _OUTLIER_SHARE * self.strength
        outliers = int(is_outlier.sum())
        log_gain[is_outlier] = rng.uniform(*_OUTLIER_LOG_GAINS, (outliers, 1))
        offset[is_outlier] = rng.standard_normal((outliers, offset.shape[1]))
        offset[is_outlier] *= rng.uniform(0, _OUTLIER_OFFSET, (outliers, 1))

        # A few recordings that differ much may also differ in sign, as the leads of an ECG do.
        flip_share = (self.gain_strength - 1) * self._log_activities.std(0).mean() / 3
        is_flipped = rng.random((count, 1)) < min(flip_share, _MAX_FLIP_SHARE)
        return Conditions(np.where(is_flipped, -1, 1) * np.exp(log_gain), offset, is_outlier)


def _measure_pieces(
    data: Sequences, normalizer: Normalizer, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each piece's mean, and the log of its RMS change from frame to frame; `[pieces, dim]`."""
    pieces = data.subset(_PIECES * _PIECE_FRAMES, _PIECE_FRAMES, np.random.default_rng(seed))
    pieces = pieces.select(pieces.lengths == _PIECE_FRAMES)
    if len(pieces) < 2:
        return np.zeros((1, data.dim)), np.zeros((1, data.dim))
    z = normalizer.clipped(pieces.padded(normalizer.mean)[0])
    log_activities = z.diff(dim=1).square().mean(1).clamp(min=1e-8).log() / 2
    return z.mean(1).cpu().numpy(), log_activities.cpu().numpy()
