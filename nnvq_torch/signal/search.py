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
from nnvq_torch.signal.goals import ErrorGoal, Goal, NoiseGoal, SizeGoal
from nnvq_torch.signal.plan import Plan
from nnvq_torch.signal.transforms import Floats

# The size of each value's error once a decoded signal is written out; 0 in gaps.
Errors = Callable[[Floats], Floats]
Measure = Callable[[Layers], Floats]

NO_BIAS = np.zeros(1)
_MAX_BIAS = 0.4  # a larger one comes of an odd block, such as a silent one
_NO_PLACES = np.zeros(0, np.int64)
_MAX_TRIES = 16
_MARGINS = {NoiseGoal: 0.01, SizeGoal: 0.004}  # either is worth about 0.04 dB
_MAX_EXCESS, _MAX_CHANGE = 4, math.log(4)  # that count, and of the steps from one try to the next
_SLOPE_DOUBT = 0.08  # the share by which a correction tends to miss
_TELLING_CHANGE = 0.03  # a smaller one moves the excess more by chance than by its slope
# For a goal in each channel. Found on motion and on made-up tables.
_SCATTER, _GROWTH = 0.8, 1.2  # of the margin: its share of the expected scatter, and its rise a try
_ROOM = 3  # margins to spare, past which a first try is too fine to keep
_OVERSHOOT, _RELAXING, _MAX_RELAXING = 1.15, 0.2, 0.4
_GUESSES, _USUAL_SLOPE, _COST_OF_A_MISS = 8, 1.5, 3
_PATCH_BYTES, _PATCH_SHARE = 10, 0.015  # past this share of the payload, another try is cheaper


class Encoded(NamedTuple):
    """A payload, and how much of the goal it used, in the goal's own measure."""

    payload: bytes
    used: Floats
    bias: Floats  # the log of what was used over what the plan expected


class _Try(NamedTuple):
    layers: Layers
    used: Floats
    bias: Floats


def encode_block(
    x: Floats, goal: Goal, errors: Errors, engine: Engine, bias: Floats = NO_BIAS
) -> Encoded:
    """Code a `[channels, T]` signal, with NaN in its gaps. `bias` is that of the block before.

    Only a `SizeGoal` can be out of reach, and is then exceeded.
    """
    plan, patches = Plan(x, goal, engine), _NO_PLACES

    def squares(layers: Layers) -> Floats:
        return np.square(errors(layers.output())).reshape(np.size(goal.allowed), -1)

    if isinstance(goal, ErrorGoal):
        layers, used = plan.encode(plan.steps), np.zeros(1)
        patches = np.flatnonzero(errors(layers.output()) > goal.allowed)
    elif isinstance(goal, SizeGoal):
        layers, used, bias = _search_together(plan, goal, _size, bias)
    else:
        if len(goal.allowed) == 1:
            layers, used, bias = _search_together(plan, goal, lambda a: squares(a).sum(1), bias)
        else:
            layers, used, bias = _search_each(plan, goal, squares, bias)
        if (used > goal.most).any():
            patches, used = _worst_places(squares(layers), goal.most), np.minimum(used, goal.most)
    return Encoded(layers.payload(patches, x.flat[patches]), used, bias.clip(-_MAX_BIAS, _MAX_BIAS))


def _search_together(
    plan: Plan, goal: NoiseGoal | SizeGoal, measure: Measure, bias: Floats
) -> _Try:
    """The secant method, on all steps alike. The closest try within the goal; or else the last."""
    allowed, margin = np.ravel(goal.allowed), _MARGINS[type(goal)]
    slope = expected_slope = plan.slope()
    shift, change, last_excess = _limited(-float(bias[0]) / slope), 0.0, 0.0
    best, best_excess, aim = None, -math.inf, margin
    for tries in range(1, _MAX_TRIES + 1):
        layers = plan.encode(plan.steps * math.exp(shift))
        used = measure(layers)
        excess = float(_excess(used, allowed)[0])
        last = _Try(layers, used, np.array([excess - expected_slope * shift]))
        if abs(excess) < goal.leeway:
            return last
        if used[0] <= allowed[0] and excess > best_excess:
            best, best_excess = last, excess
        # Each further try is less worth its time. Past some fineness, nothing changes any more.
        is_close = best_excess > -2 * aim * 2 ** max(0, tries - 2)
        if best and (is_close or excess == last_excess or not used[0]):
            break
        if abs(change) > _TELLING_CHANGE:
            slope *= min(max((excess - last_excess) / change / slope, 0.5), 2)
        if not best and tries > 2:
            margin *= 2
        aim = margin + min(_SLOPE_DOUBT * abs(excess), margin)
        change = _limited(-(excess + aim) / slope)
        shift, last_excess = shift + change, excess
    return best or last


