"""Exact coding of whole numbers by a model that learns as it goes, in integers alone.

A linear predictor names the likeliest value. Then come questions: is the value zero, is it far off,
is it the likeliest, the next likeliest, and so on. Each answer's logit is a sum of biases, one for
each of a few contexts. So the model learns what no fixed law knows: that a sensor skips some
readings, or rests at one level. It is plain Python, which Numba compiles as it stands.
"""

import itertools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnvq_torch.kernels.forms import run_on_arrays
from nnvq_torch.kernels.range_coder import PROBABILITY_BITS, Stream, code_bit, code_bits

Ints = NDArray[np.int64]

MAX_VALUE = 1 << 38
_OWN_TAPS, _CROSS_TAPS = 32, 8  # earlier values of the channel, and this time's in earlier channels
_MAX_INPUT = 1 << 20  # of the predictor, so that its sums stay within 64 bits
_RATE, _EARLY_RATE, _EARLY_STEPS = 1600, 40 << 16, 200  # the predictor's, in 65,536ths
_RANKS = 48  # values that are asked about; any other is far off
_FINE_LEVEL = 14  # past this level of the errors, their low bits go uncoded
_SLOTS, _CONTEXTS = 1 << 17, 6
_LOGIT_BITS, _MAX_LOGIT = 12, 15  # logits are to base 2
_MOST_BYTES_A_VALUE = 2 * _RANKS + 20

