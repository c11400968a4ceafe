"""How many operations a training step makes: on a CPU, a stand-in for a GPU's launches."""

from collections.abc import Callable
from typing import Any
from unittest import mock

from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import print_table
from benchmarks.steps import latents, settled_step
from nnvq_torch import CodebookVQ, PredictiveNNVQ
from nnvq_torch.kernels import forms


class _Counter(TorchDispatchMode):
    """Counts the operations that compute or copy, which views and allocations do not."""

    count = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func.namespace == "aten" and not (func.is_view or "empty" in func.__name__)
        return func(*args, **(kwargs or {}))


def operations(step: Callable[[], object]) -> int:
    """Torch's operations and our kernels. Dead codewords are sought every time, as on a GPU."""
    kernels = mock.patch.object(forms, "try_form", wraps=forms.try_form)
    unknown = mock.patch("nnvq_torch.layers.codebook.may_hold", return_value=True)
    with kernels as called, unknown, _Counter() as counter:
        step()
    return counter.count + called.call_count


def report() -> None:
    rows = []
    for kind in (PredictiveNNVQ, CodebookVQ):
        step, _ = settled_step(kind(64, 256, stages=2), latents(32, 200, 64, "cpu"))
        step()  # past the call that solves for the predictor
        counts = [operations(step) for _ in range(4)]
        rows.append([f"`{kind.__name__}`", min(counts), max(counts)])
    print_table("Operations in a training step", ["layer", "fewest", "most"], rows)
