"""Views that rearrange, add, drop, repeat, turn or mirror dims. None of them communicates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hpctensor.core.entries import view_entry
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import read_only, select, select_by
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import as_ints, as_shape
from hpctensor.layout.split import Shape
from hpctensor.sharding.rule import broadcast_shape

__all__ = [
    "broadcast_arrays", "broadcast_to", "expand_dims", "flip", "fliplr", "flipud",
    "matrix_transpose", "moveaxis", "ndim", "permute_dims", "rollaxis", "rot90", "shape", "size",
    "squeeze", "swapaxes", "transpose",
]  # fmt: skip


Axes = int | Sequence[int] | None


def transpose(a: Any, axes: Axes = None) -> DTensor:
    """Return a view with the dims in another order, by default reversed."""
    if type(a) is Scalar and (axes is None or not as_ints(axes)):
        return a.copy()
    return select_by(as_tensor(a), ("T", None if axes is None else as_ints(axes)), _transposed)


def _transposed(shape: Shape, key: tuple[str, tuple[int, ...] | None]) -> Selection:
    order, ndim = key[1], len(shape)
    if order is None:
        order = tuple(range(ndim))[::-1]
    if len(order) != ndim:
        raise ValueError(f"transpose: axes {order} don't match a tensor with {ndim} dims")
    return Selection.transposed(shape, normalize_axis_tuple(order, ndim))


# The attribute is the view's own path, since forwarding would double its time.
DTensor.T = property(  # type: ignore[method-assign, assignment]
    view_entry(transpose, ("T", None)), doc=DTensor.T.__doc__
)
permute_dims = transpose


def swapaxes(a: Any, axis1: int, axis2: int) -> DTensor:
    """Return a view with two dims exchanged."""
    x = as_tensor(a)
    order = list(range(ndim := x._spec.ndim))
    i, j = normalize_axis_index(axis1, ndim), normalize_axis_index(axis2, ndim)
    order[i], order[j] = j, i
    return select_by(x, ("T", tuple(order)), _transposed)


def matrix_transpose(x: Any, /) -> DTensor:
    """Return a view with the last two dims exchanged."""
    if as_tensor(x).ndim < 2:
        raise ValueError("matrix_transpose: the tensor must have at least 2 dims")
    return swapaxes(x, -1, -2)


def moveaxis(a: Any, source: Any, destination: Any) -> DTensor:
    """Return a view with some dims moved to new positions."""
    x = as_tensor(a)
    old, new = (
        normalize_axis_tuple(source, x.ndim, "source"),
        normalize_axis_tuple(destination, x.ndim, "destination"),
    )
    if len(old) != len(new):
        raise ValueError("moveaxis: source and destination must have the same number of elements")
    moved, rest = dict(zip(new, old, strict=True)), (dim for dim in range(x.ndim) if dim not in old)
    return transpose(x, [moved[dim] if dim in moved else next(rest) for dim in range(x.ndim)])


def expand_dims(a: Any, axis: Any = 0) -> Any:
    """Return a view with new dims of extent 1."""
    x = as_tensor(a)
    count = x.ndim + len(as_ints(axis))
    new = normalize_axis_tuple(axis, count)
    return x[(*(None if dim in new else slice(None) for dim in range(count)), ...)]


def squeeze(a: Any, axis: Any = None) -> Any:
    """Return a view without dims of extent 1."""
    x = as_tensor(a)
    ones = [dim for dim, extent in enumerate(x.shape) if extent == 1]
    dims = (
        ones
        if axis is None or (not x.ndim and axis in (0, -1))
        else normalize_axis_tuple(axis, x.ndim)
    )
    if not set(dims) <= set(ones):
        raise ValueError(
            f"squeeze: cannot select axis {axis} of shape {x.shape}, whose size is not one"
        )
    if type(x) is Scalar:  # As in NumPy, it stays a scalar, of which nothing is a view.
        return x.copy()
    return x[(*(0 if dim in dims else slice(None) for dim in range(x.ndim)), ...)]


def flip(m: Any, axis: Any = None) -> Any:
    """Return a view with the elements reversed along some dims, by default all."""
    x = as_tensor(m)
    dims = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if dim in dims else 1) for dim in range(x.ndim))]


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> DTensor:
    """Return a read-only view that repeats a tensor to fill a shape."""
    x = as_tensor(array)
    return read_only(select(x, Selection.broadcast(x.shape, as_shape(shape))))


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[DTensor, ...]:
    """Return views of tensors that all have their common shape."""
    tensors = as_tensors(*args)
    common = broadcast_shape([x.shape for x in tensors])
    return tuple(x if x.shape == common else broadcast_to(x, common) for x in tensors)


def shape(a: Any) -> tuple[int, ...]:
    """Return the global shape."""
    return a.shape if isinstance(a, DTensor) else np.shape(a)


def ndim(a: Any) -> int:
    """Return the number of dims."""
    return len(shape(a))


def size(a: Any, axis: Any = None) -> int:
    """Return the global number of elements, in all or along some dims."""
    return int(np.size(np.broadcast_to(False, shape(a)), axis))


def fliplr(m: Any) -> Any:
    """Return a view with the second dim reversed. Nothing communicates."""
    if ndim(m) < 2:
        raise ValueError("fliplr: the input must be >= 2-d")
    return flip(m, 1)


def flipud(m: Any) -> Any:
    """Return a view with the first dim reversed. Nothing communicates."""
    if ndim(m) < 1:
        raise ValueError("flipud: the input must be >= 1-d")
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    """Return a view turned ``k`` times from the first of two dims to the second. Nothing communicates."""
    x, axes = as_tensor(m), tuple(axes)
    if (
        len(axes) != 2
        or not all(-x.ndim <= a < x.ndim for a in axes)
        or not (axes[0] - axes[1]) % x.ndim
    ):
        raise ValueError(f"rot90: axes {axes} must be two different dims out of {x.ndim}")
    turned = flip(x, [(), axes[1], axes, axes[0]][k % 4])
    return swapaxes(turned, *axes) if k % 2 else turned


def rollaxis(a: Any, axis: int, start: int = 0) -> DTensor:
    """Return a view with a dim moved to just before another. Nothing communicates."""
    x = as_tensor(a)
    dim = normalize_axis_index(axis, x.ndim)
    before = start if start == x.ndim else normalize_axis_index(start, x.ndim, "start")
    return moveaxis(x, dim, before - (dim < before))
