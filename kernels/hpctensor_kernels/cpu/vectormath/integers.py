"""Division with a remainder, of floats too, and shifts. All have NumPy's bits."""

import math

import numpy as np

from hpctensor_kernels.cpu.vectormath.floats import bias, digits
from hpctensor_kernels.cpu.vectormath.precision import has_fma, upper_half
from hpctensor_kernels.expr import Expr, where

PRIMITIVES = ("fmod", "mod", "floor_divide", "left_shift", "right_shift")


def _high_product(a: Expr, b: Expr) -> Expr:
    """Return the upper 64 bits of a product of unsigned integers."""
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def _by_scalar(a: Expr, b: Expr) -> Expr:
    """Divide unsigned 64-bit integers by a reciprocal that is taken once (Barrett's reduction)."""
    guess = _high_product(a, b.like(2**64 - 1).call("quotient", b))
    return where(a - guess * b < b, guess, guess + 1)


def _divided(a: Expr, b: Expr, floor: bool) -> tuple[Expr, Expr]:
    """Return the quotient of integers, floored or towards zero, and the remainder. By 0, both are 0."""
    signed = a.dtype.kind == "i"
    trivial, floor = b.eq(0) | b.eq(-1) if signed else b.eq(0), floor and signed
    divisor = where(trivial, 1, b)
    if a.dtype.itemsize < 8:
        # Processors divide vectors of floats only. A half keeps the result away from whole numbers.
        x, y = (v.cast(np.float64 if a.dtype.itemsize == 4 else np.float32) for v in (a, divisor))
        ratio = (x + (x.like(0.5).copysign(y if floor else x) if signed else 0.5)) * (1 / y)
        quotient = (ratio.call("floor") if floor else ratio).call("cast", dtype=a.dtype)
    elif b.op not in ("param", "const"):
        quotient = a.call("quotient", divisor)
        if floor:
            quotient = where(_overshoots(a - quotient * divisor, b), quotient - 1, quotient)
    elif floor:  # With b > 0, a // b is ~(~a // b), and a // -b is ~((a - 1) // b).
        flip = divisor >> 63
        below = ((a + flip) | a) >> 63
        size = _by_scalar(((a + flip) ^ below).cast(np.uint64), abs(divisor).cast(np.uint64))
        quotient = size.cast(a.dtype) ^ below ^ flip
    else:
        size = _by_scalar(abs(a).cast(np.uint64), abs(divisor).cast(np.uint64)).cast(a.dtype)
        quotient = where((a ^ divisor) < 0, -size, size) if signed else size
    return where(trivial, -a & b, quotient), a - quotient * divisor


def fmod(a: Expr, b: Expr) -> Expr:
    """Return the remainder with the dividend's sign. The C library takes huge quotients."""
    if a.dtype.kind != "f":
        return _divided(a, b, floor=False)[1]
    x, y = abs(a), abs(b)
    quotient = (x / y).call("trunc")
    if has_fma():
        rest, fits = quotient.fma(-y, x), quotient < 2.0 ** (digits(a) - 1)
    else:
        rest = x - quotient * upper_half(y) - quotient * (y - upper_half(y))
        fits = (quotient < 2.0 ** (digits(a) // 2)) & (x < 2.0 ** bias(a))
    rest = where(rest < 0, rest + y, rest).copysign(a)  # The quotient may have been rounded up.
    return Expr("library", a.dtype, (~(fits & (y < math.inf)), rest, a, b), "fmod")


def _overshoots(rest: Expr, b: Expr) -> Expr:
    """Tell whether a quotient towards zero is above the floor, given its remainder."""
    return rest.ne(0) & ((rest < 0) ^ (b < 0))


def mod(a: Expr, b: Expr) -> Expr:
    """Return the remainder with the divisor's sign."""
    if a.dtype.kind != "f":
        return _divided(a, b, floor=True)[1]
    rest = a.call("fmod", b)
    return where(_overshoots(rest, b), rest + b, rest).copysign(b)


def floor_divide(a: Expr, b: Expr) -> Expr:
    """Return the quotient that goes with :func:`mod`."""
    if a.dtype.kind != "f":
        return _divided(a, b, floor=True)[0]
    rest, ratio = a.call("fmod", b), a / b
    near = (a - rest) / b
    near = where(_overshoots(rest, b), near - 1, near)
    whole = near.call("floor")
    return where(b.eq(0), ratio, where(near - whole > 0.5, whole + 1, whole).copysign(ratio))


def _limited(count: Expr) -> tuple[Expr, Expr]:
    """Return whether a shift's count is within the width, and the count, or else the largest."""
    width = 8 * count.dtype.itemsize
    within = (count & ~count.like(width - 1)).eq(0)
    return within, where(within, count, width - 1)


def left_shift(a: Expr, count: Expr) -> Expr:
    """Shift left. A count that is negative or too large shifts every bit out."""
    within, count = _limited(count)
    return where(within, a << count, 0)


def right_shift(a: Expr, count: Expr) -> Expr:
    """Shift right. A count that is negative or too large leaves only the sign."""
    within, count = _limited(count)
    return a >> count if a.dtype.kind == "i" else where(within, a >> count, 0)
