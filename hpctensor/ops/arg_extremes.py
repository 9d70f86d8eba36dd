"""Where the largest and the smallest values are. Only each rank's best candidates travel."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.comm.collectives import Team
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan, operator
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.reductions import MAX, MIN, Reducer, reduced_spec
from hpctensor.ops.ufunc import deliver
from hpctensor_kernels import Array

__all__ = ["argmax", "argmin"]


def _arg_extreme(name: str, reducer: Reducer) -> Op:
    find = getattr(np, name)

    @operator(name)
    def plan(x: DTensorSpec, *, axis: int | None, keepdims: bool) -> Plan:
        find(np.zeros([min(n, 1) for n in x.shape]), axis)
        dims = (
            tuple(range(x.ndim))
            if axis is None or not x.ndim
            else (normalize_axis_index(axis, x.ndim),)
        )
        result, axes = reduced_spec(x, dims, keepdims, np.intp)
        team, shape, nowhere = Team(x.mesh, axes), result.local_shape, np.iinfo(np.intp).max
        best, first = (
            team.all_reducer(shape, x.dtype, reducer.combine),
            team.all_reducer(shape, result.dtype, np.minimum),
        )

        xp = x.mesh.backend.xp

        def local(block: Array) -> tuple[Array, Array]:
            if not block.size:
                return xp.full(shape, reducer.identity(x.dtype)), xp.full(shape, nowhere)
            if len(dims) == 1:
                at = find(block, dims[0], keepdims=True)
                return np.take_along_axis(block, at, dims[0]).reshape(shape), (
                    at + x.box[dims[0]][0]
                ).reshape(shape)
            at = np.unravel_index(int(find(block)), block.shape)
            flat = (
                np.ravel_multi_index(
                    [i + start for i, (start, _) in zip(at, x.box, strict=True)], x.shape
                )
                if at
                else 0
            )
            return xp.full(shape, block[at], x.dtype), xp.full(shape, flat)

        def kernel(block: Array) -> Array:
            value, index = local(block)
            if team.size == 1:
                return index
            # A NaN wins, and of equal values the first does.
            return first(np.where((value == best(value)) | (value != value), index, nowhere))

        return Plan(kernel, result)

    return plan


ARGMAX, ARGMIN = _arg_extreme("argmax", MAX), _arg_extreme("argmin", MIN)


def argmax(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> DTensor:
    """Return where the first largest value is. Along a sharded dim it takes two all-reduces."""
    return deliver(apply(ARGMAX, as_tensor(a), axis=axis, keepdims=bool(keepdims)), out, "argmax")


def argmin(a: Any, axis: int | None = None, out: Any = None, *, keepdims: bool = False) -> DTensor:
    """Return where the first smallest value is. Along a sharded dim it takes two all-reduces."""
    return deliver(apply(ARGMIN, as_tensor(a), axis=axis, keepdims=bool(keepdims)), out, "argmin")
