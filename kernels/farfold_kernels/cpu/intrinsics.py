"""Integer instructions that Numba does not expose."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from farfold_kernels.cpu.simd import build_vector_pointer

_INT64_PAIR = ir.VectorType(ir.IntType(64), 2)


@intrinsic
def add_pair(typing_context: Any, totals: Any, total_offset: Any, increments: Any, increment_offset: Any) -> Any:
    """Add two adjacent int64 `increments` to two adjacent `totals` in one instruction. Both offsets are flat."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        destination = build_vector_pointer(context, builder, signature.args[:2], arguments[:2], _INT64_PAIR)
        source = build_vector_pointer(context, builder, signature.args[2:], arguments[2:], _INT64_PAIR)
        total_pair = builder.load(destination, align=8, typ=_INT64_PAIR)
        increment_pair = builder.load(source, align=8, typ=_INT64_PAIR)
        builder.store(builder.add(total_pair, increment_pair), destination, align=8)
        return context.get_dummy_value()

    return types.void(totals, total_offset, increments, increment_offset), generate_code


@intrinsic
def count_leading_zeros(typing_context: Any, integer: Any) -> Any:
    """Return the number of leading zero bits of a 64-bit integer, which is 64 for 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ctlz(arguments[0], cgutils.false_bit)

    return types.int64(integer), generate_code


@intrinsic
def count_trailing_zeros(typing_context: Any, integer: Any) -> Any:
    """Return the number of trailing zero bits of a 64-bit integer, which is 64 for 0."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(integer), generate_code
