"""Filters that choose among an element's neighbours: the least, the greatest, or any rank between."""

import operator as operators
import warnings
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.state import user_frame
from hpctensor.layout.spec import DTensorSpec
from hpctensor.scipy.ndimage.arguments import Output, filter_mode, per_axis, read_axes, read_cval
from hpctensor.scipy.ndimage.blocks import on_halos, run
from hpctensor.scipy.parameters import host_value
from hpctensor_kernels import Array

#: The filters that may take a rank other than the least and the greatest.
_SELECTING = ("median_filter", "percentile_filter", "rank_filter")


@operator("rank_filter")
def RANK(x: DTensorSpec, *, name: str, arguments: dict[str, Any], dtype: "np.dtype[Any]") -> Plan:
    """Run one of SciPy's rank filters with its keyword arguments, of which ``axes`` is a tuple."""
    # The plan outlives the caller's arrays.
    kept: dict[str, Any] = {
        k: v.copy() if isinstance(v, np.ndarray) else v for k, v in arguments.items()
    }
    dims = kept["axes"]
    shapes = [kept[key].shape for key in ("footprint", "structure") if key in kept]
    sizes = shapes[0] if shapes else kept.get("size", (1,) * len(dims))
    if len(sizes) != len(dims) or len(set(shapes)) > 1:
        raise RuntimeError(f"{name}: a footprint of shape {shapes} doesn't fit the axes {dims}")
    if "structure" in kept and not kept["footprint"].any():  # SciPy would crash.
        raise ValueError(f"{name}: an all-zero footprint is not supported")
    origins = list(map(abs, kept["origin"]))
    if list(dims) != sorted(dims):  # Which dim SciPy then pairs each with depends on the footprint.
        sizes, origins = [max(sizes)] * len(dims), [max(origins)] * len(dims)
    reach = {d: max(int(n), 0) // 2 + by for d, n, by in zip(dims, sizes, origins, strict=True)}
    modes = per_axis(name, "mode", kept["mode"], len(dims))
    periodic = [d for d, mode in zip(dims, modes, strict=True) if mode == "wrap"]
    selects = x.ndim == len(dims) == 1 and name in _SELECTING and isinstance(kept["mode"], str)
    if selects:  # So that a window is shorter than the footprint only if the whole vector is.
        reach[0] = max(reach[0], sizes[0])

    # SciPy's algorithm for vectors ignores a footprint's holes, reads beyond a vector shorter than the
    # footprint, and writes these dtypes into an output of any other. Its general one is right.
    holes = not kept.get("footprint", np.True_).all()
    general = holes or (x.dtype.char in "lqfd" and dtype != x.dtype)

    def chosen(window: Array) -> Array:
        if selects and (general or len(window) < sizes[0]):
            return run(name, window[None], dtype, **{**kept, "axes": (1,)})[0]
        return run(name, window, dtype, **kept)

    kernel = on_halos(x, dtype, [reach.get(d, 0) for d in range(x.ndim)], periodic, chosen)
    return Plan(kernel, x.replace(dtype=dtype), scalar=False)


def _chosen(
    name: str, input: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any, **others: Any
) -> Any:
    x = as_tensor(input, mesh_of(input, output))
    if x.dtype.kind == "c":
        raise TypeError(f"{name}: complex values have no order")
    out, dims = Output.read(name, output, x), read_axes(name, axes, x.ndim)
    arguments = {k: host_value(name, k, v) for k, v in others.items() if v is not None}
    for key, dtype in ("footprint", bool), ("structure", float):
        if key in arguments:
            arguments[key] = np.asarray(arguments[key], dtype)
    if "size" in arguments and "footprint" in arguments:
        warnings.warn("ignoring size because footprint is set", stacklevel=user_frame()[1])
        del arguments["size"]
    if "structure" in arguments:  # SciPy implies this, and CuPy needs it said.
        arguments.setdefault("footprint", np.ones(arguments["structure"].shape, bool))
        arguments.pop("size", None)
    if "size" in arguments:
        arguments["size"] = tuple(per_axis(name, "size", arguments["size"], len(dims)))
    modes = tuple(filter_mode(name, each) for each in per_axis(name, "mode", mode, len(dims)))
    origins = tuple(map(operators.index, per_axis(name, "origin", origin, len(dims))))
    arguments.update(
        axes=dims,
        cval=read_cval(name, cval),
        mode=filter_mode(name, mode) if isinstance(mode, str) else modes,
        origin=origins,
    )
    return out.give(apply(RANK, x, name=name, arguments=arguments, dtype=out.dtype))


def _along_one_dim(
    name: str, input: Any, size: int, axis: int, output: Any, mode: Any, cval: Any, origin: int
) -> Any:
    x = as_tensor(input, mesh_of(input, output))
    dim = normalize_axis_index(axis, x.ndim)
    if operators.index(size) < 1:
        raise RuntimeError(f"{name}1d: incorrect filter size {size}")
    if not 0 <= size // 2 + origin < size:
        raise ValueError(f"{name}1d: invalid origin {origin} for a filter of size {size}")
    return _chosen(name, x, output, filter_mode(name, mode), cval, origin, dim, size=size)


def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the least value under a footprint. One halo exchange."""
    others = {"size": size, "footprint": footprint}
    return _chosen("minimum_filter", input, output, mode, cval, origin, axes, **others)


def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the greatest value under a footprint. One halo exchange."""
    others = {"size": size, "footprint": footprint}
    return _chosen("maximum_filter", input, output, mode, cval, origin, axes, **others)


def minimum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Take a moving minimum along one dim. One halo exchange if that is sharded."""
    return _along_one_dim("minimum_filter", input, size, axis, output, mode, cval, origin)


def maximum_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Take a moving maximum along one dim. One halo exchange if that is sharded."""
    return _along_one_dim("maximum_filter", input, size, axis, output, mode, cval, origin)


def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the median under a footprint. One halo exchange."""
    others = {"size": size, "footprint": footprint}
    return _chosen("median_filter", input, output, mode, cval, origin, axes, **others)


def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the value of a given rank under a footprint. One halo exchange."""
    others = {"rank": rank, "size": size, "footprint": footprint}
    return _chosen("rank_filter", input, output, mode, cval, origin, axes, **others)


def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take a percentile of the values under a footprint. One halo exchange."""
    others = {"percentile": percentile, "size": size, "footprint": footprint}
    return _chosen("percentile_filter", input, output, mode, cval, origin, axes, **others)


def grey_erosion(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the least of the values under a footprint, less a structure. One halo exchange."""
    others = {"size": size, "footprint": footprint, "structure": structure}
    return _chosen("grey_erosion", input, output, mode, cval, origin, axes, **others)


def grey_dilation(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the greatest of the values under a mirrored footprint, plus a structure. One halo exchange."""
    others = {"size": size, "footprint": footprint, "structure": structure}
    return _chosen("grey_dilation", input, output, mode, cval, origin, axes, **others)
