"""The figures that the library reports."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from nnvq_torch.errors import InputError

MAX_SNR_DB = 200.0  # stands for a perfect copy, so that figures stay valid JSON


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
    x, x_hat = (part.detach().cpu().double().reshape(-1, x.shape[-1]) for part in (x, x_hat))
    return decibels(float(x.var(0, correction=0).mean()), float((x - x_hat).square().mean()))


def code_counts(codes: Tensor, codebook_size: int) -> Tensor:
    """`[..., stages]` codes to `[stages, codebook_size]` counts. Absent codes are left out."""
    columns = codes.reshape(-1, codes.shape[-1]).T + 1
    counts = columns.new_zeros((len(columns), codebook_size + 1))
    return counts.scatter_add_(1, columns, torch.ones_like(columns))[:, 1:].contiguous()


def usage_of_counts(counts: Tensor) -> CodeUsage:
    """`CodeUsage` of `[stages, codebook_size]` counts."""
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return CodeUsage((counts > 0).float().mean(1), torch.special.entr(shares).sum(1).exp())


def code_usage(codes: Tensor, codebook_size: int) -> CodeUsage:
    """Share of codewords used, and perplexity, for each stage of `[..., stages]` codes."""
    return usage_of_counts(code_counts(codes, codebook_size))
