"""Repeating, deleting and inserting slices along an axis."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.state import STATE
from hpctensor.core.tensor import DTensor
from hpctensor.ops.advanced import along, as_array, as_values, padded
from hpctensor.ops.axes import broadcast_to, expand_dims, moveaxis
from hpctensor.ops.creation import arange, asarray, empty_like, ones
from hpctensor.ops.nonzero import flatnonzero, flattened, positions
from hpctensor.ops.reshaping import reshape
from hpctensor.ops.takes import as_integers
from hpctensor_kernels.portable import portable

__all__ = ["delete", "insert", "repeat"]


def _with_axis(a: Any, axis: Any, *others: Any) -> tuple[DTensor, int]:
    x = as_tensor(a, mesh_of(a, *others))
    return (flattened(x), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))


def _line(x: DTensor, axis: int, dtype: Any) -> Any:
    """Return the spec of a 1-D tensor that is cut as an axis of ``x`` is."""
    return x.spec.replace(splits=[x.spec.splits[axis]], dtype=dtype, partial=())


def _resized(x: DTensor, axis: int, extent: int) -> tuple[int, ...]:
    return (*x.shape[:axis], extent, *x.shape[axis + 1 :])


def repeat(a: Any, repeats: Any, axis: Any = None) -> DTensor:
    """Repeat each slice along an axis. Ranks repeat their own; an array of counts is aligned first."""
    x = as_tensor(a, mesh_of(a, repeats))
    x, axis = _with_axis(padded(x, not x.ndim), axis)
    counts, extent = as_integers(repeats, x, "repeat"), x.shape[axis]
    if counts.ndim > 1 or counts.size not in (1, extent):
        raise ValueError(f"repeat: counts of shape {counts.shape} don't fit an axis of {extent}")
    if (counts < 0).any():
        raise ValueError("repeat: negative counts are not allowed")
    if counts.size == 1:
        times = counts.item()
        shape = (*x.shape[: axis + 1], times, *x.shape[axis + 1 :])
        copies = broadcast_to(expand_dims(x, axis + 1), shape)
        return reshape(copies, _resized(x, axis, extent * times), copy=True)
    if STATE.tracer is not None and not isinstance(counts, DTensor):
        return along(x, [np.repeat(np.arange(extent), counts)], axis).get()
    if x.spec.splits[axis].axes or not isinstance(counts, DTensor):
        counts = asarray(counts, placements=_line(x, axis, np.intp))
    xp, repeated = x.mesh.backend.xp, portable(np.repeat, x.mesh.backend)
    index = positions("repeat", counts, lambda block: repeated(xp.arange(len(block)), block))
    return along(x, [index], axis).get()


def delete(arr: Any, obj: Any, axis: Any = None) -> DTensor:
    """Return a copy without some slices along an axis. Ranks keep their own, and exchange counts."""
    x, axis = _with_axis(arr, axis, obj)
    if not isinstance(obj, slice):
        obj = as_array(obj, x)
        if obj.dtype == np.bool_ and obj.shape != (x.shape[axis],):
            raise ValueError(f"delete: a mask must be 1-D and match the axis of {x.shape[axis]}")
    keep = ones(x.shape[axis], bool, placements=_line(x, axis, bool))
    keep[obj] = False
    return along(x, [flatnonzero(keep)], axis).get()


def insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> DTensor:
    """Return a copy with values before some positions along an axis. Slices move to their new owners."""
    x, axis = _with_axis(arr, axis, obj, values)
    extent, before, given = x.shape[axis], (slice(None),) * axis, as_values(values, x)
    index = np.arange(*obj.indices(extent)) if isinstance(obj, slice) else as_array(obj, x)
    if index.ndim > 1 or (index.dtype == np.bool_ and not index.ndim):
        raise ValueError("insert: the positions must be an integer, or have one dim")
    index = np.flatnonzero(index) if index.dtype == np.bool_ else index
    if index.dtype.kind not in "iu":
        raise (TypeError if index.size == 1 else IndexError)("insert: positions must be integers")
    index = index.astype(np.intp)
    if ((index < -extent) | (index > extent)).any():
        raise IndexError(f"insert: a position is out of bounds for axis {axis} with size {extent}")
    index = index + extent * (index < 0)
    if index.size == 1:
        given = padded(given, max(x.ndim - given.ndim, 0))
        given = given if index.ndim else moveaxis(given, 0, axis)
        at, count = index.item(), given.shape[axis]
        result = empty_like(x, shape=_resized(x, axis, extent + count))
        result[(*before, slice(at))] = x[(*before, slice(at))]
        result[(*before, slice(at, at + count))] = given
        result[(*before, slice(at + count, None))] = x[(*before, slice(at, None))]
        return result
    steps = arange(index.size, mesh=x.mesh) if isinstance(index, DTensor) else np.arange(index.size)
    index[np.argsort(index, kind="stable")] += steps
    result = empty_like(x, shape=_resized(x, axis, extent + index.size))
    old = ones(result.shape[axis], bool, placements=_line(result, axis, bool))
    old[index] = False
    along(result, [index], axis).set(given)
    along(result, [flatnonzero(old)], axis).set(x)
    return result
