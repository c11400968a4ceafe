"""The trellis's own loops, compiled. Only `advance` is restated, for all states at once."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload

from nnvq_torch.kernels import range_coder, trellis
from nnvq_torch.kernels.numba.compiling import allow_calls, inner_kernel
from nnvq_torch.kernels.trellis import BRANCHES, STATES

allow_calls(*range_coder.COMPILED, *trellis.COMPILED)
code_pass = inner_kernel(trellis.code_pass)


@overload(trellis.advance, jit_options={"forceinline": True, "_nrt": False}, strict=False)
def _overload_advance(costs: Any, subset_costs: Any) -> Any:
    return lambda costs, subset_costs: _advance(costs, subset_costs)


@intrinsic
def _advance(_: Any, costs: Any, subset_costs: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, places = (ir.VectorType(kind, STATES) for kind in (ir.DoubleType(), ir.IntType(32)))
        own, subsets = (
            builder.bitcast(
                context.make_array(kind)(context, builder, arg).data, floats.as_pointer()
            )
            for kind, arg in zip(signature.args, args, strict=True)
        )

        def picked(address: Any, which: Any) -> Any:
            values = builder.load(address, align=8)
            return builder.shuffle_vector(values, values, places(which.tolist()))

        first, second = (
            builder.fadd(picked(own, b >> 1), picked(subsets, b & 3)) for b in BRANCHES.T
        )
        is_second = builder.fcmp_ordered("<", second, first)
        builder.store(builder.select(is_second, second, first), own, 8)
        return builder.bitcast(is_second, ir.IntType(STATES))

    return types.uint32(costs, subset_costs), emit
