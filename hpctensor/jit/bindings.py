"""The variables, attributes and items through which a traced function reads and stores tensors."""

import dataclasses
import types
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

from hpctensor.autograd.captures import Path, tensors_reached
from hpctensor.core.tensor import DTensor
from hpctensor.jit.schedule.steps import Slots
from hpctensor.jit.signature import describe, held_weakly
from hpctensor.jit.tracer import Tracer


def undo_rebinding(reached: list[tuple[Path, Any]]) -> list[tuple[Path, Any]]:
    """Put back what a traced function rebound, and return the new values."""
    rebound = []
    for path, old in reached:  # Outer containers come first, which restores the paths through them.
        if (new := path.get()) is not old and new is not None:
            rebound.append((path, new))
            path.set(old)
    return rebound


class Bindings:
    """What is within a function's reach, from just before it is traced until the trace is made."""

    def __init__(self, function: Any, objects: Sequence[Any]) -> None:
        self._roots, self._objects = [function, *objects], objects
        self._before = tensors_reached(self._roots)
        #: Whether the function left tensors in the places that held them, and nowhere else. If not,
        #: its next call starts from other Python state, so the trace serves only this one.
        self.steady = True

    def undo(self, tracer: Tracer) -> list[tuple[Path, Any]]:
        """Put back what the function rebound, and return all that it stored, for a replay to bind."""
        stored = [(self._weak(path), new) for path, new in undo_rebinding(self._before)]
        after = tensors_reached(self._roots)
        added = [_settable(path) for path, value in after if tracer.owns(value)]
        places = [{path.key for path, _ in found} for found in (self._before, after)]
        self.steady = not added and places[0] == places[1]
        # An equal object would find this trace too, and be given the tensors of this one.
        self.steady &= not any(_is_interchangeable(path.root, self._objects) for path, _ in after)
        return stored + [(path, path.get()) for path in added]

    def watch(self, tracer: Tracer, seen: dict[int, int]) -> "Watch":
        """Return the watch on every way to an input, so that rebinding any one of them is noticed."""
        slots = {id(tensor): slot for slot, tensor in tracer.captured}
        paths = [(path, slots.get(id(t))) for path, t in self._before if tracer.has_seen(t)]
        found, holders = {slot for _, slot in paths}, {}
        for path, _ in paths:
            while (path := path.parent).links:
                if isinstance(path.get(), list | tuple | dict | deque):
                    holders[path.key] = self._weak(path)
        paths += [(Path(tensor), slot) for slot, tensor in tracer.captured if slot not in found]
        return Watch([(self._weak(path), at) for path, at in paths], [*holders.values()], seen)

    def _weak(self, path: Path) -> Path:
        """Keep a trace from holding on to an argument, and thereby to all of its tensors."""
        if held_weakly(path.root) and any(path.root is given for given in self._objects):
            return path._replace(root=weakref.proxy(path.root))
        return path


def _is_interchangeable(root: Any, arguments: Sequence[Any]) -> bool:
    kind: Any = type(root)
    by_value = isinstance(kind.__eq__, types.FunctionType) and kind.__hash__ is not None
    return by_value and any(root is given for given in arguments)


def _settable(path: Path) -> Path:
    """Return the way to the nearest place at or around a value that can be assigned to."""
    holder = path.parent.get()
    frozen = dataclasses.is_dataclass(holder) and holder.__dataclass_params__.frozen  # type: ignore[union-attr]
    return _settable(path.parent) if frozen or isinstance(holder, tuple) else path


class Watch:
    """The ways to a trace's captured inputs, with their slots, and to the containers on those ways."""

    def __init__(
        self, paths: list[tuple[Path, int | None]], holders: list[Path], seen: dict[int, int]
    ) -> None:
        self.paths, self._holders = paths, holders
        self._key = self._describe([path.get() for path, _ in paths], seen)

    def _describe(self, tensors: list[Any], seen: dict[int, int]) -> list[Any] | None:
        if not all(isinstance(tensor, DTensor) for tensor in tensors):
            return None
        # Once a container has grown, `items[-1]` or a loop over it would reach other tensors.
        key: list[Any] = [len(path.get()) for path in self._holders]
        describe(tensors, key, [], dict(seen), ())
        return key

    def fill(self, slots: Slots, seen: dict[int, int]) -> bool:
        """Read the captured tensors into their slots, unless they no longer fit the trace."""
        tensors = [path.get() for path, _ in self.paths]
        if self._describe(tensors, seen) != self._key:
            return False
        for (_, slot), tensor in zip(self.paths, tensors, strict=True):
            if slot is not None:
                slots[slot] = tensor
        return True
