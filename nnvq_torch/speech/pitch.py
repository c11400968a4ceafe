"""The three-tap pitch predictor, which repeats the past excitation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from nnvq_torch.kernels.beam import follow

MIN_LAG, LAG_BITS, NEAR_BITS = 20, 7, 3
MAX_LAG = MIN_LAG + (1 << LAG_BITS) - 1
HISTORY = MAX_LAG + 1
_NEAR = 1 << NEAR_BITS  # lags that the search tries around an estimate
_RIDGE, _MAX_TAP = 1e-3, 2.0


class Pitch(NamedTuple):
    """One subframe's choice."""

    lag: Tensor  # [rows]
    code: Tensor  # [rows], of the taps
    taps: Tensor  # [rows, 3]
    filtered: Tensor  # [rows, 3, subframe], what each tap weighs, through the weighting filter


def first_near(estimate: Tensor) -> Tensor:
    """The first of the consecutive lags that the search tries around `estimate`."""
    return (estimate - _NEAR // 2).clamp(MIN_LAG, MAX_LAG + 1 - _NEAR)


def estimate_lags(x: Tensor, subframe: int, group: int) -> Tensor:
    """For each `group` subframes of `x`, the lag of the first that best predicts them all."""
    spans = pad(x, (MAX_LAG, 0)).unfold(-1, MAX_LAG + subframe, subframe)
    size, count = 1 << (MAX_LAG + subframe - 1).bit_length(), 1 << LAG_BITS
    spectra = torch.fft.rfft(spans, size) * torch.fft.rfft(spans[..., MAX_LAG:], size).conj()
    products = torch.fft.irfft(spectra)[..., :count]
    sums = pad(spans.square().cumsum(-1), (1, 0))
    energies = sums[..., subframe : subframe + count] - sums[..., :count]
    gains = products.clamp(min=0).square() / (energies + 1e-3 * sums[..., -1:] + 1e-20)
    gains = gains.unflatten(1, (-1, group))
    later = nn.functional.max_pool1d(gains[:, :, 1:].sum(2), _NEAR - 1, 1, _NEAR // 2 - 1)
    return MAX_LAG - (gains[:, :, 0] + later).argmax(-1)


class PitchPredictor(nn.Module):
    """Taps from a trained codebook of `size` entries; if that is None, any taps."""

    def __init__(self, subframe: int, size: int | None) -> None:
        super().__init__()
        self.subframe = subframe
        self.codebook = None if size is None else nn.Parameter(torch.zeros(size, 3))

    @torch.no_grad()
    def reset_parameters(self, generator: torch.Generator | None = None) -> None:
        """Start from interpolators of many gains and delays."""
        if self.codebook is not None:
            gain, shift = torch.rand(2, len(self.codebook), 1, generator=generator, device="cpu")
            taps = (-1.5 * (torch.arange(3, device="cpu") - 0.5 - shift).square()).softmax(-1)
            self.codebook.copy_(1.3 * gain.sqrt() * taps)

    def periods(self, device: torch.device) -> Callable[[Tensor, Tensor, int], Tensor]:
        """A function from `history`, `[rows, HISTORY]`, and a first lag to `count` repetitions."""
        lags = torch.arange(HISTORY + 1, device=device).clamp(min=1)[:, None]
        places = HISTORY - lags + torch.arange(self.subframe, device=device) % lags

        def repeat(history: Tensor, first: Tensor, count: int) -> Tensor:
            runs = places.flatten().unfold(0, count * self.subframe, self.subframe)
            return history.gather(1, runs.index_select(0, first)).unflatten(1, (count, -1))

        return repeat

    def searcher(
        self, device: torch.device
    ) -> Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Pitch, Tensor]]:
        """The search of one subframe, from its history, lag estimate, target and filter matrix.

        It also returns the excitation that each tap weighs.
        """
        repeat, choose = self.periods(device), self._chooser()
        three = torch.arange(3, device=device)

        def search(
            history: Tensor, estimate: Tensor, target: Tensor, matrix: Tensor
        ) -> tuple[Pitch, Tensor]:
            first = first_near(estimate)
            periods = repeat(history, first - 1, _NEAR + 2)
            filtered = periods @ matrix
            gram = (filtered @ filtered.mT).unfold(1, 3, 1).unfold(2, 3, 1).diagonal(0, 1, 2)
            products = (filtered * target[:, None]).sum(-1).unfold(1, 3, 1)
            near, code, taps = choose(gram.movedim(-1, 1), products)
            chosen = near[:, None] + three
            return Pitch(first + near, code, taps, follow(filtered, chosen)), follow(
                periods, chosen
            )

        return search

    def _chooser(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]:
        """From each lag's normal equations to the best lag, code and taps."""
        if self.codebook is None:
            return _best_taps
        codebook = self.codebook.detach()
        terms = torch.cat([(codebook[:, None] * codebook[..., None]).flatten(1), -2 * codebook], 1)

        def choose(gram: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            best = (torch.cat([gram.flatten(2), products], -1) @ terms.T).flatten(1).argmin(1)
            code = best % len(codebook)
            return best // len(codebook), code, codebook.index_select(0, code)

        return choose


def _best_taps(gram: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    ridge = _RIDGE * gram.diagonal(0, -2, -1) + 1e-8
    taps = torch.linalg.solve_ex(gram + ridge.diag_embed(), products).result
    taps = taps / (taps.abs().amax(-1, keepdim=True) / _MAX_TAP).clamp(min=1)
    near = (taps * (2 * products - (gram * taps[..., None, :]).sum(-1))).sum(-1).argmax(1)
    return near, torch.zeros_like(near), follow(taps, near[:, None])[:, 0]
