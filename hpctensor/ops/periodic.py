"""Tensors read as periodic: rolled, tiled, or repeated to fill a new size."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from hpctensor.comm.transfer import Transfer
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, Pointwise, operator
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.geometry import result_order
from hpctensor.layout.routes import route
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Split, Tiling
from hpctensor.ops.creation import empty, empty_like, zeros
from hpctensor.ops.joining import allocate, along
from hpctensor_kernels import Array

__all__ = ["resize", "roll", "tile"]


@operator("roll")
def ROLL(x: DTensorSpec, *, shifts: tuple[int, ...]) -> Plan:
    """Shift each dim by less than its extent, wrapping around. The spec stays."""
    mesh, periods = x.mesh, {dim: x.shape[dim] for dim, by in enumerate(shifts) if by}
    want = Tiling(mesh, tuple(s.shifted(-by) for s, by in zip(x.splits, shifts, strict=True)))
    crosses = any(len(x.splits[dim].ascending) > 1 for dim in periods)
    carry = Transfer(mesh, route(x.tiling, want, periods=periods), "halo" if crosses else None)

    def kernel(block: Array) -> Array:
        return carry(block, mesh.backend.empty(x.local_shape, x.dtype))

    pointwise = Pointwise((x.dtype,), lambda value: value, shifts)
    return Plan(kernel, x, scalar=False, trusted=True, order=result_order, pointwise=pointwise)


ROLL.differentiate(
    x=lambda g, shifts: apply(
        ROLL, g, shifts=tuple(by and n - by for by, n in zip(shifts, g.shape, strict=True))
    )
)


def roll(a: Any, shift: Any, axis: Any = None) -> DTensor:
    """Shift elements along dims, wrapping around. Only those that change rank are sent, in one transfer.

    The result has the operand's layout, and under ``jit`` it is a shifted load in the kernel that
    uses it. Without an ``axis``, more dims than one are flattened and restored: see :func:`reshape`.
    """
    x = as_tensor(a)
    if axis is None and x.ndim != 1:
        result = empty_like(x, order="C")
        assign(result, roll(x.reshape(-1), shift, 0).reshape(x.shape))
        return result
    dims = normalize_axis_tuple(0 if axis is None else axis, x.ndim, allow_duplicate=True)
    pairs: Any = [(shift, dim) for dim in dims]
    if type(shift) is not int or len(dims) != 1:
        pairs = np.broadcast(shift.numpy() if isinstance(shift, DTensor) else shift, dims)
        if pairs.ndim > 1:
            raise ValueError("roll: 'shift' and 'axis' should be scalars or 1D sequences")
    shifts = [0] * x.ndim
    for by, dim in pairs:
        shifts[dim] = (shifts[dim] + int(by)) % (x.shape[dim] or 1)
    rolled: DTensor = apply(ROLL, x, shifts=tuple(shifts))
    return rolled


def continue_period(x: DTensor, dim: int, period: int) -> None:
    """Repeat the first ``period`` indices of a dim over the rest of it, in place.

    The filled part doubles each time, so a short period takes few transfers.
    """
    extent = x.shape[dim]
    while 0 < period < extent:
        count = min(period, extent - period)
        assign(along(x, dim, period, period + count), along(x, dim, 0, count))
        period += count


def tile(A: Any, reps: Any) -> DTensor:
    """Repeat a whole tensor along each dim. Along a sharded one, that takes log2(reps) + 1 transfers."""
    x, counts = as_tensor(A), as_shape(reps)
    lead, counts = max(len(counts) - x.ndim, 0), (1,) * (x.ndim - len(counts)) + counts
    model = x.spec.replace(splits=(Split.whole(1),) * lead + x.spec.splits)
    result = allocate(model, [n * k for n, k in zip(model.shape, counts, strict=True)], x.dtype)
    if result.size:
        corner = tuple(map(slice, model.shape))
        assign(result[(*corner, ...)], x[(*[None] * lead, ...)])
        for dim in reversed(range(result.ndim)):
            continue_period(result[corner[:dim]], dim, model.shape[dim])
    return result


def resize(a: Any, new_shape: Any) -> DTensor:
    """Repeat or cut the flattened elements to fill a shape. It communicates as tile and reshape do."""
    flat, shape = as_tensor(a).reshape(-1), as_shape(new_shape)
    size, mesh = math.prod(shape), flat.mesh
    placements = None if flat.spec.tiling.axes else DTensorSpec.replicated(mesh, shape, flat.dtype)
    if not flat.size:
        return zeros(shape, flat.dtype, mesh=mesh, placements=placements)
    line = allocate(flat.spec, [size], flat.dtype)
    assign(line[: flat.size], flat[:size])
    continue_period(line, 0, flat.size)
    if len(shape) == 1:
        return line
    result = empty(shape, flat.dtype, mesh=mesh, placements=placements)
    assign(result, line.reshape(shape))
    return result
