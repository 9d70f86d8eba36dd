"""The functions of ``scipy.special`` that are short scalar expressions, for float64 operands."""

import math
import sys
from collections.abc import Callable

from hpctensor_kernels.activations import scaled_tail
from hpctensor_kernels.expr import Expr, where

#: The Taylor series of ``erf(x) / x`` in ``x * x``, as far as it matters below 1.
_ERF = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(18)]


def _erfc(x: Expr) -> Expr:
    tail = scaled_tail(x * math.sqrt(2)) * 2 * (-(x * x)).call("exp")
    return where(x < 0, 2 - tail, tail)


def _erf(x: Expr) -> Expr:
    return where(abs(x) < 1, (x * x).polynomial(_ERF) * x, (1 - _erfc(abs(x))).copysign(x))


def _logit(x: Expr) -> Expr:
    # Near a half, the quotient is near 1 and has lost the digits that its logarithm needs.
    near = ((x * 2 - 1) / (1 - x)).call("log1p")
    return where(x < 0.25, (x / (1 - x)).call("log"), near)


def _times(log: str) -> Callable[[Expr, Expr], Expr]:
    return lambda x, y: where(x.eq(0) & y.eq(y), 0, x * y.call(log))


def _rel_entr(x: Expr, y: Expr) -> Expr:
    ratio = x / y
    normal = (ratio > sys.float_info.min) & (ratio < math.inf)
    far = where(normal, ratio.call("log"), x.call("log") - y.call("log"))
    inside = x * where((ratio > 0.5) & (ratio < 2), ((x - y) / y).call("log1p"), far)
    outside = where(x.eq(0) & (y >= 0), 0, x.like(math.inf))
    return where(((x > 0) & (y > 0)) | x.ne(x) | y.ne(y), inside, outside)


def _kl_div(x: Expr, y: Expr) -> Expr:
    outside = where(x.eq(0) & (y >= 0), y, math.inf)
    return where(((x > 0) & (y > 0)) | x.ne(x) | y.ne(y), x * (x / y).call("log") - x + y, outside)


def _exprel(x: Expr) -> Expr:
    return where(x.eq(0), 1, where(x.eq(math.inf), x, x.call("expm1") / x))


def _cosm1(x: Expr) -> Expr:
    sine = (x * 0.5).call("sin")
    return sine * sine * -2


#: By SciPy's name.
EXPRESSIONS: dict[str, Callable[..., Expr]] = {
    "cbrt": lambda x: x.call("cbrt"),
    "cosm1": _cosm1,
    "entr": lambda x: where(x.eq(0), 0, where(x < 0, -math.inf, -x * x.call("log"))),
    "erf": _erf,
    "erfc": _erfc,
    "exp10": lambda x: x.like(10).call("power", x),
    "exp2": lambda x: x.call("exp2"),
    "expit": lambda x: 1 / ((-x).call("exp") + 1),
    "expm1": lambda x: x.call("expm1"),
    "exprel": _exprel,
    "kl_div": _kl_div,
    "log1p": lambda x: x.call("log1p"),
    "log_expit": lambda x: where(x < 0, x, 0) - (-abs(x)).call("exp").call("log1p"),
    "logit": _logit,
    "ndtr": lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5,
    "rel_entr": _rel_entr,
    "xlog1py": _times("log1p"),
    "xlogy": _times("log"),
}
