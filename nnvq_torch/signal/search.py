"""The search for the steps that just meet a block's goal, and the patches that make it certain.

It works on logarithms. A try's *excess* is the log of what it uses over what is allowed. Any change
of step changes the trellis's whole path, so the excess scatters, and tries aim a little inside.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnvq_torch.entropy.bits import Ints
from nnvq_torch.signal.block import Layers
from nnvq_torch.signal.engine import Engine
from nnvq_torch.signal.goals import ErrorGoal, Goal, SizeGoal
from nnvq_torch.signal.plan import Plan
from nnvq_torch.signal.transforms import Floats

# The size of each value's error once a decoded signal is written out; 0 in gaps.
Errors = Callable[[Floats], Floats]
Measure = Callable[[Layers], Floats]

_NO_PLACES = np.zeros(0, np.int64)
_MAX_TRIES = 16
_NOISE_MARGIN, _SIZE_MARGIN = 0.01, 0.004  # either is worth about 0.04 dB
_MAX_EXCESS, _MAX_CHANGE = 4, math.log(4)  # that count, and of the steps from one try to the next
_SLOPE_DOUBT = 0.08  # the share by which a correction tends to miss
_TELLING_CHANGE = 0.03  # a smaller one moves the excess more by chance than by its slope
# For a goal in each channel. Found on motion and on made-up tables.
_GROWTH, _OVERSHOOT, _MAX_RELAXING, _RELAXING = 1.35, 1.4, 0.5, 0.3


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

    def noise(layers: Layers) -> Floats:
        return squares(layers).sum(1)

    if isinstance(goal, ErrorGoal):
        layers, used = plan.encode(plan.steps), np.zeros(1)
        patches = np.flatnonzero(errors(layers.output()) > goal.allowed)
    elif isinstance(goal, SizeGoal):
        layers, used = _search_together(plan, size, np.array([goal.allowed]), _SIZE_MARGIN)
    else:
        search = _search_together if len(goal.allowed) == 1 else _search_each
        layers, used = search(plan, noise, goal.allowed, _NOISE_MARGIN)
        if (used > goal.allowed).any():
            patches = _worst_places(squares(layers), goal.allowed)
            used = np.minimum(used, goal.allowed)
    return Encoded(layers.payload(patches, x.flat[patches]), used)


def _search_together(
    plan: Plan, measure: Measure, allowed: Floats, margin: float
) -> tuple[Layers, Floats]:
    """The secant method, on all steps alike. The closest try within the goal; or else the last."""
    slope, shift, change, last_excess = plan.slope(), 0.0, 0.0, 0.0
    best, best_excess, aim = None, -math.inf, margin
    for tries in range(1, _MAX_TRIES + 1):
        layers = plan.encode(plan.steps * math.exp(shift))
        used = measure(layers)
        excess = float(_excess(used, allowed)[0])
        if used[0] <= allowed[0] and excess > best_excess:
            best, best_excess = (layers, used), excess
        # Each further try is less worth its time. Past some fineness, nothing changes any more.
        is_close = best_excess > -2 * aim * 2 ** max(0, tries - 2)
        if best and (is_close or excess == last_excess or not used[0]):
            break
        if abs(change) > _TELLING_CHANGE:
            slope *= min(max((excess - last_excess) / change / slope, 0.5), 2)
        if not best and tries > 2:
            margin *= 2
        aim = margin + min(_SLOPE_DOUBT * abs(excess), margin)
        change = min(max(-(excess + aim) / slope, -_MAX_CHANGE), _MAX_CHANGE)
        shift, last_excess = shift + change, excess
    return best or (layers, used)


def _search_each(
    plan: Plan, measure: Measure, allowed: Floats, margin: float
) -> tuple[Layers, Floats]:
    """The first try that is within the goal in every channel; or else the last.

    The channels disturb each other, so those with room to spare are relaxed less and less.
    """
    slope, shifts = plan.slope(), np.zeros(len(allowed))
    margin *= math.log2(len(allowed)) ** 0.5  # the worst of many lies further out
    for tries in range(_MAX_TRIES):
        layers = plan.encode(plan.steps * np.exp(shifts))
        used = measure(layers)
        misses = _excess(used, allowed) + margin * _GROWTH**tries
        has_room = tries == 0 and np.median(misses[used > 0].tolist() or 0) < -2 * margin
        if (used <= allowed).all() and not has_room:
            break
        relaxed = misses.clip(-_MAX_RELAXING) * _RELAXING**tries
        tightened = misses * (_OVERSHOOT if tries else 1)
        shifts -= (np.where(misses > 0, tightened, relaxed) / slope).clip(-_MAX_CHANGE, _MAX_CHANGE)
    return layers, used


def _excess(used: Floats, allowed: Floats) -> Floats:
    logs = np.log(used + math.ulp(0)) - np.log(allowed + math.ulp(0))
    return logs.clip(-_MAX_EXCESS, _MAX_EXCESS)


def _worst_places(squares: Floats, allowed: Floats) -> Ints:
    """The fewest flat places without whose squared errors each row's sum is allowed."""
    order = np.argsort(squares, 1)
    is_past = np.take_along_axis(squares, order, 1).cumsum(1) > allowed[:, None]
    return np.sort((order + squares.shape[1] * np.arange(len(order))[:, None])[is_past])
