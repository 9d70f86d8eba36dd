"""Constants, polynomials and error-free arithmetic at the precision of a float format."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import cache

from hpctensor_kernels.cpu.vectormath.floats import digits, integer
from hpctensor_kernels.expr import Expr

PI = Fraction("3.14159265358979323846264338327950288419716939937510582097494459")
LN2 = Fraction("0.69314718055994530941723212145817656807550013436025")
LN10 = Fraction("2.30258509299404568401799145468436420760110148862877")


def has_fma() -> bool:
    """Tell whether ``fma`` rounds once."""
    from hpctensor_kernels.cpu.target import host  # Only a printer needs LLVM.

    return host().fma


def split(value: Fraction, *widths: int) -> list[float]:
    """Return floats that add up to a constant. Each has at most its width in significant bits."""
    pieces = []
    for width in widths:
        unit = Fraction(2) ** (math.frexp(value)[1] - width)
        pieces.append(float(round(value / unit) * unit))
        value -= Fraction(pieces[-1])
    return pieces


@cache
def fitted(series: Callable[[int], float], low: float, high: float, count: int) -> list[float]:
    """Return the coefficients that interpolate a power series at an interval's Chebyshev nodes.

    That polynomial is the remainder of the series by the one whose roots are the nodes.
    """
    divisor = [1.0]
    for k in range(count):
        node = (high + low + (high - low) * math.cos(math.pi * (k + 0.5) / count)) / 2
        divisor = [a - node * b for a, b in zip([0, *divisor], [*divisor, 0], strict=True)]
    terms = [series(k) for k in range(40)]
    while len(terms) > count:
        top = terms.pop()
        terms[-count:] = [t - top * d for t, d in zip(terms[-count:], divisor, strict=False)]
    return terms


def nearest(x: Expr, factor: float) -> tuple[Expr, Expr]:
    """Return the whole number nearest to ``x * factor``, as a float and as an integer."""
    # Adding this leaves the nearest integer in the lowest bits.
    rounder = x.like(1.5 * 2.0 ** (digits(x) - 1))
    shifted = x.fma(factor, rounder)
    return shifted - rounder, shifted.view(integer(x)) - rounder.view(integer(x))


def upper_half(x: Expr) -> Expr:
    """Keep the first half of the significant bits, so that a product of two such is exact."""
    return (x.view(integer(x)) & -(1 << (digits(x) + 1) // 2)).view(x.dtype)


def two_product(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """Return a product and its rounding error."""
    product = a * b
    if has_fma():
        return product, a.fma(b, -product)
    a1, b1 = upper_half(a), upper_half(b)
    a2, b2 = a - a1, b - b1
    return product, a1 * b1 - product + a1 * b2 + a2 * b1 + a2 * b2


def two_sum(larger: Expr, smaller: Expr) -> tuple[Expr, Expr]:
    """Return a sum and its rounding error. The larger operand may also be zero."""
    total = larger + smaller
    return total, larger - total + smaller
