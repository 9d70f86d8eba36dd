"""Conversions between float32 and the half types, as integer arithmetic that any target can print.

A generated kernel holds a half value as its 16 bits. It can load, store and choose among those, and
does all arithmetic in float32. Rounding is to the nearest, and ties go to the even neighbour.
"""

import numpy as np

from hpctensor_kernels.dtypes import FLOAT32, is_bfloat16, is_half
from hpctensor_kernels.expr import Expr, where

#: What turns the exponent of a float16, once in the place of a float32's, into that one's.
_REBIAS = (127 - 15) << 23
_INFINITY = 0x7F800000


def is_conversion(node: Expr) -> bool:
    """Tell whether a node casts to or from a half type. The other side is then float32."""
    return node.op == "cast" and (is_half(node.dtype) or is_half(node.args[0].dtype))


def conversion(x: Expr, dtype: "np.dtype[np.generic]") -> Expr:
    """Return such a cast without any instruction for half precision."""
    if is_half(x.dtype):
        bits = x.view(np.uint16).cast(np.uint32)
        return (bits << 16 if is_bfloat16(x.dtype) else _from_float16(bits)).view(FLOAT32)
    return (_to_bfloat16(x) if is_bfloat16(dtype) else _to_float16(x)).cast(np.uint16).view(dtype)


def _rounded_off(bits: Expr, count: int) -> Expr:
    """Drop the last bits. A carry out of the significand raises the exponent, as it should."""
    return (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count


def _to_bfloat16(x: Expr) -> Expr:
    bits = x.view(np.uint32)
    return where(x.ne(x), (bits >> 16) | 0x40, _rounded_off(bits, 16))


def _from_float16(bits: Expr) -> Expr:
    size = bits & 0x7FFF
    subnormal = (size.view(np.int32).cast(FLOAT32) * 2.0**-24).view(np.uint32)
    usual = where(size < 0x7C00, (size << 13) + _REBIAS, (size << 13) | _INFINITY)
    return where(size < 0x400, subnormal, usual) | ((bits & 0x8000) << 16)


def _to_float16(x: Expr) -> Expr:
    size = abs(x)
    # Beside 0.5, float32 has the spacing of float16's subnormal numbers, so the sum rounds to one.
    subnormal = (size + 0.5).view(np.uint32) & 0x7FF
    finite = where(size < 2.0**-14, subnormal, _rounded_off(size.view(np.uint32) - _REBIAS, 13))
    beyond = where(x.ne(x), finite.like(0x7E00), 0x7C00)
    return where(size < 2.0**16, finite, beyond) | ((x.view(np.uint32) >> 16) & 0x8000)
