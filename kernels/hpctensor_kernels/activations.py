"""Activations and their slopes as scalar expressions, built on ``exp`` alone so that they vectorise."""

import math

from hpctensor_kernels.cpu.vectormath import decay
from hpctensor_kernels.expr import Expr, where

# The normal distribution's tail beyond x is exp(-x * x / 2) * t * P(2t - 1), with t = 4 / (x + 4).
# These are the coefficients of P by item size: Chebyshev fits, out to where the tail underflows.
_TAIL = {
    4: (
        0.188821285, 0.151974149, 0.0967841708, 0.0466308267, 0.0151015464, 0.0018813506,
        -0.000880243206, -0.000391720422, 4.72491299e-05, 3.13895964e-05,
    ),
    8: (
        0.18882128260393788, 0.15197416049297294, 0.09678435018555472, 0.04663046448992354,
        0.015099143722674867, 0.0018850472413982648, -0.0008699230905606333,
        -0.0004077046104725899, 3.333606350476228e-05, 5.777370457984405e-05,
        -4.769666329153394e-07, -8.786045289440243e-06, 1.7875139898040247e-07,
        1.479723182940809e-06, -1.56283026011967e-07, -2.549512129533793e-07,
        6.592062144101906e-08, 3.856580134192769e-08, -1.9095205133726126e-08,
        -3.644648336759115e-09, 3.4810059983754273e-09, -1.8173863697566723e-11,
        -2.413356355057126e-10,
    ),
}  # fmt: skip
#: The tanh form of GELU is ``x * sigmoid(STRETCH * (x + CUBIC * x**3))``.
CUBIC, STRETCH = 0.044715, 2 * math.sqrt(2 / math.pi)


def sigmoid(x: Expr) -> Expr:
    """Return ``1 / (1 + exp(-x))``."""
    small = decay(-abs(x))
    return where(x < 0, small, 1) / (small + 1)


def sigmoid_slope(x: Expr) -> Expr:
    """Return the derivative of :func:`sigmoid`."""
    small = decay(-abs(x))
    return small / ((small + 1) * (small + 1))


def silu_slope(x: Expr) -> Expr:
    """Return the derivative of ``x * sigmoid(x)``."""
    return sigmoid(x) + x * sigmoid_slope(x)


def scaled_tail(x: Expr) -> Expr:
    """Return the standard normal distribution's tail beyond ``abs(x)``, times ``exp(x * x / 2)``."""
    t = x.like(4) / (abs(x) + 4)
    return t.call("fma", 2, -1).polynomial(_TAIL[x.dtype.itemsize]) * t


def _normal(x: Expr) -> tuple[Expr, Expr]:
    """Return the standard normal distribution function, and ``exp(-x * x / 2)``."""
    bell = decay(x * x * -0.5)
    tail = scaled_tail(x) * bell
    return where(x > 0, -tail + 1, tail), bell


def gelu(x: Expr) -> Expr:
    """Return x times the standard normal distribution function of x."""
    return x * _normal(x)[0]


def gelu_slope(x: Expr) -> Expr:
    """Return the derivative of :func:`gelu`."""
    below, bell = _normal(x)
    return (x * bell).call("fma", 1 / math.sqrt(2 * math.pi), below)


def _cubic(x: Expr) -> Expr:
    return x * (x * x).call("fma", CUBIC * STRETCH, STRETCH)


def gelu_tanh(x: Expr) -> Expr:
    """Return the tanh approximation of GELU, in which ``(1 + tanh(u)) / 2`` is ``sigmoid(2u)``."""
    return x * sigmoid(_cubic(x))


def gelu_tanh_slope(x: Expr) -> Expr:
    """Return the derivative of :func:`gelu_tanh`."""
    growth = (x * x).call("fma", 3 * CUBIC * STRETCH, STRETCH)
    return sigmoid(_cubic(x)) + x * sigmoid_slope(_cubic(x)) * growth
