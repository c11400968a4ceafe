"""CUDA graphs, for loops whose many small launches take longer than their work."""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch.kernels.forms import torch_only
from nnvq_torch.kernels.tracing import compiling, exporting

_FEWEST_SPANS = 4  # a recording costs about as much as two plain calls


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Any]
    outputs: Sequence[Tensor]


class _Recorder(threading.local):
    """A thread's stream and latest graph for each device.

    Each new stream would get cuBLAS workspaces of its own, and each new memory pool would stay
    reserved. So all graphs share the pool that the latest one keeps alive.
    """

    def __init__(self) -> None:
        self.streams: dict[torch.device, torch.cuda.Stream] = {}
        self.latest: dict[torch.device, torch.cuda.CUDAGraph] = {}


_recorder = _Recorder()


class Replayed:
    """A function that, on a GPU, is recorded on its second call with like arguments and replayed.

    Its first argument is a tensor, and the others are tensors or hashable. It must read no value
    back to the host and draw no random number. Its results last until the next replay of anything.
    """

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._recordings: dict[Hashable, _Recording | None] = {}

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        if not can_replay(args[0]):
            return self._function(*args)
        key = tuple((arg.shape, arg.dtype) if isinstance(arg, Tensor) else arg for arg in args)
        if key not in self._recordings:
            self._recordings[key] = None
            with _side_stream(args[0].device):  # kernels are compiled, and libraries set up, here
                return self._function(*args)
        recording = self._recordings[key] = self._recordings[key] or self._record(args)
        for kept, arg in zip(recording.inputs, args, strict=True):
            if isinstance(arg, Tensor):
                kept.copy_(arg)
        recording.graph.replay()
        return recording.outputs

    def _record(self, args: Sequence[Any]) -> _Recording:
        device, graph = args[0].device, torch.cuda.CUDAGraph()
        inputs = [arg.clone() if isinstance(arg, Tensor) else arg for arg in args]
        latest = _recorder.latest.get(device)
        with _side_stream(device):
            # This makes tensors for torch's generator, which the host's own graphs must update.
            with torch.inference_mode(False):
                graph.capture_begin(
                    latest.pool() if latest else None, capture_error_mode="thread_local"
                )
            try:
                outputs = self._function(*inputs)
            finally:
                graph.capture_end()
        _recorder.latest[device] = graph
        return _Recording(graph, inputs, outputs)


def can_replay(x: Tensor) -> bool:
    """Whether work on `x` may be recorded: not if someone else is recording it already."""
    if not x.is_cuda or compiling() or exporting() or torch_only():
        return False
    return not torch.cuda.is_current_stream_capturing()


def over_spans(
    function: Callable[..., Sequence[Tensor]], frames: int, state: Tensor, *inputs: Tensor
) -> list[Tensor]:
    """`state, *outputs = function(state, *inputs)`, `frames` frames at a time, with no gradient.

    Inputs and outputs are `[rows, T, ...]`. Returns the last state and the joined outputs.
    """
    total = inputs[0].shape[1]
    run = Replayed(function) if total >= _FEWEST_SPANS * frames else function
    joined: list[Tensor] = []
    for first in range(0, total, frames):
        state, *outputs = run(state, *(part[:, first : first + frames] for part in inputs))
        joined = joined or [part.new_empty((len(part), total, *part.shape[2:])) for part in outputs]
        for whole, part in zip(joined, outputs, strict=True):
            whole[:, first : first + frames] = part
    return [state.clone(), *joined]


@contextmanager
def _side_stream(device: torch.device) -> Iterator[None]:
    """The default stream cannot be recorded."""
    if device not in _recorder.streams:
        _recorder.streams[device] = torch.cuda.Stream(device)
    side, current = _recorder.streams[device], torch.cuda.current_stream(device)
    side.wait_stream(current)
    with torch.cuda.stream(side):
        yield
    current.wait_stream(side)
