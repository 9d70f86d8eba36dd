"""NumPy's functions that take, put, repeat, delete and insert elements by position or by mask."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.assign import assign
from hpctensor.core.operands import as_operands, as_tensor, mesh_of
from hpctensor.core.state import explaining
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import arange, asarray, empty_like, ones
from hpctensor.ops.elementwise.operators import WHERE
from hpctensor.ops.elementwise.ufunc import deliver, output
from hpctensor.ops.index.array_indexing import Places, along, as_array, as_values, padded
from hpctensor.ops.index.nonzero import coordinates, flatnonzero, flattened, positions
from hpctensor.ops.shape.axes import broadcast_to, expand_dims, moveaxis
from hpctensor.ops.shape.reshaping import reshape
from hpctensor_kernels.portable import portable

__all__ = [
    "choose", "compress", "delete", "extract", "insert", "place", "put", "put_along_axis",
    "putmask", "repeat", "select", "take", "take_along_axis",
]  # fmt: skip


def as_integers(given: Any, x: DTensor, name: str) -> Any:
    """Read positions or counts as ``intp``. Lists convert as ``int`` does; arrays must hold integers."""
    array = as_array(given, x)
    if isinstance(given, np.ndarray | DTensor) and array.dtype.kind not in "biu":
        raise TypeError(f"{name}: cannot cast from {array.dtype} to integers")
    return array if array.dtype == np.intp else array.astype(np.intp)


def bounded(index: Any, extent: int, mode: str, name: str) -> Any:
    """Apply a ``mode=`` argument. With "raise", checking is left to the caller."""
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"{name}: mode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if mode == "raise" or not extent:
        return index
    return index % extent if mode == "wrap" else index.clip(0, extent - 1)


def _flat(x: DTensor, index: Any) -> Places:
    """Name elements by their row-major positions, which needs no flat copy of ``x``."""
    x = padded(x, not x.ndim) if x.size else flattened(x)
    return along(x, coordinates(index, x.shape))


def _cycled(values: DTensor, count: int) -> Any:
    """Return ``count`` values, or a single one to broadcast, by starting over when they run out."""
    line = flattened(values)
    if line.size == 1 or line.size >= count:
        return line[: max(count, 1)]
    return take(line, arange(count, mesh=line.mesh), mode="wrap")


def take(a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise") -> DTensor:
    """Take elements along an axis. If that is sharded, ranks ask the owners for the rows they need."""
    x = as_tensor(a, mesh_of(a, indices))
    x, index = padded(x, not x.ndim), as_integers(indices, x, "take")
    if axis is None:
        places = _flat(x, bounded(index, x.size, mode, "take"))
    else:
        axis = normalize_axis_index(operator.index(axis), x.ndim)
        places = along(x, [bounded(index, x.shape[axis], mode, "take")], axis)
    # NumPy asks that `out` can be cast to the operand, and not the other way round.
    narrower = out is not None and np.can_cast(output(out, "take").dtype, x.dtype)
    return deliver(places.get(), out, "take", "unsafe" if narrower else "same_kind")


def put(a: Any, ind: Any, v: Any, mode: str = "raise") -> None:
    """Write values at row-major positions. Each position and its value go to the element's owner."""
    x = output(a, "put")
    index, values = flattened(as_tensor(as_integers(ind, x, "put"), x.mesh)), as_values(v, x)
    places = _flat(x, bounded(index, x.size, mode, "put"))
    if values.size:
        places.set(_cycled(values, index.size))


