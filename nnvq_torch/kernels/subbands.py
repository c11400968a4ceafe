"""Coding a segment's subbands: predict each value, search the trellis, and range-code the result.

Bands run from coarse to fine, and a band a channel at a time. Such a row is filled in by passes
that halve their spacing, so the network sees both sides of a value, and a whole pass at once. All
that a decoder computes here is an integer, and so the same on every machine.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnvq_torch.kernels.forms import run_on_arrays
from nnvq_torch.kernels.range_coder import Stream
from nnvq_torch.kernels.trellis import ENTRY, MAX_VALUE, STATES, STEP, Entries, Tables, code_pass

Ints = NDArray[np.int64]

# Fixed point. The limits keep every sum of products within 32 bits.
LOG_BITS, ACTIVATION_BITS, WEIGHT_BITS = 6, 8, 10
MAX_ACTIVATION = MAX_WEIGHT = (1 << 12) - 1
MAX_OUTPUT = 1 << 14
OCTAVE = 1 << LOG_BITS
FEATURES, HIDDEN = 48, (64, 32)
MAX_SEGMENT = 1 << 16  # values in a channel

# A law is a scale, in quarters of an octave from 2 ** -4.5 steps, and a shape, a logit from -9.
SCALES, SHAPES, LEAST_SCALE, LEAST_SHAPE = 28, 12, -18, -9
MAX_SHIFT = 36
# Spans over which sizes are averaged: in the row's known values, and in each of five planes.
OWN_SPANS = ((0, 0), (1, 1), (-1, 2), (-3, 4), (-15, 16), (-MAX_SEGMENT, MAX_SEGMENT))
RADII = (0, 2, 12, MAX_SEGMENT)
NEIGHBOURS = (-1, 1, -3, 3, -5, 5)  # in spacings
# Each signed input's share of the norm, in 32nds: those neighbours, four values of the parent band,
# two of the band before that, and one of each of the last two channels.
NORM_SHARES = (8, 8, 1, 1, 1, 1, 1, 4, 4, 1, 1, 1, 1, 1)
FADES = (256, 128, 85, 64, 51)  # a running mean's weight for each new channel, in 256ths
_MOST_BYTES_A_VALUE = 20


class Network(NamedTuple):
    """The integer weights, each `[inputs, outputs]`. The first bias has a row for each channel."""

    first: NDArray[np.int16]
    first_bias: NDArray[np.int32]
    second: NDArray[np.int16]
    second_bias: NDArray[np.int32]
    last: NDArray[np.int16]
    last_bias: NDArray[np.int32]


class Layout(NamedTuple):
    """How a segment's `[channels, n]` values are divided."""

    halving: int  # 1 for a wavelet, whose bands double in length; 0 where all are as long
    edges: Ints  # where each band starts, and n
    band_counts: Ints  # [channels]; the bands past these are zero


class Record(NamedTuple):
    """What the network saw and what was coded, for each value in the order of coding."""

    features: NDArray[np.int16]
    entries: Entries


def encode_bands(
    targets: NDArray[np.float64], layout: Layout, network: Network, tables: Tables, records: bool
) -> tuple[bytes, Ints, Record]:
    """Code `[channels, n]` values, given in steps.

    Returns the bytes, what they decode to in sixteenths of a step, and a record if that is wanted.
    """
    count = int(layout.edges[layout.band_counts].sum())
    stream, limit = Stream.for_writing(_MOST_BYTES_A_VALUE * count), MAX_VALUE // STEP
    size = count if records else 0
    record = Record(np.zeros((size, FEATURES), np.int16), np.zeros(size, ENTRY))
    values = _run(stream, targets.clip(-limit, limit), layout, network, tables, record)
    return stream.finish(), values, record


