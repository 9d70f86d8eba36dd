"""A call's signature: everything about its arguments that a trace may depend on."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from hpctensor.core.operands import mesh_of, replicated
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import unpack
from hpctensor.sharding.schema import static_key

FLOATS = (float, complex, np.inexact)


class Static:
    """Marks an argument that selects a trace by its value."""

    def __init__(self, value: Any) -> None:
        self.value = value


def describe(
    values: Iterable[Any], key: list[Any], inputs: list[Any], seen: dict[int, int], top: Any
) -> None:
    """Add values to a signature's ``key``, and one entry for each to ``inputs``, containers first.

    ``seen`` numbers the tensors and buffers met so far, which records aliasing. Arrays go to the
    mesh of the first tensor in ``top``.
    """
    for value in values:
        kind = type(value)
        inputs.append(value)
        if kind is DTensor and value._view is None and value._buffer.plain:
            key.append(value._spec)
            key.append(seen.setdefault(id(value), len(seen)))
        elif kind is float:
            key.append(kind)
        elif value is None or kind is bool:
            key.append((kind, value))
        elif isinstance(value, DTensor):
            key.append(_tensor_key(value, seen))
        elif isinstance(value, FLOATS):
            key.append(kind)
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            inputs[-1] = replicated(value, mesh_of(*top))
            key.append((kind, _tensor_key(inputs[-1], seen)))
        elif (contents := unpack(value)) is not None:
            key.append(
                (
                    kind,
                    contents[0],
                    seen.setdefault(id(value), len(seen)) if kind is not tuple else None,
                )
            )
            describe(contents[1], key, inputs, seen, top)
        else:
            key.append(_value_key(value.value if kind is Static else value))


def held_weakly(value: Any) -> bool:
    """Tell whether an argument, such as ``self``, counts by identity and may die before its traces."""
    kind: Any = type(value)
    return bool(kind.__weakrefoffset__) and kind.__eq__ is object.__eq__ and bool(kind.__hash__)


def _value_key(value: Any) -> Hashable:
    if held_weakly(value):
        return weakref.ref(value)
    try:
        hash(key := static_key(frozenset(value) if isinstance(value, set) else value))
    except TypeError:
        return "identity", id(value)  # The trace keeps the object alive.
    return key


def _tensor_key(tensor: DTensor, seen: dict[int, int]) -> tuple[Any, ...]:
    if tensor._local is None:
        tensor._require_values("passing a tensor")
    view, buffer = tensor._view, tensor._shared()
    aliasing = (
        seen.setdefault(id(tensor), len(seen)),
        seen.setdefault(id(buffer), len(seen)),
        buffer.tied and seen.setdefault(id(buffer.family), len(seen)),
    )
    layout = view and (
        view.geometry,
        view.selection,
        view.again,
        view.writeable,
        None if view.base is None else _tensor_key(view.base, seen),
    )
    return (
        type(tensor),
        tensor._spec,
        layout,
        aliasing,
        buffer.dense,
        buffer.foreign,
        buffer.tied,
        buffer.family.reader,
        tensor._track is None,
    )
