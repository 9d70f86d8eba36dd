"""Fitting polynomials, by the least squares of ``linalg``."""

import warnings
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.state import user_frame
from hpctensor.core.table import counterpart
from hpctensor.ops.elementwise import sqrt
from hpctensor.ops.outer import outer, vander

__all__ = ["polyfit"]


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
