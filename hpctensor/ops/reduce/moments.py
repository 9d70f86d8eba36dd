"""Means, variances, ranges, covariances and correlations, as sums and quotients."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hpctensor.core.operands import as_tensor, as_tensors, mesh_of
from hpctensor.core.state import consuming, eager, explaining, user_frame
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.ops.reduce.reductions import checked_mask, reduced_dims, sum
from hpctensor.ops.shape.axes import broadcast_to, expand_dims, squeeze
from hpctensor_kernels.dtypes import FLOAT32, accumulator, is_half, parse_dtype

__all__ = ["average", "corrcoef", "cov", "mean", "ptp", "std", "var"]


def _count(x: DTensor, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is True:
        return math.prod(x.shape[dim] for dim in reduced_dims(axis, x.ndim))
    return sum(np.ones_like(x, bool), axis, keepdims=keepdims, where=where)


def _quotient(total: DTensor, count: Any) -> DTensor:
    """Divide a sum by a count, keeping the sum's dtype."""
    quotient: DTensor = total / count
    return quotient.astype(total.dtype, copy=False)


def _work_dtypes(x: DTensor, dtype: Any) -> tuple[Any, Any]:
    """Return the dtype to sum in, and the half type to round the result to, if any."""
    wanted = x.dtype if dtype is None else parse_dtype(dtype)
    if is_half(wanted):
        return FLOAT32, wanted
    return np.float64 if dtype is None and x.dtype.kind in "biu" else dtype, None


@consuming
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
    work, half = _work_dtypes(x, dtype)
    count = _count(x, axis, keepdims, where)
    if where is True and not count:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=user_frame()[1])
    result = _quotient(sum(x, axis, work, keepdims=keepdims, where=where), count)
    return deliver(result if half is None else result.astype(half), out, "mean", "unsafe")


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
    work, half = _work_dtypes(x, dtype)
    x = x if half is None else x.astype(accumulator(x.dtype), copy=False)
    if mean is None:
        mean = _quotient(
            sum(x, axis, work, keepdims=True, where=where), _count(x, axis, True, where)
        )
    gap = x - mean
    if where is not True:  # A NaN that is left out must not reach the mean's gradient.
        gap = operators.where(checked_mask(where, x), gap, 0)
    squares = gap.real * gap.real + gap.imag * gap.imag if gap.dtype.kind == "c" else gap * gap
    freedom = _count(x, axis, keepdims, where) - ddof
    if where is True and freedom <= 0:
        warnings.warn(
            "Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=user_frame()[1]
        )
    freedom = max(freedom, 0) if where is True else operators.maximum(freedom, 0)
    result = _quotient(sum(squares, axis, work, keepdims=keepdims, where=where), freedom)
    return deliver(result if half is None else result.astype(half), out, "var", "unsafe")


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
    x = as_tensor(a)
    work, half = _work_dtypes(x, dtype)
    x = x if half is None else x.astype(accumulator(x.dtype), copy=False)
    variance = var(
        x, axis, work, None, ddof, keepdims, where=where, mean=mean, correction=correction
    )
    root = operators.ROOT(variance).astype(variance.dtype if half is None else half, copy=False)
    return deliver(root, out, "std", "unsafe")


