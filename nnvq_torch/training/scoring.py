"""Measure a quantizer on a set of sequences."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from nnvq_torch._utils.integers import ceil_div
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.metrics import CodeUsage, RunningError, code_counts, mean_bits, usage_of_counts

if TYPE_CHECKING:
    from nnvq_torch.quantizers.base import Quantizer

_OVERLOAD_FRAMES, _OVERLOAD_STDS = 32, 10
_RECOVERY_FRAMES, _RECOVERY_STREAMS = 256, 16


class Score(NamedTuple):
    """Quality and code use over a whole data set."""

    snr_db: float
    mse: float
    bits_per_vector: float
    usage: CodeUsage


def score(
    model: "Quantizer", data: Sequences, encode: Callable[[Tensor, Tensor], Tensor] | None = None
) -> Score:
    """Encode each sequence from a fresh state, with `model.encode` by default, and decode it."""
    error = RunningError()
    counts = torch.zeros(
        model.codes_per_frame, model.codebook_size, dtype=torch.int64, device="cpu"
    )
    for x, mask in data.batches(model.template):
        codes = (encode or model.encode)(x, mask)
        error.add(x[mask], model.decode(codes)[mask])
        counts += code_counts(codes, model.codebook_size).cpu()
    return Score(
        error.snr_db, error.mse, mean_bits(counts, model.code_lengths), usage_of_counts(counts)
    )


def recovers(model: "Quantizer", data: Sequences) -> bool:
    """Whether the error returns to its usual size after overload.

    The decoder is stable by construction, but an adaptive scale in a loop with the search can feed
    on its own quantization noise and never come down.
    """
    assert model.units is not None
    longest = data.select(data.lengths == data.lengths.max()).select(slice(_RECOVERY_STREAMS))
    x, _ = longest.padded(model.template)
    x = x.repeat(1, ceil_div(_RECOVERY_FRAMES, x.shape[1]), 1)[:, :_RECOVERY_FRAMES]
    shape = len(x), _OVERLOAD_FRAMES, model.dim
    noise = torch.randn(shape, generator=seeded_generator(0), device="cpu").to(x) * _OVERLOAD_STDS
    jump = noise[:, :1].expand_as(noise)
    # The same streams three times: after ordinary frames, after a jump, and after loud noise.
    starts = torch.cat([x[:, :_OVERLOAD_FRAMES], *map(model.units.denormalize, (jump, noise))])
    streams = torch.cat([starts, x.repeat(3, 1, 1)], 1)
    errors = (model.decode(model.encode(streams, beam=1)) - streams) / model.units.spread
    final_errors = errors[:, -_OVERLOAD_FRAMES:].square().mean((1, 2)).view(3, -1)
    return bool((final_errors[1:] <= 4 * final_errors[0] + 1).all())
