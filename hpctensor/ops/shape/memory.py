"""How tensors lie in memory: shared elements, views as another dtype, and DLPack."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.operands import as_tensors, first_tensor, mesh_of, replicated
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import Alias, alias, viewable
from hpctensor.layout.spec import as_dtype
from hpctensor.ops.create.creation import asarray, empty, mesh_like
from hpctensor.ops.elementwise.operators import isfinite
from hpctensor_kernels import cuda
from hpctensor_kernels.dtypes import parse_dtype

__all__ = [
    "asanyarray",
    "asarray_chkfinite",
    "ascontiguousarray",
    "asfortranarray",
    "from_dlpack",
    "frombuffer",
    "fromiter",
    "fromstring",
    "isfortran",
    "may_share_memory",
    "require",
    "shares_memory",
]


#: DLPack's codes for a GPU's own memory, and for managed memory.
_GPU_MEMORY = (2, 13)


def _share(test: Callable[..., bool], a: Any, b: Any, max_work: int | None) -> bool:
    options = {} if max_work is None else {"max_work": max_work}
    if not (isinstance(a, DTensor) or isinstance(b, DTensor)):
        return test(a, b, **options)
    x, y = as_tensors(a, b)
    first, second = x._shared().family, y._shared().family
    if first is second:
        return test(x._geometry.phantom(), y._geometry.phantom(), **options)
    if not (first.foreign or second.foreign):
        return False
    for tensor in (x, y):
        tensor._require_values(test.__name__)
    # Only the blocks know whether the host code's arrays alias each other.
    group = AxisGroup(x.mesh)
    with group.agreement():
        here = test(x._local, y._local, **options)
    return bool(group.all_reduce(here, np.logical_or))


def shares_memory(a: Any, b: Any, /, max_work: int | None = None) -> bool:
    """Tell whether two tensors share an element. Collective only if one is the host code's memory."""
    return _share(np.shares_memory, a, b, max_work)


def may_share_memory(a: Any, b: Any, /, max_work: int | None = None) -> bool:
    """Tell whether two tensors' bounds overlap. Collective only if one is the host code's memory."""
    return _share(np.may_share_memory, a, b, max_work)


def asanyarray(a: Any, dtype: Any = None, order: str | None = None, **options: Any) -> DTensor:
    """Do what :func:`asarray` does, which communicates only if asked for another layout."""
    return asarray(a, dtype, order, **options)


def asarray_chkfinite(a: Any, dtype: Any = None, order: str | None = None) -> DTensor:
    """Do what :func:`asarray` does, and refuse NaN and infinities. It takes one all-reduce."""
    x = asarray(a, dtype, order)
    if not isfinite(x).all():
        raise ValueError("asarray_chkfinite: the array must not contain infs or NaNs")
    return x


def fromiter(iter: Any, dtype: Any, count: int = -1, **options: Any) -> DTensor:
    """Make a tensor of an iterable, which every rank reads whole. Only that may communicate."""
    items = list(iter if count < 0 else islice(iter, count))
    if len(items) < count:
        raise ValueError(f"fromiter: the iterable has only {len(items)} of {count} items")
    # NumPy would read tensors as plain numbers, without their history.
    plain = first_tensor(items) is None
    return asarray(np.fromiter(items, parse_dtype(dtype)) if plain else items, dtype, **options)


def frombuffer(
    buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, like: Any = None
) -> DTensor:
    """View bytes that every rank has as a replicated vector. Nothing communicates."""
    array = np.frombuffer(_host_memory(buffer), parse_dtype(dtype), count, offset)
    return replicated(array, mesh_like(like, None) or mesh_of())


def _host_memory(buffer: Any) -> Any:
    if isinstance(buffer, DTensor):
        raise TypeError("a tensor is not one buffer of bytes: use its .view(dtype) and .reshape")
    return buffer


