"""The variables, attributes and items within a function's reach, and setting them back in time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from operator import is_
from typing import Any

from hpctensor.autograd.captures import Path

#: How things differ from the first: by a path's number its value, and by a container's its items.
Changes = tuple[dict[int, Any], dict[int, Any]]


class Variables:
    """What some paths led to at first, and what some lists and dicts held.

    Two side effects are left alone, so that they happen in every call: items that are added to a
    container, and counts, which are the ints in a container that the function itself changes.
    """

    def __init__(self, bindings: Sequence[tuple[Path, Any]], containers: Sequence[Any]) -> None:
        self._bindings = [(path, value) for path, value in bindings if path.links]
        self._containers = [(container, _copy(container)) for container in containers if container]
        self._counts: dict[int, list[Any]] = {}

    def changes(self) -> Changes:
        """Return what is no longer as at first."""
        bindings, containers = {}, {}
        for at, (path, first) in enumerate(self._bindings):
            if (value := path.get()) is not first:
                bindings[at] = value
        for at, (container, first) in enumerate(self._containers):
            if not _starts_with(container, first):
                containers[at] = (
                    container[: len(first)]
                    if isinstance(first, list)
                    else {key: container[key] for key in first if key in container}
                )
        return bindings, containers

    def find_counts(self) -> None:
        """Note the counts, when the function has run for the first time."""
        for at, now in self.changes()[1].items():
            first = self._containers[at][1]
            self._counts[at] = [
                key
                for key in _keys(now)
                if type(now[key]) is type(first[key]) is int and now[key] != first[key]
            ]

    def restore(self, changes: Changes) -> None:
        """Make everything as it was when ``changes`` were taken."""
        for at, (container, first) in enumerate(self._containers):
            if not _starts_with(container, items := changes[1].get(at, first)):
                with self._counting(at):
                    if isinstance(container, list):
                        container[: len(items)] = items
                    else:
                        container.update(items)
        for at, (path, first) in enumerate(self._bindings):
            if path.get() is not (value := changes[0].get(at, first)):
                path.set(value)

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Put the first values back for a while."""
        contents = [_copy(container) for container, _ in self._containers]
        present = []
        for path, first in self._bindings:
            present.append((path, value := path.get()))
            if value is not first:
                path.set(first)
        self.restore(({}, {}))
        try:
            yield
        finally:
            for path, value in reversed(present):
                if path.get() is not value:
                    path.set(value)
            for at, items in enumerate(contents):
                self._put_back(at, items)

    def _put_back(self, at: int, items: Any) -> None:
        container, first = self._containers[at]
        if len(items) >= len(first) and _starts_with(container, items):
            return
        with self._counting(at):
            if isinstance(container, list):
                container[: max(len(items), len(first))] = items
            else:
                container.update(items)
                for key in first.keys() - items.keys():
                    container.pop(key, None)

    @contextmanager
    def _counting(self, at: int) -> Iterator[None]:
        """Keep a container's counts while its items are replaced."""
        container = self._containers[at][0]
        counts = {k: container[k] for k in self._counts.get(at, ()) if k in _keys(container)}
        yield
        for key, count in counts.items():
            if key in _keys(container):
                container[key] = count


def refill_if_changed(container: Any, items: Any) -> None:
    """Give a dict the items of another, or a list, deque or set those of a list."""
    if len(container) == len(items) and _starts_with(container, items):
        return
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():  # A Counter's update would add.
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _copy(container: Any) -> Any:
    return list(container) if isinstance(container, list) else dict(container)


def _keys(container: Any) -> Any:
    return range(len(container)) if isinstance(container, list) else container.keys()


def _starts_with(container: Any, items: Any) -> bool:
    if len(container) < len(items) or not all(map(is_, container, items)):
        return False
    return isinstance(items, list) or all(map(is_, container.values(), items.values()))