# The probability for each 64th of a logit. The constant is 2 ** (-1 / 64), times 2 ** 60.
_ODDS = itertools.accumulate(
    range(2 * 64 * _MAX_LOGIT), lambda odds, _: odds * 0xFD3E0C0CF486C17 >> 60, initial=1 << 75
)
_PROBABILITIES = np.array([(1 << 60 + PROBABILITY_BITS) // ((1 << 60) + odds) for odds in _ODDS])
# A bias moves by Newton's step. Its curvature, in 65,536ths, is capped so that it keeps moving.
_MAX_CURVATURE = 48 << 16
_STEPS = np.array([(7 << 16) // (8 + eighths) for eighths in range((_MAX_CURVATURE >> 13) + 1)])


class _Model(NamedTuple):
    slots: NDArray[np.int32]  # [_SLOTS, 2]: a bias and its curvature
    chosen: Ints  # [_CONTEXTS]: the slots of the present question
    weights: Ints  # [taps], in 65,536ths
    inputs: Ints  # [_CROSS_TAPS + channels, _OWN_TAPS + T]: the values so far, after zeros


def encode_adaptive(values: Ints, are_changes: bool) -> bytes:
    """Code `[channels, T]` values within ±`MAX_VALUE`. Only changes are worth predicting."""
    stream = Stream.for_writing(_MOST_BYTES_A_VALUE * values.size)
    _run(stream, np.ascontiguousarray(values), are_changes)
    return stream.finish()


def decode_adaptive(content: bytes, shape: tuple[int, int], are_changes: bool) -> Ints:
    """Undo `encode_adaptive`. Any bytes give some values."""
    values = np.zeros(shape, np.int64)
    _run(Stream.for_reading(content), values, are_changes)
    return values


def adaptive_bytes(values: Ints) -> Ints:
    """What `encode_adaptive` spends on each channel of these changes."""
    return np.diff(
        _run(Stream.for_writing(_MOST_BYTES_A_VALUE * values.size), values, True), prepend=0
    )


def _run(stream: Stream, values: Ints, are_changes: bool) -> Ints:
    """Returns the stream's length after each channel."""
    inputs = np.zeros(np.add(values.shape, (_CROSS_TAPS, _OWN_TAPS)), np.int64)
    chosen, weights = np.zeros(_CONTEXTS, np.int64), np.zeros(_OWN_TAPS + _CROSS_TAPS, np.int64)
    model = _Model(np.zeros((_SLOTS, 2), np.int32), chosen, weights, inputs)
    ends = np.zeros(len(values), np.int64)
    run_on_arrays(code_rows, stream, values, are_changes, model, ends)
    return ends


def code_rows(stream: Stream, values: Ints, are_changes: bool, model: _Model, ends: Ints) -> None:
    """Write `values`, or read into them. Predictions and errors are in sixteenths."""
    for channel in range(len(values)):
        row = model.inputs[_CROSS_TAPS + channel]
        model.weights[:] = 0
        fast = slow = 256  # mean sizes of the errors, in sixteenths of those
        total = last = run = zeros = 0
        for time in range(values.shape[1]):
            own, cross = row[time : time + _OWN_TAPS], model.inputs[channel:, _OWN_TAPS + time]
            prediction, power = _predict(model.weights, own, cross) if are_changes else (0, 0)
            scale, recent = fast + slow >> 5, max(-3, min(last, 3))
            level = _level(2 + scale)
            _choose(model, 0, 0, channel, 0, 0)
            _choose(model, 1, 1, level, min(4 * abs(prediction) // (scale + 5), 15), 0)
            _choose(model, 2, 2, channel, _level(2 + run), zeros >> 13)
            _choose(model, 3, 3, channel, total, 0)
            moved = int(cross[_CROSS_TAPS - 1] != 0) + 2 * min(abs(own[_OWN_TAPS - 2]), 2)
            _choose(model, 4, 4, channel, recent, moved)
            value = values[channel, time]
            if _ask(stream, model, 5, 3 - level, value == 0):
                value = 0
            else:
                value = _code_other(
                    stream, model, value, prediction, level, (channel, total, recent)
                )
            values[channel, time] = value
            row[_OWN_TAPS + time] = max(-_MAX_INPUT, min(value, _MAX_INPUT))
            error = 16 * row[_OWN_TAPS + time] - prediction
            if power:
                _learn(model.weights, own, cross, error, power, time)
            size = 16 * abs(16 * value - prediction)
            fast, slow = fast + (size - fast >> 2), slow + (size - slow >> 5)
            run, zeros = (run + 1) * (value == 0), zeros + ((value == 0) * 65535 - zeros >> 3)
            total, last = (total + value) * are_changes, value
        ends[channel] = stream.registers[-1]


def _code_other(
    stream: Stream,
    model: _Model,
    value: int,
    prediction: int,
    level: int,
    place: tuple[int, int, int],
) -> int:
    """A value that is not zero. Candidates go outward from the prediction."""
    channel, total, recent = place
    centre, shift = prediction + 8 >> 4, max(level - _FINE_LEVEL + 2 >> 1, 0)
    side, half = 1 if prediction >= 16 * centre else -1, 1 << shift >> 1
    offset = side * (value - centre) + half
    rank = 2 * (offset >> shift) - 1 if offset >> shift > 0 else -2 * (offset >> shift)
    _choose(model, 0, 5, channel, 0, 0)
    _choose(model, 1, 6, level, 0, 0)
    _choose(model, 2, 7, channel, int(recent == 0), 0)
    if _ask(stream, model, 3, -8, rank >= _RANKS):
        rank = _RANKS + _code_far(stream, model, channel, rank - _RANKS, MAX_VALUE >> shift)
    else:
        level, asked = level - 2 * shift, 0
        fraction = 3 if shift else min(abs(prediction - 16 * centre) // 3, 2)
        while asked < _RANKS - 1:
            candidate = centre + side * (_outward(asked) << shift)
            _choose(model, 0, 10, asked, 0, 0)
            _choose(model, 1, 11, min(asked, 4), level >> 1, fraction)
            _choose(model, 2, 12, channel, abs(candidate), shift)
            _choose(model, 3, 13, channel, total + candidate, shift)
            _choose(model, 4, 14, channel, recent, candidate)
            _choose(model, 5, 15, channel, level, 0)
            if (candidate or shift) and _ask(stream, model, 6, 5 - level, asked == rank):
                break
            asked += 1
        rank = asked
    offset = (_outward(rank) << shift) + code_bits(stream, shift, offset)
    return max(-MAX_VALUE, min(centre + side * (offset - half), MAX_VALUE))


def _code_far(stream: Stream, model: _Model, channel: int, number: int, limit: int) -> int:
    """An Exp-Golomb code whose length is learned."""
    width = 0
    while 1 << width <= 8 * limit:
        _choose(model, 0, 8, channel, width, 0)
        _choose(model, 1, 9, channel, 0, 0)
        if _ask(stream, model, 2, 0, number + 16 >> width < 32):
            break
        width += 1
    return (16 << width) + code_bits(stream, width + 4, number + 16) - 16


def _outward(rank: int) -> int:
    """0, 1, -1, 2, -2 and so on."""
    return rank + 1 >> 1 if rank & 1 else -(rank >> 1)


def _level(x: int) -> int:
    """Twice log2 of a number from 2 up, roughly."""
    exponent = 1
    while x >> exponent > 1:
        exponent += 1
    return 2 * exponent + (x >> exponent - 1 & 1)


def _choose(model: _Model, place: int, kind: int, a: int, b: int, c: int) -> None:
    """Give the next question the slot for this kind of context, with these three values."""
    mixed = kind * 0x9E3779B1 + (a & 0xFFFF) * 0x85EBCA77
    mixed += (b & 0xFFFF) * 0xC2B2AE3D + (c & 0xFFFF) * 0x27D4EB2F
    model.chosen[place] = mixed >> 15 & _SLOTS - 1


def _ask(stream: Stream, model: _Model, contexts: int, halves: int, answer: bool) -> bool:
    """Write or read an answer, and learn from it. Its logit starts at so many halves."""
    slots, logit = model.slots, halves << _LOGIT_BITS - 1
    for index in range(contexts):
        logit += slots[model.chosen[index], 0]
    place = (logit >> _LOGIT_BITS - 6) + 64 * _MAX_LOGIT
    probability = _PROBABILITIES[max(0, min(place, len(_PROBABILITIES) - 1))]
    answer = code_bit(stream, probability, answer)
    miss = (int(answer) << PROBABILITY_BITS) - probability
    curvature = probability * ((1 << PROBABILITY_BITS) - probability) >> PROBABILITY_BITS
    for index in range(contexts):
        slot = model.chosen[index]
        slots[slot, 1] = min(slots[slot, 1] + curvature, _MAX_CURVATURE)
        slots[slot, 0] += miss * _STEPS[slots[slot, 1] >> 13] + (1 << 19) >> 32 - _LOGIT_BITS
    return answer


def _predict(weights: Ints, own: Ints, cross: Ints) -> tuple[int, int]:
    """The prediction, and the sum of its inputs' squares."""
    total = power = 0
    for tap in range(_OWN_TAPS):
        total, power = total + weights[tap] * own[tap], power + own[tap] * own[tap]
    for tap in range(_CROSS_TAPS):
        total, power = (
            total + weights[_OWN_TAPS + tap] * cross[tap],
            power + cross[tap] * cross[tap],
        )
    return max(-16 * _MAX_INPUT, min(total + (1 << 11) >> 12, 16 * _MAX_INPUT)), power


def _learn(weights: Ints, own: Ints, cross: Ints, error: int, power: int, time: int) -> None:
    """A step of normalized least mean squares, in which a large error counts for less."""
    rate = _RATE + _EARLY_RATE // (time + _EARLY_STEPS)
    gain = (rate * error << 20) // (power + (error * error >> 6) + 8)
    for tap in range(_OWN_TAPS):
        weights[tap] += gain * own[tap] + (1 << 23) >> 24
    for tap in range(_CROSS_TAPS):
        weights[_OWN_TAPS + tap] += gain * cross[tap] + (1 << 23) >> 24


# What `code_rows` calls.
COMPILED = _code_other, _code_far, _outward, _level, _choose, _ask, _predict, _learn
