"""Softmax and its logarithm. Along a sharded dim, ranks exchange only a maximum and a sum per line."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.nn.functional.lines import Lines
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor_kernels import Array, statistics


@operator("softmax")
def SOFTMAX(x: DTensorSpec, *, dim: int, log: bool) -> Plan:
    """Normalise the exponentials along a dim."""
    lines = Lines(x, [dim])

    def kernel(block: Array) -> Array:
        top = lines.pooled(statistics.LARGEST, block)
        total = lines.pooled(statistics.EXP_TOTAL, block, top)
        if not log:
            return lines.local(statistics.SOFTMAX, block, top, total.astype(x.dtype))
        with np.errstate(divide="ignore"):
            return lines.local(statistics.LOG_SOFTMAX, block, top, np.log(total).astype(x.dtype))

    return Plan(kernel, x, trusted=True)


@operator("softmax")
def MASKED_SOFTMAX(x: DTensorSpec, allowed: DTensorSpec | None, *, causal: bool) -> Plan:
    """Normalise the allowed exponentials along the last dim. A line with none is all zeros."""
    lines = Lines(x, [x.ndim - 1])
    (first, last), (start, stop) = x.box[-2:]

    def kernel(block: Array, mask: Array) -> Array:
        if causal:
            earlier = np.tri(last - first, stop - start, first - start, bool)
            mask = earlier if mask is None else mask & earlier
        masks = [] if mask is None else [mask]
        top = lines.pooled(statistics.LARGEST, block, *masks)
        top = np.where(top == -np.inf, 0, top)
        total = lines.pooled(statistics.EXP_TOTAL, block, top, *masks)
        # The largest term is 1, so only an empty sum is less.
        total = np.maximum(total, 1).astype(x.dtype)
        return lines.local(statistics.SOFTMAX, block, top, total, *masks)

    return Plan(kernel, x, [x, *lines.aligned(allowed)], trusted=True)


@operator("softmax backward")
def _BACKWARD(g: DTensorSpec, out: DTensorSpec, *, dim: int, log: bool) -> Plan:
    lines = Lines(out, [dim])

    def kernel(gradient: Array, block: Array) -> Array:
        if log:
            total = lines.pooled(statistics.TOTAL, gradient)
        else:
            total = lines.pooled(statistics.DOT, gradient, block)
        formula = statistics.LOG_SOFTMAX_BACK if log else statistics.SOFTMAX_BACK
        return lines.local(formula, gradient, block, total.astype(out.dtype))

    return Plan(kernel, out, lines.aligned(g, out), trusted=True)


SOFTMAX.differentiate(x=lambda g, out, dim, log: apply(_BACKWARD, g, out, dim=dim, log=log))
MASKED_SOFTMAX.differentiate(x=lambda g, out: apply(_BACKWARD, g, out, dim=out.ndim - 1, log=False))


def _along(name: str, input: Any, dim: int | None, dtype: Any) -> DTensor:
    if dim is None:
        raise TypeError(f"{name} needs dim, the dim along which the values sum to one")
    x = as_tensor(input)
    if not x.ndim:
        return as_tensor(_along(name, x[None], dim, dtype)[0])
    (x,), dtype = widened(name, x if dtype is None else x.astype(dtype, copy=False))
    dim = normalize_axis_index(dim, x.ndim, name)
    return narrowed(apply(SOFTMAX, x, dim=dim, log=name == "log_softmax"), dtype)


def softmax(input: Any, dim: int | None = None, dtype: Any = None) -> DTensor:
    """Return exponentials that sum to one along a dim. If that is sharded, two small all-reduces."""
    return _along("softmax", input, dim, dtype)


def log_softmax(input: Any, dim: int | None = None, dtype: Any = None) -> DTensor:
    """Return the logarithm of :func:`softmax`, without underflow. It communicates as that does."""
    return _along("log_softmax", input, dim, dtype)
