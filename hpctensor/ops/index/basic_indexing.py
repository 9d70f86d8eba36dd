"""Indexing and assignment. Basic indices give true views, and move nothing."""

import operator
from typing import Any

import numpy as np

from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.core.views import known_view, select_by
from hpctensor.layout.selection import Selection, expand_ellipsis
from hpctensor.layout.spec import DTensorSpec

_PLAIN = (int, type(None))


def _plan_element(x: DTensorSpec) -> Plan:
    whole = DTensorSpec.replicated(x.mesh, x.shape, x.dtype)
    return Plan(lambda block: block.reshape(()), whole.replace(splits=()), [whole])


ELEMENT = Op("getitem", _plan_element)
ELEMENT.differentiate(x=lambda g: g[None])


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
            start, stop, step = item.start, item.stop, item.step
            plain = type(start) in _PLAIN and type(stop) in _PLAIN and type(step) in _PLAIN
            key.append(
                (start, stop, step) if plain else (_bound(start), _bound(stop), _bound(step))
            )
        elif type(item) in _PLAIN or item is Ellipsis:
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


def _view(x: DTensor, key: tuple[Any, ...]) -> DTensor:
    return select_by(
        x,
        key,
        lambda: Selection.indexed(x.shape, [slice(*i) if type(i) is tuple else i for i in key]),
    )


def _is_point(x: DTensor, key: tuple[Any, ...]) -> bool:
    """Tell whether an index leaves no dim."""
    return all(type(item) is int or item is Ellipsis for item in key) and not any(
        item is None or type(item) is slice for item in expand_ellipsis(key, x.ndim)
    )


def getitem(x: DTensor, index: Any) -> Any:
    """Do ``x[index]``. One element is a scalar, which its owner sends to all."""
    key = basic_key(index)
    if key is None:
        return SPECIALS["advanced getitem"](x, index)
    if (known := known_view(x, key)) is not None:
        return known
    if not _is_point(x, key):
        return _view(x, key)
    cell = _view(x, (*key, None))
    return cell.reshape(()) if Ellipsis in key else apply(ELEMENT, cell)


def setitem(x: DTensor, index: Any, value: Any) -> None:
    """Do ``x[index] = value``."""
    key = basic_key(index)
    if key is None:
        SPECIALS["advanced setitem"](x, index, value)
        return
    if (known := known_view(x, key)) is not None:
        assign(known, value)
        return
    if _is_point(x, key):
        if Ellipsis not in key and (
            isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
        ):
            raise ValueError("setting an array element with a sequence")
        key = (*key, None)
    assign(_view(x, key), value)


SPECIALS.update(getitem=getitem, setitem=setitem)
