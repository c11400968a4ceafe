"""The figures that the library reports."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.errors import InputError

MAX_SNR_DB = 200.0  # stands for a perfect copy, so that figures stay valid JSON
_ORIGIN_VECTORS = 1024
_VALUES_AT_ONCE = 1 << 17


class CodeUsage(NamedTuple):
    """How evenly each stage's codewords are chosen."""

    used: Tensor  # [stages], the share of codewords that occur at all
    perplexity: Tensor  # [stages], 2 ** entropy: `codebook_size` if all are equally likely


def decibels(signal: float, noise: float) -> float:
    """10 log10(signal / noise), within ±`MAX_SNR_DB`."""
    if noise == 0 or signal == 0:
        return MAX_SNR_DB if noise == 0 else -MAX_SNR_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -MAX_SNR_DB), MAX_SNR_DB)


def snr_db(x: Tensor, x_hat: Tensor) -> float:
    """Variance of `x` about its per-dimension mean over the mean squared error, in dB.

    Both are `[..., dim]`.
    """
    x, x_hat = torch.as_tensor(x), torch.as_tensor(x_hat)
    if x.shape != x_hat.shape or x.numel() == 0:
        raise InputError(
            f"x and x_hat must share a non-empty shape, got {tuple(x.shape)} "
            f"and {tuple(x_hat.shape)}"
        )
    error = RunningError()
    error.add(x.detach(), x_hat.detach())
    return error.snr_db


class RunningError:
    """`snr_db` and the mean squared error, of data that comes a batch at a time."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = torch.empty(0, device="cpu")
        self._sums = torch.zeros(
            3, 1, dtype=torch.float64, device="cpu"
        )  # of offsets, their squares, errors²

    def add(self, x: Tensor, x_hat: Tensor) -> None:
        """Take in `[..., dim]` values and their copies."""
        x, x_hat = (part.cpu().reshape(-1, x.shape[-1]) for part in (x, x_hat))
        if not self.count:  # sums of squares about zero would cancel on offset data
            self._origin = x[:_ORIGIN_VECTORS].double().mean(0)
        step = max(1, _VALUES_AT_ONCE // x.shape[1])
        for wanted, found in zip(x.split(step), x_hat.split(step), strict=True):
            offsets, errors = wanted.double() - self._origin, wanted.double() - found
            terms = offsets.sum(0), offsets.square().sum(0), errors.square().sum(0)
            self._sums = self._sums + torch.stack(terms)
        self.count += len(x)

    @property
    def mse(self) -> float:
        """The mean squared error of an element."""
        return float(self._sums[2].mean()) / self.count

    @property
    def snr_db(self) -> float:
        """See `snr_db`."""
        mean, power, _ = self._sums / self.count
        return decibels(max(0.0, float((power - mean.square()).mean())), self.mse)


def code_counts(codes: Tensor, codebook_size: int) -> Tensor:
    """`[..., stages]` codes to `[stages, codebook_size]` counts. Absent codes are left out."""
    columns = codes.reshape(-1, codes.shape[-1]).T + 1
    counts = columns.new_zeros((len(columns), codebook_size + 1))
    return counts.scatter_add_(1, columns, torch.ones_like(columns))[:, 1:].contiguous()


def usage_of_counts(counts: Tensor) -> CodeUsage:
    """`CodeUsage` of `[stages, codebook_size]` counts."""
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return CodeUsage((counts > 0).float().mean(1), torch.special.entr(shares).sum(1).exp())


def mean_bits(counts: Tensor, code_lengths: Tensor | None) -> float:
    """Bits a vector, of codes that occur `[stages, codebook_size]` times."""
    if code_lengths is None:
        bits = math.log2(counts.shape[1]) * int(counts.sum())
    else:
        bits = int((counts * code_lengths.round().long().to(counts.device)).sum())
    return bits / max(1, int(counts[0].sum()))


def code_usage(codes: Tensor, codebook_size: int) -> CodeUsage:
    """Share of codewords used, and perplexity, for each stage of `[..., stages]` codes."""
    return usage_of_counts(code_counts(codes, codebook_size))
