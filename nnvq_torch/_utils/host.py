"""What the host can know of a device's values without waiting for it."""

from typing import Any

import torch
from torch import Tensor


def may_hold(flags: Tensor) -> bool:
    """Whether any flag may be true. Only a CPU's are looked at, to skip work that does nothing."""
    return not flags.is_cpu or bool(flags.numpy().any())


class _Derived:
    """Stands for a module's buffers, so a copy of the module starts without it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class CallCount(_Derived):
    """The host's own count of training calls, which times the work that not every call does.

    A GPU's count is read once. From then on, this one also counts the batches that it skips.
    """

    def __init__(self) -> None:
        self.known: int | None = None

    def next(self, batches_seen: Tensor) -> int:
        """The number of this call, from 0."""
        call = self.known
        if batches_seen.is_cpu or not call:
            call = int(batches_seen.numpy(force=True))
        self.known = call + 1
        return call


class HostCopy(_Derived):
    """Tensors on their way to the CPU, sent for some calls before they are needed."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop the copy, as the tensors have changed."""
        self._sent: tuple[list[Tensor], torch.cuda.Event] | None = None

    def send_for(self, *tensors: Tensor) -> None:
        """Start copying."""
        if tensors[0].is_cuda:
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
            self._sent = copies, torch.cuda.current_stream(tensors[0].device).record_event()

    def take(self, *tensors: Tensor) -> list[Tensor]:
        """The tensors on the CPU. This waits only if they were not sent for in time."""
        if self._sent is None:
            return [tensor.cpu() for tensor in tensors]
        (copies, arrival), self._sent = self._sent, None
        if not arrival.query():
            arrival.synchronize()
        return copies


def to_device(tensor: Tensor, like: Tensor) -> Tensor:
    """A CPU tensor in the dtype and on the device of `like`, with no wait for that device."""
    tensor = tensor.to(like.dtype)
    return tensor.pin_memory().to(like, non_blocking=True) if like.is_cuda else tensor.to(like)
