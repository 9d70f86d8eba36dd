"""NumPy's functions that take and put elements by position or by mask."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.assign import assign
from hpctensor.core.operands import as_operands, as_tensor, mesh_of
from hpctensor.core.state import Symbol
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.advanced import Places, along, as_array, as_values, padded
from hpctensor.ops.creation import arange
from hpctensor.ops.elementwise import WHERE
from hpctensor.ops.nonzero import coordinates, flatnonzero, flattened
from hpctensor.ops.reshaping import reshape
from hpctensor.ops.ufunc import deliver, output

__all__ = [
    "choose", "compress", "extract", "place", "put", "put_along_axis", "putmask", "select", "take",
    "take_along_axis",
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
    dtype = np.result_type(
        *(x.kind(0) if isinstance(x, Symbol) else getattr(x, "dtype", x) for x in operands)
    )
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
