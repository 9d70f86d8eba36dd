"""Medians and quantiles: a distributed sort, from which a few elements are fetched."""

import math
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.core.operands import as_tensor, as_tensors, first_tensor
from hpctensor.core.state import eager, explaining, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import full
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.ops.index.takes import take, take_along_axis
from hpctensor.ops.order.sorting import argsort, sort
from hpctensor.ops.reduce.reductions import reduced_dims
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.ops.shape.joining import concatenate
from hpctensor_kernels.dtypes import is_float, is_inexact

__all__ = ["median", "nanmedian", "nanpercentile", "nanquantile", "percentile", "quantile"]

#: Hyndman and Fan's alpha and beta for their continuous methods, other than "linear".
_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (0.5, 0.5),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}


def _position(method: str, n: Any, q: Any) -> Any:
    """Return where quantiles lie among ``n`` sorted values. ``n`` is a number or a tensor."""
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        return n * q + (alpha + q * (1 - alpha - beta)) - 1
    if method == "closest_observation":
        return np.rint(n * q) - 1
    if method.endswith("inverted_cdf"):
        at = n * q - 1
        return np.ceil(at) if method == "inverted_cdf" else (np.ceil(at) + np.floor(at) + 1) / 2
    at = (n - 1) * q
    if method == "midpoint":
        return (np.floor(at) + np.ceil(at)) / 2
    rounding = {"linear": np.positive, "lower": np.floor, "higher": np.ceil, "nearest": np.rint}
    return rounding[method](at)


def _as_lines(x: DTensor, dims: tuple[int, ...]) -> DTensor:
    """Merge the reduced dims into the last one."""
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    turned: DTensor = x.transpose(*kept, *dims) if x.ndim else x
    shape = (*(x.shape[dim] for dim in kept), math.prod(x.shape[dim] for dim in dims))
    return turned if len(dims) == 1 else turned.reshape(shape, copy=True)


def _pick(lines: DTensor, at: Any) -> DTensor:
    """Fetch from each line, at places that are the same for all or else a tensor."""
    return take_along_axis(lines, at, -1) if isinstance(at, DTensor) else take(lines, at, -1)


def _count(lines: DTensor, skip_nan: bool) -> Any:
    """Return the number of values in each line, or one for a line that has none."""
    if not skip_nan or not is_inexact(lines.dtype):
        return lines.shape[-1]
    count = (lines == lines).sum(-1, keepdims=True)
    if (eager() or not explaining()) and lines.mesh.rank is not None and (count == 0).any():
        warnings.warn("All-NaN slice encountered", RuntimeWarning, stacklevel=user_frame()[1])
    return np.maximum(count, 1)


def _poisoned(values: DTensor, ordered: DTensor, skip_nan: bool) -> DTensor:
    """Make the values of a line NaN if it has one, which is then its last."""
    if skip_nan or not is_inexact(ordered.dtype):
        return values
    last = _pick(ordered, np.array([-1]))
    poisoned: DTensor = where(last != last, last, values)
    return poisoned


def _finish(values: DTensor, shape: tuple[int, ...], out: Any, name: str) -> DTensor:
    values = values.reshape(shape, copy=True)
    return deliver(values if shape else values[()], out, name, "unsafe")


def _reduced_shape(x: DTensor, dims: tuple[int, ...], keepdims: bool) -> tuple[int, ...]:
    return tuple(1 if d in dims else n for d, n in enumerate(x.shape) if keepdims or d not in dims)


