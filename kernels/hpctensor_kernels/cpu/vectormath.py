"""exp, log and tanh as straight-line arithmetic, which vectorises where calls to libm don't."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hpctensor_kernels.expr import Expr, where


class _Format(NamedTuple):
    integer: Any
    fraction_bits: int
    bias: int
    #: ln 2 in two parts. The first has enough zeros at its end to multiply exactly.
    ln2: tuple[float, float]
    #: Beyond these, exp is 0 or infinite.
    exp_range: tuple[float, float]
    exp_degree: int
    log_terms: int


_FORMATS = {
    4: _Format(np.int32, 23, 127, (0.693359375, -2.1219444005469057e-4), (-105.0, 89.0), 7, 4),
    8: _Format(
        np.int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), (-746.0, 710.0), 13, 10
    ),
}


def _reduce(x: Expr) -> tuple[Expr, Expr]:
    """Return the integer n and the float p, small in size, with ``exp(x) = 2**n * (1 + p)``."""
    form = _FORMATS[x.dtype.itemsize]
    # Adding this leaves the nearest integer in the lowest bits.
    rounder = x.like(1.5 * 2.0**form.fraction_bits)
    shifted = x.call("fma", 1 / math.log(2), rounder)
    n = shifted - rounder
    r = n.call("fma", -form.ln2[1], n.call("fma", -form.ln2[0], x))
    series = r.polynomial([1 / math.factorial(k) for k in range(2, form.exp_degree + 1)])
    bits = shifted.call("bitcast", dtype=form.integer) - rounder.call("bitcast", dtype=form.integer)
    return bits, (r * r).call("fma", series, r)


def _power_of_two(n: Expr, like: Expr) -> Expr:
    form = _FORMATS[like.dtype.itemsize]
    return (n + form.bias).call("shl", form.fraction_bits).call("bitcast", dtype=like.dtype)


def exp(x: Expr) -> Expr:
    """Return e to the power x."""
    low, high = _FORMATS[x.dtype.itemsize].exp_range
    n, p = _reduce(where(x < low, low, where(x > high, high, x)))
    half = n.call("shr", 1)  # Two steps reach subnormal numbers and infinity.
    return (p + 1) * _power_of_two(half, x) * _power_of_two(n - half, x)


def decay(x: Expr) -> Expr:
    """Return e to a power that is not positive, or zero where that underflows, which is very slow."""
    low = math.log(np.finfo(x.dtype).tiny) + 1
    n, p = _reduce(where(x < low, low, x))
    scale = _power_of_two(n, x)
    return where(x < low, 0, p.call("fma", scale, scale))


def tanh(x: Expr) -> Expr:
    """Return the hyperbolic tangent, from ``exp(2|x|) - 1`` so that small values keep their digits."""
    size = abs(x)
    n, p = _reduce(where(size > 20, 20, size) * 2)
    scale = _power_of_two(n, x)
    grown = p.call("fma", scale, scale - 1)
    return (grown / (grown + 2)).call("copysign", x)


def log(x: Expr) -> Expr:
    """Return the natural logarithm: that of ``2**n * m``, with m near 1, by the series of atanh."""
    form = _FORMATS[x.dtype.itemsize]
    tiny = x < float(np.finfo(x.dtype).tiny)
    bits = where(tiny, x * 2.0**form.fraction_bits, x).call("bitcast", dtype=form.integer)
    n = (bits - x.like(math.sqrt(0.5)).call("bitcast", dtype=form.integer)).call(
        "shr", form.fraction_bits
    )
    f = (bits - n.call("shl", form.fraction_bits)).call("bitcast", dtype=x.dtype) - 1
    power = where(tiny, n - form.fraction_bits, n).cast(np.int32).cast(x.dtype)
    s = f / (f + 2)
    tail = s * s * (s * s).polynomial([2 / (2 * k + 3) for k in range(form.log_terms)])
    # 2s = f - sf, so the leading term f is exact.
    value = power.call("fma", form.ln2[0], power.call("fma", form.ln2[1], s * (tail - f)) + f)
    return where(
        (x > 0) & (x < math.inf), value, where(x.eq(0), -math.inf, where(x < 0, math.nan, x))
    )


EXPANSIONS: dict[str, Callable[[Expr], Expr]] = {"exp": exp, "log": log, "tanh": tanh}
