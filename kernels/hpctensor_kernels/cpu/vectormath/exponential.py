"""Exponentials, logarithms, and the hyperbolic functions, which are made of them."""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from hpctensor_kernels.cpu.vectormath.floats import (
    as_float,
    bias,
    clamp,
    digits,
    is_double,
    is_ordinary,
    normalized,
    power_of_two,
    scaled,
)
from hpctensor_kernels.cpu.vectormath.precision import LN2, LN10, fitted, nearest, split, two_sum
from hpctensor_kernels.expr import Expr, where

PRIMITIVES = (
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "logaddexp", "logaddexp2",
    "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh",
)  # fmt: skip

_LN2 = float(LN2)
#: A logarithm is taken of m in ``[LEAST, 2 * LEAST)``, where ``((m - 1) / (m + 1))**2 < REACH``.
LEAST, REACH = math.sqrt(0.5), 0.0295


def _exp_series(k: int) -> float:
    return 1 / math.factorial(k + 2)


def _atanh_series(k: int) -> float:
    return 2 / (2 * k + 3)


def per_exponent(constant: Fraction, x: Expr) -> list[float]:
    """Return a constant in two parts, of which the first times any exponent is exact."""
    return split(constant, digits(x) - bias(x).bit_length() - 1, digits(x))


def exp_range(x: Expr) -> tuple[float, float]:
    """Return the values beyond which exp is zero or infinite."""
    return -(bias(x) + digits(x) + 1) * _LN2, (bias(x) + 1.4) * _LN2


def exp_tail(r: Expr, term: Expr, count: int = 0) -> Expr:
    """Return ``exp(r) - 1 - r + term`` for ``|r| <= ln(2) / 2``, from ``count`` coefficients."""
    coefficients = fitted(_exp_series, -0.347, 0.347, count or (10 if is_double(r) else 5))
    return (r * r).fma(r.polynomial(coefficients), term)


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """Return the integer n and the float p, small in size, with ``exp(x) = 2**n * (1 + p)``."""
    (whole, n), (high, low) = nearest(x, 1 / _LN2), per_exponent(LN2, x)
    r = whole.fma(-low, whole.fma(-high, x))
    return n, exp_tail(r, r)


def exp(x: Expr) -> Expr:
    """Return e to the power x."""
    n, p = _reduce(clamp(x, *exp_range(x)))
    return scaled(p + 1, n)


def exp2(x: Expr) -> Expr:
    """Return 2 to the power x."""
    x = clamp(x, *(end / _LN2 for end in exp_range(x)))
    whole, n = nearest(x, 1)
    r = (x - whole) * _LN2
    return scaled(exp_tail(r, r) + 1, n)


def decay(x: Expr) -> Expr:
    """Return e to a power that is not positive, or zero where that underflows, which is very slow."""
    low = math.log(np.finfo(x.dtype).tiny) + 1
    n, p = _reduce(where(x < low, low, x))
    scale = power_of_two(n, x)
    return where(x < low, 0, p.fma(scale, scale))


def _quarter_expm1(x: Expr) -> Expr:
    """Return ``(exp(x) - 1) / 4``, which is finite wherever sinh is."""
    n, p = _reduce(clamp(x, -50, (bias(x) + 2.2) * _LN2))
    scale = power_of_two(n - 2, x)
    return p.fma(scale, scale - 0.25)


def _unless_tiny(x: Expr, value: Expr) -> Expr:
    """Return a function's value, or x where the two round alike, which keeps -0 and subnormals."""
    return where(abs(x) < 2.0 ** -(digits(x) + 1), x, value)


def expm1(x: Expr) -> Expr:
    """Return ``exp(x) - 1``."""
    return _unless_tiny(x, _quarter_expm1(x) * 4)


def sinh(x: Expr) -> Expr:
    """Return the hyperbolic sine: with ``t = exp(x) - 1``, half of ``t + t / (t + 1)``."""
    u = _quarter_expm1(abs(x))
    return _unless_tiny(x, (u / (u + 0.25)).fma(0.5, u + u).copysign(x))


def cosh(x: Expr) -> Expr:
    """Return the hyperbolic cosine."""
    quarter = _quarter_expm1(abs(x)) + 0.25
    value = quarter.fma(2, 0.125 / quarter)
    return where(value < 1, 1, value)


