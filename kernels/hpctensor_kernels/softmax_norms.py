"""Softmax, cross-entropy and the norms, with their gradients, as functions of a row.

The kernels in ``cuda/softmax.cu`` and ``cuda/norms.cu`` have these functions' names and parameters.
"""

import math

from hpctensor_kernels.cpu.vectormath import decay
from hpctensor_kernels.expr import Expr, where
from hpctensor_kernels.folds import COLUMN, LENGTH, largest, parked, total
from hpctensor_kernels.rows import RowFormula


def softmax(x: Expr) -> Expr:
    term = parked(decay(x - largest(x)))
    return term * _inverse(total(term)).cast(x.dtype)


def masked_softmax(x: Expr, allowed: Expr | None, last: Expr | None) -> Expr:
    """Only the allowed columns up to ``last`` count. A row with none is all zeros."""
    x = x if allowed is None else where(allowed, x, -math.inf)
    x = x if last is None else where(last < COLUMN, -math.inf, x)
    top = largest(x)
    term = parked(decay(x - where(top.eq(-math.inf), 0, top)))
    mass = total(term)  # The largest term is 1, so only an empty sum is less.
    return term * _inverse(where(mass < 1, 1, mass)).cast(x.dtype)


def log_softmax(x: Expr) -> Expr:
    shifted = x - largest(x)
    return shifted - total(decay(shifted)).call("log").cast(x.dtype)


def softmax_back(g: Expr, out: Expr) -> Expr:
    return out * (g - total(g * out).cast(g.dtype))


def log_softmax_back(g: Expr, out: Expr) -> Expr:
    return g - decay(out) * total(g).cast(g.dtype)


def cross_entropy(x: Expr, target: Expr) -> tuple[Expr, Expr, Expr]:
    """Return the loss, and the maximum and the sum behind it. A negative target is ignored."""
    top = largest(x)
    mass, score = total(decay(x - top)), total(where(COLUMN.eq(target), x, 0))
    loss = where(target < 0, 0, mass.call("log") - (score - top.cast(float)))
    return loss.cast(x.dtype), top, mass.cast(x.dtype)


def cross_entropy_back(x: Expr, target: Expr, top: Expr, mass: Expr, g: Expr) -> Expr:
    share = decay(x - top) / mass
    return where(target < 0, 0, g * where(COLUMN.eq(target), share - 1, share))


def _inverse(x: Expr) -> Expr:
    return x.like(1) / x


def _scale(x: Expr, variance: Expr, eps: Expr) -> Expr:
    return _inverse((variance.cast(float) + eps).call("sqrt")).cast(x.dtype)


def _standard(x: Expr, mean: Expr | None, scale: Expr) -> Expr:
    return (x if mean is None else x - mean) * scale


def normalise(
    x: Expr, mean: Expr | None, variance: Expr, weight: Expr | None, bias: Expr | None, eps: Expr
) -> Expr:
    y = _standard(x, mean, _scale(x, variance, eps))
    if weight is None:
        return y if bias is None else y + bias
    return y * weight if bias is None else y.call("fma", weight, bias)


def _mean_square(x: Expr) -> Expr:
    return total(x.cast(float) * x.cast(float)) / LENGTH


def layer_norm(x: Expr, weight: Expr | None, bias: Expr | None, eps: Expr) -> tuple[Expr, ...]:
    """Return the result, the variance in float64, and the mean."""
    mean = (total(x) / LENGTH).cast(x.dtype)
    variance = _mean_square(x - mean)
    return normalise(x, mean, variance, weight, bias, eps), variance, mean


def rms_norm(x: Expr, weight: Expr | None, eps: Expr) -> tuple[Expr, ...]:
    """Return the result, and the mean square in float64."""
    variance = _mean_square(x)
    return normalise(x, None, variance, weight, None, eps), variance


def norm_back(
    g: Expr, x: Expr, variance: Expr, mean: Expr | None, weight: Expr | None, eps: Expr
) -> Expr:
    """Return the gradient of the input, given the statistics of its own row."""
    scale, g = _scale(x, variance, eps), g if weight is None else g * weight
    y = _standard(x, mean, scale)
    tilt = (total(g * y) / LENGTH).cast(x.dtype)
    centred = g if mean is None else g - (total(g) / LENGTH).cast(x.dtype)
    return (centred - y * tilt) * scale


def affine_back(g: Expr, x: Expr, variance: Expr, mean: Expr | None, eps: Expr) -> tuple[Expr, ...]:
    """Return the gradients of the bias and the weight. Here a row is all that one weight scales."""
    y = _standard(x, mean, _scale(x, variance, eps))
    return total(g).cast(x.dtype), total(g * y).cast(x.dtype)


SOFTMAX, LOG_SOFTMAX = RowFormula(softmax), RowFormula(log_softmax)
MASKED_SOFTMAX = RowFormula(masked_softmax, "last")
SOFTMAX_BACK, LOG_SOFTMAX_BACK = RowFormula(softmax_back), RowFormula(log_softmax_back)
CROSS_ENTROPY = RowFormula(cross_entropy, "target")
CROSS_ENTROPY_BACK = RowFormula(cross_entropy_back, "target", "top", "mass", "g")
LAYER_NORM, RMS_NORM = RowFormula(layer_norm), RowFormula(rms_norm)
NORM_BACK = RowFormula(norm_back, "variance", "mean")
NORMALISE = RowFormula(normalise, "mean", "variance")
AFFINE_BACK = RowFormula(affine_back, "variance", "mean")
