"""A float32 SIMD vector type for kernels, which evaluates one formula on several frames.

The type is LLVM's portable vector, which compiles to AVX on x86 and NEON on ARM. Lanes are
independent, so a frame's result does not depend on the other frames in its vector.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from rtacoustic.dsp.jit import kernel

LANES = 8
Vector = Any  # exists only inside kernels

_INT = ir.IntType(32)
FLOAT_VECTOR, _INT_VECTOR = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Vector")


VECTOR = _VectorType()
register_model(_VectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, FLOAT_VECTOR)
)


def emit_shuffle(builder: Any, first: Any, second: Any, lane_indices: list[int]) -> Any:
    """Emit a shuffle that selects `lane_indices` from the concatenation of two vectors."""
    return builder.shuffle_vector(first, second, ir.Constant(_INT_VECTOR, lane_indices))


def emit_broadcast(context: Any, builder: Any, value: Any, numba_type: Any) -> Any:
    """Broadcast a scalar to every lane; return a vector unchanged."""
    if numba_type == VECTOR:
        return value
    scalar = context.cast(builder, value, numba_type, types.float32)
    vector = builder.insert_element(ir.Constant(FLOAT_VECTOR, None), scalar, _INT(0))
    return emit_shuffle(builder, vector, vector, [0] * LANES)


def _register_binary_operator(
    function: Callable[..., object], emit: Callable[[Any, Any, Any], Any]
) -> None:
    """Overload the binary `function` for calls in which one or both operands are vectors."""

    def infer_result_type(a, b):  # type: ignore[no-untyped-def]  # Numba reads the signature
        return VECTOR if VECTOR in (a, b) else None

    def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pairs = zip(values, signature.args, strict=True)
        return emit(builder, *(emit_broadcast(context, builder, *pair) for pair in pairs))

    type_callable(function)(lambda context: infer_result_type)
    for arg_types in ((VECTOR, VECTOR), (VECTOR, types.Number), (types.Number, VECTOR)):
        lower_builtin(function, *arg_types)(lower_call)


def _make_arithmetic_emitter(instruction: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_binary_operator(getattr(operator, _name), _make_arithmetic_emitter(_instruction))
    _register_binary_operator(
        getattr(operator, f"i{_name}"), _make_arithmetic_emitter(_instruction)
    )
_register_binary_operator(
    max, lambda builder, a, b: builder.select(builder.fcmp_ordered(">", a, b), a, b)
)
# A comparison gives 1 or 0 in each lane.
_register_binary_operator(
    operator.lt, lambda builder, a, b: builder.uitofp(builder.fcmp_ordered("<", a, b), FLOAT_VECTOR)
)


def define_intrinsic(return_type: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(context, builder, arg_types, *values)` into a Numba intrinsic."""

    def wrap_emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
        def infer_signature(typing_context: Any, *arg_types: Any) -> Any:
            def lower_call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
                unpacked = cgutils.unpack_tuple(builder, values[0])
                return emit(context, builder, arg_types, *unpacked)

            return return_type(types.StarArgTuple(arg_types)), lower_call

        infer_signature.__name__ = emit.__name__
        function: Callable[..., Any] = intrinsic(infer_signature)
        return function

    return wrap_emitter


def _emit_row_pointer(context: Any, builder: Any, arg_types: Any, array: Any, row: Any) -> Any:
    data = context.make_array(arg_types[0])(context, builder, array).data
    index = context.cast(builder, row, arg_types[1], types.intp)
    return builder.gep(builder.bitcast(data, FLOAT_VECTOR.as_pointer()), [index])


@define_intrinsic(VECTOR)
def splat(context: Any, builder: Any, arg_types: Any, scalar: Any) -> Any:
    """splat(x): broadcast x to every lane."""
    return emit_broadcast(context, builder, scalar, arg_types[0])


@define_intrinsic(VECTOR)
def load(context: Any, builder: Any, arg_types: Any, array: Any, row: Any) -> Any:
    """load(array, row): a row of a C-contiguous (rows, LANES) array. Bounds are not checked."""
    return builder.load(_emit_row_pointer(context, builder, arg_types, array, row), align=4)


@define_intrinsic(types.none)
def store(context: Any, builder: Any, arg_types: Any, array: Any, row: Any, vector: Any) -> Any:
    """store(array, row, vector): the inverse of `load`."""
    builder.store(vector, _emit_row_pointer(context, builder, arg_types, array, row), align=4)
    return context.get_dummy_value()


@define_intrinsic(VECTOR)
def sqrt(context: Any, builder: Any, arg_types: Any, vector: Any) -> Any:
    """sqrt(vector): the square root of each lane."""
    signature = ir.FunctionType(FLOAT_VECTOR, [FLOAT_VECTOR])
    sqrt_function = cgutils.get_or_insert_function(
        builder.module, signature, f"llvm.sqrt.v{LANES}f32"
    )
    return builder.call(sqrt_function, [vector])