def tanh(x: Expr) -> Expr:
    """Return the hyperbolic tangent, from ``exp(2|x|) - 1`` so that small values keep their digits."""
    size = abs(x)
    n, p = _reduce(where(size > 20, 20, size) * 2)
    scale = power_of_two(n, x)
    grown = p.fma(scale, scale - 1)
    return (grown / (grown + 2)).copysign(x)


def log_near_one(f: Expr, count: int = 0) -> Expr:
    """Return ``log(1 + f)`` by the series of ``2 atanh(s)``, from ``count`` coefficients."""
    s = f / (f + 2)
    z = s * s
    series = z.polynomial(fitted(_atanh_series, 0, REACH, count or (7 if is_double(f) else 3)))
    return s.fma(z.fma(series, -f), f)  # 2s = f - sf, so the leading term f is exact.


def with_log_limits(x: Expr, value: Expr) -> Expr:
    """Return a logarithm of x, given its value where x is positive and finite."""
    return where(is_ordinary(x), value, where(x.eq(0), -math.inf, where(x < 0, math.nan, x)))


def _plus_exponent(n: Expr, constant: Fraction, term: Expr) -> Expr:
    whole, (high, low) = as_float(n, term), per_exponent(constant, term)
    return whole.fma(high, whole.fma(low, term))


def log(x: Expr) -> Expr:
    """Return the natural logarithm: that of ``2**n * m``, with m near 1."""
    m, n = normalized(x, LEAST)
    return with_log_limits(x, _plus_exponent(n, LN2, log_near_one(m - 1)))


def log2(x: Expr) -> Expr:
    """Return the logarithm to base 2."""
    m, n = normalized(x, LEAST)
    return with_log_limits(x, log_near_one(m - 1).fma(float(1 / LN2), as_float(n, x)))


def log10(x: Expr) -> Expr:
    """Return the logarithm to base 10."""
    m, n = normalized(x, LEAST)
    rest = log_near_one(m - 1) * float(1 / LN10)
    return with_log_limits(x, _plus_exponent(n, LN2 / LN10, rest))


def log1p(x: Expr) -> Expr:
    """Return ``log(1 + x)``. The rounded sum gives only the exponent, unless 1 is lost in it."""
    m, n = normalized(x + 1, LEAST, subnormals=False)
    scale = power_of_two(-n, x)
    f = where(x > 2.0 ** digits(x), m - 1, x.fma(scale, scale - 1))
    return _unless_tiny(x, with_log_limits(x + 1, _plus_exponent(n, LN2, log_near_one(f))))


def _log_of_sum(a: Expr, b: Expr, power: Callable[[Expr], Expr], ln_base: float) -> Expr:
    larger = where(a > b, a, b)
    gap, error = two_sum(where(a > b, b, a), -larger)
    ratio = power(where(a.eq(b), 0, gap))  # Equal infinities have no difference.
    ratio = ratio.fma(where(abs(error) < 1, error * ln_base, 0), ratio)
    return log1p(ratio).fma(1 / ln_base, larger)


def logaddexp(a: Expr, b: Expr) -> Expr:
    """Return ``log(exp(a) + exp(b))``."""
    return _log_of_sum(a, b, exp, 1)


def logaddexp2(a: Expr, b: Expr) -> Expr:
    """Return ``log2(2**a + 2**b)``."""
    return _log_of_sum(a, b, exp2, _LN2)


def _log1p_or_doubled(size: Expr, excess: Expr) -> Expr:
    """Return ``log(1 + excess)``, which is ``log(2 * size)`` where a square of that might overflow."""
    huge = size > 2.0 ** digits(size)
    return log1p(where(huge, size, excess)) + where(huge, size.like(_LN2), 0)


def arcsinh(x: Expr) -> Expr:
    """Return the inverse hyperbolic sine."""
    excess = abs(x) + x * x / (x.fma(x, 1).call("sqrt") + 1)
    return _log1p_or_doubled(abs(x), excess).copysign(x)


def arccosh(x: Expr) -> Expr:
    """Return the inverse hyperbolic cosine."""
    t = x - 1
    return where(x < 1, math.nan, _log1p_or_doubled(x, t + t.fma(t, t + t).call("sqrt")))


def arctanh(x: Expr) -> Expr:
    """Return the inverse hyperbolic tangent."""
    size = abs(x)
    return (log1p((size + size) / (1 - size)) * 0.5).copysign(x)