def decode_bands(content: bytes, layout: Layout, network: Network, tables: Tables) -> Ints:
    """The values that `encode_bands` returned. Any bytes give some values."""
    record = Record(np.zeros((0, FEATURES), np.int16), np.zeros(0, ENTRY))
    return _run(Stream.for_reading(content), np.zeros((0, 0)), layout, network, tables, record)


def _run(stream: Stream, targets: NDArray[np.float64], layout: Layout, *others: Any) -> Ints:
    values = np.zeros((len(layout.band_counts), layout.edges[-1]), np.int64)
    run_on_arrays(code_bands, stream, np.ascontiguousarray(targets), values, layout, *others)
    return values


def code_bands(
    stream: Stream,
    targets: NDArray[np.float64],
    output: Ints,
    layout: Layout,
    network: Network,
    tables: Tables,
    record: Record,
) -> None:
    """The definition: write or read the stream, and fill `output`."""
    values, edges = torch.from_numpy(output), [0, 0, *layout.edges.tolist()]
    sizes, coarser = torch.zeros_like(values), torch.zeros_like(values)
    halving, state, done = layout.halving, 0, 0
    for band in range(int(layout.band_counts.max())):
        grandparent, parent, own = (slice(*edges[band + i : band + i + 2]) for i in range(3))
        length = own.stop - own.start
        above = (torch.arange(length) >> halving).clamp(max=parent.stop - parent.start - 1)
        last = across = across_parents = nothing = torch.zeros(length, dtype=torch.int64)
        earlier = [nothing, nothing]
        for rank, channel in enumerate(np.flatnonzero(layout.band_counts > band).tolist()):
            parents, elders = (_taps(part[channel, parent], above) for part in (sizes, coarser))
            row, row_sizes = values[channel, own], sizes[channel, own]
            planes = parents, elders, last, across, across_parents
            for first, spacing in _passes(length):
                times = torch.arange(first, length, 2 * spacing)
                signed = [_taps(row, times + reach * spacing) for reach in NEIGHBOURS]
                start = (times + halving >> halving) - 1 - halving
                signed += [_taps(values[channel, parent], start + i) for i in range(4)]
                start = times - 2 * halving >> 2 * halving
                signed += [_taps(values[channel, grandparent], start + i) for i in range(2)]
                signed += [other[times] for other in earlier]
                place = _place(layout, band, rank, spacing, times)
                levels = _levels(row_sizes[:: 2 * spacing], planes, times)
                ratios, norm = _normalized(torch.stack(signed, 1))
                features = torch.cat([levels, place, ratios], 1)
                entries = _predict(network, channel, features, norm)
                if stream.is_writing:
                    entries["target"] = targets[channel, own][times.numpy()]
                state = code_pass(stream, entries, tables, state, np.zeros((2, STATES)))
                row[times] = torch.tensor(entries["value"])
                row_sizes[times] = torch.tensor(entries["size"]).long()
                if len(record.entries):
                    span, done = slice(done, done + len(times)), done + len(times)
                    record.features[span], record.entries[span] = features.numpy(), entries
            fade = FADES[min(rank, len(FADES) - 1)]
            across = across + (fade * (row_sizes - across) >> 8)
            across_parents = across_parents + (fade * (parents - across_parents) >> 8)
            coarser[channel, own] = parents + elders >> 1
            last, earlier = row_sizes, [row, earlier[0]]


def integer_log(x: Tensor) -> Tensor:
    """log2 of positive integers in 64ths, as a straight line between powers of two."""
    exponent = torch.bucketize(x, 1 << torch.arange(63, device=x.device), right=True) - 1
    fraction = x << (LOG_BITS - exponent).clamp(min=0) >> (exponent - LOG_BITS).clamp(min=0)
    return (exponent - 1) * OCTAVE + fraction


def _passes(length: int) -> list[tuple[int, int]]:
    """The first time and the spacing of each pass. A pass takes every second such time."""
    top = (length - 1).bit_length()
    return [(0, 1 << top), *((1 << level, 1 << level) for level in reversed(range(top)))]


