"""The coefficients of the B-spline that passes through a tensor's values.

They come from a recursion along whole lines. But an element's influence falls geometrically with
distance, so a halo of a few dozen elements gives them to the last bits.
"""

import math
import operator as operators
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.scipy.ndimage.arguments import Output, filter_mode
from hpctensor.scipy.ndimage.blocks import on_halos, run
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import is_inexact

#: For each order, the factor by which influence falls with each element: its filter's largest pole.
_DECAY = {2: 0.1716, 3: 0.2680, 4: 0.3614, 5: 0.4306}
#: The influence that is left at the far side of the halo.
_NEGLIGIBLE = 1e-18


@operator("spline_filter")
def SPLINE_FILTER(
    x: DTensorSpec, *, axis: int, order: int, mode: str, dtype: "np.dtype[Any]"
) -> Plan:
    """Filter along one dim."""
    width = math.ceil(math.log(_NEGLIGIBLE, _DECAY[order]))
    filtered = on_halos(
        x,
        dtype,
        [width if d == axis else 0 for d in range(x.ndim)],
        [axis] if mode == "grid-wrap" else [],
        lambda window: run("spline_filter1d", window, dtype, order=order, axis=axis, mode=mode),
    )
    if len(x.splits[axis].ascending) < 2 or not is_inexact(dtype):
        return Plan(filtered, x.replace(dtype=dtype))
    # The influence of a NaN or an infinity never falls, so the ranks share which lines have one.
    face, xp = (*x.local_shape[:axis], 1, *x.local_shape[axis + 1 :]), x.mesh.backend.xp
    anywhere = AxisGroup(x.mesh, x.splits[axis].axes).all_reducer(face, np.dtype("u1"), np.maximum)

    def kernel(block: Array) -> Array:
        made = filtered(block)
        first = made[(*[slice(None)] * axis, slice(1))]
        spoilt = anywhere((~np.isfinite(first)).any(axis, keepdims=True).astype("u1"))
        return xp.where(spoilt, dtype.type(np.nan), made) if spoilt.any() else made

    return Plan(with_steps(kernel, filtered, anywhere), x.replace(dtype=dtype))


def read_order(function: str, order: int, lowest: int = 0) -> int:
    """Check a spline's order."""
    if not lowest <= order <= 5:
        raise RuntimeError(f"{function}: spline order not supported: {order} is not {lowest} to 5")
    return operators.index(order)


def _filtered(x: DTensor, dims: Any, order: int, out: Output, mode: str) -> Any:
    filter_mode(out.function, mode)
    made = x
    for dim in dims:
        made = apply(SPLINE_FILTER, made, axis=dim, order=order, mode=mode, dtype=out.dtype)
    return out.give(made, x)


def spline_filter1d(
    input: Any, order: int = 3, axis: int = -1, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Return spline coefficients along one dim. If that is sharded: a halo of 24 to 50 slices, and an
    all-reduce of a byte for each line.
    """
    order, x = read_order("spline_filter1d", order), as_tensor(input, mesh_of(input, output))
    dims = [normalize_axis_index(axis, x.ndim)] if order > 1 else []
    return _filtered(x, dims, order, Output.read("spline_filter1d", output, x), mode)


def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Any:
    """Return spline coefficients. Each dim communicates as in :func:`spline_filter1d`."""
    order, x = read_order("spline_filter", order, 2), as_tensor(input, mesh_of(input, output))
    return _filtered(x, range(x.ndim), order, Output.read("spline_filter", output, x), mode)
