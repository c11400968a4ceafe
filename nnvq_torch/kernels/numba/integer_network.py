"""The signal codec's network, on rows of int16 features."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from nnvq_torch.kernels.numba import lanes
from nnvq_torch.kernels.numba.compiling import inlined, inner_kernel
from nnvq_torch.kernels.numba.lanes import LANES
from nnvq_torch.kernels.numba.panels import load_pair
from nnvq_torch.kernels.subbands import HIDDEN, MAX_ACTIVATION, WEIGHT_BITS, Network

_TILE = 4  # rows that are multiplied at once
_FIRST, _SECOND = HIDDEN


def packed(network: Network) -> Network:
    """With the weights of two inputs in each 32 bits, and the outputs filled up to a register."""
    last, last_bias = np.zeros((_SECOND, LANES), np.int16), np.zeros(LANES, np.int32)
    last[:, :3], last_bias[:3] = network.last, network.last_bias
    first, second, last = map(_paired, (network.first, network.second, last))
    return network._replace(first=first, second=second, last=last, last_bias=last_bias)


def _paired(weights: NDArray[np.int16]) -> Any:
    pairs = weights.reshape(-1, 2, weights.shape[1]).swapaxes(1, 2)
    return np.ascontiguousarray(pairs).view(np.int32)[..., 0]


@inner_kernel
def run(network: Network, channel: int, count: int, layers: Any) -> None:
    """Take `count` rows of the first of `layers` through the others. The last gets plain sums."""
    features, first, second, output = layers
    bias = network.first_bias[min(channel, len(network.first_bias) - 1)]
    _layer(features, count, network.first, bias, _FIRST, first)
    _layer(first, count, network.second, network.second_bias, _SECOND, second)
    for row in range(count):
        total = lanes.load(network.last_bias, 0)
        for pair in range(_SECOND // 2):
            x = lanes.load_one(second, row * _SECOND + 2 * pair)
            total = lanes.add_products(output, x, lanes.load(network.last, pair * LANES), total)
        lanes.store(output, row * LANES, total)


@inlined
def _layer(inputs: Any, count: int, weights: Any, bias: Any, width: int, outputs: Any) -> None:
    """An MDCT's passes are often shorter than a tile, so the odd rows go one by one."""
    tiled = count - count % _TILE
    for row in range(0, tiled, _TILE):
        _tile(inputs, row, weights, bias, width, outputs)
    for row in range(tiled, count):
        for column in range(0, width, 2 * LANES):
            sums = load_pair(bias, column)
            for pair in range(len(weights)):
                x = lanes.load_one(inputs, 2 * (row * len(weights) + pair))
                sums = _added(weights, x, load_pair(weights, pair * width + column), sums)
            _store_both(outputs, row * width + column, sums)


@inlined
def _tile(inputs: Any, row: int, weights: Any, bias: Any, width: int, outputs: Any) -> None:
    """Four rows through a layer of `width` outputs, two registers at a time."""
    size = 2 * len(weights)
    for column in range(0, width, 2 * LANES):
        a = b = c = d = load_pair(bias, column)
        for pair in range(len(weights)):
            at, both = row * size + 2 * pair, load_pair(weights, pair * width + column)
            a = _added(weights, lanes.load_one(inputs, at), both, a)
            b = _added(weights, lanes.load_one(inputs, at + size), both, b)
            c = _added(weights, lanes.load_one(inputs, at + 2 * size), both, c)
            d = _added(weights, lanes.load_one(inputs, at + 3 * size), both, d)
        at = row * width + column
        _store_both(outputs, at, a)
        _store_both(outputs, at + width, b)
        _store_both(outputs, at + 2 * width, c)
        _store_both(outputs, at + 3 * width, d)


@inlined
def _added(like: Any, x: Any, weights: Any, sums: Any) -> Any:
    left = lanes.add_products(like, x, weights[0], sums[0])
    return left, lanes.add_products(like, x, weights[1], sums[1])


@inlined
def _store_both(outputs: Any, at: int, sums: Any) -> None:
    _store_rectified(outputs, at, sums[0])
    _store_rectified(outputs, at + LANES, sums[1])


@intrinsic
def _store_rectified(_: Any, array: Any, offset: Any, sums: Any) -> Any:
    """Write lanes of int32 sums as int16 activations."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        wide, narrow = (ir.VectorType(ir.IntType(bits), LANES) for bits in (32, 16))
        x = builder.ashr(builder.bitcast(args[2], wide), wide([WEIGHT_BITS] * LANES))
        for comparison, bound in (("<", wide([MAX_ACTIVATION] * LANES)), (">", wide(None))):
            x = builder.select(builder.icmp_signed(comparison, x, bound), x, bound)
        address = lanes.address_of(context, builder, signature, args)
        builder.store(builder.trunc(x, narrow), builder.bitcast(address, narrow.as_pointer()), 2)

    return types.void(array, types.intp, sums), emit
