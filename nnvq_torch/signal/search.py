"""The search for the steps that just meet a block's goal, and the patches that make it certain."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.signal.block import Plan, with_patches
from nnvq_torch.signal.engine import Coded, Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.transforms import Floats

# The size of each value's error once a decoded signal is written out; 0 in gaps.
Errors = Callable[[Floats], Floats]

_NO_PLACES = np.zeros(0, np.int64)
_PATIENCE, _MAX_TRIES = 5, 16  # to come close to the goal, and to meet it at all
# The share of the goal that may go unused. Either is worth about 0.05 dB.
_NOISE_SLACK, _SIZE_SLACK = 0.012, 0.006
_MAX_CHANGE = math.log(4)  # of the steps, from one try to the next
_TELLING_CHANGE = 0.03  # a smaller one moves the result more by chance than by its slope


class Encoded(NamedTuple):
    """A payload, and how much of the goal it used, in the goal's own measure."""

    payload: bytes
    used: Floats


def encode_block(x: Floats, goal: Goal, errors: Errors, engine: Engine) -> Encoded:
    """Code a `[channels, T]` signal. Only a `SizeGoal` can be out of reach, and is then exceeded."""
    plan = Plan(x, goal, engine)
    if isinstance(goal, ErrorGoal):
        coded = plan.encode(plan.steps)
        places = np.flatnonzero(errors(coded.output()) > goal.allowed)
        return Encoded(with_patches(coded.fields, x, places), np.zeros(1))
    if isinstance(goal, SizeGoal):

        def size(coded: Coded) -> Floats:
            return np.array([len(with_patches(coded.fields, x, _NO_PLACES))], np.float64)

        coded, used = _search(plan, size, np.array([max(goal.allowed, 1)]), _SIZE_SLACK)
        return Encoded(with_patches(coded.fields, x, _NO_PLACES), used)

    def squares(coded: Coded) -> Floats:
        return np.square(errors(coded.output())).reshape(len(goal.allowed), -1)

    coded, used = _search(plan, lambda coded: squares(coded).sum(1), goal.allowed, _NOISE_SLACK)
    places = _worst_places(squares(coded), goal) if (used > goal.allowed).any() else _NO_PLACES
    return Encoded(with_patches(coded.fields, x, places), np.minimum(used, goal.allowed))


def _search(
    plan: Plan, measure: Callable[[Coded], Floats], allowed: Floats, slack: float
) -> tuple[Coded, Floats]:
    """The try whose measures come closest to `allowed` without passing it; or else the last.

    It is the secant method on logarithms, for each measure by itself. A step changes the trellis's
    whole path, so the measures scatter, and each miss moves the aim further inside.
    """
    slopes = np.full(len(allowed), plan.slope())
    shifts, margins = np.zeros(len(allowed)), np.full(len(allowed), slack / 2)
    best, best_excess, before = None, -math.inf, None
    for tries in range(1, _MAX_TRIES + 1):
        coded = plan.encode(plan.steps * np.exp(shifts))
        used = measure(coded)
        excess = np.log((used + math.ulp(0)) / (allowed + math.ulp(0)).clip(used * 1e-9))
        # A measure that is far inside, as an exact channel's is, has nothing more to give.
        counted = excess.clip(-1).mean()
        if (used <= allowed).all() and counted > best_excess:
            best, best_excess = (coded, used), counted
        if best and (best_excess > -slack - margins.mean() / 2 or tries >= _PATIENCE):
            break
        if before is not None:
            moved = shifts - before[0]
            is_telling = np.abs(moved) > _TELLING_CHANGE
            found = (excess - before[1]) / np.where(is_telling, moved, 1)
            slopes *= np.where(is_telling, (found / slopes).clip(0.5, 2), 1)
            margins += np.where(is_telling, 0, excess.clip(0))
            margins *= 1 if best or tries < _PATIENCE - 2 else 1.5
        before = shifts, excess
        shifts = shifts - ((excess.clip(-4) + margins) / slopes).clip(-_MAX_CHANGE, _MAX_CHANGE)
    return best or (coded, used)


def _worst_places(squares: Floats, goal: NoiseGoal) -> Ints:
    """The fewest flat places without whose errors each row's sum is allowed."""
    order = np.argsort(squares, 1)
    is_past = np.take_along_axis(squares, order, 1).cumsum(1) > goal.allowed[:, None]
    return np.sort((order + squares.shape[1] * np.arange(len(order))[:, None])[is_past])
