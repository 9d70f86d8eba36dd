"""The state of this thread that dispatch depends on: its recorder, profile and grad mode."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, contextmanager
from typing import Any, Protocol, TypeVar, cast

from hpctensor.comm.debug.source import user_frame as user_frame
from hpctensor.comm.job.runtime import DEBUG

F = TypeVar("F", bound=Callable[..., Any])


#: In place of a mesh to flush within: only the work that this rank can finish without communicating.
ALONE = object()


class Recorder(Protocol):
    """Takes a thread's operators, and may put them off. See ``jit.record.recorder``."""

    #: Whether it only follows a function on stand-ins without values, as ``ht.explain`` does.
    dry: bool
    #: The jitted call that operators are recorded for, or None while they run at once.
    call: Any
    #: How many callers will call ``resume`` before the user's code goes on.
    postponing: int
    #: Whether autograd has saved any of its pending results, so that it must learn of writes.
    saving: bool

    def adopt(self, tensor: Any) -> Any:
        """Return what operators should use in place of a tensor, which if dry is a stand-in."""

    def record(self, op: Any, plan: Any, operands: Any, static: Any) -> Any:
        """Return an operator's pending result, or None once its operands are ready for it to run."""

    def defers(self, frame: Any, possible: bool) -> bool:
        """Tell whether the ``a[m]`` that a frame is at may be put off, if that is ``possible``."""

    def require(self, tensor: Any, action: str, write: bool, alone: bool) -> None:
        """Finish what must precede a use of a tensor's block. If ``alone``, don't communicate."""

    def flush(self, action: str, within: Any = None) -> None:
        """Finish the work on every mesh, or on those whose ranks are all in the mesh ``within``."""

    def hold(self, spec: Any) -> None:
        """Count a new array that is made outside dispatch, against the bound on a log's memory."""

    def before_write(self, target: Any) -> None:
        """Learn of a write, before anything is done for it."""

    def before_copies(self, tensor: Any) -> None:
        """Finish what must precede copying the values that autograd has saved from a tensor."""

    def resume(self, failed: bool = False) -> None:
        """Do the flushes that were postponed. If the caller ``failed``, they are left due."""

    def pretend(self, name: str, tensor: Any, result: Any, move: Any) -> None:
        """If dry: note that a tensor's block would go through ``move``, into the spec ``result``."""

    def need_values(self, action: str) -> None:
        """Note something that is done outside the log. If dry, that ends the function."""


class GradMode(ContextDecorator):
    """A context, or decorator, in which this thread records gradients or doesn't."""

    def __init__(self, recording: bool) -> None:
        self._recording = recording
        self._before: list[tuple[bool, bool]] = []

    def _recreate_cm(self) -> "GradMode":
        return GradMode(self._recording)  # A decorated function may run on several threads.

    def __enter__(self) -> None:
        self._before.append((STATE.recording, STATE.taping))
        STATE.recording, STATE.taping = self._recording, True

    def __exit__(self, *exception: object) -> None:
        STATE.recording, STATE.taping = self._before.pop()


class _State(threading.local):
    recorder: Recorder | None = None
    #: The operator that is running, while a profile is open.
    operator: str | None = None
    #: Whether operators are differentiated. If so but not ``taping``, then only in forward mode.
    recording = taping = True
    #: Each is called with every operator, its operands, its static arguments and its results. For a
    #: write there are none, and the call comes first. They count only while there are ``WATCHERS``.
    observers: tuple[Callable[..., None], ...] = ()
    #: While someone needs to know: the tensors whose values have been read as plain numbers.
    reads: list[Any] | None = None
    #: Pairs of a device on which ``ht.autocast`` is on, and its half type there.
    autocast: tuple[tuple[str, Any], ...] = ()


STATE = _State()

#: Not empty while any thread records or profiles, or when debugging. The fast paths look at nothing else.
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


def recorder() -> Recorder | None:
    """Return this thread's recorder, if it is in a jitted call or has work left from one."""
    return STATE.recorder if WATCHERS else None


def explaining() -> bool:
    """Tell whether tensors are stand-ins without values."""
    return bool(WATCHERS) and STATE.recorder is not None and STATE.recorder.dry


def need_values(action: str, within: Any = None) -> None:
    """Begin something that ``ht.explain`` can't follow. If given a mesh, finish the work on it."""
    if (active := recorder()) is not None:
        active.need_values(action)
        if within is not None:
            active.flush(action, within)


@contextmanager
def unrecorded(action: str, within: Any = None) -> Iterator[None]:
    """Like ``need_values``, and run operators at once meanwhile."""
    need_values(action, within)
    if (active := recorder()) is None:
        yield
        return
    call, active.call = active.call, None
    try:
        yield
    finally:
        active.call = call


def consuming(function: F) -> F:
    """Let a reduction drop its arguments before it flushes, so that a temporary isn't stored."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not WATCHERS or (active := STATE.recorder) is None:
            return function(*args, **kwargs)
        active.postponing, failed = active.postponing + 1, True
        try:
            result, failed = function(*args, **kwargs), False
        finally:
            del args, kwargs  # CPython hands a temporary over to the callee, so this frees it.
            active.postponing -= 1
            active.resume(failed)
        return result

    return cast(F, call)


def eager() -> bool:
    """Tell whether operators run at once. If not, forms that fuse are better than single kernels."""
    return not WATCHERS or STATE.recorder is None or STATE.recorder.call is None
