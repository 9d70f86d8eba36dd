"""Means, variances and standard deviations, as sums and quotients."""

import math
import warnings
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.ops import elementwise
from hpctensor.ops.reductions import checked_mask, reduced_dims, sum
from hpctensor.ops.ufunc import deliver

__all__ = ["mean", "std", "var"]


def _count(x: DTensor, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(x.shape[dim] for dim in reduced_dims(axis, x.ndim))
    return sum(np.ones_like(x, bool), axis, keepdims=keepdims, where=where)


def _quotient(total: DTensor, count: Any) -> DTensor:
    """Divide a sum by a count, keeping the sum's dtype."""
    small = total.dtype == np.float16  # A count overflows it.
    quotient: DTensor = (total.astype(np.float32) if small else total) / count
    return quotient.astype(total.dtype, copy=False)


def mean(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> DTensor:
    """Return the arithmetic mean. Along a sharded dim it takes one all-reduce."""
    x = as_tensor(a)
    half = dtype is None and x.dtype == np.float16
    work = np.float32 if half else np.float64 if dtype is None and x.dtype.kind in "biu" else dtype
    count = _count(x, axis, keepdims, where)
    if where is True and not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=user_frame()[1])
    result = _quotient(sum(x, axis, work, keepdims=keepdims, where=where), count)
    return deliver(result.astype(np.float16) if half else result, out, "mean", "unsafe")


def var(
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
    """Return the variance, in two passes. Along a sharded dim it takes two all-reduces."""
    if correction is not None and ddof:
        raise ValueError("ddof and correction can't be provided simultaneously")
    x, ddof = as_tensor(a), ddof if correction is None else correction
    work = np.float64 if dtype is None and x.dtype.kind in "biu" else dtype
    if mean is None:
        mean = _quotient(
            sum(x, axis, work, keepdims=True, where=where), _count(x, axis, True, where)
        )
    gap = x - mean
    if where is not True:  # A NaN that is left out must not reach the mean's gradient.
        gap = elementwise.where(checked_mask(where, x), gap, 0)
    squares = gap.real * gap.real + gap.imag * gap.imag if gap.dtype.kind == "c" else gap * gap
    freedom = _count(x, axis, keepdims, where) - ddof
    if where is True and freedom <= 0:
        warnings.warn(
            "Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=user_frame()[1]
        )
    freedom = max(freedom, 0) if where is True else elementwise.maximum(freedom, 0)
    return deliver(
        _quotient(sum(squares, axis, work, keepdims=keepdims, where=where), freedom),
        out,
        "var",
        "unsafe",
    )


def std(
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
    """Return the standard deviation. Along a sharded dim it takes two all-reduces."""
    variance = var(
        a, axis, dtype, None, ddof, keepdims, where=where, mean=mean, correction=correction
    )
    return deliver(
        elementwise.ROOT(variance).astype(variance.dtype, copy=False), out, "std", "unsafe"
    )
