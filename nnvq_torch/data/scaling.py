"""From values in a file's units, with gaps, to what a model trains on."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.data.framing import Framing
from nnvq_torch.data.gaps import bridged
from nnvq_torch.data.sequences import Sequences
from nnvq_torch.errors import InputError

_MEASURED_VALUES, _GLANCED_VALUES = 1 << 22, 1 << 14
_MAX_TRAINING_VALUES = 1 << 28  # that are converted; far more than any training visits
_FARTHEST = 1e12  # in the model's units, so that float32 can square it
_MIN_COMPLETE_SHARE = 0.95
_PIECE = 1 << 16
_LARGE_OFFSET = 1000  # standard deviations: float32's rounding is then 85 dB below the signal


def float64_like() -> Tensor:
    """For `Sequences` to give values as they are in their files."""
    return torch.empty(0, dtype=torch.float64, device="cpu")


def has_large_offset(data: Sequences) -> bool:
    """Whether float32 would lose a signal behind its mean."""
    return _is_large(*_moments(data, 1, _GLANCED_VALUES))


def with_scales(framing: Framing, data: Sequences, is_float64: bool) -> Framing:
    """`framing`, with the offsets and scales that a model of `data` needs, if any."""
    if framing.scale != "column" and not is_float64:
        return framing
    means, stds = _moments(data, framing.group, _MEASURED_VALUES)
    if framing.scale != "column":
        if not _is_large(means, stds):
            return framing
        stds = np.ones_like(stds)
    return replace(framing, offsets=means.tolist(), scales=stds.tolist())


def model_input(x: Tensor, framing: Framing, mean: Tensor) -> Tensor:
    """`[sequences, T, dim]` with gaps, as a model without its scales codes it.

    `mean` is the model's, in its device and dtype. Offsets are taken out in float64.
    """
    x = (
        x
        if framing.scales is None
        else framing.to_model_units(x.double()).clamp(-_FARTHEST, _FARTHEST)
    )
    return bridged(x.to(mean), mean)


def file_output(z: Tensor, framing: Framing) -> Tensor:
    """What such a model decodes, in the file's units."""
    return z if framing.scales is None else framing.to_file_units(z.cpu().double())


def training_vectors(data: Sequences, framing: Framing, has_gaps: bool) -> Sequences:
    """`data` in the model's units, without the vectors that have gaps.

    Where more than a few have one, as when a sensor was off, leaving them out could hide what the
    other columns did then. So only empty vectors go, and other gaps are bridged, as for coding.
    """
    if not has_gaps and framing.scales is None:
        return data
    pieces = data.subset(_MAX_TRAINING_VALUES // data.dim, _PIECE, np.random.default_rng(0))
    batches = [
        (framing.to_model_units(x).float(), mask) for x, mask in pieces.batches(float64_like())
    ]
    # A column without a scale is all gaps, and the model codes zeros in its place.
    unused = torch.from_numpy(np.resize(framing.scales or [1], data.dim) == 0)
    gaps = [x[..., ~unused].isnan() for x, _ in batches]
    complete = [mask & ~gap.any(-1) for (_, mask), gap in zip(batches, gaps, strict=True)]
    filled = [mask & ~gap.all(-1) for (_, mask), gap in zip(batches, gaps, strict=True)]
    counts = [sum(int(mask.sum()) for mask in masks) for masks in (complete, filled)]
    used = complete if counts[0] >= _MIN_COMPLETE_SHARE * counts[1] else filled
    mean = torch.cat([x[mask].nanmean(0, True) for x, mask in batches]).nanmean(0).nan_to_num()
    parts = [
        bridged(x.masked_fill(~mask[..., None], torch.nan), mean)[wanted]
        for (x, mask), wanted in zip(batches, used, strict=True)
    ]
    lengths = torch.cat([wanted.sum(1) for wanted in used]).numpy()
    if not lengths.any():
        raise InputError("the training data holds only gaps: NaN, fill values, or values past 1e30")
    starts, vectors = np.cumsum(lengths) - lengths, torch.cat(parts).numpy()
    return Sequences(data.dim, [vectors], np.zeros_like(starts), starts, lengths).select(
        lengths > 0
    )


def _moments(
    data: Sequences, group: int, values: int
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each column's mean and standard deviation, without its gaps, in about so many values."""
    sample = data.subset(max(256, values // data.dim), 64, np.random.default_rng(0))
    rows = sample.vectors(float64_like()).reshape(-1, data.dim // group)
    means = rows.nanmean(0).nan_to_num()
    stds = (rows - means).square().nanmean(0).sqrt().nan_to_num().numpy()
    varies = np.fmin.reduce(rows.numpy()) < np.fmax.reduce(rows.numpy())
    return means.numpy(), np.where(varies, stds, 0)


def _is_large(means: NDArray[np.float64], stds: NDArray[np.float64]) -> bool:
    return bool(((np.abs(means) > _LARGE_OFFSET * stds) & (stds > 0)).any())