def _taps(row: Tensor, times: Tensor) -> Tensor:
    """The row at these times, with zeros outside it."""
    return torch.nn.functional.pad(row, (1, 1))[times.clamp(-1, len(row)) + 1]


def _levels(known: Tensor, planes: tuple[Tensor, ...], times: Tensor) -> Tensor:
    """The logs of mean sizes near each time: in each plane, then in the row's `known` values."""

    def log_means(sizes: Tensor, centres: Tensor, spans: Any) -> Tensor:
        sums = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
        ends = (centres[:, None, None] + torch.tensor(spans)).clamp(0, len(sizes) - 1)
        start, stop = ends[..., 0], ends[..., 1] + 1
        count = stop - start
        return integer_log(sums[stop] - sums[start] + count) - integer_log(count * STEP)

    around = [(-radius, radius) for radius in RADII]
    own = log_means(known, torch.arange(len(times)), OWN_SPANS)
    others = torch.stack([log_means(plane, times, around) for plane in planes], 2)
    return torch.cat([others.flatten(1), own], 1)


def _place(layout: Layout, band: int, rank: int, spacing: int, times: Tensor) -> Tensor:
    """Features that say where the values stand."""
    length, total = layout.edges[band + 1] - layout.edges[band], layout.edges[-1]
    logs = integer_log(torch.tensor([spacing, length, band + 1, total // length, rank + 1]))
    flags = torch.tensor([not layout.halving, spacing == 1])
    fixed = torch.cat([logs.clamp(max=8 * OCTAVE), flags.long() << ACTIVATION_BITS])
    phase = (times[:, None] >> 1 & 1) << ACTIVATION_BITS
    return torch.cat([fixed.expand(len(times), -1), phase], 1)


def _normalized(signed: Tensor) -> tuple[Tensor, Tensor]:
    """Signed inputs in 64ths of their norm, which is a step at least; and that norm."""
    norm = STEP + ((signed.abs() * torch.tensor(NORM_SHARES)).sum(1) >> 5)
    shift = ((integer_log(norm) >> LOG_BITS) - 11).clamp(min=0)[:, None]
    inverse = (1 << 24) // (norm[:, None] >> shift)
    return (signed >> shift) * inverse >> 18, norm


def _predict(network: Network, channel: int, features: Tensor, norm: Tensor) -> Entries:
    """Each value's mean and law. A scale past the last law's leaves low bits uncoded."""
    first, first_bias, second, second_bias, last, last_bias = (
        torch.from_numpy(part).long() for part in network
    )
    hidden = features @ first + first_bias[min(channel, len(first_bias) - 1)]
    hidden = (hidden >> WEIGHT_BITS).clamp(0, MAX_ACTIVATION) @ second + second_bias
    output = (hidden >> WEIGHT_BITS).clamp(0, MAX_ACTIVATION) @ last + last_bias
    mean, scale, shape = (output >> ACTIVATION_BITS).clamp(-MAX_OUTPUT, MAX_OUTPUT).unbind(1)
    log_scale = (scale >> WEIGHT_BITS - LOG_BITS) + integer_log(norm) - 4 * OCTAVE
    scale = ((log_scale >> LOG_BITS - 2) - LEAST_SCALE).clamp(0, SCALES - 1 + 4 * MAX_SHIFT)
    shift = (scale - SCALES + 4 >> 2).clamp(min=0)
    shape = ((shape >> WEIGHT_BITS) - LEAST_SHAPE).clamp(0, SHAPES - 1)
    entries = np.zeros(len(norm), ENTRY)
    entries["mean"] = (mean * norm >> WEIGHT_BITS).clamp(-MAX_VALUE, MAX_VALUE).numpy()
    entries["law"], entries["shift"] = ((scale - 4 * shift) * SHAPES + shape).numpy(), shift.numpy()
    entries["norm"], entries["channel"] = norm.numpy(), channel
    return entries
