"""What is watching dispatch on this thread: a tracer or a profile."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol


class Symbol:
    """A float argument of a function that is being traced. ``kind`` is the type that it will have."""

    kind: type

    def lift(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of a function of scalars that the trace records, to run on each call."""
        raise NotImplementedError


class Tracer(Protocol):
    """Records the primitives in place of running them."""

    def adopt(self, tensor: Any) -> Any:
        """Return the stand-in for a tensor, which becomes an input if it comes from outside."""

    def settle(self, tensor: Any) -> None:
        """Record that a Partial tensor is summed in place."""

    def record(self, primitive: Any, op: Any, plan: Any, operands: Any, static: Any) -> Any:
        """Record ``primitive(op, *operands, **static)``, and return stand-ins for its results."""

    def record_alias(self, function: Any, source: Any, args: Any, result: Any) -> None:
        """Record that ``function(source, *args)`` gives ``result``, which aliases ``source``."""

    def defer(self, function: Callable[[], Any], kind: type) -> Symbol:
        """Record a call that every replay makes anew, such as advancing a random generator."""

    def refuse(self, action: str) -> Exception:
        """Return the error for something that needs values, which a trace doesn't have."""


class _State(threading.local):
    tracer: Tracer | None = None
    #: The operator that is running, while a profile is open.
    operator: str | None = None


STATE = _State()

#: Not empty while any thread traces or profiles. The fast paths look at nothing else.
WATCHERS: list[object] = []

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_EXAMPLES = _PACKAGE + "examples"


@contextmanager
def tracing(tracer: Tracer | None) -> Iterator[None]:
    """Send this thread's primitives to a tracer."""
    previous, STATE.tracer = STATE.tracer, tracer
    WATCHERS.append(tracer)
    try:
        yield
    finally:
        WATCHERS.remove(tracer)
        STATE.tracer = previous


def user_frame() -> tuple[FrameType, int]:
    """Return the nearest frame outside the library, and its ``stacklevel`` as the caller sees it."""
    frame, level = sys._getframe(1), 1
    while frame.f_back is not None:
        name = frame.f_code.co_filename
        if not name.startswith(_PACKAGE) or name.startswith(_EXAMPLES):
            break
        frame, level = frame.f_back, level + 1
    return frame, level
