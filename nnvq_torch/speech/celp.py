"""Analysis by synthesis: choose each subframe's pitch and excitation by the weighted error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nnvq_torch.speech import lpc
from nnvq_torch.speech.excitation import Choice, Context, Excitation, log_response
from nnvq_torch.speech.pitch import HISTORY, Pitch, PitchPredictor

_CACHED_SEGMENTS = 8
_MAX_EXCITATION = 1e5  # no encoder comes near it, but arbitrary taps would grow without bound


class Side(NamedTuple):
    """What both ends know of each subframe; all are `[rows, T, ...]`."""

    weighting: Tensor  # [order + 1]: the residual's error is weighed by the inverse of this filter
    log_size: Tensor  # ln of the deviation to expect of the residual
    cues: Tensor  # [CUES]
    stages: Tensor  # of each excitation vector; with none, the subframe is silent


class Analysis(NamedTuple):
    """The search's result, `[T, rows, ...]`; `choice` and `context` have a row for each vector."""

    pitch: Pitch
    choice: Choice
    context: Context
    excitation: Tensor
    target: Tensor  # the weighted signal that each subframe had to match
    errors: Tensor  # [vectors, rows, vector], what was left of it
    state: Tensor  # [rows, state_size]


class Celp(nn.Module):
    """A pitch predictor, and an excitation whose vectors divide its subframe."""

    def __init__(self, order: int, pitch: PitchPredictor, excitation: Excitation) -> None:
        super().__init__()
        self.pitch, self.excitation = pitch, excitation
        self.vector = excitation.codewords.weight.shape[-1]
        self._state_sizes = [HISTORY, order, 1, excitation.state_size]
        self.state_size = sum(self._state_sizes)

    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start afresh."""
        self.pitch.reset_parameters(generator)
        self.excitation.reset_parameters(generator)

    @torch.no_grad()
    def search(
        self,
        residual: Tensor,
        estimates: Tensor,
        side: Side,
        beam: int,
        state: Tensor | None = None,
    ) -> Analysis:
        """Code the prediction residual, `[rows, T, subframe]`.

        Lags are sought near `estimates`, `[rows, T]`, or where those are 0, near the last lag.
        """
        state = residual.new_zeros((len(residual), self.state_size)) if state is None else state
        history, error, last_lag, memory = state.split(self._state_sizes, 1)
        lag = last_lag[:, 0].long()
        find_pitch, find_codes = self.pitch.searcher(lag.device), self.excitation.searcher(beam)
        responses = lpc.impulse_response(side.weighting, self.pitch.subframe)
        known = self._log_scale(side), side.cues, side.stages
        subframes, vectors = [], []
        inputs = residual, estimates, side.weighting, responses, *known
        for wanted, estimate, weighting, response, log_scale, cues, stages in _by_time(inputs):
            matrix = lpc.convolution_matrix(response)
            target = _apply(lpc.with_ringing(weighting, wanted, error), matrix)
            pitch, periods = find_pitch(history, estimate.where(estimate > 0, lag), target, matrix)
            lag, taps = pitch.lag, pitch.taps * (stages > 0)[:, None]
            given = log_scale, cues, stages, lag, taps, response[:, : self.vector]
            error = target - _apply(taps, pitch.filtered)
            history = torch.cat([history, _apply(taps, periods)], 1)
            excitation = history[:, HISTORY:]
            for first in range(0, wanted.shape[1], self.vector):
                span = slice(first, first + self.vector)
                so_far = history[:, HISTORY + first - self.vector : HISTORY + span.stop].clone()
                context = Context(*given, so_far)
                choice, output, memory = find_codes(error[:, span], context, memory)
                innovation = lpc.fir_from_rest(weighting, output)
                excitation[:, span] += innovation
                error[:, span] -= output
                if span.stop < wanted.shape[1]:
                    error[:, span.stop :] -= _apply(innovation, matrix[:, span, span.stop :])
                vectors.append((choice, context, error[:, span]))
            history = history[:, -HISTORY:]
            subframes.append((pitch, excitation, target))
        state = torch.cat([history, error[:, -self._state_sizes[1] :], lag[:, None], memory], 1)
        (pitch, excitation, target), (choice, context, errors) = _stack(subframes), _stack(vectors)
        return Analysis(pitch, choice, context, excitation, target, errors, state)

    @torch.no_grad()
    def excite(self, lags: Tensor, taps: Tensor, choice: Choice, side: Side) -> Tensor:
        """The excitation, `[rows, T, subframe]`, of `[rows, T]` choices, one to a subframe."""
        taps = taps * (side.stages > 0)[..., None]
        innovations = in_batches(self._innovations, lags, taps, *choice, *side)
        repeat, history = self.pitch.periods(lags.device), taps.new_zeros((len(taps), HISTORY))
        for first, weights, excitation in _by_time((lags - 1, taps, innovations)):
            excitation += _apply(weights, repeat(history, first, 3))
            excitation.clamp_(-_MAX_EXCITATION, _MAX_EXCITATION)
            history = torch.cat([history, excitation], 1)[:, -HISTORY:]
        return innovations

    def _innovations(
        self, lags: Tensor, taps: Tensor, codes: Tensor, gain: Tensor, *known: Tensor
    ) -> Tensor:
        side, unused = Side(*known), taps[..., :0]
        context = Context(self._log_scale(side), side.cues, side.stages, lags, taps, unused, unused)
        memory = taps.new_zeros((len(taps), self.excitation.state_size))
        outputs = self.excitation(_time_first(Choice(codes, gain)), _time_first(context), memory)
        return lpc.fir_from_rest(side.weighting, outputs.transpose(0, 1))

    def _log_scale(self, side: Side) -> Tensor:
        return log_response(side.weighting, self.vector) + side.log_size[..., None]


def in_batches(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """`function` of segments, on a CPU so few at a time that their spectra stay in its cache."""
    rows = _CACHED_SEGMENTS if tensors[0].is_cpu else len(tensors[0])
    batches = zip(*(tensor.split(rows) for tensor in tensors), strict=True)
    return torch.cat([function(*batch) for batch in batches])


def _apply(vectors: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(vectors[:, None], matrices)[:, 0]


def _by_time(tensors: tuple[Tensor, ...]) -> Any:
    return zip(*(tensor.unbind(1) for tensor in tensors), strict=True)


def _time_first(record: Any) -> Any:
    return type(record)(*(part.transpose(0, 1) for part in record))


def _stack(records: Any) -> Any:
    """A sequence of like tuples of tensors, as one such tuple of stacked tensors."""
    if isinstance(records[0], Tensor):
        return torch.stack(records)
    parts = [_stack(part) for part in zip(*records, strict=True)]
    return records[0]._make(parts) if hasattr(records[0], "_make") else parts
