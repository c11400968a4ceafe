"""The first-order Gauss-Markov source, and the bounds on quantizing it."""

import math

import numpy as np
import torch
from torch import Tensor

from nnvq_torch._utils.precision import full_precision
from nnvq_torch._utils.seeding import seeded_generator
from nnvq_torch.errors import check_float, check_int
from nnvq_torch.kernels.scan import matrix_scan_by_halving


def gauss_markov(vectors: int, dim: int = 4, *, a: float = 0.9, seed: int = 0) -> Tensor:
    """Consecutive samples of the stationary source x' = a x + unit Gaussian noise.

    Args:
        vectors: How many vectors to draw.
        dim: Consecutive samples in each vector.
        a: The correlation of neighbouring samples.
        seed: The same seed gives the same samples.

    Returns:
        `[vectors, dim]`, on the default device.

    Example:
        >>> gauss_markov(1000, dim=4).shape
        torch.Size([1000, 4])
    """
    samples = check_int("vectors", vectors) * check_int("dim", dim)
    a = check_float("a", a, -0.9999, 0.9999)
    source = seeded_generator(check_int("seed", seed, 0))
    noise = torch.randn(1, samples + 1, 1, generator=source, device="cpu")
    start = noise[:, 0] / math.sqrt(1 - a * a)
    with full_precision(noise.device):
        signal = matrix_scan_by_halving(noise[:, 1:], noise.new_tensor([[a]]), start)
    return signal.reshape(vectors, dim).to(torch.get_default_device())


def shannon_lower_bound_db(a: float, bits_per_sample: float) -> float:
    """Equation 11 as an SNR. Below log2(1 + |a|) bits it is looser than `rate_distortion_db`."""
    return 10 * math.log10(4**bits_per_sample / (1 - a * a))


def block_bound_db(a: float, bits_per_sample: float, dim: int) -> float:
    """Equation 12: equation 11 less what the best cells in `dim` dimensions lose at high rate."""
    loss = math.exp(1 + 2 / dim * math.lgamma(1 + dim / 2)) / (1 + dim / 2)
    return shannon_lower_bound_db(a, bits_per_sample) - 10 * math.log10(loss)


def rate_distortion_db(a: float, bits_per_sample: float) -> float:
    """The SNR that no quantizer can pass, by reverse water-filling over the spectrum."""
    if bits_per_sample >= math.log2(1 + abs(a)):
        return shannon_lower_bound_db(a, bits_per_sample)
    frequencies = (np.arange(1 << 16) + 0.5) * np.pi / (1 << 16)
    spectrum = np.sort(1 / (1 + a * a - 2 * a * np.cos(frequencies)))[::-1]
    # With the water at the i-th value, the i above it take bits and the rest are dropped.
    above = np.arange(1, len(spectrum) + 1)
    rates = (np.log2(spectrum).cumsum() - above * np.log2(spectrum)) / 2 / len(spectrum)
    level = np.interp(bits_per_sample, rates, spectrum)
    return 10 * math.log10(spectrum.mean() / np.minimum(spectrum, level).mean())
