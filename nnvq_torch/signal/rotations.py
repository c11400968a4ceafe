"""A rotation of the channels that a file can afford to hold: a list of turns, each in one plane.

A full matrix for 46 channels would outweigh a short recording. So turns are added, a round of
disjoint pairs at a time, for as long as each saves more bits than it takes.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.entropy.bits import Ints
from nnvq_torch.entropy.fields import FieldReader, FieldWriter
from nnvq_torch.signal.estimates import DEAD_ZONE, cost
from nnvq_torch.signal.transforms import Floats, product

MAX_CHANNELS = 1024  # wider signals are not rotated
_MAX_ROUNDS, _MOST_ROUNDS = 48, 256  # that are tried, and that a file may have
_ANGLES = 64  # from -45 to 45 degrees
_SAMPLE_VALUES, _MIN_SAMPLE = 1 << 15, 768
_REFINEMENTS = 2


class Rotation(NamedTuple):
    """The model's own rotation or not, and then some turns."""

    uses_models: bool
    turns: Ints  # [3, turns]: the two channels that each mixes, and its angle
    matrix: Floats | None  # all of that, to multiply `[channels, n]` from the left

    @classmethod
    def none(cls) -> Self:
        """That which changes nothing."""
        return cls(False, np.zeros((3, 0), np.int64), None)

    @classmethod
    def of(cls, uses_models: bool, turns: Ints, channels: int, models: Floats) -> Self:
        """With its matrix."""
        if not uses_models and not turns.size:
            return cls.none()
        matrix = models.copy() if uses_models else np.eye(channels)
        for first, second, angle in turns.T.tolist():
            matrix[first], matrix[second] = _turned(matrix[first], matrix[second], _radians(angle))
        return cls(uses_models, turns, matrix)

    @classmethod
    def find(cls, segments: list[Floats], models: Floats) -> Self:
        """For bands in steps: the model's rotation if that helps, and then any turns that pay."""
        channels = len(segments[0])
        if not 1 < channels <= MAX_CHANNELS:
            return cls.none()
        sample, weight = significant(segments)
        turned = product(models, sample) if len(models) == channels else sample
        uses_models = bool(cost(turned).sum() < cost(sample).sum())
        turns = _find_turns(turned if uses_models else sample, weight)
        return cls.of(uses_models, turns, channels, models)

    def applied(self, bands: Floats) -> Floats:
        """To `[channels, n]`."""
        return bands if self.matrix is None else product(self.matrix, bands)

    def undone(self, bands: Floats) -> Floats:
        """Undo `applied`."""
        return bands if self.matrix is None else product(self.matrix.T, bands)

    def shared(self, weights: Floats) -> Floats:
        """The weight of each rotated channel's error, given those of the channels' errors."""
        return weights if self.matrix is None else (np.square(self.matrix) * weights).sum(1)

    def spread(self, noise: Floats) -> Floats:
        """Each channel's noise, given that of the rotated channels."""
        return noise if self.matrix is None else (np.square(self.matrix.T) * noise).sum(1)

    def write(self, fields: FieldWriter, channels: int) -> None:
        """Append it."""
        first, second, angles = self.turns
        fields.number(self.uses_models).number(len(angles))
        fields.below(first * channels + second, channels**2).below(angles, _ANGLES)

    @classmethod
    def read(cls, fields: FieldReader, channels: int, models: Floats) -> Self:
        """Undo `write`."""
        uses_models = bool(fields.number("choice of rotation", 0, len(models) == channels))
        most = _MOST_ROUNDS * (channels // 2) if channels <= MAX_CHANNELS else 0
        count = fields.number("number of turns", 0, most)
        pairs = np.divmod(fields.below("pair of channels", count, channels**2), channels)
        turns = np.stack([*pairs, fields.below("angle", count, _ANGLES)])
        return cls.of(uses_models, turns, channels, models)


def significant(segments: list[Floats]) -> tuple[Floats, float]:
    """Some of the columns of bands in steps that cost bits, and how many each stands for."""
    columns = [np.flatnonzero(np.abs(part).max(0) > DEAD_ZONE / 2) for part in segments]
    wanted = max(_MIN_SAMPLE, _SAMPLE_VALUES // len(segments[0]))
    stride = max(1, ceil_div(sum(map(len, columns)), wanted))
    parts = [
        part[:, some[stride // 2 :: stride]] for part, some in zip(segments, columns, strict=True)
    ]
    return np.hstack(parts), stride


def _find_turns(sample: Floats, weight: float) -> Ints:
    channels, x = len(sample), sample.astype(np.float32)
    # On a sample, some turns would seem to pay by chance.
    price = math.log2(channels**2 * _ANGLES) + weight - 1
    found, failed = [np.zeros((3, 0), np.int64)], np.tri(channels, dtype=bool)
    for _ in range(_MAX_ROUNDS):
        first, second = _likeliest_pairs(x, failed)
        if not len(first):
            break
        angles = _best_angles(x[first], x[second])
        turned = _turned(x[first], x[second], _radians(angles[:, None]).astype(np.float32))
        saved = cost(x[first]) + cost(x[second]) - cost(turned[0]) - cost(turned[1])
        pays = weight * saved > price
        x[first[pays]], x[second[pays]] = turned[0][pays], turned[1][pays]
        changed = np.zeros(channels, bool)
        changed[first[pays]] = changed[second[pays]] = True
        failed &= np.tri(channels, dtype=bool) | ~(changed[:, None] | changed)
        failed[first, second] = True
        found.append(np.stack([first, second, angles])[:, pays])
        if not any(part.size for part in found[-3:]):
            break
    return np.hstack(found)


def _likeliest_pairs(x: Floats, failed: Floats) -> Ints:
    """`[2, pairs]`: channels that are each other's most correlated, with no value counting much."""
    limited = (x / np.sqrt(2 + x * x)).astype(np.float64)  # which a host's autocast leaves alone
    products = product(limited, limited.T)
    powers = products.diagonal() + 1e-9
    promise = np.where(failed, 0, products**2 / np.maximum.outer(powers, powers))
    count = min(4 * len(x), int(np.count_nonzero(promise)))
    best = np.argpartition(-promise, count, None)[:count]
    pairs, used = [], set[int]()
    for place in best[np.argsort(-promise.ravel()[best])].tolist():
        pair = divmod(place, len(x))
        if used.isdisjoint(pair):
            used.update(pair)
            pairs.append(pair)
    return np.array(pairs, np.int64).reshape(-1, 2).T


def _best_angles(x: Floats, y: Floats) -> Ints:
    """For each pair of rows, by least squares that are reweighted towards `cost`."""
    products, contrasts, weights = 2 * x * y, x * x - y * y, 1 / (4 + x * x + y * y)
    for _ in range(_REFINEMENTS + 1):
        angles = np.arctan2((weights * products).sum(1), (weights * contrasts).sum(1)) / 2
        larger, smaller = _turned(x, y, angles[:, None])
        weights = 1 / (2 + smaller * smaller) - 1 / (2 + larger * larger)
    # The least turn that does it, so that each channel keeps its place.
    return (np.rint(angles / (np.pi / 2) * _ANGLES).astype(np.int64) + _ANGLES // 2) % _ANGLES


def _radians(angles: Ints) -> Floats:
    return (angles - _ANGLES // 2) * (np.pi / 2 / _ANGLES)


def _turned(x: Floats, y: Floats, angle: Floats) -> tuple[Floats, Floats]:
    cos, sin = np.cos(angle), np.sin(angle)
    return cos * x + sin * y, cos * y - sin * x
