"""Activations and dropout. None of them communicates."""

import math
from collections.abc import Callable
from typing import Any

from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.nn.functional.pointwise import pointwise
from hpctensor.ops.elementwise.operators import exp
from hpctensor.random.legacy import GLOBAL
from hpctensor_kernels import activations as scalar
from hpctensor_kernels.expr import Expr, where


def _activation(
    name: str,
    value: Callable[..., Expr],
    back: Callable[..., Expr],
    curvature: Callable[[DTensor], Any] | None = None,
) -> Op:
    """Declare a function of a tensor and some settings. ``back`` takes the gradient before those.

    ``curvature`` gives the second derivative, unless that is zero. It is written in operators, so
    that autograd finds the higher ones.
    """
    op, backward = pointwise(name, value), _backward(name, back, curvature)
    op.differentiate(a=lambda g, operands: apply(backward, g, *operands))
    return op


def _backward(
    name: str, back: Callable[..., Expr], curvature: Callable[[DTensor], Any] | None = None
) -> Op:
    op = pointwise(f"{name} backward", back)
    op.differentiate(
        a=lambda g, b, c=None: apply(op, g, b, *([] if c is None else [c])),
        b=(lambda g, a, b: g * a * curvature(b)) if curvature else lambda g: None,
    )
    return op


def _sigmoid_slope(x: DTensor) -> Any:
    return sigmoid(x) * sigmoid(-x)


def _gated_curvature(x: DTensor, gate: Any, rate: Any, bend: Any) -> Any:
    """Return that of ``x * sigmoid(gate)``, given the gate's first and second derivatives."""
    return _sigmoid_slope(gate) * (2 * rate + x * (bend - rate * rate * tanh(gate / 2)))


def _gelu_tanh_curvature(x: DTensor) -> Any:
    linear, cubic = scalar.STRETCH, scalar.STRETCH * scalar.CUBIC
    square = x * x
    return _gated_curvature(
        x, x * (linear + cubic * square), linear + 3 * cubic * square, 6 * cubic * x
    )


RELU = pointwise("relu", lambda x: where(x < 0, 0, x))
_RELU_BACK = _backward("relu", lambda g, out: where(out <= 0, 0, g))
# The next layer saves the result anyway, so using that frees the input.
RELU.differentiate(a=lambda g, out: apply(_RELU_BACK, g, out))

LEAKY_RELU = _activation(
    "leaky_relu",
    lambda x, slope: where(x > 0, x, x * slope),
    lambda g, x, slope: where(x > 0, g, g * slope),
)
SIGMOID = _activation(
    "sigmoid",
    scalar.sigmoid,
    lambda g, x: g * scalar.sigmoid_slope(x),
    lambda x: _sigmoid_slope(x) * tanh(x / -2),
)
SILU = _activation(
    "silu",
    lambda x: x * scalar.sigmoid(x),
    lambda g, x: g * scalar.silu_slope(x),
    lambda x: _gated_curvature(x, x, 1, 0),
)
TANH = _activation(
    "tanh",
    lambda x: x.call("tanh"),
    lambda g, x: g * scalar.sigmoid_slope(x * 2) * 4,
    lambda x: _sigmoid_slope(x * 2) * tanh(x) * -8,
)
GELU = {
    "none": _activation(
        "gelu",
        scalar.gelu,
        lambda g, x: g * scalar.gelu_slope(x),
        lambda x: exp(x * x / -2) * (2 - x * x) / math.sqrt(2 * math.pi),
    ),
    "tanh": _activation(
        "gelu", scalar.gelu_tanh, lambda g, x: g * scalar.gelu_tanh_slope(x), _gelu_tanh_curvature
    ),
}

DROP = pointwise("dropout", lambda x, kept, scale: x * (kept * scale))
DROP.differentiate(a=lambda g, b, c: apply(DROP, g, b, c))


def _run(op: Op, input: Any, *settings: Any, inplace: bool = False) -> DTensor:
    if inplace and not isinstance(input, DTensor):
        raise TypeError(f"{op.name}: inplace=True changes a tensor, not a {type(input).__name__}")
    result: DTensor = apply(op, as_tensor(input), *settings)
    if inplace:
        assign(input, result)
    return input if inplace else result


def relu(input: Any, inplace: bool = False) -> DTensor:
    """Return ``max(input, 0)``. Nothing communicates."""
    return _run(RELU, input, inplace=inplace)


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> DTensor:
    """Scale the negative values. Nothing communicates."""
    return _run(LEAKY_RELU, input, negative_slope, inplace=inplace)


def gelu(input: Any, approximate: str = "none") -> DTensor:
    """Return ``input`` times its normal distribution function, or the "tanh" form. Nothing communicates."""
    if approximate not in GELU:
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', not {approximate!r}")
    return _run(GELU[approximate], input)


def silu(input: Any, inplace: bool = False) -> DTensor:
    """Return ``input * sigmoid(input)``. Nothing communicates."""
    return _run(SILU, input, inplace=inplace)


def sigmoid(input: Any) -> DTensor:
    """Return ``1 / (1 + exp(-input))``. Nothing communicates."""
    return _run(SIGMOID, input)


def tanh(input: Any) -> DTensor:
    """Return the hyperbolic tangent. Nothing communicates."""
    return _run(TANH, input)


def probability(p: float) -> float:
    """Check a dropout probability."""
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability must lie between 0 and 1, not {p}")
    return float(p)


def dropout(input: Any, p: float = 0.5, training: bool = True, inplace: bool = False) -> DTensor:
    """Zero each value with probability ``p``, and scale the rest up. Nothing communicates.

    The choice comes from the generator that ``ht.random.seed`` seeds, whatever the layout.
    """
    x, p = as_tensor(input), probability(p)
    if not training or not p:
        return x
    draws = GLOBAL.random(x.shape, "f4", placements=x.spec.replace(dtype="f4", partial=()))
    return _run(DROP, input, draws >= p, 1 / (1 - p) if p < 1 else 0.0, inplace=inplace)
