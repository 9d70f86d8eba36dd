"""The trigonometric functions and their inverses."""

import math

import numpy as np

from hpctensor_kernels.cpu.vectormath.floats import digits, is_double
from hpctensor_kernels.cpu.vectormath.precision import PI, fitted, has_fma, nearest, split
from hpctensor_kernels.expr import Expr, where

PRIMITIVES = ("sin", "cos", "tan", "arcsin", "arccos", "arctan", "arctan2")


def _sin_series(k: int) -> float:
    return (1 if k % 2 else -1) / math.factorial(2 * k + 3)


def _cos_series(k: int) -> float:
    return (-1 if k % 2 else 1) / math.factorial(2 * k + 4)


def _arcsin_series(k: int) -> float:
    return math.comb(2 * k + 2, k + 1) / ((2 * k + 3) << (2 * k + 2))


def _arctan_series(k: int) -> float:
    return (1 if k % 2 else -1) / (2 * k + 3)


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the integer n, and the sine and cosine of ``|x| - n * pi / 2``, which is small.

    Each piece of pi is subtracted without rounding its product (Cody and Waite's reduction).
    """
    whole, n = nearest(abs(x), float(2 / PI))
    if has_fma():
        r, widths = abs(x), [digits(x)] * 3
    else:
        r, whole = abs(x).cast(np.float64), whole.cast(np.float64)
        widths = [33, 33, 33, 53] if is_double(x) else [33, 53]
    for piece in split(PI / 2, *widths):
        r = whole.fma(-piece, r)
    r, count = r.cast(x.dtype), 6 if is_double(x) else 3
    z = r * r
    sine = (r * z).fma(z.polynomial(fitted(_sin_series, 0, 0.625, count)), r)
    return n, sine, z.polynomial([1, -0.5, *fitted(_cos_series, 0, 0.625, count)])


def _unless_huge(name: str, x: Expr, value: Expr) -> Expr:
    """Leave to the C library the rare arguments for which pi's pieces are too few."""
    limit = (2.0**36 if has_fma() else 2.0**20) if is_double(x) else 2.0**17
    return Expr("library", x.dtype, (abs(x) > limit, value, x), name)


def _negated(value: Expr, n: Expr, x: Expr | None = None) -> Expr:
    """Flip a value's sign if n has the bit 2, and again if x has a sign."""
    last: int = 8 * n.dtype.itemsize - 1
    sign = n << last - 1 if x is None else (n << last - 1) ^ x.view(n.dtype)
    return (value.view(n.dtype) ^ (sign & -(1 << last))).view(value.dtype)


def sin(x: Expr) -> Expr:
    """Return the sine."""
    n, sine, cosine = _quadrant(x)
    return _unless_huge("sin", x, _negated(where((n & 1).eq(0), sine, cosine), n, x))


def cos(x: Expr) -> Expr:
    """Return the cosine."""
    n, sine, cosine = _quadrant(x)
    return _unless_huge("cos", x, _negated(where((n & 1).eq(0), cosine, sine), n + 1))


def tan(x: Expr) -> Expr:
    """Return the tangent."""
    n, sine, cosine = _quadrant(x)
    even = (n & 1).eq(0)
    ratio = where(even, sine, cosine) / where(even, cosine, sine)
    return _unless_huge("tan", x, _negated(ratio, n << 1, x))


def _plus_eighths(turns: Expr, angle: Expr) -> Expr:
    """Add up to four eighths of a turn to an angle."""
    high, low = split(PI / 4, digits(angle) - 2, digits(angle))
    return turns.fma(high, turns.fma(low, angle))


def _folded_arcsin(x: Expr) -> tuple[Expr, Expr]:
    """Return whether ``|x| > 1/2``, and there ``arccos(|x|)``, elsewhere ``arcsin(|x|)``."""
    far = abs(x) > 0.5
    z = where(far, abs(x).fma(-0.5, 0.5), x * x)
    s = where(far, z.call("sqrt") * 2, abs(x))
    series = z.polynomial(fitted(_arcsin_series, 0, 0.25, 13 if is_double(x) else 5))
    return far, (s * z).fma(series, s)


def arcsin(x: Expr) -> Expr:
    """Return the inverse sine."""
    far, angle = _folded_arcsin(x)
    return where(far, _plus_eighths(x.like(2), -angle), angle).copysign(x)


def arccos(x: Expr) -> Expr:
    """Return the inverse cosine."""
    far, angle = _folded_arcsin(x)
    turns, angle = where(far, where(x < 0, 4, x.like(0)), 2), angle.copysign(x)
    return _plus_eighths(turns, where(far, angle, -angle))


def _small_arctan(t: Expr) -> Expr:
    """Return the inverse tangent of a value up to ``tan(pi / 8)``."""
    z = t * t
    return (t * z).fma(z.polynomial(fitted(_arctan_series, 0, 0.172, 11 if is_double(t) else 5)), t)


def arctan(x: Expr) -> Expr:
    """Return the inverse tangent, as an offset from the nearest eighth of a turn."""
    size = abs(x)
    flat, steep = size < math.sqrt(2) - 1, size > math.sqrt(2) + 1
    t = where(flat, size, where(steep, -1, size - 1)) / where(flat, 1, where(steep, size, size + 1))
    return _plus_eighths(where(flat, 0, where(steep, 2, x.like(1))), _small_arctan(t)).copysign(x)


def arctan2(y: Expr, x: Expr) -> Expr:
    """Return the angle of a point, by reflecting it into the first eighth of a turn."""
    steep = abs(y) > abs(x)
    small, big = where(steep, abs(x), abs(y)), where(steep, abs(y), abs(x))
    scale = where(big > 2.0**60, 0.25, x.like(2.0**60))  # Away from overflow and subnormal numbers.
    small, big = small * scale, big * scale
    far = (small * (math.sqrt(2) + 1) >= big) & (big > 0)
    t = where(small.eq(big), 0, where(far, small - big, small) / where(far, small + big, big))
    turns, behind = where(far, 1, where(steep, 2, x.like(0))), x.signbit()
    angle = _small_arctan(where(steep ^ behind, -t, t))
    return _plus_eighths(where(behind, 4 - turns, turns), angle).copysign(y)
