"""The figures that the library reports."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nnvq_torch.errors import InputError, check_int

MAX_SNR_DB = 200.0  # stands for a perfect copy, so that figures stay valid JSON
_VALUES_AT_ONCE = 1 << 17


class CodeUsage(NamedTuple):
    """How evenly each stage's codewords are chosen.

    Args:
        used: `[stages]`, the share of codewords that occur at all.
        perplexity: `[stages]`, 2 ** entropy: `codebook_size` if all are equally likely.
    """

    used: Tensor
    perplexity: Tensor


def decibels(signal: float, noise: float) -> float:
    """10 log10(signal / noise), within ±`MAX_SNR_DB`."""
    if noise == 0 or signal == 0:
        return MAX_SNR_DB if noise == 0 else -MAX_SNR_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), -MAX_SNR_DB), MAX_SNR_DB)


def snr_db(x: Any, x_hat: Any) -> float:
    """The variance of `x` about each dimension's mean over the mean squared error, in dB.

    Args:
        x: The original, a tensor or an array, `[samples]` or `[..., dim]`. Where it is NaN,
            nothing is counted.
        x_hat: Its copy, of the same shape.

    Returns:
        The signal-to-noise ratio; 200 for a perfect copy.

    Example:
        >>> x = torch.tensor([-1.0, 1.0])
        >>> round(snr_db(x, x + 0.01))
        40
    """
    x, x_hat = torch.as_tensor(x), torch.as_tensor(x_hat)
    if x.shape != x_hat.shape or x.numel() == 0:
        raise InputError(
            f"x and x_hat must share a non-empty shape, got {tuple(x.shape)} "
            f"and {tuple(x_hat.shape)}"
        )
    if x.ndim < 2:
        x, x_hat = x.reshape(-1, 1), x_hat.reshape(-1, 1)
    error = RunningError()
    error.add(x.detach(), x_hat.detach())
    return error.snr_db


class Fidelity(NamedTuple):
    """How close a copy is to the original, as a whole and at its worst."""

    snr_db: float
    worst_column: str  # its name, or else its position
    worst_column_snr_db: float
    largest_error: float  # in the original's units
    largest_error_column: str

    def __str__(self) -> str:
        return (
            f"worst column {self.worst_column!r} at {self.worst_column_snr_db:.2f} dB, "
            f"largest error {self.largest_error:.4g} in {self.largest_error_column!r}"
        )


class RunningError:
    """Each column's variance and error, of data that comes a batch at a time."""

    def __init__(self) -> None:
        self.count = 0  # of rows
        # Each of these becomes `[columns]`. `variation` is the sum of squares about the mean.
        zero = torch.zeros(1, dtype=torch.float64, device="cpu")
        self.present = self._mean = self.variation = self._noise = self._largest = zero

    def add(self, x: Tensor, x_hat: Tensor) -> None:
        """Take in `[..., columns]` values and their copies. NaN in `x` is a gap, and left out."""
        x, x_hat = (part.cpu().reshape(-1, x.shape[-1]) for part in (x, x_hat))
        step = max(1, _VALUES_AT_ONCE // x.shape[1])
        for first in range(0, len(x), step):
            # Columns become rows, since torch is slow to sum down a narrow matrix.
            wanted, found = (
                part[first : first + step].T.to(
                    torch.float64, memory_format=torch.contiguous_format, copy=True
                )
                for part in (x, x_hat)
            )
            self._add_columns(wanted, found)
        self.count += len(x)

    def _add_columns(self, x: Tensor, x_hat: Tensor) -> None:
        """Both are `[columns, rows]`, and are overwritten."""
        errors, sums = x_hat.sub_(x).abs_(), x.sum(1)
        present = torch.full_like(sums, x.shape[1])
        gaps = x.isnan() if sums.isnan().any() else None
        if gaps is not None:
            errors.masked_fill_(gaps, 0)
            sums, present = x.nansum(1), present - gaps.sum(1)
        mean = sums / present.clamp(min=1)
        deviations = x.sub_(mean[:, None])
        if gaps is not None:
            deviations.masked_fill_(gaps, 0)
        # Chan's update, since sums of squares about zero would cancel on offset data.
        shift, share = mean - self._mean, present / (self.present + present).clamp(min=1)
        between = shift.square() * self.present * share
        self.variation = self.variation + deviations.square_().sum(1) + between
        self._mean, self.present = self._mean + shift * share, self.present + present
        self._largest = torch.maximum(self._largest, errors.amax(1))
        self._noise = self._noise + errors.square_().sum(1)

    @property
    def mse(self) -> float:
        """The mean squared error of an element."""
        return float(self._noise.sum() / self.present.sum().clamp(min=1))

    @property
    def snr_db(self) -> float:
        """See `snr_db`."""
        return decibels(float(self.variation.sum()), float(self._noise.sum()))

    def fidelity(self, labels: Sequence[str], by_column: bool) -> Fidelity:
        """With `by_column`, each column counts alike in the SNR, whatever its units."""
        exact = self._noise == 0
        shares = (self._noise / self.variation).masked_fill(exact, 0)
        snr = self.snr_db
        if by_column and not exact.all():
            snr = decibels(1, float(shares[~exact].mean()))
        worst, largest = int(shares.argmax()), int(self._largest.argmax())
        worst_snr = decibels(1, float(shares[worst]))
        return Fidelity(snr, labels[worst], worst_snr, float(self._largest.max()), labels[largest])

    def mean_and_std(self, column: int) -> tuple[float, float]:
        """Of the original values of one column."""
        variance = self.variation[column] / self.present[column].clamp(min=1)
        return float(self._mean[column]), float(variance.sqrt())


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


def code_usage(codes: Any, codebook_size: int) -> CodeUsage:
    """How evenly each stage's codewords are chosen.

    Args:
        codes: Integers of any dtype, in a tensor or an array, `[..., stages]`. -1 is absent.
        codebook_size: The number of codewords in a stage.

    Returns:
        `(used, perplexity)`, each `[stages]`: the share of codewords that occur, and
        2 ** entropy, which is `codebook_size` if all are equally likely.

    Example:
        >>> code_usage(torch.tensor([[0], [1], [0], [1]]), codebook_size=4).used
        tensor([0.5000])
    """
    codes, size = torch.as_tensor(codes), check_int("codebook_size", codebook_size)
    if codes.is_floating_point() or codes.ndim == 0 or codes.shape[-1] == 0:
        raise InputError(
            f"codes must be integers, [..., stages], got {codes.dtype} {tuple(codes.shape)}"
        )
    codes = codes.long()
    if len(bad := codes[(codes < -1) | (codes >= size)]):
        raise InputError(f"codes must be from -1 (absent) to {size - 1}, got {int(bad[0])}")
    return usage_of_counts(code_counts(codes, size))
