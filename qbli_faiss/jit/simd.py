"""A SIMD vector type of 16 float32 or 64 int8 lanes, and its intrinsics, for numba kernels.

LLVM does not auto-vectorize scattered 16-float updates. A `SimdVector` is one AVX-512 register, two AVX2
registers or four NEON registers, so one kernel serves every processor. It supports `+`, `-` and `*`.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

LANE_COUNT, BYTE_LANE_COUNT = 16, 64


class SimdVector(types.Type):  # type: ignore[misc]
    """The numba type of a SIMD vector. Its two instances are the float32 and the int8 vector."""


_LLVM_FLOAT_VECTOR, _LLVM_BYTE_VECTOR = (
    ir.VectorType(ir.FloatType(), LANE_COUNT),
    ir.VectorType(ir.IntType(8), BYTE_LANE_COUNT),
)
_LLVM_WORD_VECTOR = ir.VectorType(ir.IntType(32), LANE_COUNT)
_LANE_INDEXES = _LLVM_WORD_VECTOR(list(range(LANE_COUNT)))
_float_vector, _byte_vector = SimdVector("Float32Vector"), SimdVector("Int8Vector")
register_model(SimdVector)(
    lambda manager, numba_type: models.PrimitiveModel(
        manager, numba_type, _LLVM_FLOAT_VECTOR if numba_type == _float_vector else _LLVM_BYTE_VECTOR
    )
)


def _emit_vector_pointer(
    context: Any, builder: Any, signature: Any, args: Any, count: int = LANE_COUNT
) -> Any:
    array = signature.args[0]
    pointer = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
    return builder.bitcast(pointer, ir.VectorType(context.get_data_type(array.dtype), count).as_pointer())


def _emit_unary_call(builder: Any, name: str, values: Any) -> Any:
    function_type = ir.FunctionType(values.type, [values.type])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), [values])


def _emit_greater_than(builder: Any, left: Any, right: Any) -> Any:
    return (builder.fcmp_ordered if left.type == _LLVM_FLOAT_VECTOR else builder.icmp_signed)(
        ">", left, right
    )


def _define_load(_: Any, array: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = builder.load(_emit_vector_pointer(context, builder, signature, args), align=1)
        return builder.sitofp(values, _LLVM_FLOAT_VECTOR) if array.dtype == types.int8 else values

    is_supported = array.layout == "C" and array.dtype in (types.float32, types.int8)
    return (_float_vector(array, types.intp), generate_code) if is_supported else None


def _define_store(_: Any, array: Any, offset: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(
            args[2], _emit_vector_pointer(context, builder, signature, args, args[2].type.count), align=1
        )

    is_supported = array.layout == "C" and (array.dtype, values) in (
        (types.float32, _float_vector),
        (types.int8, _byte_vector),
    )
    return (types.void(array, types.intp, values), generate_code) if is_supported else None


def _define_prefetch(_: Any, array: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.bitcast(_emit_vector_pointer(context, builder, signature, args), cgutils.voidptr_t)
        function_type = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])  # read, into L2, data

    return types.void(array, types.intp), generate_code


def _emit_broadcast(builder: Any, value: Any, count: int) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, count)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), count)(None))


def _define_broadcast(_: Any, value: Any) -> Any:
    signature, count = (
        (_byte_vector(value), BYTE_LANE_COUNT)
        if value == types.int8
        else (_float_vector(types.float32), LANE_COUNT)
    )
    return signature, lambda context, builder, signature, args: _emit_broadcast(builder, args[0], count)


def _define_abs(_: Any, values: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if values == _float_vector:
            return _emit_unary_call(builder, "llvm.fabs.v16f32", args[0])
        return builder.select(
            _emit_greater_than(builder, args[0], _LLVM_BYTE_VECTOR(None)), args[0], builder.neg(args[0])
        )

    return values(values), generate_code


def _define_max(_: Any, left: Any, right: Any) -> Any:
    return left(left, left), lambda context, builder, _, args: builder.select(
        _emit_greater_than(builder, *args), *args
    )


def _define_greater_mask(_: Any, left: Any, right: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lane_mask = builder.bitcast(_emit_greater_than(builder, *args), ir.IntType(args[0].type.count))
        return builder.zext(lane_mask, ir.IntType(64))

    return types.int64(left, left), generate_code


def _define_trailing_zero_count(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], ir.IntType(1)(0))


def _define_population_count(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.ctpop(args[0])


def _define_masked_hamming_distance(_: Any, array: Any, offset: Any, bits: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words = builder.load(_emit_vector_pointer(context, builder, signature, args), align=1)
        bits, mask = (_emit_broadcast(builder, word, LANE_COUNT) for word in args[2:])
        return _emit_unary_call(
            builder,
            "llvm.ctpop.v64i8",
            builder.bitcast(builder.and_(builder.xor(words, bits), mask), _LLVM_BYTE_VECTOR),
        )

    is_supported = array.layout == "C" and array.dtype == types.uint32
    return (
        (_byte_vector(array, types.intp, types.uint32, types.uint32), generate_code) if is_supported else None
    )


def _define_weighted_hamming(_: Any, array: Any, offset: Any, count: Any, bits: Any, mask: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer, word_vector = _emit_vector_pointer(context, builder, signature, args), _LLVM_WORD_VECTOR
        count, bits, mask = (_emit_broadcast(builder, word, LANE_COUNT) for word in args[2:])
        arguments = [pointer, cgutils.int32_t(1), builder.icmp_signed("<", _LANE_INDEXES, count)]
        arguments.append(pointer.type.pointee(None))
        function_type = ir.FunctionType(arguments[-1].type, [argument.type for argument in arguments])
        load = cgutils.get_or_insert_function(builder.module, function_type, "llvm.masked.load.v16i64.p0")
        difference = builder.xor(builder.trunc(builder.call(load, arguments), word_vector), bits)
        total, weighted = (
            _emit_unary_call(builder, "llvm.ctpop.v16i32", words)
            for words in (difference, builder.and_(difference, mask))
        )
        return builder.sitofp(builder.add(total, builder.add(weighted, weighted)), _LLVM_FLOAT_VECTOR)

    signature = _float_vector(array, types.intp, types.int32, types.uint32, types.uint32)
    return (signature, generate_code) if array.layout == "C" and array.dtype == types.uint64 else None


def _make_deinterleave_intrinsic(start: int) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.shuffle_vector(
            *args, ir.VectorType(ir.IntType(32), LANE_COUNT)(list(range(start, 2 * LANE_COUNT, 2)))
        )

    return intrinsic(lambda _, left, right: (_float_vector(_float_vector, _float_vector), generate_code))


def _register_operator(operation: Any, instruction: str) -> None:
    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if signature.return_type == _byte_vector:
            return getattr(builder, instruction)(*args)
        return getattr(builder, f"f{instruction}")(*args, flags=("contract",))

    type_callable(operation)(
        lambda _: lambda left, right: left if left == right and isinstance(left, SimdVector) else None
    )
    lower_builtin(operation, SimdVector, SimdVector)(generate_code)


# Offsets count elements from the start of a C-contiguous array, and are not bounds-checked.
# (array, offset): 16 float32 lanes. int8 elements are converted.
load_vector: Callable[[NDArray[Any], Any], Any] = intrinsic(_define_load)
# (array, offset, vector)
store_vector: Callable[[NDArray[Any], Any, Any], None] = intrinsic(_define_store)
# (array, offset): starts to load a cache line. It never faults.
prefetch_element: Callable[[NDArray[Any], Any], None] = intrinsic(_define_prefetch)
# int8 lanes for an int8 argument, otherwise float32 lanes.
broadcast_scalar: Callable[[Any], Any] = intrinsic(_define_broadcast)
compute_abs: Callable[[Any], Any] = intrinsic(_define_abs)
select_max: Callable[[Any, Any], Any] = intrinsic(_define_max)
# (left, right): an integer whose bit i is set if left[i] > right[i].
compute_greater_mask: Callable[[Any, Any], int] = intrinsic(_define_greater_mask)
count_trailing_zeros: Callable[[int], int] = intrinsic(_define_trailing_zero_count)
count_set_bits: Callable[[Any], int] = intrinsic(_define_population_count)
# (array, offset, bits, mask): the population count of each byte of `(word ^ bits) & mask`, for 16 words.
count_differing_bits: Callable[[NDArray[np.uint32], Any, Any, Any], Any] = intrinsic(
    _define_masked_hamming_distance
)
# (array, offset, count, bits, mask): for the low words of `count` elements, the number of bits that differ
# from `bits`, where those in `mask` count three times. Further lanes are not read.
compute_weighted_hamming: Callable[[NDArray[np.uint64], Any, Any, Any, Any], Any] = intrinsic(
    _define_weighted_hamming
)
# (left, right): the even or the odd lanes of their concatenation.
select_even_lanes: Callable[[Any, Any], Any] = _make_deinterleave_intrinsic(0)
select_odd_lanes: Callable[[Any, Any], Any] = _make_deinterleave_intrinsic(1)
_register_operator(operator.add, "add")
_register_operator(operator.sub, "sub")
_register_operator(operator.mul, "mul")
