"""Measure a quantizer on a set of sequences."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.seeding import generator
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.metrics import CodeUsage, RunningError, code_counts, usage_of_counts
from nnvq_torch.quantizers.base import Quantizer
from nnvq_torch.training.online import AdaptiveQuantizer

_OVERLOAD_FRAMES = 32
_RECOVERY_FRAMES = 256


class Score(NamedTuple):
    """Quality and code use over a whole data set."""

    snr_db: float
    mse: float
    bits_per_vector: float
    usage: CodeUsage


def score(
    model: Quantizer, data: Sequences, encode: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Score:
    """Encode each sequence from a fresh state, with `model.encode` by default, and decode it."""
    error = RunningError()
    counts = torch.zeros(model.stages, model.codebook_size, dtype=torch.int64, device="cpu")
    for x, mask in data.batches(model.like):
        codes = (encode or model.encode)(x, mask)
        error.add(x[mask], model.decode(codes)[mask])
        counts += code_counts(codes, model.codebook_size).cpu()
    return Score(error.snr_db, error.mse, model.mean_bits(counts), usage_of_counts(counts))


def recovers(model: AdaptiveQuantizer, data: Sequences) -> bool:
    """Whether the error returns to its usual size after overload.

    The decoder is stable by construction, but an adaptive scale in a loop with the search can feed
    on its own quantization noise and never come down.
    """
    x, _ = data.select(data.lengths == data.lengths.max()).select(slice(16)).padded(model.like)
    x = x.repeat(1, -(-_RECOVERY_FRAMES // x.shape[1]), 1)[:, :_RECOVERY_FRAMES]
    noise = torch.randn(
        len(x), _OVERLOAD_FRAMES, model.dim, generator=generator(0), device="cpu"
    ).to(x)
    jumped = torch.cat([noise[:, :1].expand_as(noise), noise])
    overload = model.units.restore(10 * jumped)
    streams = torch.cat([torch.cat([x[:, :_OVERLOAD_FRAMES], overload]), x.repeat(3, 1, 1)], 1)
    errors = model.decode(model.encode(streams, beam=1)) - streams
    errors = (errors / model.units.spread)[:, -_OVERLOAD_FRAMES:].square().mean((1, 2)).view(3, -1)
    return bool((errors[1:] <= 4 * errors[0] + 1).all())
