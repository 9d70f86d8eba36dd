"""Creation functions. Each rank makes only its own block, and nothing communicates.

All take ``mesh=`` (or ``device=``) and ``placements=``, and by default shard the leading dims.
Where NumPy has ``like=``, a tensor given there names the mesh.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.mesh import default_mesh
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, lay_out
from hpctensor.core.distribute import layout_for, reshard, shard_tensor
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import SCALARS, as_tensor, first_tensor, mesh_of
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import as_array
from hpctensor.layout.placements import Replicate
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Box
from hpctensor.ops.elementwise.casts import memory_order
from hpctensor_kernels import Array, on_gpu
from hpctensor_kernels.dtypes import accumulator, parse_dtype

__all__ = [
    "arange", "array", "asarray", "empty", "empty_like", "full", "full_like",
    "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


@operator("empty")
def EMPTY(*, spec: DTensorSpec) -> Plan:
    """Allocate a tensor."""

    def allocate() -> Array:
        block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
        if DEBUG:  # Replicas are compared, so they must be equal even where they are not set.
            block.fill(0)
        return block

    return Plan(allocate, spec, scalar=False, trusted=True, allocates=True)


@operator("create")
def GENERATE(function: type, *, spec: DTensorSpec) -> Plan:
    """Make each block with a function of its box."""
    return Plan(lambda make: make(spec.box), spec, scalar=False)


def new_spec(shape: Any, dtype: Any, mesh: Any, placements: Any, device: Any = None) -> DTensorSpec:
    """Return the spec that a creation function's arguments ask for."""
    if mesh is placements is device is None:
        return DTensorSpec(default_mesh(), None, shape, float if dtype is None else dtype)
    return layout_for(
        mesh_or_device(mesh, device), placements, as_shape(shape), float if dtype is None else dtype
    )


def generate(spec: DTensorSpec, make: Callable[[Box], Array]) -> DTensor:
    """Return the tensor whose block on each rank is ``make(box)``."""
    return _placed(apply(GENERATE, make, spec=spec.replace(partial=())), spec)


def mesh_or_device(mesh: Any, device: Any, *values: Any) -> Any:
    if isinstance(device, str):
        return (mesh or mesh_of(*values)).on(device)
    if mesh is not None and device not in (None, mesh):
        raise ValueError("mesh= and device= mean the same, so they must not differ")
    return device if mesh is None else mesh


def mesh_like(like: Any, mesh: Any) -> Any:
    """Return the mesh that the arguments ``like=`` and ``mesh=`` name, if any."""
    if not isinstance(like, DTensor):
        if like is not None and not hasattr(like, "__array_function__"):
            raise TypeError(f"like must be a tensor or an array, not a {type(like).__name__}")
        return mesh
    if mesh not in (None, like.mesh):
        raise ValueError(f"like is on {like.mesh}, so the mesh can't be {mesh}")
    return like.mesh


def _placed(tensor: DTensor, spec: DTensorSpec) -> DTensor:
    return reshard(tensor, spec, None) if spec.partial else tensor


def _filled(spec: DTensorSpec, order: Any, value: Any) -> DTensor:
    if order == "C":
        order = ()
    elif isinstance(order, str):
        if order.upper() not in ("C", "F"):
            raise ValueError(f"only 'C' or 'F' order is permitted, not {order!r}")
        order = range(spec.ndim)[:: -1 if order.upper() == "F" else 1]
    tensor: DTensor = apply(EMPTY, spec=spec.replace(partial=()))
    if order and list(order) != sorted(order):
        lay_out(tensor, order)
    if value is not None:
        assign(tensor, value)
    return _placed(tensor, spec)


def _dtype_of(value: Any) -> Any:
    return (
        value.dtype
        if isinstance(value, DTensor)
        else (value if on_gpu(value) else np.asarray(value)).dtype
    )


