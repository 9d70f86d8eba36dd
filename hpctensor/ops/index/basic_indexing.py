"""Indexing and assignment. Basic indices give true views, and move nothing."""

import operator
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.assign import assign, assign_known
from hpctensor.core.dispatch import apply
from hpctensor.core.entries import view_entry
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import WATCHERS
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, install
from hpctensor.core.views import select_by
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape
from hpctensor_kernels import cpu

_PLAIN = (int, type(None))


def _plan_element(x: DTensorSpec) -> Plan:
    whole = DTensorSpec.replicated(x.mesh, x.shape, x.dtype)
    scalar, (split,) = whole.replace(splits=()), x.splits
    if x.mesh.backend is not cpu:
        return Plan(lambda block: block.reshape(()), scalar, [whole])
    send = AxisGroup(x.mesh, split.axes).broadcaster(x.dtype, split.ascending[0])
    return Plan(send, scalar, trusted=True)


ELEMENT = Op("getitem", _plan_element)
ELEMENT.differentiate(x=lambda g: g[None])
ELEMENT.linear_in("x")


def _bound(value: Any) -> int | None:
    try:
        return None if value is None else operator.index(value)
    except TypeError:
        raise TypeError(
            "slice indices must be integers or None or have an __index__ method"
        ) from None


def basic_key(index: Any) -> tuple[Any, ...] | None:
    """Return a hashable form of a basic index, with triples for slices, or None for another index."""
    key: list[Any] = []
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            bounds = start, stop, step = item.start, item.stop, item.step
            plain = start is stop is None or (type(start) in _PLAIN and type(stop) in _PLAIN)
            key.append(bounds if plain and step is None else tuple(map(_bound, bounds)))
        elif type(item) is int or item is None or item is Ellipsis:
            key.append(item)
        elif isinstance(item, bool | np.bool_ | list | tuple | range | np.ndarray | DTensor):
            if getattr(item, "ndim", 1) or item.dtype.kind not in "iu":  # type: ignore[union-attr]
                return None
            key.append(operator.index(item))  # type: ignore[arg-type]
        elif hasattr(item, "__index__"):
            key.append(operator.index(item))
        else:
            raise IndexError(
                "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer "
                f"or boolean arrays are valid indices, not {item!r}"
            )
    return tuple(key)


def _selection(shape: Shape, key: tuple[Any, ...]) -> Selection:
    return Selection.indexed(shape, [slice(*i) if type(i) is tuple else i for i in key])


def _is_point(x: DTensor, key: tuple[Any, ...]) -> bool:
    """Tell whether an index leaves no dim."""
    ints = 0
    for item in key:
        if type(item) is int:
            ints += 1
        elif item is not Ellipsis:
            return False
    return ints == x._spec.ndim


def getitem(x: DTensor, index: Any) -> Any:
    """Do ``x[index]``. One element is a scalar, which its owner sends to all."""
    key = basic_key(index)
    if key is None:
        return SPECIALS["advanced getitem"](x, index)
    if not _is_point(x, key):
        return select_by(x, key, _selection)
    cell = select_by(x, (*key, None), _selection)
    return cell.reshape(()) if Ellipsis in key else apply(ELEMENT, cell)


def setitem(self: DTensor, index: Any, value: Any) -> None:
    """Assign to the elements that an index names."""
    x, key = self, basic_key(index)
    if key is None:
        SPECIALS["advanced setitem"](x, index, value)
        return
    if not (key and type(key[0]) is tuple) and _is_point(x, key):
        if Ellipsis not in key and (
            isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        ):
            raise ValueError("setting an array element with a sequence")
        key = (*key, None)
    if WATCHERS or not assign_known(x, key, value):
        assign(select_by(x, key, _selection), value)


install("getitem", view_entry(getitem))
install("setitem", setitem)