@define_intrinsic(VECTOR)
def shift_in(context: Any, builder: Any, arg_types: Any, previous: Any, vector: Any) -> Any:
    """shift_in(previous, vector): shift up by one lane; lane 0 is the last of `previous`."""
    return emit_shuffle(builder, previous, vector, list(range(LANES - 1, 2 * LANES - 1)))


@define_intrinsic(types.UniTuple(VECTOR, 2))
def frexp(context: Any, builder: Any, arg_types: Any, vector: Any) -> Any:
    """frexp(x): m in [√½, √2) and e with x = m · 2^e, for positive normal x."""
    bits = builder.bitcast(vector, _INT_VECTOR)
    sqrt_half_bits = ir.Constant(_INT_VECTOR, [int(np.float32(0.5**0.5).view(np.int32))] * LANES)
    mantissa_bits = ir.Constant(_INT_VECTOR, [23] * LANES)
    exponent = builder.ashr(builder.sub(bits, sqrt_half_bits), mantissa_bits)
    mantissa = builder.bitcast(
        builder.sub(bits, builder.shl(exponent, mantissa_bits)), FLOAT_VECTOR
    )
    return cgutils.pack_array(builder, [mantissa, builder.sitofp(exponent, FLOAT_VECTOR)])


def _emit_transpose(builder: Any, vectors: list[Any]) -> list[Any]:
    """Transpose LANES vectors by log2(LANES) rounds of perfect shuffles."""
    half = LANES // 2
    low_indices = [k // 2 + LANES * (k % 2) for k in range(LANES)]
    for _ in range(LANES.bit_length() - 1):
        vectors = [
            emit_shuffle(builder, vectors[i], vectors[i + half], [k + offset for k in low_indices])
            for i in range(half)
            for offset in (0, half)
        ]
    return vectors


def _emit_transposed_copy(
    context: Any, builder: Any, arg_types: Any, values: Any, to_lanes: bool
) -> Any:
    """Copy floats between a flat array and lanes, in LANES × LANES tiles and a scalar tail."""
    flat_array, starts, lanes = (
        context.make_array(numba_type)(context, builder, value)
        for numba_type, value in zip(arg_types, values, strict=True)
    )
    float_pointer = builder.bitcast(flat_array.data, FLOAT_VECTOR.element.as_pointer())
    offsets = (builder.load(cgutils.gep(builder, starts.data, k)) for k in range(LANES))
    rows = [builder.gep(float_pointer, [offset]) for offset in offsets]
    element_count = builder.extract_value(lanes.shape, 0)
    index_type = element_count.type

    def emit_vector_pointer(pointer: Any, offset: Any) -> Any:
        return builder.bitcast(builder.gep(pointer, [offset]), FLOAT_VECTOR.as_pointer())

    tiled_count = builder.and_(element_count, index_type(-LANES))
    with cgutils.for_range_slice(builder, index_type(0), tiled_count, index_type(LANES)) as (k, _):
        tile_pointer = emit_vector_pointer(lanes.data, builder.mul(k, index_type(LANES)))
        endpoints = (
            [emit_vector_pointer(row, k) for row in rows],
            [cgutils.gep(builder, tile_pointer, i) for i in range(LANES)],
        )
        sources, targets = endpoints if to_lanes else endpoints[::-1]
        vectors = _emit_transpose(builder, [builder.load(source, align=4) for source in sources])
        for vector, target in zip(vectors, targets, strict=True):
            builder.store(vector, target, align=4)
    with cgutils.for_range_slice(builder, tiled_count, element_count, index_type(1)) as (k, _):
        lane_row = builder.gep(lanes.data, [builder.mul(k, index_type(LANES))])
        for lane, row in enumerate(rows):
            pointers = builder.gep(row, [k]), cgutils.gep(builder, lane_row, lane)
            source, target = pointers if to_lanes else pointers[::-1]
            builder.store(builder.load(source), target)
    return context.get_dummy_value()


@define_intrinsic(types.none)
def gather(context: Any, builder: Any, arg_types: Any, *values: Any) -> Any:
    """gather(array, starts, lanes): lanes[k, lane] = flat float starts[lane] + k of `array`."""
    return _emit_transposed_copy(context, builder, arg_types, values, to_lanes=True)


@define_intrinsic(types.none)
def scatter(context: Any, builder: Any, arg_types: Any, *values: Any) -> Any:
    """scatter(array, starts, lanes): invert `gather`. For equal starts the last lane is kept."""
    return _emit_transposed_copy(context, builder, arg_types, values, to_lanes=False)


@kernel
def log(x: Vector) -> Vector:
    """Return the natural logarithm of positive normal floats, by the artanh series."""
    mantissa, exponent = frexp(x)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    s2 = s * s
    return exponent * 0.6931471805599453 + s * (2.0 + s2 * (2 / 3 + s2 * (2 / 5 + s2 * (2 / 7))))
