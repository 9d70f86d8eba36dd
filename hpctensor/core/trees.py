"""The containers that arguments and results may come in: tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any


class WithLayouts(dict[int, Any]):
    """Numbered entries, such as an optimizer's state, of which some may not have been made yet.

    Tensors that are loaded for entry ``i`` should get ``layouts[i]``, if they have its shape.
    """

    def __init__(self, entries: Any = (), layouts: Sequence[Any] = ()) -> None:
        super().__init__(entries)
        self.layouts = layouts

    def __reduce__(self) -> tuple[Any, ...]:  # A copy is a plain dict.
        return dict, (dict(self),)


def unpack(value: Any) -> tuple[tuple[Hashable, ...], list[Any]] | None:
    """Return a container's keys and items, or None for anything else."""
    if isinstance(value, (tuple, list)):
        return (len(value),), list(value)
    if isinstance(value, dict):
        return tuple(value), list(value.values())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        names += [name for name in getattr(value, "__dict__", ()) if name not in names]
        return tuple(names), [getattr(value, name) for name in names]
    return None


def repack(model: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    """Return a new container like ``model`` with these contents."""
    if isinstance(model, tuple):
        return type(model)(*items) if hasattr(model, "_fields") else type(model)(items)
    return refill(copy.copy(model), keys, items)


def refill(container: Any, keys: Sequence[Any], items: Sequence[Any]) -> Any:
    """Replace the contents of a mutable container."""
    if isinstance(container, list):
        container[:] = items
    elif isinstance(container, dict):
        container.clear()
        container.update(zip(keys, items, strict=True))
    else:
        for name, item in zip(keys, items, strict=True):
            object.__setattr__(container, name, item)
    return container


def leaves(value: Any) -> list[Any]:
    """Return everything in nested containers that is no container itself."""
    contents = unpack(value)
    return [value] if contents is None else [leaf for item in contents[1] for leaf in leaves(item)]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested containers like these, with a function applied to each of their leaves."""
    if (contents := unpack(value)) is None:
        return function(value)
    return repack(value, contents[0], [map_leaves(function, item) for item in contents[1]])
