"""Powers and roots."""

import math
from fractions import Fraction

import numpy as np

from hpctensor_kernels.cpu.vectormath.exponential import (
    LEAST,
    REACH,
    exp_range,
    exp_tail,
    log_near_one,
    per_exponent,
    with_log_limits,
)
from hpctensor_kernels.cpu.vectormath.floats import (
    as_float,
    bias,
    clamp,
    digits,
    integer,
    is_double,
    is_ordinary,
    normalized,
    power_of_two,
    scaled,
)
from hpctensor_kernels.cpu.vectormath.precision import (
    LN2,
    fitted,
    nearest,
    split,
    two_product,
    two_sum,
    upper_half,
)
from hpctensor_kernels.expr import QUICK_EXPONENTS, Expr, where

PRIMITIVES = ("power", "integer_power", "cbrt", "hypot")


def _atanh_series(k: int) -> float:
    return 2 / (2 * k + 5)


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """Return a double's logarithm as a sum of two, good to 64 bits: ``2s + 2s**3 / 3 + ...``."""
    m, n = normalized(x, LEAST)
    f, whole, (ln2, ln2_low) = m - 1, as_float(n, x), per_exponent(LN2, x)
    inverse = 1 / (m + 1)
    s = f * inverse
    sf, sf_low = two_product(s, f)
    s_low = (f - (s + s) - sf - sf_low) * inverse
    z, z_low = two_product(s, s)
    cube, cube_low = two_product(z, s)
    thirds, thirds_low = split(Fraction(2, 3), 53, 53)
    second, second_low = two_product(cube, x.like(thirds))
    rest = z_low.fma(s, cube_low).fma(thirds, cube.fma(thirds_low, second_low))
    rest = s_low.fma(z.polynomial([2, 2, 2]), whole.fma(ln2_low, rest))
    total, first_error = two_sum(whole * ln2, s + s)
    total, second_error = two_sum(total, second)
    series = z.polynomial(fitted(_atanh_series, 0, REACH, 8))
    return two_sum(total, (cube * z).fma(series, rest + first_error + second_error))


def _double_power(size: Expr, y: Expr) -> Expr:
    log, log_low = _long_log(size)
    product, low = two_product(y, with_log_limits(size, log))
    high = clamp(product, *exp_range(y))
    low = where(high.eq(product), y.fma(log_low, low), 0)
    (whole, n), (ln2, ln2_low) = nearest(high, float(1 / LN2)), per_exponent(LN2, y)
    r, r_low = whole.fma(-ln2, high), whole.fma(-ln2_low, low)
    return scaled(r + exp_tail(r + r_low, r_low) + 1, n)


def _single_power(size: Expr, y: Expr) -> Expr:
    """Work in double precision, with short polynomials."""
    m, n = normalized(size, LEAST)
    whole = with_log_limits(size, as_float(n, size)).cast(np.float64)
    log2 = log_near_one((m - 1).cast(np.float64), 4).fma(float(1 / LN2), whole)
    product = clamp(log2 * y.cast(np.float64), -200, 200)
    whole, n = nearest(product, 1)
    r, scale = (product - whole) * float(LN2), power_of_two(n, product)
    return exp_tail(r, r, 6).fma(scale, scale).cast(y.dtype)


def integer_power(x: Expr, y: Expr) -> Expr:
    """Return x to a constant whole power that is not negative, by repeated squaring."""
    total = x if y.value else x.like(1)
    for bit in f"{int(y.value):b}"[1:]:
        total = total * total * x if bit == "1" else total * total
    return total


def _quick_power(x: Expr, y: float) -> Expr:
    if y % 1 == 0:
        return integer_power(1 / x if y < 0 else x, x.like(abs(y)))
    if y == 0.5:  # As in NumPy, though C's differs at -0 and -inf.
        return x.call("sqrt")
    base = where(is_ordinary(-x), math.nan, abs(x))
    root = base.call("sqrt")
    return base * root if y > 0 else 1 / root if y == -0.5 else 1 / root / base


def power(x: Expr, y: Expr) -> Expr:
    """Return x to the power y."""
    if y.op == "const" and y.value in QUICK_EXPONENTS:
        return _quick_power(x, y.value)
    size = abs(x)
    value = (_double_power if is_double(x) else _single_power)(size, y)
    value = where(y.eq(0) | size.eq(1), 1, value)
    whole, half = y.call("trunc").eq(y), y * 0.5
    value = where(whole & half.call("trunc").ne(half), value.copysign(x), value)
    return where(is_ordinary(-x) & ~whole, math.nan, value)


def cbrt(x: Expr) -> Expr:
    """Return the cube root, by Newton's steps and one of Halley's."""
    shift, kind = digits(x) // 3 + 1, integer(x)
    tiny = abs(x) < 2.0 ** (1 - bias(x))
    size = where(tiny, abs(x) * 8.0**shift, abs(x))
    # A float's bits are roughly its logarithm, so a third of the first 32 gives the root to 3.2%.
    dropped = 8 * kind.itemsize - 32
    first = (size.view(kind) >> dropped).cast(np.int32).cast(np.float32)
    first = first.fma(1 / 3, (2 * bias(x) / 3 - 0.0337) * 2.0 ** (digits(x) - 1 - dropped))
    y = (first.call("cast", dtype=np.int32).cast(kind) << dropped).view(x.dtype)
    for _ in range(2 if is_double(x) else 1):
        y = y.fma(2, size / (y * y)) * (1 / 3)
    y = upper_half(y)
    quotient = size / (y * y)
    y = y.fma((quotient - y) / y.fma(2, quotient), y)
    return where(is_ordinary(size), where(tiny, y * 0.5**shift, y).copysign(x), x)


def hypot(a: Expr, b: Expr) -> Expr:
    """Return ``sqrt(a * a + b * b)``, scaled so that no square overflows or vanishes."""
    size, limit, far = abs(a) + abs(b), 2.0 ** (bias(a) // 2 - 13), 2.0 ** (bias(a) * 3 // 4)
    huge, tiny = size > limit, size < 1 / limit
    scale = where(huge, 1 / far, where(tiny, far, a.like(1)))
    x, y = a * scale, b * scale
    value = x.fma(x, y * y).call("sqrt") * where(huge, far, where(tiny, 1 / far, a.like(1)))
    return where(abs(a).eq(math.inf) | abs(b).eq(math.inf), math.inf, value)
