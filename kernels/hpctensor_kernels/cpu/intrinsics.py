"""The few machine-level operations that generated kernels need and Numba's language lacks."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic as _intrinsic

intrinsic: Callable[[Any], Any] = _intrinsic


def _element(context: Any, builder: Any, address: Any, index: Any, element: Any) -> Any:
    pointer = builder.inttoptr(address, context.get_data_type(element).as_pointer())
    return builder.gep(pointer, [index], inbounds=True)


@intrinsic
def address(typing: Any, array: Any) -> Any:
    """Return where an array's first element is."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(
            context.make_array(array)(context, builder, args[0]).data, ir.IntType(64)
        )

    return types.int64(array), emit


@intrinsic
def load(typing: Any, kind: Any, start: Any, index: Any) -> Any:
    """Read element ``index`` of type ``kind``, counting from an address."""
    element = kind.instance_type

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.unpack_value(
            builder, element, _element(context, builder, args[1], args[2], element), align=1
        )

    return element(kind, types.int64, types.int64), emit


@intrinsic
def store(typing: Any, start: Any, index: Any, value: Any) -> Any:
    """Write element ``index``, counting from an address."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        context.pack_value(
            builder, value, args[2], _element(context, builder, args[0], args[1], value), align=1
        )

    return types.void(types.int64, types.int64, value), emit


@intrinsic
def call(typing: Any, function: Any, a: Any, b: Any, c: Any) -> Any:
    """Call the compiled function at an address, which takes three integers and never raises."""
    integers = (types.int64,) * 3

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(types.none, integers)
        callee = builder.inttoptr(args[0], ir.PointerType(kind))
        convention.call_function(builder, callee, types.none, integers, args[1:])

    return types.void(types.int64, *integers), emit


@intrinsic
def widest_vectors(typing: Any) -> Any:
    """Let the calling function use 512-bit vectors, which LLVM avoids even where they exist."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # llvmlite's own `add` refuses attributes that have values.
        set.add(builder.function.attributes, '"prefer-vector-width"="512"')

    return types.void(), emit


@intrinsic
def select(typing: Any, condition: Any, yes: Any, no: Any) -> Any:
    """Choose one of two values without a branch."""
    return yes(types.boolean, yes, yes), lambda context, builder, signature, args: builder.select(
        *args
    )


@intrinsic
def bitcast(typing: Any, kind: Any, value: Any) -> Any:
    """Read the bits of a value as another type of the same size."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[1], context.get_value_type(kind.instance_type))

    return kind.instance_type(kind, value), emit


def _llvm(name: str) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = args[0].type
        shape = ir.FunctionType(kind, [kind] * len(args))
        return builder.call(builder.module.declare_intrinsic(name, [kind], shape), args)

    return emit


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """Return ``a * b + c``, with one rounding where the processor can."""
    return a(a, a, a), _llvm("llvm.fmuladd")


@intrinsic
def float_maximum(typing: Any, a: Any, b: Any) -> Any:
    """Return the larger float, or NaN, in a form that vectorises as a reduction."""
    return a(a, a), _llvm("llvm.maximum")


@intrinsic
def float_minimum(typing: Any, a: Any, b: Any) -> Any:
    """Return the smaller float, or NaN, in a form that vectorises as a reduction."""
    return a(a, a), _llvm("llvm.minimum")


@intrinsic
def float_add(typing: Any, a: Any, b: Any) -> Any:
    """Add floats in whatever order vectorises. Only this addition is loosened."""
    return a(a, a), lambda context, builder, signature, args: builder.fadd(*args, flags=["reassoc"])
