"""`code_bands`. The contexts and the network are restated; the trellis and range coder are not."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import leading_zeros
from numba.extending import intrinsic
from numpy.typing import NDArray

from nnvq_torch.kernels.numba import integer_network, lanes
from nnvq_torch.kernels.numba.compiling import Ints, inlined, inner_kernel, kernel
from nnvq_torch.kernels.numba.lanes import LANES
from nnvq_torch.kernels.numba.trellis import code_pass
from nnvq_torch.kernels.range_coder import Stream
from nnvq_torch.kernels.subbands import (
    ACTIVATION_BITS,
    FADES,
    FEATURES,
    HIDDEN,
    LEAST_SCALE,
    LEAST_SHAPE,
    LOG_BITS,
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
    Layout,
    Network,
    Record,
)
from nnvq_torch.kernels.trellis import ENTRY, MAX_VALUE, STATES, STEP, Entries, Tables

_PLANES, _PADDED_PLANES = 5, 8
_CHUNK = 32  # rows of features, which stay in the cache
# Where each group of features starts. Those from `_WHOLE_ROW` and `_WHOLE_PASS` hold for a pass.
_WHOLE_ROW, _OWN = _PLANES * (len(RADII) - 1), _PLANES * len(RADII)
_WHOLE_PASS, _SIGNED = _OWN + len(OWN_SPANS) - 1, FEATURES - len(NORM_SHARES)
_PHASE = _SIGNED - 1
_OWN_SPANS, _RADII, _NEIGHBOURS, _NORM_SHARES, _FADES = (
    np.array(values) for values in (OWN_SPANS, RADII, NEIGHBOURS, NORM_SHARES, FADES)
)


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
    longest = int(np.diff(layout.edges).max())
    model = integer_network.packed(network), tables
    layers = [np.zeros((_CHUNK, size), np.int16) for size in (FEATURES, *HIDDEN)]
    work = (
        np.empty(longest // 2 + 1, ENTRY),
        (*layers, np.zeros((_CHUNK, LANES), np.int32)),
        np.zeros((2, longest + 1, _PADDED_PLANES), np.int32),
        np.zeros((2, longest + 1), np.int64),
        np.zeros((2, *output.shape), np.int32),
        np.zeros((2, FEATURES), np.int64),
        np.zeros((2, STATES)),
    )
    _code_bands(stream, targets, output, layout, model, record, work)


def _code_bands_loop(
    stream: Stream,
    targets: Any,
    values: Ints,
    layout: Layout,
    model: Any,
    record: Record,
    work: Any,
) -> None:
    entries, layers, all_planes, rows, all_sizes, small, costs = work
    planes, sums, known, nothing = all_planes[0], all_planes[1], rows[0], rows[1]
    sizes, coarser, fixed, signed = all_sizes[0], all_sizes[1], small[0], small[1]
    edges, (network, tables) = layout.edges, model
    halving, state, done = layout.halving, 0, 0
    fixed[_PHASE - 2] = 1 - halving << ACTIVATION_BITS
    for band in range(len(edges) - 1):
        start, stop = edges[band], edges[band + 1]
        parent, grandparent = edges[max(band - 1, 0)], edges[max(band - 2, 0)]
        length, rank, earlier = stop - start, 0, (nothing, nothing)
        planes[:length] = 0
        for channel in range(len(values)):
            if layout.band_counts[channel] <= band:
                continue
            row, row_sizes = values[channel, start:stop], sizes[channel, start:stop]
            bands = row, values[channel, parent:start], values[channel, grandparent:parent]
            above = sizes[channel, parent:start], coarser[channel, parent:start]
            _start_row(above, halving, length, planes, sums, fixed)
            spacing, offset = 1 << 64 - leading_zeros(length - 1), 0
            while spacing:
                place = spacing, length, band + 1, edges[-1] // length, rank + 1
                known_count = _start_pass(row_sizes, place, known, fixed)
                count = (length - offset + 2 * spacing - 1) // (2 * spacing)
                for first in range(0, count, _CHUNK):
                    some = entries[first : min(first + _CHUNK, count)]
                    for index in range(len(some)):
                        time, found = offset + 2 * spacing * (first + index), layers[0][index]
                        _levels(known, known_count, first + index, sums, length, time, fixed, found)
                        _signed(bands, earlier, halving, spacing, time, signed)
                        some[index].norm, some[index].channel = _normalize(signed, found), channel
                        some[index].target = targets[channel, start + time] if len(targets) else 0
                        for feature in range(FEATURES if len(record.entries) else 0):
                            record.features[done + first + index, feature] = found[feature]
                    integer_network.run(network, channel, len(some), layers)
                    _set_laws(layers[3], some)
                state = code_pass(stream, entries[:count], tables, state, costs)
                for index in range(count):
                    time = offset + 2 * spacing * index
                    row[time], row_sizes[time] = entries[index].value, entries[index].size
                    if len(record.entries):
                        record.entries[done + index] = entries[index]
                spacing, offset, done = spacing // 2, spacing // 2, done + count
            _end_row(row_sizes, coarser[channel, start:stop], rank, planes)
            rank, earlier = rank + 1, (row, earlier[0])


_code_bands = kernel(_code_bands_loop, _nrt=False)


@inlined
def _log(x: int) -> int:
    zeros = leading_zeros(x)
    return (62 - zeros) * OCTAVE + (x << zeros - 1 >> 62 - LOG_BITS)


@inlined
def _log_mean(total: int, count: int) -> int:
    return _log(total + count) - _log(count * STEP)


@inlined
def _tap(row: Any, time: int) -> int:
    """Unsigned, so that one test finds both ends."""
    return row[np.uint64(time)] if np.uint64(time) < np.uint64(len(row)) else 0


@inner_kernel
def _start_row(above: Any, halving: int, length: int, planes: Any, sums: Any, fixed: Ints) -> None:
    """The running sums may wrap round, since only differences over short spans are used."""
    for time in range(length):
        parent = min(time >> halving, len(above[0]) - 1)
        planes[time, 0], planes[time, 1] = _tap(above[0], parent), _tap(above[1], parent)
    for plane in range(_PLANES):
        total = 0
        for time in range(length):
            total += planes[time, plane]
            sums[time + 1, plane] = total
        fixed[_WHOLE_ROW + plane] = _log_mean(total, length)


@inner_kernel
def _start_pass(sizes: Any, place: Any, known: Ints, fixed: Ints) -> int:
    """Add up the sizes that are known. Returns how many there are."""
    stride, total = 2 * place[0], 0
    count = (len(sizes) + stride - 1) // stride
    for index in range(count):
        total += sizes[stride * index]
        known[index + 1] = total
    fixed[_WHOLE_PASS] = _log_mean(total, count)
    for index, size in enumerate(place):
        fixed[_WHOLE_PASS + 1 + index] = min(_log(size), 8 * OCTAVE)
    fixed[_PHASE - 1] = (stride == 2) << ACTIVATION_BITS
    return count


@inner_kernel
def _end_row(sizes: Any, coarser: Any, rank: int, planes: Any) -> None:
    fade = _FADES[min(rank, len(_FADES) - 1)]
    for time in range(len(sizes)):
        coarser[time] = planes[time, 0] + planes[time, 1] >> 1
        planes[time, 2] = sizes[time]
        planes[time, 3] += fade * (sizes[time] - planes[time, 3]) >> 8
        planes[time, 4] += fade * (planes[time, 0] - planes[time, 4]) >> 8


@inlined
def _span(first: int, last: int, length: int) -> tuple[int, int]:
    return max(0, min(first, length - 1)), max(0, min(last, length - 1)) + 1


@inlined
def _levels(
    known: Ints, count: int, index: int, sums: Any, length: int, time: int, fixed: Ints, found: Any
) -> None:
    """All features but the signed ones."""
    for radius in range(len(RADII) - 1):
        start, stop = _span(time - _RADII[radius], time + _RADII[radius], length)
        _store_log_means(found, radius * _PLANES, sums, start, stop, _log((stop - start) * STEP))
    for feature in range(_WHOLE_ROW, _OWN):
        found[feature] = fixed[feature]
    for span in range(len(OWN_SPANS) - 1):
        start, stop = _span(index + _OWN_SPANS[span, 0], index + _OWN_SPANS[span, 1], count)
        found[_OWN + span] = _log_mean(known[stop] - known[start], stop - start)
    for feature in range(_WHOLE_PASS, _PHASE):
        found[feature] = fixed[feature]
    found[_PHASE] = (time >> 1 & 1) << ACTIVATION_BITS


@intrinsic
def _store_log_means(
    _: Any, found: Any, offset: Any, sums: Any, start: Any, stop: Any, log_count: Any
) -> Any:
    """`_log_mean` of all planes at once. Below 2²⁴, an integer's log is its float's top bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide, narrow, real = (
            ir.VectorType(kind, _PADDED_PLANES)
            for kind in (ir.IntType(32), ir.IntType(16), ir.FloatType())
        )

        def repeated(value: Any) -> Any:
            first = builder.insert_element(
                wide(None), builder.trunc(value, wide.element), value.type(0)
            )
            return builder.shuffle_vector(first, first, wide(None))

        data = context.make_array(signature.args[2])(context, builder, args[2]).data
        rows = builder.bitcast(data, wide.as_pointer())
        before, after = (builder.load(builder.gep(rows, [row]), align=4) for row in args[3:5])
        total = builder.add(builder.sub(after, before), repeated(builder.sub(args[4], args[3])))
        bits = builder.bitcast(builder.sitofp(total, real), wide)
        logs = builder.lshr(bits, wide([23 - LOG_BITS] * _PADDED_PLANES))
        logs = builder.sub(logs, repeated(builder.add(args[5], args[5].type(127 * OCTAVE))))
        address = lanes.address_of(context, builder, signature, args)
        builder.store(builder.trunc(logs, narrow), builder.bitcast(address, narrow.as_pointer()), 2)

    return types.void(found, types.intp, sums, *[types.intp] * 3), emit


