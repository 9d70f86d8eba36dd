"""The hooks that a module calls before and after ``forward``."""

from collections.abc import Callable
from typing import Any, Self

Hook = Callable[..., Any]


class RemovableHandle:
    """A registered hook. ``remove()``, or the end of a ``with`` block, takes it away."""

    def __init__(self, hooks: list["RemovableHandle"], hook: Hook, with_kwargs: bool) -> None:
        self._hooks, self.hook, self.with_kwargs = hooks, hook, with_kwargs

    def remove(self) -> None:
        """Stop calling the hook."""
        if self in self._hooks:
            self._hooks.remove(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


def register(
    hooks: list[RemovableHandle], hook: Hook, first: bool, kwargs: bool
) -> RemovableHandle:
    """Add a hook to a module's list."""
    hooks.insert(0 if first else len(hooks), handle := RemovableHandle(hooks, hook, kwargs))
    return handle
