"""A complex SIMD vector type for kernels, which evaluates one formula on adjacent bins."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from rtacoustic.dsp.jit import kernel
from rtacoustic.dsp.lanes import (
    FLOAT_VECTOR,
    LANES,
    VECTOR,
    Vector,
    define_intrinsic,
    emit_broadcast,
    emit_shuffle,
)

Phasors = Any  # exists only inside kernels; supports +, - and *

_VECTOR_PAIR = ir.ArrayType(FLOAT_VECTOR, 2)
_EVEN_INDICES, _ODD_INDICES = list(range(0, 2 * LANES, 2)), list(range(1, 2 * LANES, 2))
_INTERLEAVED_INDICES = [k // 2 + LANES * (k % 2) for k in range(2 * LANES)]
_FMA_FLAGS = ["contract"]


class _PhasorsType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name="Phasors")


_PHASORS = _PhasorsType()
register_model(_PhasorsType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR_PAIR)
)


def _unpack_components(builder: Any, z: Any) -> Any:
    return cgutils.unpack_tuple(builder, z, 2)


def _make_componentwise_emitter(instruction: str) -> Callable[[Any, Any, Any], Any]:
    def emit_componentwise(builder: Any, a: Any, b: Any) -> Any:
        pairs = zip(_unpack_components(builder, a), _unpack_components(builder, b), strict=True)
        emit_instruction = getattr(builder, instruction)
        return cgutils.pack_array(
            builder, [emit_instruction(*pair, flags=_FMA_FLAGS) for pair in pairs]
        )

    return emit_componentwise


def _emit_complex_product(builder: Any, a: Any, b: Any) -> Any:
    rr, ri, ir_, ii = (
        builder.fmul(x, y, flags=_FMA_FLAGS)
        for x in _unpack_components(builder, a)
        for y in _unpack_components(builder, b)
    )
    components = [builder.fsub(rr, ii, flags=_FMA_FLAGS), builder.fadd(ri, ir_, flags=_FMA_FLAGS)]
    return cgutils.pack_array(builder, components)


def _register_binary_operator(name: str, emit: Callable[[Any, Any, Any], Any]) -> None:
    def infer_result_type(a, b):  # type: ignore[no-untyped-def]  # Numba reads the signature
        return _PHASORS if a == b == _PHASORS else None

    for function in (getattr(operator, name), getattr(operator, f"i{name}")):
        type_callable(function)(lambda context: infer_result_type)
        lower_builtin(function, _PHASORS, _PHASORS)(lambda _, builder, __, z: emit(builder, *z))


_register_binary_operator("add", _make_componentwise_emitter("fadd"))
_register_binary_operator("sub", _make_componentwise_emitter("fsub"))
_register_binary_operator("mul", _emit_complex_product)


@define_intrinsic(_PHASORS)
def make_phasors(context: Any, builder: Any, arg_types: Any, *components: Any) -> Any:
    """make_phasors(real, imaginary): each argument is a vector or a scalar."""
    pairs = zip(components, arg_types, strict=True)
    return cgutils.pack_array(builder, [emit_broadcast(context, builder, *pair) for pair in pairs])


@define_intrinsic(VECTOR)
def real(context: Any, builder: Any, arg_types: Any, z: Any) -> Any:
    """real(z): the real part of each lane."""
    return builder.extract_value(z, 0)


@define_intrinsic(VECTOR)
def imag(context: Any, builder: Any, arg_types: Any, z: Any) -> Any:
    """imag(z): the imaginary part of each lane."""
    return builder.extract_value(z, 1)


@define_intrinsic(_PHASORS)
def conj(context: Any, builder: Any, arg_types: Any, z: Any) -> Any:
    """conj(z): the complex conjugate of each lane."""
    re, im = _unpack_components(builder, z)
    return cgutils.pack_array(builder, [re, builder.fneg(im)])


@define_intrinsic(_PHASORS)
def scale_by(context: Any, builder: Any, arg_types: Any, z: Any, factor: Any) -> Any:
    """scale_by(z, factor): z times a real vector or scalar."""
    factor = emit_broadcast(context, builder, factor, arg_types[1])
    return _make_componentwise_emitter("fmul")(
        builder, z, cgutils.pack_array(builder, [factor, factor])
    )


@define_intrinsic(VECTOR)
def abs_squared(context: Any, builder: Any, arg_types: Any, z: Any) -> Any:
    """abs_squared(z): |z|² in each lane."""
    return builder.fadd(
        *_unpack_components(builder, _make_componentwise_emitter("fmul")(builder, z, z)),
        flags=_FMA_FLAGS,
    )


def _emit_llvm_call(builder: Any, name: str, return_type: Any, *values: Any) -> Any:
    signature = ir.FunctionType(return_type, [value.type for value in values])
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{LANES}f32")
    return builder.call(function, values, fastmath=["reassoc"])


@define_intrinsic(types.float32)
def reduce_sum(context: Any, builder: Any, arg_types: Any, vector: Any) -> Any:
    """reduce_sum(vector): the sum over all lanes."""
    return _emit_llvm_call(
        builder, "llvm.vector.reduce.fadd", FLOAT_VECTOR.element, FLOAT_VECTOR.element(0), vector
    )


@define_intrinsic(VECTOR)
def _round_to_nearest(context: Any, builder: Any, arg_types: Any, vector: Any) -> Any:
    return _emit_llvm_call(builder, "llvm.rint", FLOAT_VECTOR, vector)


def _emit_vector_pointer(context: Any, builder: Any, arg_types: Any, array: Any, index: Any) -> Any:
    """Return a vector pointer to array[index]; omitted trailing indices are 0."""
    pairs = zip(index, arg_types[1:], strict=False)
    index = [context.cast(builder, value, numba_type, types.intp) for value, numba_type in pairs]
    index += [context.get_constant(types.intp, 0)] * (arg_types[0].ndim - len(index))
    view = context.make_array(arg_types[0])(context, builder, array)
    element_pointer = cgutils.get_item_pointer(context, builder, arg_types[0], view, index)
    return builder.bitcast(element_pointer, FLOAT_VECTOR.as_pointer())


@define_intrinsic(VECTOR)
def get(context: Any, builder: Any, arg_types: Any, array: Any, *index: Any) -> Any:
    """get(array, *index): load LANES consecutive float32 values. Bounds are not checked."""
    return builder.load(_emit_vector_pointer(context, builder, arg_types, array, index), align=4)


@define_intrinsic(_PHASORS)
def get_phasors(context: Any, builder: Any, arg_types: Any, array: Any, *index: Any) -> Any:
    """get_phasors(array, *index): load LANES consecutive complex64 values, like `get`."""
    pointer = _emit_vector_pointer(context, builder, arg_types, array, index)
    low, high = (builder.load(cgutils.gep(builder, pointer, half), align=4) for half in (0, 1))
    return cgutils.pack_array(
        builder, [emit_shuffle(builder, low, high, p) for p in (_EVEN_INDICES, _ODD_INDICES)]
    )


@define_intrinsic(types.none)
def put(context: Any, builder: Any, arg_types: Any, value: Any, array: Any, *index: Any) -> Any:
    """put(value, array, *index): the inverse of `get` and of `get_phasors`."""
    pointer, vectors = _emit_vector_pointer(context, builder, arg_types[1:], array, index), [value]
    if arg_types[0] == _PHASORS:
        re, im = _unpack_components(builder, value)
        vectors = [
            emit_shuffle(builder, re, im, indices)
            for indices in (_INTERLEAVED_INDICES[:LANES], _INTERLEAVED_INDICES[LANES:])
        ]
    for half, vector in enumerate(vectors):
        builder.store(vector, cgutils.gep(builder, pointer, half), align=4)
    return context.get_dummy_value()


@kernel
def unit_phasor(phase_cycles: Vector) -> Phasors:
    """Return exp(2πi · phase_cycles) within 1e-6, as the fourth power of a Taylor series."""
    x = (phase_cycles - _round_to_nearest(phase_cycles)) * 1.5707963267948966
    x2 = x * x
    cosine = 1.0 + x2 * (-1 / 2 + x2 * (1 / 24 + x2 * (-1 / 720 + x2 * (1 / 40320))))
    sine = x * (1.0 + x2 * (-1 / 6 + x2 * (1 / 120 + x2 * (-1 / 5040 + x2 * (1 / 362880)))))
    quarter_angle = make_phasors(cosine, sine)
    half_angle = quarter_angle * quarter_angle
    return half_angle * half_angle
