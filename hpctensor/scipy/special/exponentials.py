"""Sums of exponentials, which are shifted by their maximum so that they don't overflow."""

import math
from typing import Any

import numpy as np

from hpctensor.core.operands import as_operands, as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.casts import result_type
from hpctensor.ops.elementwise.operators import exp, isfinite, log, logaddexp, sign, where
from hpctensor.ops.shape.axes import broadcast_arrays


def _finite(peak: DTensor) -> Any:
    return where(isfinite(peak), peak, 0)


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    """Return ``log(sum(b * exp(a)))``. Along a sharded dim, three all-reduces of the result's size."""
    mesh, given = mesh_of(a, b), as_operands(*([a] if b is None else [a, b]))
    dtype = result_type(*given, 1.0)
    x, *weights = broadcast_arrays(*(as_tensor(v, mesh).astype(dtype, copy=False) for v in given))
    if not x.ndim:
        x, weights = x[None], [w[None] for w in weights]
    with np.errstate(all="ignore"):
        heights = x.detach().real
        for w in weights:
            heights = where(w == 0, -math.inf, heights)
        peak = heights.max(axis, keepdims=True, initial=-math.inf)
        shift = _finite(peak)
        powers = x - shift
        for w in weights:  # A weight of zero removes its term, even one that would overflow.
            harmless = powers.real < float(np.log(np.finfo(dtype).max)) - 1
            powers = where((w != 0) | harmless, powers, -math.inf)
        terms = exp(powers) * weights[0] if weights else exp(powers)
        # The largest terms are summed apart, to recover what rounding drops of the others.
        large = where(heights == peak, terms, 0).sum(axis, keepdims=True)
        small = where(heights == peak, 0, terms).sum(axis, keepdims=True)
        total = large + small
        dropped = _finite(((small - (total - large)) / total).detach())
        logarithm = log(abs(total)) + dropped.real if return_sign else log(total) + dropped
        results = [logarithm + shift, *([sign(total)] if return_sign else [])]
    if not keepdims:
        results = [result.squeeze(axis)[()] for result in results]
    return tuple(results) if return_sign else results[0]


def softmax(x: Any, axis: Any = None) -> Any:
    """Return exponentials that sum to one. Along a sharded dim, two small all-reduces."""
    x = as_tensor(x)
    terms = exp(x - x.detach().max(axis, keepdims=True))
    return terms / terms.sum(axis, keepdims=True)


def log_softmax(x: Any, axis: Any = None) -> Any:
    """Return the logarithm of :func:`softmax`, without underflow. It communicates as that does."""
    x = as_tensor(x)
    powers = x - _finite(x.detach().max(axis, keepdims=True))
    with np.errstate(divide="ignore"):
        return powers - log(exp(powers).sum(axis, keepdims=True))


def softplus(x: Any, **kwargs: Any) -> Any:
    """Return ``log(1 + exp(x))``, without overflow. Nothing communicates."""
    return logaddexp(0, x, **kwargs)
