"""The search for the steps that just meet a block's goal, and the patches that make it certain."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.signal.block import Layers
from nnvq_torch.signal.engine import Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.plan import Plan
from nnvq_torch.signal.transforms import Floats

# The size of each value's error once a decoded signal is written out; 0 in gaps.
Errors = Callable[[Floats], Floats]

_NO_PLACES = np.zeros(0, np.int64)
_PATIENCE, _MAX_TRIES = 5, 16  # to come close to the goal, and to meet it at all
# The share of the goal that may go unused. Either is worth under 0.1 dB.
_NOISE_SLACK, _SIZE_SLACK = 0.02, 0.008
_MAX_CHANGE = math.log(4)  # of the steps, from one try to the next
_MAX_EXCESS = 4
_TELLING_CHANGE = 0.03  # a smaller one moves the result more by chance than by its slope


class Encoded(NamedTuple):
    """A payload, and how much of the goal it used, in the goal's own measure."""

    payload: bytes
    used: Floats


def encode_block(x: Floats, goal: Goal, errors: Errors, engine: Engine) -> Encoded:
    """Code a `[channels, T]` signal, with NaN in its gaps.

    Only a `SizeGoal` can be out of reach, and is then exceeded.
    """
    plan, patches = Plan(x, goal, engine), _NO_PLACES

    def size(layers: Layers) -> Floats:
        return np.array([len(layers.payload(_NO_PLACES, np.zeros(0)))], np.float64)

    def squares(layers: Layers) -> Floats:
        return np.square(errors(layers.output())).reshape(np.size(goal.allowed), -1)

    if isinstance(goal, ErrorGoal):
        layers, used = plan.encode(plan.steps), np.zeros(1)
        patches = np.flatnonzero(errors(layers.output()) > goal.allowed)
    elif isinstance(goal, SizeGoal):
        layers, used = _search(plan, size, np.array([max(goal.allowed, 1)]), _SIZE_SLACK)
    else:
        layers, used = _search(plan, lambda each: squares(each).sum(1), goal.allowed, _NOISE_SLACK)
        if (used > goal.allowed).any():
            patches, used = _worst_places(squares(layers), goal), np.minimum(used, goal.allowed)
    return Encoded(layers.payload(patches, x.flat[patches]), used)


def _search(
    plan: Plan, measure: Callable[[Layers], Floats], allowed: Floats, slack: float
) -> tuple[Layers, Floats]:
    """The try whose measures come closest to `allowed` without passing it; or else the last.

    It is the secant method on logarithms, for each measure by itself. A step changes the trellis's
    whole path, so the measures scatter, and each miss moves the aim further inside.
    """
    slopes = np.full(len(allowed), plan.slope())
    shifts, margins = np.zeros(len(allowed)), np.full(len(allowed), slack / 2)
    best, best_excess, before = None, -math.inf, None
    for tries in range(1, _MAX_TRIES + 1):
        layers = plan.encode(plan.steps * np.exp(shifts))
        used = measure(layers)
        excess = np.log(used + math.ulp(0)) - np.log(allowed + math.ulp(0))
        excess = excess.clip(-_MAX_EXCESS, _MAX_EXCESS)
        # A measure that is far inside, as an exact channel's is, has nothing more to give.
        counted = excess.clip(-1).mean()
        if (used <= allowed).all() and counted > best_excess:
            best, best_excess = (layers, used), counted
        if best and (best_excess > -2 * margins.mean() or tries >= _PATIENCE):
            break
        if before is not None:
            moved = shifts - before[0]
            is_telling = np.abs(moved) > _TELLING_CHANGE
            found = (excess - before[1]) / np.where(is_telling, moved, 1)
            slopes *= np.where(is_telling, (found / slopes).clip(0.5, 2), 1)
            margins += np.where(is_telling, 0, excess.clip(0))
            margins *= 1 if best or tries < _PATIENCE - 2 else 1.5
        before = shifts, excess
        shifts = shifts - ((excess + margins) / slopes).clip(-_MAX_CHANGE, _MAX_CHANGE)
    return best or (layers, used)


def _worst_places(squares: Floats, goal: NoiseGoal) -> Ints:
    """The fewest flat places without whose errors each row's sum is allowed."""
    order = np.argsort(squares, 1)
    is_past = np.take_along_axis(squares, order, 1).cumsum(1) > goal.allowed[:, None]
    return np.sort((order + squares.shape[1] * np.arange(len(order))[:, None])[is_past])
