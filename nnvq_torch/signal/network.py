"""The network that predicts each value, and the tables that turn its outputs into probabilities."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nnvq_torch.errors import InputError
from nnvq_torch.kernels.range_coder import PROBABILITY_BITS
from nnvq_torch.kernels.subbands import (
    ACTIVATION_BITS,
    FEATURES,
    HIDDEN,
    LEAST_SCALE,
    LEAST_SHAPE,
    MAX_ACTIVATION,
    MAX_OUTPUT,
    MAX_WEIGHT,
    OCTAVE,
    SCALES,
    SHAPES,
    WEIGHT_BITS,
    Network,
    integer_log,
)
from nnvq_torch.kernels.trellis import (
    CENTROIDS,
    QUANTIZERS,
    STEP,
    SYMBOLS,
    Entries,
    Tables,
)

_ROWS = SCALES * SHAPES * QUANTIZERS
_TOTAL = 1 << PROBABILITY_BITS
_MAX_BIAS = 1 << 24
_PRIOR_CODES = 40  # what a row's present figures count for, beside new codes


class Predictor(nn.Module):
    """Features to a mean, a log scale and a shape. Training uses floats, and coding rounds them."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        sizes = FEATURES, *HIDDEN, 3
        self.layers: Any = nn.ModuleList(map(nn.Linear, sizes[:-1], sizes[1:]))
        self.channel_bias = nn.Parameter(torch.zeros(channels, HIDDEN[0]))

    def forward(self, features: Tensor, channels: Tensor) -> Tensor:
        """`[N, FEATURES]` integers and `[N]` channel numbers, to `[N, 3]`."""
        x, limit = features / (1 << ACTIVATION_BITS), MAX_WEIGHT / (1 << WEIGHT_BITS)
        extra = self.channel_bias[channels.clamp(max=len(self.channel_bias) - 1)]
        for index, layer in enumerate(self.layers):
            x = x.clamp(0, MAX_ACTIVATION / (1 << ACTIVATION_BITS)) if index else x
            x = nn.functional.linear(x, layer.weight.clamp(-limit, limit), layer.bias)
            x = x if index else x + extra
        return x.clamp(-MAX_OUTPUT / (1 << WEIGHT_BITS), MAX_OUTPUT / (1 << WEIGHT_BITS))

    def in_integers(self) -> Network:
        """From float32, as the fingerprint is. Scaling and rounding it are exact everywhere."""

        def rounded(values: Tensor, bits: int, limit: int) -> Tensor:
            return (
                (values.detach().to("cpu", torch.float32) * (1 << bits))
                .round()
                .clamp(-limit, limit)
            )

        parts = []
        for layer in self.layers:
            parts.append(rounded(layer.weight.T, WEIGHT_BITS, MAX_WEIGHT).short().contiguous())
            parts.append(rounded(layer.bias, WEIGHT_BITS + ACTIVATION_BITS, _MAX_BIAS).int())
        parts[1] = (
            parts[1] + rounded(self.channel_bias, WEIGHT_BITS + ACTIVATION_BITS, _MAX_BIAS).int()
        )
        return Network(*(part.numpy() for part in parts))


def bits_of(output: Tensor, norms: Tensor, targets: Tensor) -> Tensor:
    """What `[N]` targets, in steps, would cost under the predictor's `[N, 3]` output."""
    mean, log_scale, shape = output.unbind(1)
    scale = torch.exp2(log_scale + integer_log(norms) / OCTAVE) / STEP
    return -torch.log2(_cell_probability(targets - mean * norms / STEP, scale, shape) + 1e-12)


