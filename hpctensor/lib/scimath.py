"""Functions that turn complex if any argument is outside their real domain. Also ``ht.emath``.

The dtype depends on the values, so each call on a real tensor takes one all-reduce.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.core.operands import as_operands
from hpctensor.core.table import FUNCTIONS, register

__all__ = ["arccos", "arcsin", "arctanh", "log", "log2", "log10", "logn", "power", "sqrt"]


def _promoted(value: Any, outside: Callable[[Any], Any]) -> Any:
    """Return a value as complex, if it is real and ``outside`` holds for any element."""
    (x,) = as_operands(value)
    x = x if hasattr(x, "dtype") else np.asarray(x)[()]
    if x.dtype.kind == "c" or not outside(x).any():
        return x
    return x.astype(np.complex64 if x.dtype.char in "fbBhH" else np.complex128)


def _negative(x: Any) -> Any:
    return x < 0


def _beyond_one(x: Any) -> Any:
    return abs(x) > 1


def sqrt(x: Any) -> Any:
    """Return square roots, which are complex if any value is negative."""
    return FUNCTIONS["sqrt"](_promoted(x, _negative))


def log(x: Any) -> Any:
    """Return natural logarithms, which are complex if any value is negative."""
    return FUNCTIONS["log"](_promoted(x, _negative))


def log2(x: Any) -> Any:
    """Return logarithms to base 2, which are complex if any value is negative."""
    return FUNCTIONS["log2"](_promoted(x, _negative))


def log10(x: Any) -> Any:
    """Return logarithms to base 10, which are complex if any value is negative."""
    return FUNCTIONS["log10"](_promoted(x, _negative))


def logn(n: Any, x: Any) -> Any:
    """Return logarithms to base ``n``, which are complex if any value or base is negative."""
    n, x = as_operands(n, x)
    return log(x) / log(n)


def power(x: Any, p: Any) -> Any:
    """Return powers, which are complex if any base is negative, and not integers if any exponent is."""
    x, p = as_operands(x, p)
    p = p if hasattr(p, "dtype") else np.asarray(p)[()]
    inverts = p.dtype.kind == "i" and _negative(p).any()
    return FUNCTIONS["power"](_promoted(x, _negative), p * 1.0 if inverts else p)


def arccos(x: Any) -> Any:
    """Return inverse cosines, which are complex if any value is beyond ±1."""
    return FUNCTIONS["arccos"](_promoted(x, _beyond_one))


def arcsin(x: Any) -> Any:
    """Return inverse sines, which are complex if any value is beyond ±1."""
    return FUNCTIONS["arcsin"](_promoted(x, _beyond_one))


def arctanh(x: Any) -> Any:
    """Return inverse hyperbolic tangents, which are complex if any value is beyond ±1."""
    return FUNCTIONS["arctanh"](_promoted(x, _beyond_one))


register(globals(), "lib.scimath.")