def _median(name: str, a: Any, axis: Any, out: Any, keepdims: bool) -> DTensor:
    x, skip_nan = as_tensor(a), name.startswith("nan")
    dims = reduced_dims(None if axis is None else normalize_axis_tuple(axis, x.ndim), x.ndim)
    if not x.size:
        return deliver(x.mean(dims, keepdims=keepdims), out, name, "unsafe")
    ordered = sort(_as_lines(x, dims))
    n = _count(ordered, skip_nan)
    middle = _pick(ordered, (n - np.array([1, 0])) // 2)
    # The mean of one value with itself might overflow.
    odd = np.atleast_1d(n % 2 == 1) if isinstance(n, int) else n % 2 == 1
    means = where(odd, 0, middle).mean(-1, keepdims=True)
    values = _poisoned(where(odd, middle[..., :1], means), ordered, skip_nan)
    return _finish(values, _reduced_shape(x, dims, keepdims), out, name)


def _interpolated(ordered: DTensor, n: Any, q: Any, method: str, dtype: Any) -> DTensor:
    q = q if is_float(q.dtype) else q.astype(float)
    at = _position(method, n.astype(q.dtype) if isinstance(n, DTensor) else n, q).astype(float)
    at = np.minimum(np.maximum(at, 0), n - 1)
    below = np.floor(at).astype(np.intp)
    low = _pick(ordered, below)
    if method in ("inverted_cdf", "closest_observation", "lower", "higher", "nearest"):
        return low
    if not is_float(dtype):
        return low  # Integer quantiles are the ends.
    high, part = _pick(ordered, np.minimum(below + 1, n - 1)), at - below
    if not is_float(low.dtype):  # The gap between two integers may overflow.
        low, high = low.astype(dtype), high.astype(dtype)
    gap = high - low
    rise, fall = gap * part.astype(dtype), gap * (1 - part).astype(dtype)
    values: DTensor = where(part >= 0.5, high - fall, low + rise)
    return values


def _weighted(x: DTensor, axis: Any, weights: Any, q: Any, skip_nan: bool) -> DTensor:
    weights, dims = as_tensors(x, weights)[1], reduced_dims(axis, x.ndim)
    if weights.shape != x.shape:
        if axis is None:
            raise TypeError("Axis must be specified when shapes of a and weights differ.")
        named = np.atleast_1d(axis) % x.ndim
        if weights.shape != tuple(x.shape[dim] for dim in named):
            raise ValueError(
                "Shape of weights must be consistent with shape of a along specified axis."
            )
        spread = [n if dim in dims else 1 for dim, n in enumerate(x.shape)]
        weights = weights.transpose(named.argsort().tolist()).reshape(spread)
    if (weights < 0).any():
        raise ValueError("Weights must be non-negative.")
    lines = _as_lines(x, dims)
    order = argsort(lines)
    ordered = _pick(lines, order)
    weights = _pick(_as_lines(where((x == x) | (not skip_nan), weights, 0), dims), order)
    share = weights.cumsum(-1, float)
    total = _pick(share, np.array([-1]))
    valued = (ordered == ordered).any(-1, keepdims=True) | (not skip_nan)
    if (valued & ~((total > 0) & (total < np.inf))).any():
        raise ValueError("Weights included NaN, inf or were all zero.")
    share = (share / where(valued, total, 1)).astype(q.dtype if is_float(q.dtype) else float)
    places = [((share < level) | (share == 0)).sum(-1, keepdims=True) for level in q]
    at = concatenate(places, -1).clip(0, lines.shape[-1] - 1)
    return _poisoned(_pick(ordered, at), ordered, skip_nan)


def _quantile(
    name: str, a: Any, q: Any, axis: Any, out: Any, method: str, keepdims: bool, weights: Any
) -> DTensor:
    x, skip_nan = as_tensor(a), name.startswith("nan")
    given, q = q, q if first_tensor(q) is None else as_tensor(q, x.mesh).numpy()
    dims = reduced_dims(axis, x.ndim)
    # NumPy checks the arguments and picks the dtype, on one element.
    probe = np.ones([min(n, 1) for n in x.shape], x.dtype)
    extra = {} if weights is None else {"weights": np.ones(probe.shape)}
    model = getattr(np, name)(probe, q, axis, method=method, **extra)
    levels = np.true_divide(q, 100) if name.endswith("percentile") else np.asarray(q)
    shape = _reduced_shape(x, dims, keepdims)
    if not x.size:
        shape = shape if skip_nan else levels.shape + shape
        return _finish(full(shape, np.nan, model.dtype, mesh=x.mesh), shape, out, name)
    if weights is None:
        ordered = sort(_as_lines(x, dims))
        values = _interpolated(
            ordered, _count(ordered, skip_nan), levels.ravel(), method, model.dtype
        )
        values = _poisoned(values, ordered, skip_nan)
        values = without_gradient(f"{name} has no gradient with respect to q", values, given)
    else:
        values = _weighted(x, axis, weights, levels.ravel(), skip_nan)
    values = moveaxis(values.astype(model.dtype, copy=False), -1, 0)
    return _finish(values, levels.shape + shape, out, name)


def median(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> DTensor:
    """Return the median. It takes a :func:`sort`, and fetches the middle."""
    return _median("median", a, axis, out, keepdims)


def nanmedian(
    a: Any, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False
) -> DTensor:
    """Return the median, ignoring NaN. It takes a :func:`sort`, and fetches the middle."""
    return _median("nanmedian", a, axis, out, keepdims)


def quantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> DTensor:
    """Return quantiles. It takes a :func:`sort`, and fetches their neighbours."""
    return _quantile("quantile", a, q, axis, out, method, keepdims, weights)


def percentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> DTensor:
    """Return percentiles. It takes a :func:`sort`, and fetches their neighbours."""
    return _quantile("percentile", a, q, axis, out, method, keepdims, weights)


def nanquantile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> DTensor:
    """Return quantiles, ignoring NaN. It takes a :func:`sort`, and fetches their neighbours."""
    return _quantile("nanquantile", a, q, axis, out, method, keepdims, weights)


def nanpercentile(
    a: Any,
    q: Any,
    axis: Any = None,
    out: Any = None,
    overwrite_input: bool = False,
    method: str = "linear",
    keepdims: bool = False,
    *,
    weights: Any = None,
) -> DTensor:
    """Return percentiles, ignoring NaN. It takes a :func:`sort`, and fetches their neighbours."""
    return _quantile("nanpercentile", a, q, axis, out, method, keepdims, weights)
