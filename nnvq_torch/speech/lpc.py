"""Linear prediction, and filters whose coefficients change with each subframe.

A filter is the polynomial A(z), `[..., order + 1]`, whose first coefficient is 1.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nnvq_torch.kernels.forms import block_elements


def levinson(autocorrelation: Tensor, noise: float) -> tuple[Tensor, Tensor]:
    """The minimum-phase predictor of `[..., order + 1]` lags, and its error's power, `[...]`.

    White `noise`, as a share of the power, keeps the filter of a pure tone stable.
    """
    lags = autocorrelation.movedim(-1, 0).double().contiguous()
    error = lags[0] * (1 + noise) + 1e-30
    reversed_lags, filters = lags.flip(0), torch.zeros_like(lags)
    filters[0] = 1
    for order in range(1, len(lags)):
        reflection = -(filters[:order] * reversed_lags[-order - 1 : -1]).sum(0) / error
        filters[: order + 1].addcmul_(filters[: order + 1].flip(0), reflection)
        error = error * (1 - reflection.square())
    return filters.movedim(0, -1).to(autocorrelation).contiguous(), error.to(autocorrelation)


def widen(filters: Tensor, factor: float) -> Tensor:
    """A(z / factor): the same resonances, less sharp."""
    return filters * factor ** torch.arange(filters.shape[-1], device=filters.device).to(filters)


def fir(filters: Tensor, x: Tensor) -> Tensor:
    """A(z) applied to `[..., order + n]` samples, of which the first `order` are the past."""
    spans = x.unfold(-1, x.shape[-1] - filters.shape[-1] + 1, 1)
    weights, rows = filters.flip(-1)[..., None], 1 + block_elements(x.device) // spans[0].numel()
    if len(x) <= rows:
        return (spans * weights).sum(-2)
    parts = zip(spans.split(rows), weights.split(rows), strict=True)
    return torch.cat([(part * taps).sum(-2) for part, taps in parts])


def fir_from_rest(filters: Tensor, x: Tensor) -> Tensor:
    """A(z) applied to `[..., n]` samples that follow silence."""
    return fir(filters, pad(x, (filters.shape[-1] - 1, 0)))


def residual(filters: Tensor, x: Tensor) -> Tensor:
    """`[rows, T, subframe]`: what the filters, `[rows, T, order + 1]`, fail to predict of `x`."""
    order, subframe = filters.shape[-1] - 1, x.shape[-1] // filters.shape[1]
    return fir(filters, pad(x, (order, 0)).unfold(-1, order + subframe, subframe))


def impulse_response(filters: Tensor, length: int) -> Tensor:
    """The first `length` samples that 1 / A(z) makes of an impulse."""
    feedback = -filters.movedim(-1, 0)[1:].flip(0).contiguous()
    order = len(feedback)
    response = filters.new_zeros((order + length, *feedback.shape[1:]))
    response[order] = 1
    for time in range(1, length):
        torch.sum(feedback * response[time : time + order], 0, out=response[order + time])
    # Subnormal tails would slow every product that they enter.
    return torch.nn.functional.hardshrink(response[order:], 1e-12).movedim(0, -1).contiguous()


def convolution_matrix(response: Tensor) -> Tensor:
    """`[..., n, n]`, such that `x @ matrix` is `x` through the filter of this impulse response."""
    length = response.shape[-1]
    return pad(response, (length - 1, 0)).unfold(-1, length, 1).flip(-2)


def with_ringing(filters: Tensor, x: Tensor, past: Tensor) -> Tensor:
    """The input that gives, from rest, what 1 / A(z) makes of `x` after the output `past`."""
    order = filters.shape[-1] - 1
    ringing = fir(filters, pad(past[..., -order:], (0, order)))
    return x - pad(ringing, (0, x.shape[-1] - order))


def synthesise(filters: Tensor, excitation: Tensor) -> Tensor:
    """Undo `residual`: `[rows, T, subframe]` through 1 / A(z), as `[rows, samples]`."""
    responses = impulse_response(filters, excitation.shape[-1])
    # Written in place: small results kept between large temporaries would fragment the heap.
    output, past = excitation.new_empty(excitation.shape), torch.zeros_like(excitation[:, 0])
    for time in range(excitation.shape[1]):
        x = with_ringing(filters[:, time], excitation[:, time], past)
        output[:, time] = (x[:, None] @ convolution_matrix(responses[:, time]))[:, 0]
        past = output[:, time]
    return output.flatten(1)
