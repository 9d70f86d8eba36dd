"""Products without a contraction, and making, evaluating and fitting polynomials."""

import operator
import warnings
from typing import Any

import numpy as np

from hpctensor.core.assign import assign
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.state import user_frame
from hpctensor.core.table import counterpart
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import asarray, zeros_like
from hpctensor.ops.elementwise.operators import multiply, sqrt
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.ops.shape.joining import allocate, concatenate

__all__ = ["cross", "kron", "outer", "polyfit", "polyval", "vander"]


def outer(a: Any, b: Any, out: Any = None) -> Any:
    """Multiply each element of ``a`` with each of ``b``. If both are sharded, one is sent to all."""
    a, b = as_tensors(a, b)
    return multiply(a.reshape(-1)[:, None], b.reshape(-1)[None], out=out)


def kron(a: Any, b: Any) -> Any:
    """Return the Kronecker product. It sends what :func:`outer` does, then evens out the result."""
    a, b = as_tensors(a, b)
    if not a.ndim or not b.ndim:
        return a * b
    ndim, every = max(a.ndim, b.ndim), slice(None)
    a, b = (x[(None,) * (ndim - x.ndim)] for x in (a, b))
    shape = [m * n for m, n in zip(a.shape, b.shape, strict=True)]
    product = (a[(every, None) * ndim] * b[(None, every) * ndim]).reshape(shape)
    result = allocate(product.spec, shape, product.dtype)
    assign(result, product)
    return result


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    """Return cross products. It communicates to align operands, or components on different ranks."""
    a, b = as_tensors(a, b)
    if not a.ndim or not b.ndim:
        raise ValueError("cross: at least one array has zero dimension")
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis,) * 3
    a, b = moveaxis(a, axisa, -1), moveaxis(b, axisb, -1)
    counts = a.shape[-1], b.shape[-1]
    if not set(counts) <= {2, 3}:
        raise ValueError(f"cross: vectors must have 2 or 3 components, not {counts}")
    if 2 in counts:
        message = "Arrays of 2-dimensional vectors are deprecated. Use 3-dimensional vectors."
        warnings.warn(message, DeprecationWarning, stacklevel=user_frame()[1])

    def term(i: int, j: int) -> Any:
        return a[..., i : i + 1] * b[..., j : j + 1] if i < counts[0] and j < counts[1] else None

    def component(i: int, j: int) -> Any:
        plus, minus = term(i, j), term(j, i)
        return plus if minus is None else -minus if plus is None else plus - minus

    if counts == (2, 2):
        return component(0, 1)[..., 0]
    return moveaxis(concatenate([component(1, 2), component(2, 0), component(0, 1)], -1), -1, axisc)


def polyval(p: Any, x: Any) -> Any:
    """Evaluate a polynomial, highest power first. Sharded coefficients are sent to all ranks."""
    p, x = as_tensors(p, x)
    if p.ndim == 1:
        p = asarray(p, placements=DTensorSpec.replicated(p.mesh, p.shape, p.dtype))
    y = zeros_like(x)
    for coefficient in p:
        y = y * x + coefficient
    return y


def vander(x: Any, N: int | None = None, increasing: bool = False) -> DTensor:
    """Return a vector's powers as columns. Rows lie as it does, so this at most evens them out."""
    line = as_tensor(x)
    if line.ndim != 1:
        raise ValueError("vander: x must be a one-dimensional array or sequence")
    count = line.size if N is None else operator.index(N)
    model = line.spec.replace(splits=(*line.spec.splits, Split.whole(1)))
    result = allocate(model, (line.size, count), np.promote_types(line.dtype, int))
    powers = result if increasing else result[:, ::-1]
    assign(powers[:, :1], 1)
    if count > 1:
        assign(powers[:, 1], line)
    for k in range(2, count):
        multiply(powers[:, k - 1], powers[:, 1], out=powers[:, k])
    return result


def polyfit(
    x: Any,
    y: Any,
    deg: Any,
    rcond: float | None = None,
    full: bool = False,
    w: Any = None,
    cov: bool | str = False,
) -> Any:
    """Fit a polynomial to points, highest power first. It communicates as ``linalg.lstsq`` does."""
    x, y = (t + 0.0 for t in as_tensors(x, y))
    if (terms := int(deg) + 1) < 1:
        raise ValueError(f"polyfit: deg must not be negative, but is {deg}")
    w = None if w is None else as_tensor(w, x.mesh) + 0.0
    if x.ndim != 1 or not x.size or y.ndim > 2 or y.shape[:1] != x.shape:
        raise TypeError(
            f"polyfit: x and y must have shapes (n,) and (n,) or (n, k) with n > 0, not {x.shape} "
            f"and {y.shape}"
        )
    if w is not None and w.shape != x.shape:
        raise TypeError(f"polyfit: w must have the shape of x, {x.shape}, not {w.shape}")
    rcond = len(x) * np.finfo(x.dtype).eps if rcond is None else rcond
    powers = vander(x, terms)
    if w is not None:
        powers, y = powers * w[:, None], (y.T * w).T
    scale = sqrt((powers * powers).sum(0))  # Columns of one length are better conditioned.
    powers = powers / scale
    scaled, residuals, rank, values = counterpart(np.linalg.lstsq)(powers, y, rcond)
    coefficients = (scaled.T / scale).T
    if full:
        return coefficients, residuals, rank, values, rcond
    if rank != terms:
        message = "Polyfit may be poorly conditioned"
        warnings.warn(message, np.exceptions.RankWarning, stacklevel=user_frame()[1])
    if not cov:
        return coefficients
    if cov != "unscaled" and len(x) <= terms:
        raise ValueError("polyfit: scaling the covariance takes more points than coefficients")
    spread = counterpart(np.linalg.inv)(powers.T @ powers) / outer(scale, scale)
    variance = 1 if cov == "unscaled" else residuals / (len(x) - terms)
    return coefficients, (spread if y.ndim == 1 else spread[..., None]) * variance
