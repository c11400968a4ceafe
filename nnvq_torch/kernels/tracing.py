"""Whether code runs on real tensors or is being recorded as a graph."""

import torch


def exporting() -> bool:
    """True while a graph is recorded, which cannot leave torch or branch on a tensor's values."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()  # type: ignore[attr-defined]


def compiling() -> bool:
    """True inside `torch.compile`, which can step out of its graph for a call."""
    return torch.compiler.is_compiling() and not torch.compiler.is_exporting()


def tracing() -> bool:
    """True in either of those."""
    return torch.compiler.is_compiling() or exporting()
