"""A 512-bit SIMD vector type for Numba.

The forest's loops run over about a dozen predictors or rows, which is too few for the compiler's auto-vectoriser.
LLVM maps these vectors to the processor's instructions, and each lane gets the result of the scalar operation.
Arithmetic and comparisons use Python's operators, and a scalar operand is broadcast to all lanes.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANE_COUNT = 8  # of int64 or float64
FLOAT32_LANE_COUNT = 16  # of int32 or float32
CODE_LANE_COUNT = 32  # of uint16
SimdVector = Any  # for annotations: a vector exists only inside compiled code

_VECTOR_BITS = 512
_TWO_TO_52_BITS = 0x4330000000000000  # the bit pattern of the float64 2^52
_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    """The Numba type of a vector, or of the mask that results from comparing two vectors."""

    def __init__(self, element_type: Any, is_mask: bool = False) -> None:
        self.element_type = types.Integer.from_bitwidth(element_type.bitwidth) if is_mask else element_type
        self.is_mask = is_mask
        super().__init__(f"{'SimdMask' if is_mask else 'SimdVector'}({self.element_type})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a vector as an LLVM vector."""

    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        super().__init__(manager, vector_type, _make_llvm_type(vector_type.element_type, vector_type.is_mask))


_INT64_VECTOR = _VectorType(types.int64)
_FLOAT64_VECTOR = _VectorType(types.float64)
_FLOAT32_VECTOR = _VectorType(types.float32)
_INT64_MASK = _VectorType(types.int64, is_mask=True)


