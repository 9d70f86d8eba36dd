"""Binary cross-entropy, of probabilities and of logits."""

from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.nn.functional.activations import sigmoid
from hpctensor.nn.functional.losses import paired, reduced
from hpctensor.nn.functional.pointwise import narrowed, pointwise, widened
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.operators import maximum
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule
from hpctensor_kernels import Array
from hpctensor_kernels.expr import Expr, where
from hpctensor_kernels.formula import Formula

#: As in PyTorch, these keep the loss and its gradient finite at probabilities of 0 and 1.
_LEAST_LOG, _LEAST_VARIANCE = -100, 1e-12


def _logs(x: Expr) -> list[Expr]:
    """Return the logarithms of ``x`` and of ``1 - x``."""
    return [where(log < _LEAST_LOG, _LEAST_LOG, log) for log in (x.call("log"), (-x).call("log1p"))]


def _cross_entropy(x: Expr, y: Expr) -> Expr:
    yes, no = _logs(x)
    return (y - 1) * no - y * yes


def _variance(x: DTensor) -> Any:
    return maximum(x * (1 - x), _LEAST_VARIANCE)


_TERMS = Formula(_cross_entropy)
_LOGIT = pointwise("logit", lambda x: Expr.__sub__(*_logs(x)))
_LOGIT.differentiate(a=lambda g, a: g / _variance(a))
_SOFTPLUS = pointwise(
    "softplus", lambda x: where(x < 0, 0, x) + (-abs(x)).call("exp").call("log1p")
)
_SOFTPLUS.differentiate(a=lambda g, a: g * sigmoid(a))


@operator("binary_cross_entropy")
def _BINARY(x: DTensorSpec, y: DTensorSpec) -> Plan:
    operands, result = choose(broadcast_rule([x.shape, y.shape]), [x, y], x.dtype)
    holders = AxisGroup(x.mesh, sorted(result.tiling.axes))

    def kernel(*blocks: Array) -> Array:
        with holders.agreement():
            for name, block in zip(("input", "target"), blocks, strict=True):
                if not ((block >= 0) & (block <= 1)).all():
                    raise ValueError(f"binary_cross_entropy: the {name} must lie between 0 and 1")
        return _TERMS(x.mesh.backend, *blocks)

    return Plan(with_steps(kernel, holders, LAUNCH), result, operands)


_BINARY.differentiate(
    x=lambda g, x, y: g * (x - y) / _variance(x), y=lambda g, x: -g * apply(_LOGIT, x)
)
_BINARY.elementwise = True


def _weights(name: str, weight: Any, x: DTensor) -> DTensor:
    """Return weights in the input's dtype, which must broadcast to its shape."""
    shape = np.shape(weight)
    if len(shape) > x.ndim or any(
        n not in (1, m) for n, m in zip(shape[::-1], x.shape[::-1], strict=False)
    ):
        raise ValueError(
            f"{name} has shape {shape}, which doesn't broadcast to the input's, {x.shape}"
        )
    return narrowed(as_tensor(weight, x.mesh), x.dtype)


@autocasts("float32")
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> DTensor:
    """Return the cross-entropy of probabilities with targets. A mean or a sum takes one all-reduce.

    A value outside [0, 1] raises ValueError on every rank. Logarithms are at least -100. ``weight``
    multiplies the terms, and a mean still divides by their number.
    """
    name = "binary_cross_entropy"
    (x, y), dtype = widened(name, *paired(name, input, target, reduction))
    terms = apply(_BINARY, x, y)
    if weight is not None:
        terms = terms * _weights(f"{name}: weight", weight, x)
    return reduced(terms, reduction, dtype)


@autocasts("float32")
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> DTensor:
    """Return :func:`binary_cross_entropy` of ``sigmoid(input)``, accurately for any input.

    ``pos_weight`` multiplies the positive class's part of each term.
    """
    name = "binary_cross_entropy_with_logits"
    (x, y), dtype = widened(name, *paired(name, input, target, reduction))
    positive = y if pos_weight is None else y * _weights(f"{name}: pos_weight", pos_weight, x)
    terms = positive * apply(_SOFTPLUS, -x) + (1 - y) * apply(_SOFTPLUS, x)
    if weight is not None:
        terms = terms * _weights(f"{name}: weight", weight, x)
    return reduced(terms, reduction, dtype)