def _cell_probability(error: Tensor, scale: Tensor, shape: Tensor) -> Tensor:
    """Of the two steps around `error`, under a narrow and a wide logistic law.

    The shape is the logit of the wide one's share.
    """
    share = shape.sigmoid()
    narrow = 0.6 * scale * torch.exp2(-2 * share)
    slopes, distance = 1 / torch.stack([narrow, 4 * narrow]), error.abs()
    cells = ((1 - distance) * slopes).sigmoid() * ((1 + distance) * slopes).sigmoid()
    return (torch.stack([1 - share, share]) * cells * -torch.expm1(-2 * slopes)).sum(0)


class CodeTables(nn.Module):
    """For each law and quantizer, how often each symbol comes, and where its values lie.

    They are counted from real codes, since the trellis search favours the cheap ones.
    """

    frequencies: Tensor
    centroids: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("frequencies", torch.ones(_ROWS, SYMBOLS, dtype=torch.int32))
        self.register_buffer("centroids", torch.zeros(_ROWS, CENTROIDS, dtype=torch.int32))

    def start_from_laws(self) -> None:
        """Set the frequencies that the laws themselves give, for a model trained from nothing."""
        sizes = SCALES, SHAPES, QUANTIZERS, SYMBOLS
        scale, shape, quantizer, symbol = torch.meshgrid(*map(torch.arange, sizes), indexing="ij")
        points = (2 * symbol - quantizer).clamp(min=0)
        scale, shape = torch.exp2((scale + LEAST_SCALE + 0.5) / 4), shape + LEAST_SHAPE + 0.5
        cells = _cell_probability(points, scale, shape)
        cells[..., 1:] *= 2
        cells[..., -1] += (1 - cells.sum(-1)).clamp(min=0)
        self._set_frequencies(cells.reshape(_ROWS, SYMBOLS))
        self.centroids.zero_()

    def count(self, entries: Entries) -> None:
        """Move the tables towards these codes, which were found with them."""
        rows = entries["law"].astype(np.int64) * QUANTIZERS + entries["quantizer"]
        counts = np.bincount(rows * SYMBOLS + entries["symbol"], minlength=_ROWS * SYMBOLS)
        prior = self.frequencies.cpu() * (_PRIOR_CODES / _TOTAL)
        self._set_frequencies(torch.from_numpy(counts).view(_ROWS, SYMBOLS) + prior)
        used = entries["shift"] == 0
        places = (rows * CENTROIDS + np.minimum(np.abs(entries["code"]), CENTROIDS - 1))[used]
        outward = (np.sign(entries["code"]) * (entries["target"] * STEP - entries["value"]))[used]
        sums, counts = (np.bincount(places, each, _ROWS * CENTROIDS) for each in (outward, None))
        moves = torch.from_numpy(np.rint(sums / (counts + _PRIOR_CODES))).view_as(self.centroids)
        self.centroids.add_(moves.to(self.centroids)).clamp_(-STEP, STEP)

    def in_integers(self) -> Tables:
        """The form that the kernels take."""
        frequencies, centroids = self.frequencies.cpu().numpy(), self.centroids.cpu().numpy()
        totals = frequencies.sum(1, dtype=np.int64)
        if frequencies.min() < 1 or totals.max() > _TOTAL or np.abs(centroids / STEP).max() > 1:
            raise InputError("the model's tables are not those of a SignalCodec")
        cumulative = np.pad(frequencies.cumsum(1, np.int32), [(0, 0), (1, 0)])
        bits = math.log2(_TOTAL) - np.log2(frequencies, dtype=np.float32)
        bits[:, 1:] += 1
        return Tables(cumulative, centroids.copy(), bits)

    def _set_frequencies(self, weights: Tensor) -> None:
        """Every symbol keeps a frequency of one, so that any value can be coded."""
        shares = weights.double() / weights.sum(1, keepdim=True)
        frequencies = 1 + (shares * (_TOTAL - SYMBOLS - 1)).int()
        left = _TOTAL - frequencies.sum(1, keepdim=True, dtype=torch.int32)
        self.frequencies.copy_(frequencies.scatter_add(1, frequencies.argmax(1, True), left))
