"""Python's way into compiled kernels: one built-in function that runs any table of them.

It takes arrays and then scalars, finds their addresses and values, and releases the GIL while it
runs the table. Through ctypes, each array would cost as much as a small kernel does.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir

from hpctensor_kernels.cpu import compiler
from hpctensor_kernels.cpu.code import I32, I64, SCALAR_BYTES, VOID, Code, Int, Variable

#: How a scalar is converted: by its dtype's character if that is here, and else as an integer.
_CONVERSIONS = "dfDF?"
#: An object's header ends with its type, and an array's address follows that.
_HEADER_WORDS = object.__basicsize__ // 8
_METH_FASTCALL = 0x80
_MISUSE = b"a kernel takes its NumPy arrays, and then its scalars"
_CONSTANTS = [*map(id, (np.ndarray, None, TypeError)), np.frombuffer(_MISUSE, "u1").ctypes.data]


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_function = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))
#: Functions point to their definition, and threads that race may each make one.
_DEFINITIONS: list[_MethodDef] = []


def entry(kernel: int, words: Sequence[int] = ()) -> list[int]:
    """Return an entry of a table: a kernel's address, the entry's length, and what the kernel reads."""
    return [kernel, 2 + len(words), *words]


def function(
    arrays: int, params: Sequence["np.dtype[Any]"], table: Sequence[int]
) -> Callable[..., None]:
    """Return the function that runs some entries, given so many arrays, and scalars of these dtypes.

    It does not check the arrays' dtypes, shapes or strides.
    """
    kinds = [_CONVERSIONS.find(dtype.char) for dtype in params]
    record = np.array([*_CONSTANTS, arrays, len(kinds), len(table), *kinds, *table], np.int64)
    made: Callable[..., None] = _new_function(_definition(), record, None)
    return made


@cache
def _definition() -> _MethodDef:
    made = _MethodDef(b"kernel", compiler.address("trampoline", _printed), _METH_FASTCALL, None)
    _DEFINITIONS.append(made)
    return made


def _printed(name: str) -> str:
    code = Code(name, ir.FunctionType(I64, [I64] * 3))
    builder, (this, args, given) = code.builder, code.args
    record = this[_HEADER_WORDS]
    ndarray, none, error, message, arrays, params, length = (record[k] for k in range(7))
    kinds, bases, scalars = record + 7 * 8, code.stack(arrays), code.stack(params * 2)

    def refuse_if(condition: Any) -> None:
        with builder.if_then(condition, likely=False):
            code.call("PyErr_SetString", VOID, error, message)
            builder.ret(I64(0))

    refuse_if(builder.icmp_signed("!=", given.value, (arrays + params).value))
    with code.range(0, arrays) as k:
        is_array = code.call("PyType_IsSubtype", I32, args[k][_HEADER_WORDS - 1], ndarray)
        refuse_if(builder.icmp_signed("==", is_array, I32(0)))
        bases[k] = args[k][_HEADER_WORDS]
    with code.range(0, params) as k:
        _convert(code, kinds[k], args[arrays + k], scalars + k * SCALAR_BYTES)
    with builder.if_then(Int(code, code.call("PyErr_Occurred", I64)) > 0, likely=False):
        builder.ret(I64(0))
    thread, at = code.call("PyEval_SaveThread", I64), Variable(code, table := kinds + params * 8)
    with code.repeat(lambda: at.get() < table + length * 8):
        code.call_kernel(at.get(), bases, scalars)
        at.set(at.get() + at.get()[1] * 8)
    code.call("PyEval_RestoreThread", VOID, thread)
    code.call("Py_IncRef", VOID, none)
    return code.finish(none)


def _convert(code: Code, kind: Int, value: Int, place: Int) -> None:
    """Store a Python scalar at a place. An integer takes 64 bits, of which a kernel reads the first."""
    builder, double = code.builder, ir.DoubleType()
    integer, after = builder.append_basic_block(), builder.append_basic_block()
    switch = builder.switch(kind.value, integer)
    for number, char in enumerate(_CONVERSIONS):
        switch.add_case(I64(number), block := builder.append_basic_block())
        builder.position_at_end(block)
        if char == "?":
            parts = [code.call("PyObject_IsTrue", I32, value)]
        elif char in "df":
            parts = [code.call("PyFloat_AsDouble", double, value)]
        else:
            pair = code.call("PyComplex_AsCComplex", ir.LiteralStructType([double] * 2), value)
            parts = [builder.extract_value(pair, k) for k in (0, 1)]
        for k, part in enumerate(parts):
            single = char in "fF"
            stored = builder.fptrunc(part, ir.FloatType()) if single else part
            (place + k * (4 if single else 8)).store(stored)
        builder.branch(after)
    builder.position_at_end(integer)
    place.store(code.call("PyLong_AsUnsignedLongLongMask", I64, value))
    builder.branch(after)
    builder.position_at_end(after)
