"""Whether a quantizer with memory will gain on some data, before any training."""

from typing import Any

import numpy as np
import torch

from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError

_VECTORS, _PIECE = 1 << 16, 256


def frame_correlation(data: Any) -> float:
    """How alike each frame and the next are, about the mean of all frames.

    `PredictiveNNVQ` saves few bits below about 0.5, and a third or more from about 0.8.

    Args:
        data: A tensor or array `[..., T, dim]`, or a list of `[T_i, dim]`. A sample is read.

    Returns:
        The correlation, from -1 to 1; 0 for data that is constant or has no order.

    Example:
        >>> from nnvq_torch import gauss_markov
        >>> round(frame_correlation(gauss_markov(20_000, dim=1, a=0.9)), 1)
        0.9
    """
    first = data[0] if isinstance(data, list | tuple) and data else data
    if np.ndim(first) < 2:
        raise InputError(f"data must be [..., T, dim], got shape {tuple(np.shape(first))}")
    sample = Sequences.of(data, np.shape(first)[-1]).subset(
        _VECTORS, _PIECE, np.random.default_rng(0)
    )
    x, mask = sample.padded(torch.empty(0, dtype=torch.float64, device="cpu"))
    x = x - x[mask].mean(0)
    before, after = x[:, :-1][mask[:, 1:]], x[:, 1:][mask[:, 1:]]
    size = float(before.norm() * after.norm())
    return float((before * after).sum()) / size if size else 0.0
