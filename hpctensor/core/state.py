"""The state of this thread that dispatch depends on: its tracer, profile and grad mode."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, Protocol

from hpctensor.comm.debug.source import user_frame as user_frame
from hpctensor.comm.job.runtime import DEBUG


class Symbol:
    """A float argument of a function that is being traced. ``kind`` is the type that it will have."""

    kind: type

    def lift(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of a function of scalars that the trace records, to run on each call."""
        raise NotImplementedError


class Tracer(Protocol):
    """Records the primitives in place of running them."""

    #: False while ht.explain follows code that would run eagerly.
    replays: bool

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

    def inline(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record the call of a jitted function."""

    def assume(self, holds: Callable[[], bool]) -> None:
        """Record a fact about Python state, without which a call needs another trace."""

    def refuse(self, action: str) -> Exception:
        """Return the error for something that needs values, which a trace doesn't have."""


class GradMode(ContextDecorator):
    """A context, or decorator, in which this thread records gradients or doesn't."""

    def __init__(self, recording: bool) -> None:
        self._recording, self._before = recording, list[bool]()

    def _recreate_cm(self) -> "GradMode":
        return GradMode(self._recording)  # A decorated function may run on several threads.

    def __enter__(self) -> None:
        self._before.append(STATE.recording)
        STATE.recording = self._recording

    def __exit__(self, *exception: object) -> None:
        STATE.recording = self._before.pop()


class _State(threading.local):
    tracer: Tracer | None = None
    #: The operator that is running, while a profile is open.
    operator: str | None = None
    recording = True


STATE = _State()

#: Not empty while any thread traces or profiles, or when debugging. The fast paths look at nothing else.
WATCHERS: list[object] = ["debug"] if DEBUG else []


@contextmanager
def setting(state: threading.local, **values: Any) -> Iterator[None]:
    """Give some of this thread's fields other values for a while."""
    before = {name: getattr(state, name) for name in values}
    vars(state).update(values)
    try:
        yield
    finally:
        vars(state).update(before)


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


def eager() -> bool:
    """Tell whether to take the path of eager execution, where that differs from a replay's."""
    return STATE.tracer is None or not STATE.tracer.replays