@inlined
def _signed(bands: Any, earlier: Any, halving: int, spacing: int, time: int, signed: Ints) -> None:
    own, parent, grandparent = bands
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
    inverse = np.int64(np.uint32(1 << 24) // np.uint32(norm >> shift))
    for index in range(len(NORM_SHARES)):
        found[_SIGNED + index] = (signed[index] >> shift) * inverse >> 18
    return norm


@inlined
def _clamp(x: int, low: int, high: int) -> int:
    return max(low, min(x, high))


@inner_kernel
def _set_laws(sums: Any, entries: Entries) -> None:
    for row in range(len(entries)):
        entry = entries[row]
        mean = _clamp(sums[row, 0] >> ACTIVATION_BITS, -MAX_OUTPUT, MAX_OUTPUT)
        scale = _clamp(sums[row, 1] >> ACTIVATION_BITS, -MAX_OUTPUT, MAX_OUTPUT)
        shape = _clamp((sums[row, 2] >> ACTIVATION_BITS + WEIGHT_BITS) - LEAST_SHAPE, 0, SHAPES - 1)
        log_scale = (scale >> WEIGHT_BITS - LOG_BITS) + _log(entry.norm) - 4 * OCTAVE
        scale = _clamp((log_scale >> LOG_BITS - 2) - LEAST_SCALE, 0, SCALES - 1 + 4 * MAX_SHIFT)
        shift = max(scale - SCALES + 4 >> 2, 0)
        entry.law, entry.shift = (scale - 4 * shift) * SHAPES + shape, shift
        entry.mean = _clamp(mean * entry.norm >> WEIGHT_BITS, -MAX_VALUE, MAX_VALUE)
