"""Indexing by integer arrays and masks: a view for the basic items, then a gather or a scatter."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.assign import as_element, assign, castable
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.operands import SCALARS, as_tensor, first_tensor, replicated
from hpctensor.core.state import recorder
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.lookup import Kept, Lookup
from hpctensor.layout.selection import Selection
from hpctensor.layout.split import Shape
from hpctensor.ops.elementwise.operators import WHERE
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor.ops.index.gather import GATHER, SCATTER
from hpctensor.ops.index.masked import Masked, covers
from hpctensor.ops.index.nonzero import nonzero
from hpctensor.ops.index.row_masks import MaskedRows, rows_of
from hpctensor.ops.index.tables import looked_up
from hpctensor.ops.shape.axes import moveaxis
from hpctensor.sharding.rule import broadcast_shape

_ALL = slice(None)


class Places(NamedTuple):
    """Elements of a tensor, as the operands of ``GATHER`` and ``SCATTER``."""

    table: DTensor
    indices: Sequence[DTensor]
    kept: Kept

    @property
    def shape(self) -> Shape:
        """The shape of what is selected."""
        common = broadcast_shape([index.shape for index in self.indices])
        if self.kept.count(None) == len(self.kept):
            return common
        return Lookup.of(self.table.shape, self.kept, common).shape

    def get(self) -> DTensor:
        """Return a copy of the elements."""
        single = self.kept and self.kept.count(None) == len(self.kept)
        if single and (found := looked_up(self.table, self.indices)) is not None:
            return found
        result: DTensor = apply(GATHER, self.table, *self.indices, kept=self.kept)
        return result

    def set(self, value: Any) -> None:
        """Assign to the elements."""
        values = _fitted(as_values(value, self.table), self.shape)
        mutate(SCATTER, self.table, values, *self.indices, kept=self.kept)


class _Index(NamedTuple):
    """An advanced index, after its basic items have been applied."""

    view: DTensor
    #: The integer arrays and masks, by the first dim of the view that each one indexes.
    arrays: dict[int, Any]
    #: Where the result has the arrays' dims.
    at: int

    def rows(self) -> MaskedRows | None:
        """Return the selection, if it is by one mask whose rows need no routing. Collective."""
        return rows_of(self.view, self.arrays.get(0)) if len(self.arrays) == 1 else None

    def places(self) -> Places:
        """Turn masks into positions, and line the arrays up with the result."""
        mesh = self.view.mesh
        arrays: dict[int, Any] = {}
        for dim, array in self.arrays.items():
            find = nonzero if isinstance(array, DTensor) else np.nonzero
            arrays.update(enumerate(find(array) if array.dtype.kind == "b" else [array], dim))
        try:
            listed = len(broadcast_shape([array.shape for array in arrays.values()]))
        except ValueError:
            shapes = " ".join(str(array.shape) for array in arrays.values())
            raise IndexError(
                f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None
        after = self.view.ndim - len(arrays) - self.at
        rest = iter([*range(self.at), *range(self.at + listed, self.at + listed + after)])
        kept = tuple(None if dim in arrays else next(rest) for dim in range(self.view.ndim))
        indices = [
            padded(as_tensor(a, mesh), self.at + listed - a.ndim, after) for a in arrays.values()
        ]
        return Places(self.view, indices, kept)


def padded(x: DTensor, before: int, after: int = 0) -> DTensor:
    """Return a view with more dims of extent 1 at both ends."""
    return x[(*[None] * before, ..., *[None] * after)] if before or after else x


def as_array(item: Any, x: DTensor) -> Any:
    """Read an array beside ``x``. One without tensors stays NumPy's, so that reading it is free."""
    if first_tensor(item) is not None:
        return as_tensor(item, x.mesh)
    array = np.asarray(item)
    return array if array.size or isinstance(item, np.ndarray) else array.astype(np.intp)


def as_values(value: Any, x: DTensor) -> DTensor:
    """Convert what is assigned to elements of ``x`` to a tensor of its dtype."""
    if isinstance(value, SCALARS):
        value = as_element(value, x.dtype)
    if first_tensor(value) is None:
        return replicated(value, x.mesh, x.dtype)
    values = as_tensor(value, x.mesh)
    return values if values.dtype == x.dtype else castable(values, x.dtype).astype(x.dtype)


def _fitted(values: DTensor, shape: Shape) -> DTensor:
    """Give values as many dims as a shape that they must broadcast to."""
    extra = values.ndim - len(shape)
    if extra > 0 and set(values.shape[:extra]) == {1}:
        values = values[(*[0] * extra, ...)]
    if values.shape == shape:
        return values
    Selection.broadcast(values.shape, shape)
    return padded(values, len(shape) - values.ndim)


def _item(item: Any, x: DTensor) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if hasattr(item, "__index__") and not isinstance(item, bool | np.ndarray | DTensor):
        return item.__index__()
    array = as_array(item, x)
    if array.dtype.kind not in "biu":
        raise IndexError(
            f"arrays used as indices must be of integer or boolean type, not {array.dtype}"
        )
    if array.ndim or array.dtype.kind == "b":
        return array
    return array.__index__()