def empty(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor whose values are not set."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    return _filled(new_spec(shape, dtype, mesh, placements, device), order, None)


def zeros(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor of zeros."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    return _filled(new_spec(shape, dtype, mesh, placements, device), order, 0)


def ones(
    shape: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor of ones."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    return _filled(new_spec(shape, dtype, mesh, placements, device), order, 1)


def full(
    shape: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "C",
    *,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor filled with a value, which may be an array that broadcasts."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    if (
        isinstance(fill_value, DTensor)
        and mesh is device is None
        and not hasattr(placements, "mesh")
    ):
        mesh = fill_value.mesh
    spec = new_spec(
        shape, _dtype_of(fill_value) if dtype is None else dtype, mesh, placements, device
    )
    return _filled(spec, order, _given(fill_value))


def _given(value: Any) -> Any:
    if value is None:
        raise TypeError("fill_value must be a number or an array, not None")
    return value


def _like(
    a: Any, value: Any, dtype: Any, order: str, shape: Any, mesh: Any, placements: Any
) -> DTensor:
    """Return a tensor with the exact layout of another, or as near as the arguments allow."""
    model = as_tensor(a, mesh)
    if model is a and dtype is shape is mesh is placements is None:
        kept = "C" if order == "K" and a._view is None else memory_order(a, order)
        return _filled(a._spec.replace(partial=()), kept, value)
    dtype, shape = (
        model.dtype if dtype is None else dtype,
        model.shape if shape is None else as_shape(shape),
    )
    inherits = placements is None and not isinstance(a, np.ndarray) and len(shape) == model.ndim
    if inherits and (mesh in (None, model.mesh) or model.mesh.is_twin(mesh)):
        settled = DTensorSpec.of(mesh or model.mesh, model.spec.splits, model.dtype)
        placements = settled if shape == model.shape else settled.placements
    spec = layout_for(mesh, placements, shape, dtype, model.mesh)
    return _filled(spec, memory_order(model, order) if len(shape) == model.ndim else "C", value)


def empty_like(
    prototype: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor with the layout of another, whose values are not set."""
    return _like(
        prototype, None, dtype, order, shape, mesh_or_device(mesh, device, prototype), placements
    )


def zeros_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return zeros with the layout of another tensor."""
    return _like(a, 0, dtype, order, shape, mesh_or_device(mesh, device, a), placements)


def ones_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return ones with the layout of another tensor."""
    return _like(a, 1, dtype, order, shape, mesh_or_device(mesh, device, a), placements)


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a tensor filled with a value, with the layout of another."""
    return _like(
        a, _given(fill_value), dtype, order, shape, mesh_or_device(mesh, device, a), placements
    )


def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    device: Any = None,
    copy: bool | None = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Convert to a tensor. Arrays, which every rank passes whole, are sharded; lists are replicated.

    A tensor is returned as it is, unless the arguments ask for another dtype, layout or a copy.
    """
    mesh = mesh if like is None else mesh_like(like, mesh)
    mesh, made = mesh_or_device(mesh, device, a), None
    dtype = None if dtype is None else parse_dtype(dtype)
    if isinstance(a, DTensor):
        made = as_array(a) if isinstance(a, Scalar) else a
        if placements is None and mesh is not None:
            made = made.to_device(mesh)
        elif placements is not None:
            spec = layout_for(mesh, placements, a.shape, a.dtype, a.mesh)
            made = made if spec is a.spec else reshard(made, spec, None)
        made = made.astype(
            a.dtype if dtype is None else dtype, order or "K", copy=bool(copy) and made is a
        )
    else:
        if placements is None and isinstance(a, (list, tuple, range, *SCALARS)):
            mesh = mesh or mesh_of(a)
            placements = [Replicate()] * getattr(mesh, "ndim", 0)
        if first_tensor(a) is None:
            if isinstance(a, np.ma.MaskedArray):
                raise TypeError("masked arrays are not supported: pass its .filled(value)")
            made = shard_tensor(a if on_gpu(a) else np.asarray(a, dtype), mesh, placements)
        else:
            made = _assembled(a, dtype, mesh, placements)
        made = made.astype(made.dtype if dtype is None else dtype, order or "K", copy=False)
    if copy is False and made is not a and not isinstance(a, Scalar):
        raise ValueError(
            "asarray: unable to avoid a copy; from_local wraps a rank's block without one"
        )
    return made


def _assembled(items: Any, dtype: Any, mesh: Any, placements: Any) -> DTensor:
    """Build a tensor from nested lists that hold tensors, which stay sharded."""
    if not isinstance(items, list | tuple):
        return full((), items, dtype, mesh=mesh)
    parts = [as_tensor(item, mesh_of(items) if mesh is None else mesh) for item in items]
    if len({part.shape for part in parts}) > 1:
        raise ValueError(
            f"asarray: the items have an inhomogeneous shape: {[part.shape for part in parts]}"
        )
    model = next((part for part in parts if part.spec.tiling.axes), parts[0])
    dtype = np.result_type(*(part.dtype for part in parts)) if dtype is None else dtype
    spec = DTensorSpec.replicated(model.mesh, (len(parts),), dtype)
    result = _filled(spec.replace(splits=(*spec.splits, *model.spec.splits)), "C", None)
    for position, part in enumerate(parts):
        result[position] = part
    explicit = any(
        placement != Replicate() for placement in getattr(placements, "placements", placements)
    )
    return reshard(result, placements, mesh) if explicit else result


def array(
    object: Any,
    dtype: Any = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    subok: bool = False,
    ndmin: int = 0,
    ndmax: int | None = None,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Like :func:`asarray`, but a tensor is copied by default."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    tensor = asarray(
        object, dtype, order, device=device, copy=copy, mesh=mesh, placements=placements
    )
    if ndmax is not None and isinstance(object, list | tuple) and tensor.ndim > ndmax:
        raise ValueError(f"array: the lists have {tensor.ndim} dims, but ndmax is {ndmax}")
    return tensor[(None,) * (ndmin - tensor.ndim)] if ndmin > tensor.ndim else tensor


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: Any = None,
    *,
    device: Any = None,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return evenly spaced values in ``[start, stop)``, bit for bit as NumPy does."""
    mesh = mesh if like is None else mesh_like(like, mesh)
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    if stop is None:
        raise TypeError("arange requires stop to be specified")
    given = (start, stop, 1 if step is None else step)
    start, stop, step = (
        np.asarray(x.numpy() if isinstance(x, DTensor) else x)[()]
        if not isinstance(x, int | float)
        else x
        for x in given
    )
    if step == 0:
        raise ZeroDivisionError("arange: step must not be zero")
    dtype = (
        np.result_type(np.intp, *map(np.asarray, (start, stop, step)))
        if dtype is None
        else parse_dtype(dtype)
    )
    if dtype.kind == "c" and any(map(np.iscomplexobj, (start, stop, step))):
        raise TypeError("arange: the bounds and the step must be real")
    begin, end, stride = (x.item() if isinstance(x, np.integer) else x for x in (start, stop, step))
    if not math.isfinite(steps := (end - begin) / stride):
        raise ValueError(f"arange: cannot compute the length from {start} to {stop} by {step}")
    length = max(math.ceil(steps), int(steps == 0 and (end - begin) * stride > 0), 0)
    if dtype.kind == "b" and length > 2:
        raise TypeError(
            "arange is only supported for booleans when the result has at most length 2"
        )
    head = np.zeros(2, dtype)
    for position, value in enumerate((begin, begin + stride)[:length]):
        head[position] = value
    work = np.dtype("b" if dtype.kind == "b" else accumulator(dtype))
    first, delta = head.astype(work)[0], np.diff(head.astype(work))[0]
    spec = new_spec(length, dtype, mesh, placements, device)
    xp = spec.mesh.backend.xp

    def make(box: Box) -> Array:
        ((low, high),) = box
        values = xp.arange(low, high).astype(work, copy=False)
        values *= delta
        values += first
        values[: max(2 - low, 0)] = xp.asarray(head[low : min(high, 2)])
        return values.astype(dtype, copy=False)

    made = generate(spec, make)
    return without_gradient("arange has no gradient, although linspace has", made, given)