def _along_axis(x: DTensor, indices: Any, axis: Any, name: str) -> Places:
    index = as_tensor(indices, x.mesh)
    if index.dtype.kind not in "iu":
        raise IndexError(f"{name}: `indices` must be an integer array")
    if index.ndim != (1 if axis is None else x.ndim):
        raise ValueError(f"{name}: `indices` and `arr` must have the same number of dimensions")
    if axis is None:
        return _flat(x, index.astype(np.intp, copy=False))
    axis = normalize_axis_index(axis, x.ndim)
    pairs = list(enumerate(zip(x.shape, index.shape, strict=True)))
    if any(dim != axis and n != m and 1 not in (n, m) for dim, (n, m) in pairs):
        raise IndexError(f"{name}: shape mismatch between {x.shape} and indices {index.shape}")
    # A dim of `x` that is broadcast is indexed too, by zero.
    kept = tuple(None if dim == axis or n == 1 != m else dim for dim, (n, m) in pairs)
    zero = as_tensor(np.zeros([1] * x.ndim, np.intp), x.mesh)
    return Places(x, [index if d == axis else zero for d, r in enumerate(kept) if r is None], kept)


def take_along_axis(arr: Any, indices: Any, axis: Any = -1) -> DTensor:
    """Take from each line along an axis by its own indices. Communicates as :func:`take` does."""
    x = as_tensor(arr, mesh_of(arr, indices))
    return _along_axis(x, indices, axis, "take_along_axis").get()


def put_along_axis(arr: Any, indices: Any, values: Any, axis: Any) -> None:
    """Write to each line along an axis by its own indices. Communicates as :func:`put` does."""
    _along_axis(output(arr, "put_along_axis"), indices, axis, "put_along_axis").set(values)


def _mask_for(x: DTensor, mask: Any, name: str) -> DTensor:
    chosen = as_tensor(mask, x.mesh)
    if chosen.size != x.size:
        raise ValueError(f"{name}: mask and data must be the same size")
    return chosen


def _safely(values: Any, x: DTensor, name: str) -> DTensor:
    if isinstance(values, np.ndarray | DTensor) and not np.can_cast(values.dtype, x.dtype):
        raise TypeError(f"{name}: cannot cast from {values.dtype} to {x.dtype} by the rule 'safe'")
    return as_values(values, x)


def _shaped(x: DTensor, like: DTensor) -> DTensor:
    return x if x.shape == like.shape else reshape(x, like.shape, copy=True)


def putmask(a: Any, /, mask: Any, values: Any) -> None:
    """Where a mask holds, write the values at the same positions. Communicates only to align them."""
    x = output(a, "putmask")
    chosen, given = _mask_for(x, mask, "putmask"), _safely(values, x, "putmask")
    if given.size == 1:
        given = given[(*[0] * given.ndim, ...)]
    elif given.size and x.size:
        given = _shaped(given if given.size == x.size else _cycled(given, x.size), x)
    else:
        return
    assign(x, WHERE(_shaped(chosen, x), given, x))


def place(arr: Any, mask: Any, vals: Any) -> None:
    """Where a mask holds, write the values one after another. Communicates as :func:`put` does."""
    x = output(arr, "place")
    chosen, values = _mask_for(x, mask, "place"), _safely(vals, x, "place")
    if values.size == 1:
        return putmask(x, chosen, values)
    index = flatnonzero(chosen)
    if index.size and not values.size:
        raise ValueError("place: cannot insert from an empty array")
    return put(x, index, values)


def compress(condition: Any, a: Any, axis: Any = None, out: Any = None) -> DTensor:
    """Keep the slices along an axis for which a condition holds. Communicates as :func:`take` does."""
    x = as_tensor(a, mesh_of(a, condition))
    mask = as_array(condition, x)
    if mask.ndim != 1:
        raise ValueError("compress: condition must be a 1-d array")
    find: Any = flatnonzero if isinstance(mask, DTensor) else np.flatnonzero
    return take(x, find(mask), axis, out)


def extract(condition: Any, arr: Any) -> DTensor:
    """Return the elements for which a condition holds. Communicates as :func:`take` does."""
    mesh = mesh_of(arr, condition)
    return take(as_tensor(arr, mesh), flatnonzero(as_tensor(condition, mesh)))