def _make_llvm_type(element_type: Any, is_mask: bool = False) -> Any:
    """Return the LLVM type of a vector or mask whose elements have the Numba type `element_type`."""
    float_types = {types.float64: ir.DoubleType(), types.float32: ir.FloatType()}
    scalar_type = float_types.get(element_type, ir.IntType(element_type.bitwidth))
    return ir.VectorType(ir.IntType(1) if is_mask else scalar_type, _VECTOR_BITS // element_type.bitwidth)


def _infer_element_type(*operand_types: Any) -> Any:
    """Return the element type of the first vector operand, or otherwise the 64-bit type of the first scalar."""
    for operand_type in operand_types:
        if isinstance(operand_type, _VectorType):
            return operand_type.element_type
    return types.float64 if isinstance(operand_types[0], types.Float) else types.int64


def _build_broadcast(context: Any, builder: Any, value: Any, value_type: Any, element_type: Any) -> Any:
    """Generate the code that copies a scalar to all lanes. A vector is returned unchanged."""
    if isinstance(value_type, _VectorType):
        return value
    undefined = ir.Constant(_make_llvm_type(element_type), ir.Undefined)
    vector = builder.insert_element(undefined, context.cast(builder, value, value_type, element_type), _INT32(0))
    return builder.shuffle_vector(vector, undefined, ir.Constant(ir.VectorType(_INT32, undefined.type.count), None))


def _register_operator(operation: Callable[..., Any], integer_instruction: str, float_instruction: str = "") -> None:
    """Define a binary operator for vectors, from the names of its LLVM instructions or the symbol of a comparison."""
    is_comparison = not integer_instruction[0].isalpha()

    def infer_result_type(left_type: Any, right_type: Any) -> Any:
        if isinstance(left_type, _VectorType) or isinstance(right_type, _VectorType):
            is_mask = is_comparison or getattr(left_type, "is_mask", False)
            return _VectorType(_infer_element_type(left_type, right_type), is_mask)
        return None

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element_type = _infer_element_type(*signature.args)
        left = _build_broadcast(context, builder, arguments[0], signature.args[0], element_type)
        right = _build_broadcast(context, builder, arguments[1], signature.args[1], element_type)
        is_float = isinstance(element_type, types.Float)
        if is_comparison:
            compare = builder.fcmp_ordered if is_float else builder.icmp_signed
            return compare(integer_instruction, left, right)
        return getattr(builder, float_instruction if is_float else integer_instruction)(left, right)

    type_callable(operation)(lambda context: infer_result_type)
    for operand_types in [(_VectorType, _VectorType), (_VectorType, types.Number), (types.Number, _VectorType)]:
        lower_builtin(operation, *operand_types)(generate_code)


_register_operator(operator.add, "add", "fadd")
_register_operator(operator.iadd, "add", "fadd")
_register_operator(operator.sub, "sub", "fsub")
_register_operator(operator.mul, "mul", "fmul")
_register_operator(operator.truediv, "sdiv", "fdiv")
_register_operator(operator.and_, "and_")
_register_operator(operator.or_, "or_")
_register_operator(operator.rshift, "lshr")
_register_operator(operator.lshift, "shl")
_register_operator(operator.lt, "<")
_register_operator(operator.le, "<=")
_register_operator(operator.eq, "==")
_register_operator(operator.gt, ">")


def build_vector_pointer(context: Any, builder: Any, argument_types: Any, arguments: Any, llvm_type: Any) -> Any:
    """Generate a pointer to a vector. The first two `arguments` are a contiguous array and a flat offset into it."""
    array = context.make_array(argument_types[0])(context, builder, arguments[0])
    offset = context.cast(builder, arguments[1], argument_types[1], types.int64)
    return builder.bitcast(builder.gep(array.data, [offset]), llvm_type.as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load the vector that starts at the flat `offset` of a contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        llvm_type = _make_llvm_type(array.dtype)
        pointer = build_vector_pointer(context, builder, signature.args, arguments, llvm_type)
        return builder.load(pointer, align=2, typ=llvm_type)

    return _VectorType(array.dtype)(array, offset), generate_code


@intrinsic
def store(typing_context: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store a vector, or a broadcast scalar, at the flat `offset` of a contiguous `array`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = _build_broadcast(context, builder, arguments[2], value, array.dtype)
        builder.store(vector, build_vector_pointer(context, builder, signature.args, arguments, vector.type), align=2)
        return context.get_dummy_value()

    return types.void(array, offset, value), generate_code


@intrinsic
def gather(typing_context: Any, codes: Any, indices: Any) -> Any:
    """Return `codes[indices[:LANE_COUNT]]`, converted from uint16 to an int64 vector."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        code_data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        index_data = context.make_array(signature.args[1])(context, builder, arguments[1]).data
        vector = ir.Constant(ir.VectorType(ir.IntType(16), LANE_COUNT), None)
        for lane in map(_INT32, range(LANE_COUNT)):
            index = builder.load(builder.gep(index_data, [lane]))
            vector = builder.insert_element(vector, builder.load(builder.gep(code_data, [index])), lane)
        return builder.zext(vector, _make_llvm_type(types.int64))

    return _INT64_VECTOR(codes, indices), generate_code


@intrinsic
def broadcast(typing_context: Any, scalar: Any) -> Any:
    """Return an int64 or float64 vector with `scalar` in every lane."""
    element_type = _infer_element_type(scalar)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _build_broadcast(context, builder, arguments[0], scalar, element_type)

    return _VectorType(element_type)(scalar), generate_code


@intrinsic
def get_lane_indices(typing_context: Any) -> Any:
    """Return the int64 vector 0, 1, ..., LANE_COUNT - 1."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return ir.Constant(_make_llvm_type(types.int64), list(range(LANE_COUNT)))

    return _INT64_VECTOR(), generate_code


@intrinsic
def select(typing_context: Any, mask: Any, if_true: Any, if_false: Any) -> Any:
    """Return `if_true` in the lanes where `mask` is set and `if_false` in the others, like `numpy.where`."""
    element_type = _infer_element_type(if_true, if_false)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        true_vector = _build_broadcast(context, builder, arguments[1], signature.args[1], element_type)
        false_vector = _build_broadcast(context, builder, arguments[2], signature.args[2], element_type)
        return builder.select(arguments[0], true_vector, false_vector)

    return _VectorType(element_type)(mask, if_true, if_false), generate_code


@intrinsic
def to_double(typing_context: Any, integers: Any) -> Any:
    """Convert integers in [0, 2^52) to float64 by bit manipulation, because AVX2 has no conversion instruction."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bias = ir.Constant(_make_llvm_type(types.int64), [_TWO_TO_52_BITS] * LANE_COUNT)
        float_type = _make_llvm_type(types.float64)
        biased = builder.bitcast(builder.or_(arguments[0], bias), float_type)
        return builder.fsub(biased, builder.bitcast(bias, float_type))

    return _FLOAT64_VECTOR(integers), generate_code


@intrinsic
def add_square(typing_context: Any, total: Any, value: Any) -> Any:
    """Return `total + value * value` for float32 vectors.

    The operation is fused if the processor supports that, so use it only for approximate values.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        function_type = ir.FunctionType(arguments[0].type, [arguments[0].type] * 3)
        multiply_add = cgutils.get_or_insert_function(builder.module, function_type, "llvm.fmuladd.v16f32")
        return builder.call(multiply_add, [arguments[1], arguments[1], arguments[0]])

    return _FLOAT32_VECTOR(_FLOAT32_VECTOR, _FLOAT32_VECTOR), generate_code


@intrinsic
def to_bitmask(typing_context: Any, mask: Any) -> Any:
    """Convert a mask to a uint64 in which bit i is lane i."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.zext(builder.bitcast(arguments[0], ir.IntType(arguments[0].type.count)), ir.IntType(64))

    return types.uint64(mask), generate_code


def _build_shuffle(builder: Any, vector: Any, source_lanes: list[int]) -> Any:
    """Generate the code that selects `source_lanes` from an int64 vector. The index LANE_COUNT selects a zero."""
    indices = ir.Constant(ir.VectorType(_INT32, LANE_COUNT), source_lanes)
    return builder.shuffle_vector(vector, ir.Constant(vector.type, None), indices)


@intrinsic
def compute_prefix_sum(typing_context: Any, integers: Any) -> Any:
    """Return the inclusive prefix sum of an int64 vector, like `numpy.cumsum`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        total = arguments[0]
        for step in (1, 2, 4):
            shifted = _build_shuffle(builder, total, [LANE_COUNT] * step + list(range(LANE_COUNT - step)))
            total = builder.add(total, shifted)
        return total

    return _INT64_VECTOR(_INT64_VECTOR), generate_code


@intrinsic
def broadcast_last_lane(typing_context: Any, integers: Any) -> Any:
    """Copy the last lane of an int64 vector to all lanes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _build_shuffle(builder, arguments[0], [LANE_COUNT - 1] * LANE_COUNT)

    return _INT64_VECTOR(_INT64_VECTOR), generate_code


def _wrap_llvm_intrinsic(name: str, argument_type: Any, result_type: Any, fastmath: tuple[str, ...] = ()) -> Any:
    """Return a Numba intrinsic that calls the unary LLVM intrinsic `name`."""

    @intrinsic
    def call_intrinsic(typing_context: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            llvm_type = ir.FunctionType(context.get_value_type(result_type), [context.get_value_type(argument_type)])
            function = cgutils.get_or_insert_function(builder.module, llvm_type, name)
            return builder.call(function, arguments, fastmath=fastmath)

        return result_type(argument_type), generate_code

    return call_intrinsic


compute_sqrt = _wrap_llvm_intrinsic("llvm.sqrt.v8f64", _FLOAT64_VECTOR, _FLOAT64_VECTOR)
compute_sqrt_float32 = _wrap_llvm_intrinsic("llvm.sqrt.v16f32", _FLOAT32_VECTOR, _FLOAT32_VECTOR)
reduce_min = _wrap_llvm_intrinsic("llvm.vector.reduce.smin.v8i64", _INT64_VECTOR, types.int64)
reduce_min_float32 = _wrap_llvm_intrinsic("llvm.vector.reduce.fmin.v16f32", _FLOAT32_VECTOR, types.float32)
# No lane of the argument may be NaN.
reduce_max = _wrap_llvm_intrinsic("llvm.vector.reduce.fmax.v8f64", _FLOAT64_VECTOR, types.float64, fastmath=("nnan",))
reduce_any = _wrap_llvm_intrinsic("llvm.vector.reduce.or.v8i1", _INT64_MASK, types.boolean)
