"""Reductions that skip NaN.

A slice of nothing but NaN gives NumPy's value but not its warning, which would take a further
collective.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.ops.reduce import moments, reductions
from hpctensor.ops.reduce.ufunc_methods import NANMAX, NANMIN
from hpctensor_kernels.dtypes import FLOAT32, is_half, is_inexact, parse_dtype

__all__ = [
    "nanargmax", "nanargmin", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum", "nanvar",
]  # fmt: skip


def _replaced(a: Any, value: float) -> DTensor:
    x = as_tensor(a)
    return operators.where(operators.isnan(x), value, x) if is_inexact(x.dtype) else x


def _counted(x: DTensor, where: Any, dtype: Any, out: Any) -> Any:
    """Return the mask of the elements that a mean or a variance is taken over."""
    if not is_inexact(x.dtype):
        return where
    for name, given in (("dtype", dtype), ("out", getattr(out, "dtype", None))):
        if given is not None and not is_inexact(parse_dtype(given)):
            raise TypeError(
                f"if a is inexact, then {name} must be inexact, not {parse_dtype(given)}"
            )
    numbers = ~operators.isnan(x)
    return numbers if where is True else numbers & reductions.checked_mask(where, x)


def nansum(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DTensor:
    """Sum, taking NaN as zero. Along a sharded dim the result is Partial, or if a scalar, all-reduced."""
    return reductions.sum(_replaced(a, 0), axis, dtype, out, keepdims, initial, where)


def nanprod(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DTensor:
    """Multiply, taking NaN as one. Along a sharded dim it takes one all-reduce."""
    return reductions.prod(_replaced(a, 1), axis, dtype, out, keepdims, initial, where)


def nanmax(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DTensor:
    """Return the largest value that is not NaN. Along a sharded dim it takes one all-reduce."""
    return NANMAX(a, axis, None, out, keepdims, initial, where)


def nanmin(
    a: Any,
    axis: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DTensor:
    """Return the smallest value that is not NaN. Along a sharded dim it takes one all-reduce."""
    return NANMIN(a, axis, None, out, keepdims, initial, where)


def nanmean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> DTensor:
    """Return the mean of the values that are not NaN. Along a sharded dim it takes two all-reduces."""
    x = as_tensor(a)
    with np.errstate(invalid="ignore", divide="ignore"):
        return moments.mean(x, axis, dtype, out, keepdims, where=_counted(x, where, dtype, out))


def nanvar(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> DTensor:
    """Return the variance of the values that are not NaN. Along a sharded dim it takes five all-reduces."""
    x = as_tensor(a)
    mask = _counted(x, where, dtype, out)
    with np.errstate(invalid="ignore", divide="ignore"):
        result = moments.var(
            x, axis, dtype, None, ddof, keepdims, where=mask, mean=mean, correction=correction
        )
    if is_inexact(x.dtype):
        enough = reductions.sum(mask, axis, keepdims=keepdims) > (correction or ddof)
        result = operators.where(enough, result, math.nan)[()]
    return deliver(result, out, "nanvar", "unsafe")


def nanstd(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
) -> DTensor:
    """Return the square root of :func:`nanvar`. Along a sharded dim it takes five all-reduces."""
    x = as_tensor(a)
    half = dtype is None and is_half(x.dtype)  # Its variance may overflow where the root doesn't.
    variance = nanvar(
        x.astype(FLOAT32) if half else x,
        axis,
        dtype,
        None,
        ddof,
        keepdims,
        where=where,
        mean=mean,
        correction=correction,
    )
    root = operators.ROOT(variance).astype(x.dtype if half else variance.dtype, copy=False)
    return deliver(root, out, "nanstd", "unsafe")


def _position(
    find: Callable[..., DTensor], worst: float, a: Any, axis: Any, out: Any, keepdims: bool
) -> DTensor:
    x = as_tensor(a)
    if is_inexact(x.dtype) and x.size and operators.isnan(x).all(axis).any():
        raise ValueError(f"nan{find.__name__}: All-NaN slice encountered")
    return find(_replaced(x, worst), axis, out, keepdims=keepdims)


def nanargmax(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> DTensor:
    """Return where the first largest value is, NaN apart. It takes up to three all-reduces."""
    return _position(reductions.argmax, -math.inf, a, axis, out, keepdims)


def nanargmin(
    a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False
) -> DTensor:
    """Return where the first smallest value is, NaN apart. It takes up to three all-reduces."""
    return _position(reductions.argmin, math.inf, a, axis, out, keepdims)