def _search_each(plan: Plan, goal: NoiseGoal, measure: Measure, bias: Floats) -> _Try:
    """The first try that is within the goal in every channel, or a few patches from it.

    `measure` gives each value's squared error. The channels disturb each other, so those with room
    to spare are relaxed less and less.
    """
    allowed, most = goal.allowed, goal.most
    # The worst of many channels lies further out, and short ones scatter more.
    scatter = math.sqrt(math.log(2 * len(allowed)) / plan.length)
    margin = max(_MARGINS[NoiseGoal], _SCATTER * scatter)
    misses = _excess(plan.noise(plan.steps), allowed) + bias + margin
    steps = _corrected(plan, plan.steps, np.where(allowed > 0, misses, 0), _MAX_CHANGE)
    for tries in range(_MAX_TRIES):
        layers = plan.encode(steps)
        squares = measure(layers)
        used = squares.sum(1)
        misses = np.where(used > 0, _excess(used, allowed) + margin * _GROWTH**tries, 0)
        has_room = tries == 0 and np.median(misses) < -max(_ROOM * margin, goal.leeway)
        if not has_room:
            patches = _worst_places(squares[used > most], most[used > most])
            if _PATCH_BYTES * len(patches) <= _PATCH_SHARE * _size(layers)[0]:
                break
        misses *= np.where(misses > 0, _OVERSHOOT, _RELAXING**tries)
        steps = _corrected(plan, steps, misses, _MAX_RELAXING / 2**tries)
    return _Try(layers, used, _excess(used, plan.noise(steps)))


def _corrected(plan: Plan, steps: Floats, misses: Floats, most_growth: float) -> Floats:
    """The steps that the plan expects to lower the log of each channel's noise by its miss.

    A stepped channel's noise jumps about, so each channel keeps its best guess, not its last.
    """
    start, left, shifts = plan.noise(steps), misses, np.zeros(len(steps))
    best, least_cost = shifts, np.full(len(steps), np.inf)
    for _ in range(_GUESSES):
        shifts = (shifts - left / _USUAL_SLOPE).clip(-_MAX_CHANGE, most_growth)
        left = misses + _excess(plan.noise(steps * np.exp(shifts)), start)
        cost = np.where(left > 0, _COST_OF_A_MISS * left, -left)
        best, least_cost = np.where(cost < least_cost, shifts, best), np.minimum(cost, least_cost)
    return steps * np.exp(best)


def _limited(change: float) -> float:
    return min(max(change, -_MAX_CHANGE), _MAX_CHANGE)


def _size(layers: Layers) -> Floats:
    return np.array([len(layers.payload(_NO_PLACES, np.zeros(0)))], np.float64)


def _excess(used: Floats, allowed: Floats) -> Floats:
    logs = np.log(used + math.ulp(0)) - np.log(allowed + math.ulp(0))
    return logs.clip(-_MAX_EXCESS, _MAX_EXCESS)


def _worst_places(squares: Floats, allowed: Floats) -> Ints:
    """The fewest flat places without whose squared errors each row's sum is allowed."""
    order = np.argsort(squares, 1)
    is_past = np.take_along_axis(squares, order, 1).cumsum(1) > allowed[:, None]
    return np.sort((order + squares.shape[1] * np.arange(len(order))[:, None])[is_past])
