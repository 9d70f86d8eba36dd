"""The arithmetic of each optimizer, at one element of a parameter ``p`` and its gradient ``g``.

Each returns the new ``p`` and the new state. A new learning rate compiles nothing. An option that is
off is None, which leaves its work out of the kernel. ``rest`` is one minus the factor before it,
which the caller works out in double precision.
"""

from hpctensor_kernels.expr import Expr, maximum, minimum, where
from hpctensor_kernels.optimizer_update import Update

_New = tuple[Expr | None, ...]


def _descent(p: Expr, g: Expr, maximize: bool, decay: Expr | None) -> Expr:
    g = -g if maximize else g
    return g if decay is None else g + decay * p


def _root(x: Expr) -> Expr:
    return x.call("sqrt")


@Update
def sgd(
    p: Expr, g: Expr, velocity: Expr | None, maximize: bool, decay: Expr | None, lr: Expr,
    momentum: Expr, share: Expr, nesterov: bool,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    if velocity is not None:
        velocity = momentum * velocity + share * g
        g = g + momentum * velocity if nesterov else velocity
    return p - lr * g, velocity


@Update
def adam(
    p: Expr, g: Expr, mean: Expr, square: Expr, peak: Expr | None, maximize: bool,
    decay: Expr | None, shrink: Expr | None, lr: Expr, rest1: Expr, beta2: Expr, rest2: Expr,
    unbias: Expr, eps: Expr,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    mean += rest1 * (g - mean)
    square = beta2 * square + rest2 * g * g
    peak = square if peak is None else maximum(peak, square)
    p = p if shrink is None else shrink * p
    return p - lr * mean / (_root(peak) * unbias + eps), mean, square, peak


@Update
def adagrad(
    p: Expr, g: Expr, total: Expr, maximize: bool, decay: Expr | None, lr: Expr, eps: Expr
) -> _New:
    g = _descent(p, g, maximize, decay)
    total += g * g
    return p - lr * g / (_root(total) + eps), total


@Update
def adadelta(
    p: Expr, g: Expr, square: Expr, moved: Expr, maximize: bool, decay: Expr | None, lr: Expr,
    rho: Expr, rest: Expr, eps: Expr,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    square = rho * square + rest * g * g
    delta = _root(moved + eps) / _root(square + eps) * g
    return p - lr * delta, square, rho * moved + rest * delta * delta


@Update
def rmsprop(
    p: Expr, g: Expr, square: Expr, mean: Expr | None, velocity: Expr | None, maximize: bool,
    decay: Expr | None, lr: Expr, alpha: Expr, rest: Expr, momentum: Expr, eps: Expr,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    spread = square = alpha * square + rest * g * g
    if mean is not None:
        mean += rest * (g - mean)
        spread = square - mean * mean
    g = g / (_root(spread) + eps)
    if velocity is not None:
        velocity = g = momentum * velocity + g
    return p - lr * g, square, mean, velocity


@Update
def adamax(
    p: Expr, g: Expr, mean: Expr, peak: Expr, maximize: bool, decay: Expr | None, lr: Expr,
    rest1: Expr, beta2: Expr, eps: Expr,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    mean += rest1 * (g - mean)
    peak = maximum(beta2 * peak, abs(g) + eps)
    return p - lr * mean / peak, mean, peak


@Update
def rprop(
    p: Expr, g: Expr, previous: Expr, size: Expr, maximize: bool, shrink: Expr, grow: Expr,
    least: Expr, most: Expr,
) -> _New:  # fmt: skip
    g = _descent(p, g, maximize, None)
    trend = g * previous
    resized = where(trend > 0, size * grow, where(trend < 0, size * shrink, size))
    size = minimum(maximum(resized, least), most)
    g = where(trend < 0, 0, g)
    return p - where(g > 0, 1, where(g < 0, -1, g)) * size, g, size