def _ndarray(
    shape: Any,
    dtype: Any = float,
    buffer: Any = None,
    offset: int = 0,
    strides: Any = None,
    order: Any = None,
    **layout: Any,
) -> DTensor:
    """Do ``ndarray(...)``: ``empty``, or with a buffer a replicated view of that."""
    if buffer is None:
        if strides is not None:
            raise ValueError("ndarray: strides need a buffer; for new memory, use order=")
        return empty(shape, dtype, order or "C", **layout)
    array = np.ndarray(shape, dtype, _host_memory(buffer), offset, strides, order)
    return asarray(replicated(array, layout.get("mesh") or mesh_of()), **layout)


def fromstring(
    string: Any, dtype: Any = float, count: int = -1, *, sep: str, **options: Any
) -> DTensor:
    """Make a vector of the numbers in a text, which every rank reads whole. Nothing communicates."""
    return asarray(np.fromstring(string, dtype, count, sep=sep), **options)


def ascontiguousarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    """Return a C-ordered tensor with at least one dim, copying if need be. Nothing communicates."""
    x = asarray(a, dtype, "C", like=like)
    return x if x.ndim else x[None]


def asfortranarray(a: Any, dtype: Any = None, *, like: Any = None) -> Any:
    """Return an F-ordered tensor with at least one dim, copying if need be. Nothing communicates."""
    x = asarray(a, dtype, "F", like=like)
    return x if x.ndim else x[None]


def isfortran(a: Any) -> bool:
    """Tell whether a tensor is F-ordered and not also C-ordered. Nothing communicates."""
    return bool(a.flags.f_contiguous and not a.flags.c_contiguous)


#: The flag that each spelling of a requirement asks for. Every tensor is aligned, and no subclass.
_REQUIRED = {
    **dict.fromkeys(("C", "C_CONTIGUOUS", "CONTIGUOUS"), "C"),
    **dict.fromkeys(("F", "F_CONTIGUOUS", "FORTRAN"), "F"),
    **dict.fromkeys(("W", "WRITEABLE"), "W"),
    **dict.fromkeys(("O", "OWNDATA"), "O"),
    **dict.fromkeys(("A", "ALIGNED", "E", "ENSUREARRAY"), ""),
}


def require(a: Any, dtype: Any = None, requirements: Any = None, *, like: Any = None) -> DTensor:
    """Return a tensor with some flags, copying if need be. Nothing communicates."""
    flags = {_REQUIRED[name.upper()] for name in requirements or ()} - {""}
    if flags >= {"C", "F"}:
        raise ValueError("require: a tensor can't be asked to have both C and F order")
    order = "F" if "F" in flags else "C" if "C" in flags else "A"
    x = asarray(a, dtype, order if order in flags else None, like=like)
    return x if all(x.flags[flag] for flag in flags) else x.copy(order)


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> DTensor:
    """View an array that every rank has as a replicated tensor. Nothing communicates.

    A tensor keeps its layout, and moves only if ``device`` is another mesh.
    """
    if isinstance(x, DTensor):
        return asarray(x, device=device, copy=copy)
    mesh = mesh_of() if device is None or isinstance(device, str) else device
    xp = cuda.xp if x.__dlpack_device__()[0] in _GPU_MEMORY else np
    return asarray(replicated(xp.from_dlpack(x), mesh), device=device, copy=copy)


def _view(x: DTensor, asked: Any) -> Any:
    asked = x.dtype if asked is None or asked is DTensor else parse_dtype(asked)
    dtype = as_dtype(asked)
    if dtype.itemsize != x.itemsize or not asked.isnative:
        raise ValueError(
            f"view: a tensor of {x.dtype} can be viewed only as a native dtype of {x.itemsize} "
            f"bytes, not as {asked}: use astype, or .real and .imag"
        )
    source = viewable(x)
    how = Alias(
        source.spec.replace(dtype=dtype),
        source._geometry,
        lambda block: block.view(dtype),
        "reshape" if dtype == x.dtype else None,
    )
    return alias(source, how)[()] if isinstance(x, Scalar) else alias(source, how)


SPECIALS.update(view=_view, ndarray=_ndarray)
