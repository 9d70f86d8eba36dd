"""The ``reduce`` and ``outer`` methods of ufuncs."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_operands, as_tensor, as_tensors
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.ufunc import Ufunc, deliver
from hpctensor.ops.reduce import reductions
from hpctensor.ops.reduce.reductions import (
    DType,
    Reducer,
    checked_mask,
    extreme,
    reduced_dims,
    unreduced,
)
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import is_inexact, parse_dtype
from hpctensor_kernels.portable import portable


def _skipping_nan(name: str, combine: np.ufunc, sign: int) -> Reducer:
    def identity(dtype: DType) -> Any:
        return dtype.type(math.nan) if is_inexact(dtype) else extreme(dtype, sign)

    return Reducer(name, combine, identity)


def _with_identity(combine: np.ufunc) -> Reducer:
    return Reducer(
        f"{combine.__name__}.reduce",
        combine,
        lambda dtype: np.array(combine.identity).astype(dtype)[()],
    )


NANMAX, NANMIN = _skipping_nan("nanmax", np.fmax, -1), _skipping_nan("nanmin", np.fmin, 1)

#: By ufunc, the reductions that may be taken in any order, so that only totals travel.
REDUCERS = {
    reducer.combine: reducer
    for reducer in (
        reductions.SUM, reductions.PROD, reductions.MAX, reductions.MIN, reductions.ANY,
        reductions.ALL, NANMAX, NANMIN,
        *map(_with_identity, (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.logical_xor)),
        *map(_with_identity, (np.logaddexp, np.logaddexp2, np.hypot, np.gcd)),
    )
}  # fmt: skip


def _weighted(weight: Callable[[DTensor, DTensor], Any]) -> Callable[..., Any]:
    """Return the derivative of a reduction whose slope is a function of an element and the result."""
    return lambda g, x, out, axis=None: (
        unreduced(g, x.spec, axis) * weight(x, unreduced(out, x.spec, axis))
    )


NANMAX.op.differentiate(x=reductions.to_extremes)
NANMIN.op.differentiate(x=reductions.to_extremes)
REDUCERS[np.logaddexp].op.differentiate(x=_weighted(lambda x, out: np.exp(x - out)))
REDUCERS[np.logaddexp2].op.differentiate(x=_weighted(lambda x, out: np.exp2(x - out)))
REDUCERS[np.hypot].op.differentiate(x=_weighted(lambda x, out: x / (out + (out == 0))))


@operator("reduce")
def FOLD(
    x: DTensorSpec,
    mask: DTensorSpec | None,
    initial: Any,
    *,
    function: Any,
    dims: tuple[int, ...],
    dtype: Any,
    keepdims: bool,
) -> Plan:
    """Reduce in order, which needs each line whole on one rank."""

    def fold(ufunc: Any, block: Array, chosen: Array, start: Any) -> Array:
        options = {} if start is None else {"initial": start}
        options |= {} if chosen is None else {"where": chosen}
        return ufunc.reduce(block, dims, dtype, keepdims=keepdims, **options)

    probe = np.ones([min(n, 1) for n in x.shape], x.dtype)
    made = fold(function, probe, mask and probe.astype(bool), initial and 1)
    specs, labels = [x] if mask is None else [x, mask], tuple(range(x.ndim))
    kept = tuple(None if dim in dims else dim for dim in labels if keepdims or dim not in dims)
    operands, result = choose(
        Rule((labels,) * len(specs), kept, frozenset(dims)), specs, made.dtype
    )
    group = AxisGroup(x.mesh, result.tiling.axes)

    def kernel(block: Array, chosen: Array, start: Any) -> Array:
        with group.agreement():  # An integer power refuses negative exponents.
            return fold(portable(function, x.mesh.backend), block, chosen, start)

    return Plan(with_steps(kernel, group), result, operands)


def _binary(ufunc: Ufunc, method: str) -> None:
    if ufunc.nin != 2:
        raise ValueError(f"{ufunc.__name__}.{method} is only supported for binary functions")


def reduce(
    ufunc: Ufunc,
    array: Any,
    axis: Any = 0,
    dtype: Any = None,
    out: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> DTensor:
    """Fold dims with a ufunc. Along a sharded dim it takes one all-reduce.

    If order matters, as for ``subtract``, the mesh axes move to another dim first.
    """
    _binary(ufunc, "reduce")
    x, function = as_tensor(array), ufunc.function
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if (reducer := REDUCERS.get(function)) is not None:
        if where is not True and function.identity is not None:
            # Masked elements become the identity, which the operand's own dtype may not hold.
            x = x.astype(function.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype, copy=False)
        return reducer(x, axis, dtype, out, keepdims, initial, where)
    result = apply(
        FOLD,
        x,
        None if where is True else broadcast_to(checked_mask(where, x), x.shape),
        as_operands(initial.item() if isinstance(initial, DTensor | np.ndarray) else initial)[0],
        function=function,
        dims=reduced_dims(axis, x.ndim),
        dtype=None if dtype is None else parse_dtype(dtype),
        keepdims=bool(keepdims),
    )
    result = without_gradient(
        "this reduction has no gradient with respect to initial", result, initial
    )
    return deliver(result, out, f"{ufunc.__name__}.reduce", "unsafe")


def outer(ufunc: Ufunc, a: Any, b: Any, **options: Any) -> Any:
    """Apply a ufunc to all pairs. Of two operands split over one mesh axis, one is assembled."""
    _binary(ufunc, "outer")
    left, right = as_tensors(a, b)
    return ufunc(left[(..., *[None] * right.ndim)], right, **options)


SPECIALS.update({"ufunc.reduce": reduce, "ufunc.outer": outer})
