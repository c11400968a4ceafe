"""A SIMD register of float32 as a Numba type.

Numba's own vectorizer will not keep a tile of sums in registers, and that is worth several times
the speed. These are portable LLVM vector operations, so they compile for any processor.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model


def _register_width() -> int:
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    return 16 if "+avx512f" in features else 8 if "+avx" in features else 4


LANES = _register_width()
_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


_lanes = _LanesType()


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, args[0]).data
    return builder.gep(data, [args[1]])


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, LANES)(None))


@intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """`LANES` values from a flat offset into a C-contiguous array."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        return builder.load(builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return _lanes(array, types.intp), emit


@intrinsic
def load_one(_: Any, array: Any, offset: Any) -> Any:
    """The value at a flat offset, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _broadcast(builder, builder.load(_address(context, builder, signature, args)))

    return _lanes(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Write all lanes at a flat offset."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        builder.store(args[2], builder.bitcast(address, _VECTOR.as_pointer()), align=4)

    return types.void(array, types.intp, _lanes), emit


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """One number in every lane."""
    return _lanes(types.float32), lambda _c, builder, _s, args: _broadcast(builder, args[0])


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


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where a < b, `otherwise` in the rest."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", args[0], args[1]), args[2], args[3])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit


@intrinsic
def less_bits(_: Any, a: Any, b: Any) -> Any:
    """An integer whose bit i is set where a < b in lane i."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        bits = builder.bitcast(builder.fcmp_ordered("<", *args), ir.IntType(LANES))
        return builder.zext(bits, ir.IntType(64))

    return types.int64(_lanes, _lanes), emit


@intrinsic
def smallest(_: Any, values: Any) -> Any:
    """The least of the lanes, none of which is NaN."""

    def emit(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        least = args[0]
        for shift in range(LANES.bit_length() - 1):
            order = ir.VectorType(_INT32, LANES)([lane ^ 1 << shift for lane in range(LANES)])
            other = builder.shuffle_vector(least, least, order)
            least = builder.select(builder.fcmp_ordered("<", least, other), least, other)
        return builder.extract_element(least, _INT32(0))

    return types.float32(_lanes), emit
