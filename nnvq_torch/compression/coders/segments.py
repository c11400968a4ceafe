"""Cutting long sequences into segments that a recurrent quantizer codes side by side."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch.quantizers.base import Quantizer

_SHORTEST = 256
_UNCUT = 1024  # cutting a shorter sequence saves less time than measuring its cost takes
_AMPLE_SEGMENTS = 2048  # more than these are searched no faster
_WARM_UP_SHARE = 1 / 256  # of a segment, at most
# What restarts may add, as a share of the error: 0.02 dB, as the probes miss a slow tail.
_ADDED_ERROR = 0.004
_PROBES, _PROBE_FRAMES = 256, 32


@dataclass(frozen=True)
class Segments:
    """Segment i holds `step + warm_up` frames from frame `i * step`, of a sequence of `frames`.

    Each but the first repeats the last `warm_up` frames of the one before, and drops their output.
    """

    frames: int
    step: int
    warm_up: int

    @staticmethod
    def equal(frames: int, longest_step: int, warm_up: int) -> "Segments":
        """The fewest segments of at most that step, as equal as they can be."""
        count = Segments(frames, longest_step, warm_up).count
        return Segments(frames, ceil_div(frames - warm_up, count), warm_up)

    @property
    def count(self) -> int:
        """Segments in a sequence."""
        return ceil_div(self.frames - self.warm_up, self.step)

    @property
    def length(self) -> int:
        """Frames in a whole segment."""
        return self.step + self.warm_up

    @property
    def coded(self) -> int:
        """Frames in all of a sequence's segments."""
        return self.frames + (self.count - 1) * self.warm_up

    def cut(self, x: Tensor) -> Tensor:
        """`[sequences, frames, dim]` to `[sequences, count, length, dim]`."""
        x = padded(x, self.count * self.step + self.warm_up)
        return x.unfold(1, self.length, self.step).mT

    def covering(self, first: int, stop: int) -> slice:
        """The segments whose outputs hold these frames."""
        ends = (max(0, frame - self.warm_up) // self.step for frame in (first, stop - 1))
        return slice(next(ends), next(ends) + 1)

    def join(self, outputs: Tensor) -> Tensor:
        """Undo `cut`, for consecutive segments; the result starts where the first of them does."""
        rest = outputs[:, :, self.warm_up :].flatten(1, 2)
        return torch.cat([outputs[:, 0, : self.warm_up], rest], 1) if self.warm_up else rest


def padded(x: Tensor, length: int) -> Tensor:
    """`[sequences, T, width]`, made `length` long by repeating its last row."""
    missing = length - x.shape[1]
    return torch.cat([x, x[:, -1:].expand(-1, missing, -1)], 1) if missing else x


def plan_segments(model: Quantizer, x: Tensor) -> Segments:
    """Segments as short as they can be for `[sequences, frames, dim]` at almost no added error.

    A restart costs little on a rough signal, but a smooth one needs many frames to lock on.
    """
    sequences, frames, _ = x.shape
    if not model.state_size:
        return Segments(frames, 1, 0)
    step = max(_SHORTEST, sequences * frames // _AMPLE_SEGMENTS)
    costs = _restart_costs(model, x) if frames > max(step, _UNCUT) else []
    while costs and step < frames:
        for warm_up, cost in enumerate(costs[: int(step * _WARM_UP_SHARE) + 1]):
            if cost <= _ADDED_ERROR * step:
                return Segments.equal(frames, step, warm_up)
        step += step // 2
    return Segments(frames, frames, 0)


def _restart_costs(model: Quantizer, x: Tensor) -> list[float]:
    """For each warm-up, the error that a restart adds after it, in usual frames' errors."""
    spans = x.unfold(1, 2 * _PROBE_FRAMES, 1).mT
    places = torch.arange(_PROBES, device=x.device) * (spans.shape[:2].numel() - 1) // _PROBES
    spans = spans[places // spans.shape[1], places % spans.shape[1]]
    both = torch.cat([spans, spans.roll(_PROBE_FRAMES, 1)])
    errors = (model.decode(model.encode(both, beam=1)).double() - both).square().sum(-1)
    running, restarted = errors[:_PROBES, _PROBE_FRAMES:], errors[_PROBES:, :_PROBE_FRAMES]
    added = (restarted - running).mean(0).flip(0).cumsum(0).flip(0)
    return (added / running.mean().clamp(min=1e-300))[: _PROBE_FRAMES // 2 + 1].tolist()