def _parse(x: DTensor, index: Any) -> _Index:
    items = [_item(item, x) for item in (index if isinstance(index, tuple) else (index,))]
    spans = [
        0 if i is None or i is Ellipsis else i.ndim if getattr(i, "dtype", None) == np.bool_ else 1
        for i in items
    ]
    if (spare := x.ndim - sum(spans)) < 0:
        raise IndexError(
            f"too many indices for array: array is {x.ndim}-dimensional, but {sum(spans)} were indexed"
        )
    basic: list[Any] = []
    arrays, advanced, dim = {}, {}, 0
    for place, (item, span) in enumerate(zip(items, spans, strict=True)):
        if isinstance(item, np.ndarray | DTensor):
            advanced[place], arrays[dim] = dim, item if span else item[None]
            basic += [_ALL] * span or [None]
            dim += max(span, 1)
            continue
        basic.append(item)
        if isinstance(item, int):  # Beside an array, it counts as one for where the dims go.
            advanced[place] = dim
        else:
            dim += spare if item is Ellipsis else 1
    whole = all(item is _ALL or item is Ellipsis for item in basic)
    view = x if whole and basic.count(...) < 2 else x[(*basic, *[...] * (... not in basic))]
    for dim, mask in arrays.items():
        extents = view.shape[dim : dim + mask.ndim]
        if mask.dtype.kind == "b" and any(
            m and m != n for m, n in zip(mask.shape, extents, strict=True)
        ):
            raise IndexError(
                f"boolean index did not match indexed array: its shape is {mask.shape}, but that of "
                f"the dims which it indexes is {extents}"
            )
    adjacent = max(advanced, default=0) - min(advanced, default=0) < len(advanced)
    return _Index(view, arrays, min(advanced.values()) if adjacent else 0)


def _points(x: DTensor, index: Any) -> Places | None:
    """The fast path for a list of points: an integer array of one shape for each dim."""
    items = index if type(index) is tuple else (index,)
    for item in items:
        listed = type(item) in (np.ndarray, DTensor) and item.dtype.kind in "iu" and item.ndim
        if not listed or item.shape != items[0].shape:
            return None
    if not items or len(items) != x.ndim:
        return None
    return Places(x, [as_tensor(item, x.mesh) for item in items], (None,) * len(items))


def _gather(x: DTensor, index: Any) -> DTensor:
    if points := _points(x, index):
        return points.get()
    parsed = _parse(x, index)
    return (parsed.rows() or parsed.places()).get()


def _getitem(x: DTensor, index: Any) -> DTensor:
    # The frames in between are those of `getitem` and `__getitem__`.
    if (active := recorder()) is not None and active.defers(sys._getframe(3), covers(index, x)):
        return Masked.of(active.adopt(x), index, _gather)
    return _gather(x, index)


def _setitem(x: DTensor, index: Any, value: Any) -> None:
    if isinstance(value, Masked):
        if value.fits(x, index):
            with np.errstate(all="ignore"):  # Elements that aren't selected may hold anything.
                assign(x, WHERE(index, as_values(value.everywhere(), x), x))
            return
        value = value.gathered()
    elif isinstance(value, SCALARS) and covers(index, x):
        assign(x, WHERE(index, as_element(value, x.dtype), x))
        return
    if points := _points(x, index):
        points.set(value)
        return
    parsed, values = _parse(x, index), as_values(value, x)
    view, arrays, at = parsed
    (dim, mask), *others = arrays.items()
    if not others and mask.dtype.kind == "b" and mask.shape == view.shape[dim : dim + mask.ndim]:
        alone = not isinstance(index, tuple) or len(index) == 1
        if alone and mask.ndim == x.ndim == view.ndim and values.ndim > 1:
            raise TypeError(
                "boolean array indexing assignment requires a 0 or 1-dimensional input, input has "
                f"{values.ndim} dimensions"
            )
        rest = [*view.shape[:dim], *view.shape[dim + mask.ndim :]]
        back = len(rest) + 1 - at
        if values.ndim < back or values.shape[-back] == 1:
            # The values are the same for each selected element, so nobody needs to count those.
            if values.ndim:
                values = moveaxis(_fitted(values, (*rest[:at], 1, *rest[at:])), at, dim)
                values = values[(*[_ALL] * dim, *[None] * (mask.ndim - 1), ...)]
            chosen = padded(as_tensor(mask, x.mesh), 0, len(rest) - dim)
            assign(view, WHERE(chosen, values, view))
            return
    if rows := parsed.rows():
        rows.set(_fitted(values, rows.spec.shape))
    else:
        parsed.places().set(values)


def _at(ufunc: Ufunc, a: Any, indices: Any, b: Any = None) -> None:
    """Apply a ufunc in place, once for each time that an element is named. Communicates as ``put``."""
    if not isinstance(a, DTensor):
        raise TypeError(f"{ufunc.__name__}.at: the first operand must be a DTensor")
    if ufunc.nin > 2 or (b is None) != (ufunc.nin == 1):
        raise ValueError(
            f"{ufunc.__name__}.at: a binary ufunc needs a second operand, and a unary one takes none"
        )
    if (places := _points(a, indices)) is None:
        parsed = _parse(a, indices)
        if not parsed.arrays:
            parsed = _Index(parsed.view[None], {0: np.zeros((), np.intp)}, 0)
        places = parsed.places()
    values = None if b is None else _fitted(as_tensor(b, a.mesh), places.shape)
    if values is not None and ufunc.function is np.add and np.can_cast(values.dtype, a.dtype):
        values = values.astype(a.dtype, copy=False)  # Equal dtypes take the fast paths.
    mutate(SCATTER, places.table, values, *places.indices, kept=places.kept, combine=ufunc.function)


def along(x: DTensor, indices: Sequence[Any], axis: int = 0) -> Places:
    """Name the elements ``x[:, ..., :, *indices]``, for integer arrays that start at dim ``axis``."""
    return _Index(x, dict(enumerate(indices, axis)), axis).places()


SPECIALS.update({"advanced getitem": _getitem, "advanced setitem": _setitem, "ufunc.at": _at})
