"""The arithmetic of each optimizer, as one fused pass over a parameter ``p`` and its gradient ``g``.

Floats are run-time values, so a new learning rate compiles nothing. An option that is off is
None, which leaves its work out of the kernel.
"""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.jit import jit
from hpctensor.ops.elementwise import clip, maximum, sign, sqrt, where


def _descent(p: DTensor, g: DTensor, maximize: bool, decay: float | None) -> Any:
    g = -g if maximize else g
    return g if decay is None else g + decay * p


@jit
def sgd(
    p: DTensor, g: DTensor, velocity: DTensor | None, maximize: bool, decay: float | None,
    lr: float, momentum: float, share: float, nesterov: bool,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    if velocity is not None:
        velocity[...] = momentum * velocity + share * g
        g = g + momentum * velocity if nesterov else velocity
    p -= lr * g


@jit
def adam(
    p: DTensor, g: DTensor, mean: DTensor, square: DTensor, peak: DTensor | None, maximize: bool,
    decay: float | None, shrink: float | None, lr: float, beta1: float, beta2: float,
    unbias: float, eps: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    mean += (1 - beta1) * (g - mean)
    square[...] = beta2 * square + (1 - beta2) * g * g
    if peak is not None:
        peak[...] = square = maximum(peak, square)
    p[...] = (p if shrink is None else shrink * p) - lr * mean / (sqrt(square) * unbias + eps)


@jit
def adagrad(
    p: DTensor, g: DTensor, total: DTensor, maximize: bool, decay: float | None, lr: float,
    eps: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    total += g * g
    p -= lr * g / (sqrt(total) + eps)


@jit
def adadelta(
    p: DTensor, g: DTensor, square: DTensor, moved: DTensor, maximize: bool, decay: float | None,
    lr: float, rho: float, eps: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    square[...] = rho * square + (1 - rho) * g * g
    delta = sqrt(moved + eps) / sqrt(square + eps) * g
    moved[...] = rho * moved + (1 - rho) * delta * delta
    p -= lr * delta


@jit
def rmsprop(
    p: DTensor, g: DTensor, square: DTensor, mean: DTensor | None, velocity: DTensor | None,
    maximize: bool, decay: float | None, lr: float, alpha: float, momentum: float, eps: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    square[...] = alpha * square + (1 - alpha) * g * g
    if mean is not None:
        mean += (1 - alpha) * (g - mean)
        square = square - mean * mean
    g = g / (sqrt(square) + eps)
    if velocity is not None:
        velocity[...] = g = momentum * velocity + g
    p -= lr * g


@jit
def adamax(
    p: DTensor, g: DTensor, mean: DTensor, peak: DTensor, maximize: bool, decay: float | None,
    lr: float, beta1: float, beta2: float, eps: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, decay)
    mean += (1 - beta1) * (g - mean)
    peak[...] = maximum(beta2 * peak, abs(g) + eps)
    p -= lr * mean / peak


@jit
def rprop(
    p: DTensor, g: DTensor, previous: DTensor, size: DTensor, maximize: bool, shrink: float,
    grow: float, least: float, most: float,
) -> None:  # fmt: skip
    g = _descent(p, g, maximize, None)
    trend = g * previous
    resized = where(trend > 0, size * grow, where(trend < 0, size * shrink, size))
    size[...] = clip(resized, least, most)
    previous[...] = g = where(trend < 0, 0, g)
    p -= sign(g) * size
