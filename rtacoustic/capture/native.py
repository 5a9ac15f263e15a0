"""Numba intrinsics for the real-time callback: raw pointers, atomics and two libc calls."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_LONG = ir.IntType(64)
_INT = ir.IntType(32)


def _get_element_pointer(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Return a pointer to `array[index]`, given as an intrinsic's first two arguments."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.gep(array.data, [arguments[1]])


def _emit_libc_call(builder: Any, name: str, return_type: Any, arguments: list[Any]) -> Any:
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    return builder.call(
        cgutils.get_or_insert_function(builder.module, function_type, name), arguments
    )


def _address_to_pointer(_: Any, address: Any) -> Any:
    """Cast an integer address to the pointer that `numba.carray` takes."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate_code


def _store_release(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Atomic `array[index] = value` with release ordering: earlier writes are visible first."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        target = _get_element_pointer(context, builder, signature, arguments)
        builder.store_atomic(arguments[2], target, "release", 8)

    return types.void(array, types.int64, types.int64), generate_code


def _load_fenced(_: Any, array: Any, index: Any) -> Any:
    """Atomic `array[index]` with acquire ordering, after a sequentially consistent fence."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.fence("seq_cst")
        return builder.load_atomic(
            _get_element_pointer(context, builder, signature, arguments), "acquire", 8
        )

    return types.int64(array, types.int64), generate_code


def _read_clock_ns(_: Any, clock_id: Any) -> Any:
    """`time.clock_gettime_ns(clock_id)`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        timespec = cgutils.alloca_once(builder, ir.LiteralStructType([_LONG, _LONG]))
        _emit_libc_call(builder, "clock_gettime", _INT, [arguments[0], timespec])
        seconds, nanoseconds = (builder.extract_value(builder.load(timespec), i) for i in (0, 1))
        return builder.add(builder.mul(seconds, _LONG(10**9)), nanoseconds)

    return types.int64(types.int32), generate_code


def _write_byte(_: Any, fd: Any) -> Any:
    """`os.write(fd, b"\\0")`, ignoring failure."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        byte = cgutils.alloca_once_value(builder, ir.IntType(8)(0))
        _emit_libc_call(builder, "write", _LONG, [arguments[0], byte, _LONG(1)])

    return types.void(types.int32), generate_code


address_to_pointer = intrinsic(_address_to_pointer)
store_release = intrinsic(_store_release)
load_fenced = intrinsic(_load_fenced)
read_clock_ns = intrinsic(_read_clock_ns)
write_byte = intrinsic(_write_byte)
