"""`code_bands`. The contexts and the network are restated; the trellis and range coder are not."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import register_jitable
from numpy.typing import NDArray

from nnvq_torch.kernels import range_coder, trellis
from nnvq_torch.kernels.numba import lanes
from nnvq_torch.kernels.numba.compiling import Ints, inlined, inner_kernel, kernel
from nnvq_torch.kernels.numba.lanes import LANES
from nnvq_torch.kernels.range_coder import Stream
from nnvq_torch.kernels.subbands import (
    ACTIVATION_BITS,
    FADES,
    FEATURES,
    HIDDEN,
    LEAST_SCALE,
    LEAST_SHAPE,
    LOG_BITS,
    MAX_ACTIVATION,
    MAX_OUTPUT,
    MAX_SHIFT,
    NEIGHBOURS,
    NORM_SHARES,
    OCTAVE,
    OWN_SPANS,
    RADII,
    SCALES,
    SHAPES,
    WEIGHT_BITS,
    BandKind,
    Layout,
    Network,
    Record,
)
from nnvq_torch.kernels.trellis import ENTRY, MAX_VALUE, STATES, STEP, Entries, Tables

_PLANES = 5
_PLACE = len(OWN_SPANS) + _PLANES * len(RADII)  # where these features start
_SIGNED = FEATURES - len(NORM_SHARES)
_TILE, _CHUNK = 4, 32  # rows that the network takes at once, and that are kept in cache
_FIRST, _SECOND = HIDDEN
_OWN_SPANS, _RADII, _NEIGHBOURS, _NORM_SHARES, _FADES = (
    np.array(values) for values in (OWN_SPANS, RADII, NEIGHBOURS, NORM_SHARES, FADES)
)

for _function in (*range_coder.COMPILED, *trellis.COMPILED):
    register_jitable(forceinline=True, error_model="numpy", _nrt=False)(_function)
_code_pass = inner_kernel(trellis.code_pass)


def code_bands(
    stream: Stream,
    targets: NDArray[np.float64],
    output: Ints,
    layout: Layout,
    network: Network,
    tables: Tables,
    record: Record,
) -> None:
    """See the definition."""
    paired = network._replace(first=_paired(network.first), second=_paired(network.second))
    paired = paired._replace(last=np.ascontiguousarray(network.last.T))
    longest = int(np.diff(layout.edges).max())
    entries = np.zeros(longest // 2 + 1, ENTRY)
    _code_bands(
        stream, targets, output, layout._replace(kind=int(layout.kind)), paired, tables, record,
        entries,
    )  # fmt: skip


def _paired(weights: NDArray[np.int16]) -> Any:
    """`[inputs / 2, outputs]`, with the weights of two inputs in each 32 bits."""
    pairs = weights.reshape(-1, 2, weights.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(pairs).view(np.int32)[..., 0]


@kernel
def _code_bands(
    stream: Stream,
    targets: NDArray[np.float64],
    values: Ints,
    layout: Layout,
    network: Network,
    tables: Tables,
    record: Record,
    entries: Entries,
) -> None:
    edges, longest = layout.edges, 2 * len(entries)
    sizes, coarser = np.zeros(values.shape, np.int64), np.zeros(values.shape, np.int64)
    planes, sums = np.zeros((longest, _PLANES), np.int64), np.zeros((longest + 1, _PLANES), np.int64)
    known, nothing = np.zeros(longest + 1, np.int64), np.zeros(longest, np.int64)
    features, signed = np.zeros((_CHUNK, FEATURES), np.int16), np.zeros(len(NORM_SHARES), np.int64)
    first, second = np.zeros((_CHUNK, _FIRST), np.int16), np.zeros((_CHUNK, _SECOND), np.int16)
    layers = features, first, second, np.zeros((_TILE, _FIRST), np.int32)
    place, work = np.zeros(_SIGNED - _PLACE - 1, np.int64), np.zeros((3, STATES))
    halving, is_exact = int(layout.kind == BandKind.WAVELET), layout.kind == BandKind.EXACT
    place[5] = (layout.kind == BandKind.COSINE) << ACTIVATION_BITS
    place[6] = is_exact << ACTIVATION_BITS
    state = done = 0
    for band in range(layout.band_counts.max()):
        start, stop = edges[band], edges[band + 1]
        parent, grandparent = edges[max(band - 1, 0)], edges[max(band - 2, 0)]
        length, rank, earlier = stop - start, 0, (nothing, nothing)
        planes[:length] = 0
        for channel in range(len(values)):
            if layout.band_counts[channel] <= band:
                continue
            row, row_sizes = values[channel, start:stop], sizes[channel, start:stop]
            rows = row, values[channel, parent:start], values[channel, grandparent:parent]
            above = sizes[channel, parent:start], coarser[channel, parent:start]
            _start_row(above, halving, length, planes, sums)
            spacing, offset = 1 << 64 - leading_zeros(length - 1), 0
            while spacing:
                count = (length - offset + 2 * spacing - 1) // (2 * spacing)
                known_count = (length + 2 * spacing - 1) // (2 * spacing)
                for index in range(known_count):
                    known[index + 1] = known[index] + row_sizes[2 * spacing * index]
                for index, size in enumerate(
                    (spacing, length, band + 1, edges[-1] // length, rank + 1)
                ):
                    place[index] = min(_log(size), 8 * OCTAVE)
                for chunk in range(0, count, _CHUNK):
                    some = entries[chunk : min(chunk + _CHUNK, count)]
                    for index in range(len(some)):
                        time, found = offset + 2 * spacing * (chunk + index), features[index]
                        _levels(known, known_count, chunk + index, sums, length, time, found)
                        _place(place, time, found)
                        _signed(rows, earlier, halving, spacing, time, signed)
                        some[index].norm, some[index].channel = _normalize(signed, found), channel
                        some[index].target = targets[channel, start + time] if len(targets) else 0
                        if len(record.entries):
                            for feature in range(FEATURES):
                                record.features[done + chunk + index, feature] = found[feature]
                    _predict(network, channel, layers, some)
                state = _code_pass(stream, entries[:count], tables, is_exact, state, work)
                for index in range(count):
                    time = offset + 2 * spacing * index
                    row[time], row_sizes[time] = entries[index].value, entries[index].size
                    if len(record.entries):
                        record.entries[done + index] = entries[index]
                spacing, offset, done = spacing // 2, spacing // 2, done + count
            _end_row(row_sizes, coarser[channel, start:stop], rank, planes)
            rank, earlier = rank + 1, (row, earlier[0])


@inlined
def _log(x: int) -> int:
    zeros = leading_zeros(x)
    return (62 - zeros) * OCTAVE + (x << zeros - 1 >> 62 - LOG_BITS)


@inlined
def _tap(row: Ints, time: int) -> int:
    return row[np.uint64(time)] if np.uint64(time) < np.uint64(len(row)) else 0


@inner_kernel
def _start_row(above: tuple[Ints, Ints], halving: int, length: int, planes: Ints, sums: Ints) -> None:
    for time in range(length):
        parent = min(time >> halving, len(above[0]) - 1)
        planes[time, 0], planes[time, 1] = _tap(above[0], parent), _tap(above[1], parent)
        for plane in range(_PLANES):
            sums[time + 1, plane] = sums[time, plane] + planes[time, plane]


@inner_kernel
def _end_row(sizes: Ints, coarser: Ints, rank: int, planes: Ints) -> None:
    fade = _FADES[min(rank, len(_FADES) - 1)]
    for time in range(len(sizes)):
        coarser[time] = planes[time, 0] + planes[time, 1] >> 1
        planes[time, 2] = sizes[time]
        planes[time, 3] += fade * (sizes[time] - planes[time, 3]) >> 8
        planes[time, 4] += fade * (planes[time, 0] - planes[time, 4]) >> 8


@inlined
def _span(first: int, last: int, length: int) -> tuple[Any, Any]:
    """Unsigned, so that indexing need not allow for negative numbers."""
    return np.uint64(max(0, min(first, length - 1))), np.uint64(min(last, length - 1) + 1)


@inlined
def _levels(
    known: Ints, known_count: int, index: int, sums: Ints, length: int, time: int, found: Any
) -> None:
    for span in range(len(OWN_SPANS)):
        start, stop = _span(index + _OWN_SPANS[span, 0], index + _OWN_SPANS[span, 1], known_count)
        count = np.int64(stop - start)
        found[span] = _log(known[stop] - known[start] + count) - _log(count * STEP)
    for radius in range(len(RADII)):
        start, stop = _span(time - _RADII[radius], time + _RADII[radius], length)
        count = np.int64(stop - start)
        for plane in range(_PLANES):
            level = _log(sums[stop, plane] - sums[start, plane] + count) - _log(count * STEP)
            found[len(OWN_SPANS) + plane * len(RADII) + radius] = level


@inlined
def _place(place: Ints, time: int, found: Any) -> None:
    for index in range(_SIGNED - _PLACE - 1):
        found[_PLACE + index] = place[index]
    found[_SIGNED - 1] = (time >> 1 & 1) << ACTIVATION_BITS


@inlined
def _signed(rows: Any, earlier: Any, halving: int, spacing: int, time: int, signed: Ints) -> None:
    own, parent, grandparent = rows
    for index in range(len(NEIGHBOURS)):
        signed[index] = _tap(own, time + _NEIGHBOURS[index] * spacing)
    for index in range(4):
        signed[6 + index] = _tap(parent, (time + halving >> halving) - 1 - halving + index)
    for index in range(2):
        signed[10 + index] = _tap(grandparent, (time - 2 * halving >> 2 * halving) + index)
    signed[12], signed[13] = _tap(earlier[0], time), _tap(earlier[1], time)


@inlined
def _normalize(signed: Ints, found: Any) -> int:
    total = 0
    for index in range(len(NORM_SHARES)):
        total += abs(signed[index]) * _NORM_SHARES[index]
    norm = STEP + (total >> 5)
    shift = max((_log(norm) >> LOG_BITS) - 11, 0)
    inverse = np.int64(np.uint64(1 << 24) // np.uint64(norm >> shift))
    for index in range(len(NORM_SHARES)):
        found[_SIGNED + index] = (signed[index] >> shift) * inverse >> 18
    return norm


@inlined
def _layer(
    inputs: Any, count: int, weights: Any, bias: Any, width: int, sums: Any, outputs: Any
) -> None:
    """`count` rows through a layer of `width` outputs, in tiles of four rows by two registers."""
    size = 2 * len(weights)
    for row in range(0, count, _TILE):
        for column in range(0, width, 2 * LANES):
            a0 = a1 = a2 = a3 = lanes.load(bias, column)
            b0 = b1 = b2 = b3 = lanes.load(bias, column + LANES)
            for pair in range(len(weights)):
                left = lanes.load(weights, pair * width + column)
                right = lanes.load(weights, pair * width + column + LANES)
                at = row * size + 2 * pair
                a0, b0 = _add(weights, lanes.load_one(inputs, at), left, right, a0, b0)
                a1, b1 = _add(weights, lanes.load_one(inputs, at + size), left, right, a1, b1)
                a2, b2 = _add(weights, lanes.load_one(inputs, at + 2 * size), left, right, a2, b2)
                a3, b3 = _add(weights, lanes.load_one(inputs, at + 3 * size), left, right, a3, b3)
            for line, (a, b) in enumerate(((a0, b0), (a1, b1), (a2, b2), (a3, b3))):
                lanes.store(sums, line * width + column, a)
                lanes.store(sums, line * width + column + LANES, b)
        for at in range(0, _TILE * width, LANES):
            activations = lanes.load(sums, at)
            lanes.store_rectified(outputs, row * width + at, activations, WEIGHT_BITS, MAX_ACTIVATION)


@inlined
def _add(like: Any, x: Any, left: Any, right: Any, a: Any, b: Any) -> tuple[Any, Any]:
    return lanes.add_products(like, x, left, a), lanes.add_products(like, x, right, b)


@inlined
def _output(network: Network, hidden: Any, row: int, which: int) -> int:
    total = np.int32(0)
    for unit in range(_SECOND):
        total = np.int32(total + np.int32(hidden[row, unit]) * np.int32(network.last[which, unit]))
    return max(-MAX_OUTPUT, min(total + network.last_bias[which] >> ACTIVATION_BITS, MAX_OUTPUT))


@inner_kernel
def _predict(network: Network, channel: int, layers: Any, entries: Entries) -> None:
    features, first, second, sums = layers
    bias = network.first_bias[min(channel, len(network.first_bias) - 1)]
    _layer(features, len(entries), network.first, bias, _FIRST, sums, first)
    _layer(first, len(entries), network.second, network.second_bias, _SECOND, sums, second)
    for row in range(len(entries)):
        entry = entries[row]
        mean = _output(network, second, row, 0) * entry.norm >> WEIGHT_BITS
        log_scale = _output(network, second, row, 1) >> WEIGHT_BITS - LOG_BITS
        log_scale += _log(entry.norm) - 4 * OCTAVE
        scale = max(0, min((log_scale >> LOG_BITS - 2) - LEAST_SCALE, SCALES - 1 + 4 * MAX_SHIFT))
        shape = max(0, min((_output(network, second, row, 2) >> WEIGHT_BITS) - LEAST_SHAPE, SHAPES - 1))
        entry.shift = max(scale - SCALES + 4 >> 2, 0)
        entry.law = (scale - 4 * entry.shift) * SHAPES + shape
        entry.mean = max(-MAX_VALUE, min(mean, MAX_VALUE))
