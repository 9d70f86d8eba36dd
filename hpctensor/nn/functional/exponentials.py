"""Softmax and its logarithm. Along a sharded dim, ranks exchange only a maximum and a sum per line."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.nn.functional.lines import Lines
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.operators import exp
from hpctensor_kernels import Array, softmax_norms


@operator("softmax")
def SOFTMAX(x: DTensorSpec, *, dim: int, log: bool) -> Plan:
    """Normalise the exponentials along a dim."""
    formula = softmax_norms.LOG_SOFTMAX if log else softmax_norms.SOFTMAX
    return Plan(Lines(x, [dim]).kernel(formula), x, trusted=True)


@operator("softmax")
def MASKED_SOFTMAX(x: DTensorSpec, allowed: DTensorSpec | None, *, causal: bool) -> Plan:
    """Normalise the allowed exponentials along the last dim. A line with none is all zeros."""
    lines, xp = Lines(x, [x.ndim - 1]), x.mesh.backend.xp

    def kernel(block: Array, mask: Array) -> Array:
        last = xp.arange(*x.box[-2], dtype=np.int64)[:, None] if causal else None
        return lines.pooled(softmax_norms.MASKED_SOFTMAX, block, mask, last)

    return Plan(with_steps(kernel, lines.group), x, [x, *lines.aligned(allowed)], trusted=True)


@operator("softmax backward")
def _BACKWARD(g: DTensorSpec, y: DTensorSpec, *, dim: int, log: bool) -> Plan:
    lines = Lines(y, [dim])
    formula = softmax_norms.LOG_SOFTMAX_BACK if log else softmax_norms.SOFTMAX_BACK
    return Plan(lines.kernel(formula), y, lines.aligned(g, y), trusted=True)


SOFTMAX.differentiate(x=lambda g, out, dim, log: apply(_BACKWARD, g, out, dim=dim, log=log))
MASKED_SOFTMAX.differentiate(x=lambda g, out: apply(_BACKWARD, g, out, dim=out.ndim - 1, log=False))


def _to_gradient(outer: DTensor, y: DTensor, dim: int, log: bool) -> Any:
    if log:
        return outer - (outer * exp(y)).sum(dim, keepdims=True)
    return apply(_BACKWARD, outer, y, dim=dim, log=False)  # The Jacobian is symmetric.


def _to_result(outer: DTensor, g: DTensor, y: DTensor, dim: int, log: bool) -> Any:
    if log:
        return -outer * exp(y) * g.sum(dim, keepdims=True)
    mean_g, mean_outer = ((x * y).sum(dim, keepdims=True) for x in (g, outer))
    return outer * (g - mean_g) - g * mean_outer


_BACKWARD.differentiate(g=_to_gradient, y=_to_result)
_BACKWARD.linear_in("g")
SOFTMAX.tangents = lambda given, y, x, dim, log: [_to_gradient(given[0], y, dim, log)]
MASKED_SOFTMAX.tangents = lambda given, y, *_, causal: [
    _to_gradient(given[0], y, y.ndim - 1, False)
]


def _along(name: str, input: Any, dim: int | None, dtype: Any) -> DTensor:
    if dim is None:
        raise TypeError(f"{name} needs dim, the dim along which the values sum to one")
    x = as_tensor(input)
    if not x.ndim:
        return as_tensor(_along(name, x[None], dim, dtype)[0])
    (x,), dtype = widened(name, x if dtype is None else x.astype(dtype, copy=False))
    dim = normalize_axis_index(dim, x.ndim, name)
    return narrowed(apply(SOFTMAX, x, dim=dim, log=name == "log_softmax"), dtype)


@autocasts("input", cuda="float32")
def softmax(input: Any, dim: int | None = None, dtype: Any = None) -> DTensor:
    """Return exponentials that sum to one along a dim. If that is sharded, two small all-reduces."""
    return _along("softmax", input, dim, dtype)


@autocasts("input", cuda="float32")
def log_softmax(input: Any, dim: int | None = None, dtype: Any = None) -> DTensor:
    """Return the logarithm of :func:`softmax`, without underflow. It communicates as that does."""
    return _along("log_softmax", input, dim, dtype)
