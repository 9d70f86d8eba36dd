"""The ``reduceat`` method of ufuncs: segments are laid end to end, and scanned by doubling."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensors
from hpctensor.core.state import need_values
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import arange, full_like
from hpctensor.ops.elementwise.operators import maximum
from hpctensor.ops.elementwise.ufunc import Ufunc, deliver
from hpctensor.ops.order.searching import searchsorted
from hpctensor.ops.reduce.ufunc_methods import REDUCERS
from hpctensor.ops.shape.axes import moveaxis
from hpctensor_kernels.dtypes import accumulator, parse_dtype


def reduceat(
    ufunc: Ufunc, array: Any, indices: Any, axis: int = 0, dtype: Any = None, out: Any = None
) -> DTensor:
    """Fold the segments between indices. Ranks stay balanced, however unequal those are."""
    name = f"{ufunc.__name__}.reduceat"
    if ufunc.function not in REDUCERS:
        raise TypeError(f"{name} is not supported on distributed tensors: its order matters")
    x, starts = as_tensors(array, indices)
    if starts.ndim != 1:
        raise ValueError(f"{name}: indices must have one dim, not the shape {starts.shape}")
    if not isinstance(indices, list | tuple):
        starts = starts.astype(np.intp, casting="safe")
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    starts, axis = starts.astype(np.intp, copy=False), normalize_axis_index(axis, x.ndim)
    dtype = None if dtype is None else parse_dtype(dtype)
    dtype = ufunc.function.reduceat(np.zeros(1, x.dtype), [0], dtype=dtype).dtype
    x = moveaxis(x, axis, 0)
    need_values(name)
    if ((starts < 0) | (starts >= len(x))).any():
        raise IndexError(f"{name}: an index is out of bounds for an axis of size {len(x)}")

    stops = full_like(starts, len(x))
    stops[:-1] = starts[1:]
    lengths = maximum(stops - starts, 1)
    ends = lengths.cumsum()
    place = arange(int(lengths.sum()), mesh=x.mesh)
    segment = searchsorted(ends, place, side="right")
    depth = place - (ends - lengths)[segment]
    running = x[starts[segment] + depth].astype(dtype, copy=False)
    running = running.astype(accumulator(dtype), copy=False)
    depth = depth[(..., *[None] * (x.ndim - 1))]
    for step in range(int(lengths.max(initial=1) - 1).bit_length()):
        shift, before = 1 << step, running
        running = before.copy()
        ufunc(before[:-shift], before[shift:], out=running[shift:], where=depth[shift:] >= shift)
    return deliver(
        moveaxis(running[ends - 1].astype(dtype, copy=False), 0, axis), out, name, "unsafe"
    )


SPECIALS["ufunc.reduceat"] = reduceat
