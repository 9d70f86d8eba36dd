"""NumPy's own objects, which reach a tensor's values only through its operators.

They stay out of the table of functions: NumPy's dispatch must not lead back to NumPy.
"""

from numpy import (  # noqa: I001
    False_, True_, base_repr, binary_repr, bool, bool_, broadcast_shapes, byte, cdouble,
    clongdouble, complex64, complex128, complexfloating, csingle, double, dtype, dtypes, e,
    errstate, euler_gamma, exceptions, float16, float32, float64, floating, format_float_positional,
    format_float_scientific, generic, get_printoptions, geterr, half, index_exp, inexact, inf, int8,
    int16, int32, int64, int_, intc, integer, intp, isdtype, issubdtype, iterable, long, longdouble,
    longlong, nan, ndindex, newaxis, number, pi, poly1d, polynomial, printoptions, promote_types,
    s_, set_printoptions, seterr, short, signedinteger, single, typecodes, ubyte, uint, uint8,
    uint16, uint32, uint64, uintc, uintp, ulong, ulonglong, unsignedinteger, ushort,
)  # fmt: skip

__all__ = [
    "False_", "True_", "base_repr", "binary_repr", "bool", "bool_", "broadcast_shapes", "byte",
    "cdouble", "clongdouble", "complex64", "complex128", "complexfloating", "csingle", "double",
    "dtype", "dtypes", "e", "errstate", "euler_gamma", "exceptions", "float16", "float32",
    "float64", "floating", "format_float_positional", "format_float_scientific", "generic",
    "get_printoptions", "geterr", "half", "index_exp", "inexact", "inf", "int8", "int16", "int32",
    "int64", "int_", "intc", "integer", "intp", "isdtype", "issubdtype", "iterable", "long",
    "longdouble", "longlong", "nan", "ndindex", "newaxis", "number", "pi", "poly1d", "polynomial",
    "printoptions", "promote_types", "s_", "set_printoptions", "seterr", "short", "signedinteger",
    "single", "typecodes", "ubyte", "uint", "uint8", "uint16", "uint32", "uint64", "uintc", "uintp",
    "ulong", "ulonglong", "unsignedinteger", "ushort",
]  # fmt: skip
