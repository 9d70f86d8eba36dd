"""Elementwise functions that NumPy builds from ufuncs, or that have no scalar expression."""

import math
from typing import Any

import numpy as np

from hpctensor.autograd.tape import wanted
from hpctensor.core.operands import SCALARS, as_operands, as_tensor
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.ops.elementwise.casts import imag, iscomplexobj, real, result_type
from hpctensor.ops.elementwise.operators import (
    absolute,
    arctan2,
    equal,
    multiply,
    not_equal,
    sin,
    sinh,
    trunc,
    where,
)
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor_kernels.dtypes import is_bfloat16
from hpctensor_kernels.portable import on_either

__all__ = [
    "angle", "fix", "i0", "iscomplex", "isneginf", "isposinf", "isreal", "nan_to_num",
    "real_if_close", "sinc",
]  # fmt: skip

I0 = Ufunc(np.i0, nin=1)
NAN_TO_NUM = Ufunc(
    lambda x, *values: on_either(np.nan_to_num, x, True, *values), name="nan_to_num", nin=4
)


def angle(z: Any, deg: bool = False) -> Any:
    """Return the argument of complex numbers. Nothing communicates."""
    (z,) = as_operands(z)
    radians = arctan2(*((z.imag, z.real) if iscomplexobj(z) else (0, z)))
    return radians * (180 / math.pi) if deg else radians


def sinc(x: Any) -> Any:
    """Return ``sin(pi x) / (pi x)``, and 1 at zero. Nothing communicates."""
    return sine_ratio(multiply(math.pi, x))


def sine_ratio(x: Any, *, hyperbolic: bool = False) -> Any:
    """Return ``sin(x) / x`` or ``sinh(x) / x``, with right derivatives at and near zero too."""
    sine = sinh if hyperbolic else sin
    if not wanted(x):
        # Sine is the identity on so small a number.
        x = where(x != 0, x, np.finfo(result_type(x)).eps)
        return sine(x) / x
    # The quotient's derivatives cancel near zero, where those of Taylor's series don't.
    small = absolute(x) < 0.25
    near, far, series = where(small, x, 0), where(small, 1, x), 1
    square = near * near if hyperbolic else -near * near
    for n in range(16, 0, -2):
        series = 1 + series * square / (n * (n + 1))
    return where(small, series, sine(far) / far)


def i0(x: Any) -> Any:
    """Return the modified Bessel function of the first kind, of order 0. Nothing communicates."""
    return I0(x)


def fix(x: Any, out: Any = None) -> Any:
    """Round towards zero. Nothing communicates."""
    return trunc(x, out=out)


def _is_infinity(x: Any, infinity: float, out: Any) -> Any:
    if iscomplexobj(x):
        raise TypeError("the sign of a complex infinity is ambiguous: test .real or .imag")
    return equal(x, infinity, out=out)


def isposinf(x: Any, out: Any = None) -> Any:
    """Tell where values are positive infinity. Nothing communicates."""
    return _is_infinity(x, math.inf, out)


def isneginf(x: Any, out: Any = None) -> Any:
    """Tell where values are negative infinity. Nothing communicates."""
    return _is_infinity(x, -math.inf, out)


def iscomplex(x: Any) -> Any:
    """Tell where the imaginary part is not zero. Nothing communicates."""
    return not_equal(imag(x), 0)


def isreal(x: Any) -> Any:
    """Tell where the imaginary part is zero. Nothing communicates."""
    return equal(imag(x), 0)


def nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    """Replace NaN and infinities, by default with zero and the extreme values. Nothing communicates."""
    if hasattr(x, "dtype") and is_bfloat16(x.dtype):  # Those of float32 would round to infinity.
        most = float(np.finfo(x.dtype).max)
        posinf, neginf = most if posinf is None else posinf, -most if neginf is None else neginf
    result = NAN_TO_NUM(x, nan, posinf, neginf)
    if copy or isinstance(x, (Scalar, *SCALARS)):
        return result
    if not isinstance(x, DTensor):
        raise TypeError(f"nan_to_num: copy=False changes a DTensor, not a {type(x).__name__}")
    x[...] = result
    return x


def real_if_close(a: Any, tol: float = 100) -> Any:
    """Return the real parts if all imaginary parts are within ``tol`` epsilons. It takes one all-reduce."""
    x = as_tensor(a)
    if x.dtype.kind != "c":
        return x
    limit = np.finfo(x.dtype).eps * tol if tol > 1 else tol
    return real(x) if (absolute(x.imag) < limit).all() else x
