"""A SIMD register of float32 as a Numba type.

Numba's own vectorizer will not keep a tile of sums in registers, and that is worth several times
the speed. These are portable LLVM vector operations, so they compile for any processor.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()

LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
# Whether one instruction multiplies pairs of int16, a whole register at a time.
PAIRED_PRODUCTS = ("+avx512bw" if LANES == 16 else "+avx2") in _FEATURES
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INTEGERS = ir.VectorType(_INT32, LANES)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def address_of(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Where an intrinsic's first two arguments, an array and a flat offset, point."""
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, _INTEGERS(None))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """`LANES` values from a flat offset into a C-contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, signature, args)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return _lanes(array, types.intp), emit


@intrinsic
def load_one(_: Any, array: Any, offset: Any) -> Any:
    """The 32 bits at a flat offset, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, signature, args)
        return _broadcast(
            builder, builder.load(builder.bitcast(address, ir.FloatType().as_pointer()))
        )

    return _lanes(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write all lanes at a flat offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_of(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def transpose_square(
    _: Any, source: Any, first: Any, step: Any, target: Any, to: Any, pitch: Any
) -> Any:
    """Copy a square of `LANES` rows, `step` apart from the flat offset `first`, as columns."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        def places(position: int) -> list[Any]:
            array, offset, gap = args[position : position + 3]
            data = context.make_array(signature.args[position])(context, builder, array).data
            starts = (builder.add(offset, builder.mul(gap, gap.type(i))) for i in range(LANES))
            return [builder.bitcast(builder.gep(data, [at]), _VECTOR.as_pointer()) for at in starts]

        rows, half = [builder.load(place, align=4) for place in places(0)], LANES // 2
        zips = [
            _INTEGERS([low + i // 2 + i % 2 * LANES for i in range(LANES)]) for low in (0, half)
        ]
        for _ in range(half.bit_length()):  # log2(LANES) perfect shuffles make a transposition
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], z)
                for i in range(half)
                for z in zips
            ]
        for row, place in zip(rows, places(3), strict=True):
            builder.store(row, place, align=4)

    return types.void(source, types.intp, types.intp, target, types.intp, types.intp), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One number in every lane."""
    return _lanes(types.float32), lambda _c, builder, _s, args: _broadcast(builder, args[0])


def _define_operator(symbol: Any, instruction: Callable[..., Any]) -> None:
    type_callable(symbol)(lambda _: lambda a, b: _lanes if a == b == _lanes else None)
    lower_builtin(symbol, _lanes, _lanes)(lambda _c, builder, _s, args: instruction(builder, *args))


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


@intrinsic
def square_root(_: Any, values: Any) -> Any:
    """Of each lane."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR])
        return builder.call(
            cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32"), args
        )

    return _lanes(_lanes), emit


@intrinsic
def exponential(_: Any, values: Any) -> Any:
    """exp of each lane, to float32's precision; the lanes are first cut to ±80."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def constant(value: float) -> Any:
            return _VECTOR([value] * LANES)

        x = args[0]
        for comparison, bound in (("<", constant(80.0)), (">", constant(-80.0))):
            x = builder.select(builder.fcmp_ordered(comparison, x, bound), x, bound)
        # exp(x) = 2^n exp(r). Adding 1.5 * 2^23 leaves the whole number n in the lowest bits.
        rounder = constant(1.5 * 2**23)
        shifted = _multiply_add(builder, x, constant(1 / math.log(2)), rounder)
        rest = _multiply_add(builder, builder.fsub(shifted, rounder), constant(-math.log(2)), x)
        series = constant(1 / math.factorial(7))
        for power in range(6, -1, -1):
            series = _multiply_add(builder, series, rest, constant(1 / math.factorial(power)))
        exponent = builder.shl(builder.bitcast(shifted, _INTEGERS), _INTEGERS([23] * LANES))
        return builder.bitcast(builder.add(builder.bitcast(series, _INTEGERS), exponent), _VECTOR)

    return _lanes(_lanes), emit


def _ternary(emit: Callable[..., Any]) -> Any:
    return _lanes(_lanes, _lanes, _lanes), lambda _c, builder, _s, args: emit(builder, *args)


def _multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{LANES}f32")
    return builder.call(function, [a, b, c])


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c."""
    return _ternary(_multiply_add)


@intrinsic
def multiply_subtract(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b - c."""
    return _ternary(lambda builder, a, b, c: _multiply_add(builder, a, b, builder.fneg(c)))


def _paired_products(builder: Any, a: Any, b: Any, total: Any) -> Any:
    """LLVM makes one instruction of this pattern."""
    halves, wide = (ir.VectorType(ir.IntType(bits), 2 * LANES) for bits in (16, 32))
    products = builder.mul(*(builder.sext(builder.bitcast(v, halves), wide) for v in (a, b)))
    even, odd = (
        builder.shuffle_vector(products, products, _INTEGERS(list(range(first, 2 * LANES, 2))))
        for first in (0, 1)
    )
    return builder.bitcast(
        builder.add(builder.bitcast(total, _INTEGERS), builder.add(even, odd)), _VECTOR
    )


@intrinsic
def first_sum(_: Any, like: Any, offset: Any) -> Any:
    """What `add_products` starts from. It, and `last_sum`, follow the dtype of the array `like`."""
    paired = like.dtype == types.int32
    return _lanes(like, _lanes), lambda _c, _b, _s, args: _VECTOR(None) if paired else args[1]


@intrinsic
def add_products(_: Any, like: Any, a: Any, b: Any, total: Any) -> Any:
    """total + a * b, where a lane of int32 holds a pair of int16."""
    emit = _paired_products if like.dtype == types.int32 else _multiply_add
    return _lanes(like, _lanes, _lanes, _lanes), lambda _c, builder, _s, args: emit(
        builder, *args[1:]
    )


@intrinsic
def last_sum(_: Any, like: Any, total: Any, unit: Any, offset: Any) -> Any:
    """The offset plus the products, as float32. An integer sum counts in `unit`."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if like.dtype != types.int32:
            return args[1]
        total = builder.sitofp(builder.bitcast(args[1], _INTEGERS), _VECTOR)
        return _multiply_add(builder, total, args[2], args[3])

    return _lanes(like, _lanes, _lanes, _lanes), emit


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, `otherwise` in the rest."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


def _lesser(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@intrinsic
def lesser(_: Any, a: Any, b: Any) -> Any:
    """The less of each pair of lanes; `b` where `a` is NaN."""
    return _lanes(_lanes, _lanes), lambda _c, builder, _s, args: _lesser(builder, *args)


@intrinsic
def less_bits(_: Any, a: Any, b: Any) -> Any:
    """An integer whose bit i is set where a < b in lane i."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_lanes, _lanes), emit


@intrinsic
def count_less(_: Any, a: Any, b: Any) -> Any:
    """In how many lanes a < b."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.ctpop(builder.zext(bits, ir.IntType(64)))

    return types.int64(_lanes, _lanes), emit


def _fold(combine: Callable[..., Any]) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        values = args[0]
        for shift in range(LANES.bit_length() - 1):
            order = _INTEGERS([lane ^ 1 << shift for lane in range(LANES)])
            values = combine(builder, values, builder.shuffle_vector(values, values, order))
        return builder.extract_element(values, _INT32(0))

    return types.float32(_lanes), emit


@intrinsic
def smallest(_: Any, values: Any) -> Any:
    """The least of the lanes, none of which is NaN."""
    return _fold(_lesser)


@intrinsic
def total(_: Any, values: Any) -> Any:
    """The sum of the lanes."""
    return _fold(ir.IRBuilder.fadd)