def ptp(a: Any, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
    """Return the largest value less the smallest. Along a sharded dim it takes two all-reduces."""
    x = as_tensor(a)
    return operators.subtract(
        x.max(axis, keepdims=keepdims), x.min(axis, keepdims=keepdims), out=out
    )


def _holds(condition: DTensor) -> bool:
    """Tell whether a fault occurs anywhere. ht.explain has no values, and leaves it to give NaN."""
    return (eager() or not explaining()) and bool(condition.any())


def _aligned(weights: DTensor, x: DTensor, dims: tuple[int, ...] | None) -> DTensor:
    """Return weights that were given for some dims as a view that broadcasts against the values."""
    if weights.shape == x.shape:
        return weights
    if dims is None:
        raise TypeError("average: axis must be specified when shapes of a and weights differ")
    if weights.shape != tuple(x.shape[dim] for dim in dims):
        raise ValueError(
            f"average: weights of shape {weights.shape} don't match shape {x.shape} along {dims}"
        )
    others = [dim for dim in range(x.ndim) if dim not in dims]
    view: DTensor = expand_dims(weights.transpose(np.argsort(dims).tolist()), others)
    return view


def average(
    a: Any, axis: Any = None, weights: Any = None, returned: bool = False, *, keepdims: bool = False
) -> Any:
    """Return the weighted mean. Along a sharded dim it takes one all-reduce, or two with weights."""
    x = as_tensor(a, mesh_of(a, weights))
    dims = None if axis is None else normalize_axis_tuple(axis, x.ndim, "axis")
    if weights is None:
        result = x.mean(dims, keepdims=keepdims)
        total = as_tensor(result.dtype.type(x.size / result.size), x.mesh)[()]
    else:
        weights = _aligned(as_tensor(weights, x.mesh), x, dims)
        dtype = np.result_type(x.dtype, weights.dtype, *["f8"] * (x.dtype.kind in "biu"))
        work = accumulator(dtype)
        total = weights.sum(dims, work, keepdims=keepdims)
        if _holds(total == 0):
            raise ZeroDivisionError("average: weights sum to zero, can't be normalized")
        result = operators.multiply(x, weights, dtype=work).sum(dims, keepdims=keepdims) / total
        if work != dtype:
            result, total = result.astype(dtype), total.astype(dtype) if returned else total
    if not returned:
        return result
    return result, total if total.shape == result.shape else broadcast_to(
        total, result.shape
    ).copy()


def _variables(x: DTensor, name: str, dtype: Any, turn: bool) -> DTensor:
    """Return a matrix with a row for each variable."""
    if x.ndim > 2:
        raise ValueError(f"cov: {name} has more than 2 dimensions")
    rows: DTensor = x.astype(dtype, copy=False)[(None,) * (2 - x.ndim)]
    return rows.T if turn else rows


def _weights(given: Any, name: str, data: DTensor) -> DTensor:
    weights = as_tensor(given, data.mesh).astype(float, copy=False)
    if name == "fweights" and _holds(weights != weights.round()):
        raise TypeError("cov: fweights must be integer")
    if weights.shape != data.shape[1:]:
        raise RuntimeError(
            f"cov: {name} must have one entry for each of {data.shape[1]} samples, not shape {weights.shape}"
        )
    if _holds(weights < 0):
        raise ValueError(f"cov: {name} cannot be negative")
    return weights


def cov(
    m: Any,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Any = None,
    aweights: Any = None,
    *,
    dtype: Any = None,
) -> Any:
    """Return the covariance matrix. If the observations are sharded it takes two all-reduces.

    If the variables are, it communicates as ``matmul`` does.
    """
    if ddof is not None and ddof != int(ddof):
        raise ValueError("cov: ddof must be integer")
    given = as_tensors(m, *[y] * (y is not None))
    dtype = np.result_type(*(x.dtype for x in given), "f8") if dtype is None else dtype
    data = _variables(given[0], "m", dtype, not rowvar and given[0].ndim != 1)
    if not data.shape[0]:
        return as_tensor(np.empty((0, 0)), data.mesh)
    if y is not None:
        more = _variables(given[1], "y", dtype, False)
        data = FUNCTIONS["concatenate"]([data, more if rowvar or len(more) == 1 else more.T])
    ddof = int(not bias) if ddof is None else ddof
    weights = None if fweights is None else _weights(fweights, "fweights", data)
    if aweights is not None:
        aweights = _weights(aweights, "aweights", data)
        weights = aweights if weights is None else weights * aweights
    centre, total = average(data, 1, weights, returned=True, keepdims=True)
    freedom: Any = data.shape[1] - ddof
    if weights is not None:
        total = total[0, 0]
        freedom = total - (ddof if aweights is None else ddof * (weights * aweights).sum() / total)
    if freedom <= 0 if weights is None else _holds(freedom <= 0):
        warnings.warn(
            "Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=user_frame()[1]
        )
        freedom = 0.0
    gaps = (data - centre).astype(dtype, copy=False)
    weighted = gaps if weights is None else gaps * weights
    products = gaps @ (weighted.conj() if weighted.dtype.kind == "c" else weighted).T
    return squeeze((products / freedom).astype(products.dtype, copy=False))


def corrcoef(x: Any, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Any:
    """Return Pearson's correlation coefficients. It communicates as :func:`cov` does."""
    matrix = cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    spread = operators.sqrt(FUNCTIONS["diagonal"](matrix).real)
    matrix = matrix / spread[:, None] / spread
    # Rounding may take a coefficient just beyond 1.
    for part in (matrix.real, matrix.imag) if matrix.dtype.kind == "c" else (matrix,):
        part.clip(-1, 1, out=part)
    return matrix
