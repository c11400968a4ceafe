"""Whether code runs on real tensors or is being recorded as a graph."""

import torch


def compiling() -> bool:
    """True inside `torch.compile`, whose graph may hold custom operators or break for a call."""
    return torch.compiler.is_dynamo_compiling()


def exporting() -> bool:
    """True while a graph is recorded that cannot leave torch or branch on a tensor's values."""
    # In torch 2.11, `is_exporting` is true inside `torch.compile` as well.
    return not compiling() and (torch.compiler.is_exporting() or torch.jit.is_tracing())  # type: ignore[attr-defined]
