"""NumPy's own objects, which reach a tensor's values only through its operators.

They stay out of the table of functions: NumPy's dispatch must not lead back to NumPy.
"""

import sys as _sys  # noqa: I001

import numpy as _numpy
from numpy import (
    False_, ScalarType, True_, base_repr, binary_repr, bool, bool_, broadcast_shapes, byte, bytes_,
    cdouble, character, clongdouble, complex64, complex128, complexfloating, csingle, datetime64,
    double, dtype, dtypes, e, errstate, euler_gamma, exceptions, flexible, float16, float32,
    float64, floating, format_float_positional, format_float_scientific, generic, get_printoptions,
    getbufsize, geterr, geterrcall, half, index_exp, inexact, inf, int8, int16, int32, int64, int_,
    intc, integer, intp, iterable, little_endian, long, longdouble, longlong,
    mintypecode, nan, ndindex, newaxis, number, object_, pi, poly1d, polynomial, printoptions,
    promote_types, s_, sctypeDict, set_printoptions, setbufsize, seterr, seterrcall, short,
    show_config, show_runtime, signedinteger, single, str_, timedelta64, typecodes, typename, ubyte,
    uint, uint8, uint16, uint32, uint64, uintc, uintp, ulong, ulonglong, unsignedinteger, ushort,
    void,
)  # fmt: skip

__all__ = [
    "False_", "ScalarType", "True_", "base_repr", "binary_repr", "bool", "bool_",
    "broadcast_shapes", "byte", "bytes_", "cdouble", "character", "clongdouble", "complex64",
    "complex128", "complexfloating", "csingle", "datetime64", "double", "dtype", "dtypes", "e",
    "errstate", "euler_gamma", "exceptions", "flexible", "float16", "float32", "float64",
    "floating", "format_float_positional", "format_float_scientific", "generic", "get_printoptions",
    "getbufsize", "geterr", "geterrcall", "half", "index_exp", "inexact", "inf", "int8", "int16",
    "int32", "int64", "int_", "intc", "integer", "intp", "iterable",
    "little_endian", "long", "longdouble", "longlong", "mintypecode", "nan", "ndindex", "newaxis",
    "number", "object_", "pi", "poly1d", "polynomial", "printoptions", "promote_types", "s_",
    "sctypeDict", "set_printoptions", "setbufsize", "seterr", "seterrcall", "short", "show_config",
    "show_runtime", "signedinteger", "single", "str_", "timedelta64", "typecodes", "typename",
    "ubyte", "uint", "uint8", "uint16", "uint32", "uint64", "uintc", "uintp", "ulong", "ulonglong",
    "unsignedinteger", "ushort", "void",
]  # fmt: skip

if hasattr(_numpy, "float128"):  # Only some platforms have these names for long doubles.
    float128, complex256 = longdouble, clongdouble
    __all__ += ["complex256", "float128"]


def alias_modules(*names: str) -> None:
    """Let ``import hpctensor.NAME`` give NumPy's loaded module of that name, and its submodules."""
    prefixes = tuple(f"numpy.{name}." for name in names)
    for name, module in list(_sys.modules.items()):
        if f"{name}.".startswith(prefixes):
            _sys.modules[name.replace("numpy", "hpctensor", 1)] = module