def _promoted(name: str, index: DTensor, choices: list[Any]) -> list[DTensor]:
    if not choices:
        raise ValueError(f"{name}: there must be at least one choice")
    _, *operands = as_operands(index, *choices)
    dtype = np.result_type(*(getattr(x, "dtype", x) for x in operands))
    return [as_tensor(x, index.mesh).astype(dtype, copy=False) for x in operands]


def choose(a: Any, choices: Any, out: Any = None, mode: str = "raise") -> DTensor:
    """Take each element from the choice that ``a`` names. Aligns them; "raise" adds an all-reduce."""
    index = as_tensor(a, mesh_of(a, choices))
    options = _promoted("choose", index, list(choices))
    index = bounded(as_integers(index, index, "choose"), len(options), mode, "choose")
    if mode == "raise" and ((index < 0) | (index >= len(options))).any():
        raise ValueError("choose: invalid entry in choice array")
    result = options[0]
    for number, option in enumerate(options):
        result = WHERE(index == number, option, result)
    return deliver(result, out, "choose", "unsafe")


def select(condlist: Any, choicelist: Any, default: Any = 0) -> DTensor:
    """Take each element from the first choice whose condition holds. Communicates only to align them."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ValueError("select: it takes as many choices as conditions, and at least one")
    mesh = mesh_of(condlist, choicelist, default)
    masks = [as_tensor(condition, mesh) for condition in condlist]
    if any(mask.dtype != np.bool_ for mask in masks):
        raise TypeError("select: the conditions must be boolean")
    *options, result = _promoted("select", masks[0], [*choicelist, default])
    for mask, option in zip(masks[::-1], options[::-1], strict=True):
        result = WHERE(mask, option, result)
    return result


class Flat:
    """``t.flat``: a tensor's elements in row-major order, to index, assign and iterate over."""

    def __init__(self, base: DTensor) -> None:
        self.base, self.index = base, 0

    def _places(self, index: Any) -> Places:
        x = self.base
        index = index[0] if isinstance(index, tuple) and len(index) == 1 else index
        if index is Ellipsis or isinstance(index, slice):
            bounds = (slice(None) if index is Ellipsis else index).indices(x.size)
            return _flat(x, arange(*bounds, mesh=x.mesh))
        array = None if isinstance(index, tuple) else as_array(index, x)
        if array is not None and array.dtype.kind in "iu":
            return _flat(x, as_integers(array, x, "flat"))
        if array is not None and array.dtype.kind == "b" and array.shape == (x.size,):
            return _flat(x, flatnonzero(as_tensor(array, x.mesh)))
        raise IndexError("flat takes one index: a slice, integers, or a mask as long as itself")

    def __getitem__(self, index: Any) -> DTensor:
        return self._places(index).get()

    def __setitem__(self, index: Any, value: Any) -> None:
        places, values = self._places(index), as_values(value, self.base)
        if not places.shape and values.ndim:
            raise ValueError("flat: setting a single element with a sequence")
        if values.size:
            values = _cycled(values, int(np.prod(places.shape)))
            places.set(values if values.size == 1 else reshape(values, places.shape, copy=True))

    def __len__(self) -> int:
        return self.base.size

    def __iter__(self) -> Iterator[DTensor]:
        return self

    def __next__(self) -> DTensor:
        if self.index >= len(self):
            raise StopIteration
        self.index += 1
        element: DTensor = self.base[np.unravel_index(self.index - 1, self.base.shape)]
        return element

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.asarray(self.base, dtype).flatten()

    def copy(self) -> DTensor:
        """Return the elements as a new 1-D tensor."""
        return reshape(self.base, self.base.size, copy=True)

    def _comparison(compare: Any) -> Any:
        return lambda self, other: compare(self.copy(), other)

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)


SPECIALS["flat"] = Flat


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
    if explaining() and not isinstance(counts, DTensor):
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
