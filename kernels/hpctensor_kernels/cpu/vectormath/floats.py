"""Exact functions of a float's sign, exponent and significand."""

import math
from typing import Any

import numpy as np

from hpctensor_kernels.expr import Expr, const, where

PRIMITIVES = ("mantissa", "exponent", "ldexp", "nextafter", "spacing", "to_integer")


def digits(x: Expr) -> int:
    """Return the significant bits of a value's format."""
    return int(np.finfo(x.dtype).nmant) + 1


def bias(x: Expr) -> int:
    """Return the largest exponent of a value's format."""
    return int(np.finfo(x.dtype).maxexp) - 1


def integer(x: Expr) -> "np.dtype[Any]":
    """Return the signed dtype of a value's size."""
    return np.dtype(f"i{x.dtype.itemsize}")


def is_double(x: Expr) -> bool:
    """Tell double precision from single."""
    return digits(x) == 53


def is_ordinary(size: Expr) -> Expr:
    """Tell whether a value is positive and finite."""
    return (size > 0) & (size < math.inf)


def clamp(x: Expr, low: float, high: float) -> Expr:
    """Limit a value to an interval. A NaN stays."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def power_of_two(n: Expr, like: Expr) -> Expr:
    """Return ``2**n``, which must be a normal number."""
    return ((n + bias(like)) << digits(like) - 1).view(like.dtype)


def scaled(x: Expr, n: Expr) -> Expr:
    """Multiply a value near 1 by ``2**n``. Two steps reach subnormal numbers and infinity."""
    half = n >> 1
    return x * power_of_two(half, x) * power_of_two(n - half, x)


def normalized(x: Expr, least: float, subnormals: bool = True) -> tuple[Expr, Expr]:
    """Return m in ``[least, 2 * least)`` and the integer n with ``x = m * 2**n``, for positive x."""
    shift, kind = digits(x) - 1, integer(x)
    tiny = x < 2.0 ** (1 - bias(x))
    bits = (where(tiny, x * 2.0**shift, x) if subnormals else x).view(kind)
    # With this added, the exponent's field is that of m's binade, and the sign bit stays clear.
    offset = x.like(1).view(kind) - x.like(least).view(kind)
    field = ((bits + offset).view(f"u{kind.itemsize}") >> shift).view(kind)
    m, n = (bits - ((field - bias(x)) << shift)).view(x.dtype), field - bias(x)
    return m, where(tiny, n - shift, n) if subnormals else n


def as_float(n: Expr, like: Expr) -> Expr:
    """Convert a small integer. Few processors convert vectors of 64-bit integers by themselves."""
    if not is_double(like):
        return n.cast(like.dtype)
    rounder = like.like(1.5 * 2.0**52)
    return (n + rounder.view(n.dtype)).view(like.dtype) - rounder


def mantissa(x: Expr) -> Expr:
    """Return the first result of ``frexp``."""
    return where(is_ordinary(abs(x)), normalized(abs(x), 0.5)[0].copysign(x), x)


def exponent(x: Expr) -> Expr:
    """Return the second result of ``frexp``."""
    return where(is_ordinary(abs(x)), normalized(abs(x), 0.5)[1], 0).cast(np.int32)


def ldexp(x: Expr, n: Expr) -> Expr:
    """Return ``x * 2**n``, rounded once."""
    m, own = normalized(abs(x), 0.5)
    reach = 2 * (bias(x) - 2)
    total = own + clamp(n, -2 * reach, 2 * reach).cast(own.dtype)
    return where(is_ordinary(abs(x)), scaled(m, clamp(total, -reach, reach)).copysign(x), x)


def nextafter(x: Expr, toward: Expr) -> Expr:
    """Return the neighbour of x in the direction of another value."""
    bits = x.view(integer(x))
    moved = where((x < toward) ^ (x < 0), bits + 1, bits - 1).view(x.dtype)
    moved = where(x.eq(0), bits.like(1).view(x.dtype).copysign(toward), moved)
    return where((x < toward) | (x > toward), moved, where(x.eq(toward), toward, x + toward))


def spacing(x: Expr) -> Expr:
    """Return the step to the neighbour that is further from zero."""
    step = (abs(x).view(integer(x)) + 1).view(x.dtype) - abs(x)
    return where(abs(x) < math.inf, where(x < 0, -step, step), math.nan)


def to_integer(x: Expr, like: Expr) -> Expr:
    """Truncate to the dtype of ``like``. Out of range, where C has no rule, do as x86 does."""
    if like.dtype == np.uint64:
        high, signed = x >= 2.0**63, const(0, np.int64)
        low = to_integer(where(high, x - 2.0**63, x), signed).cast(like.dtype)
        return where(high, low ^ 2**63, low)
    through = np.promote_types(like.dtype, np.int32)
    least = float(np.iinfo(through).min)
    return where(abs(x) < -least, x, least).call("cast", dtype=through).cast(like.dtype)
