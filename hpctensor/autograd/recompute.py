"""``ht.recompute``: drop what a function saves for backward, and run it again when that is needed."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from hpctensor.autograd.captures import tensors_reached
from hpctensor.autograd.graph import owner_of
from hpctensor.autograd.saved import SAVING, Saved
from hpctensor.comm.mesh import known_default
from hpctensor.core.dispatch import refresh, settle, writable
from hpctensor.core.state import STATE, GradMode, explaining, need_values, setting
from hpctensor.core.tensor import DTensor

T = TypeVar("T")

#: Dicts of higher layers that a second call sees as the first did, each as a thread's field.
THREAD_STATE: list[tuple[threading.local, str]] = []


class _Draws(threading.local):
    #: Who is told of each random draw in a first call, and the draws that a second call repeats.
    logs: tuple[Callable[[Any], None], ...] = ()
    replayed: Iterator[Any] | None = None


_DRAWS = _Draws()


def recompute(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function, keeping only its inputs for backward, which calls it a second time.

    The second call sees its tensors as the first did and draws the same random numbers, and its
    changes to tensors are undone. It must make the same operations, and it repeats their
    communication.

    It also sees its closure variables, its globals and numeric attributes as they were. The
    contents of lists, dicts and NumPy arrays are read anew, unless the array is an argument.
    """
    if explaining() or not STATE.recording:
        return function(*args, **kwargs)
    rerun = _Rerun(function, tuple(map(_kept, args)), {k: _kept(v) for k, v in kwargs.items()})
    logs = (*_DRAWS.logs, rerun.draws.append)
    with setting(SAVING, keeper=rerun.drop), setting(_DRAWS, logs=logs):
        return function(*args, **kwargs)


def on_each_call(change: Callable[[], Any], stand_in: Any = None) -> Any:
    """Change some state, such as a random generator's, and return the value that gives.

    ht.recompute's second call only gets the value again, and ht.explain gets ``stand_in``.
    """
    if explaining():
        return stand_in
    value = change() if _DRAWS.replayed is None else next(_DRAWS.replayed, STATE)
    if value is STATE:
        raise RuntimeError("ht.recompute: the second call draws more random numbers than the first")
    for log in _DRAWS.logs:
        log(value)
    return value


def _kept(argument: Any) -> Any:
    """Copy an array, which the user may refill before backward."""
    return argument.copy() if isinstance(argument, np.ndarray) else argument


class _Rerun:
    """A call, with the state of every tensor within its reach."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.draws: list[Any] = []
        self._call, self._mesh = (function, args, kwargs), known_default()
        self._dropped: list[tuple[weakref.ref[Saved], Any]] = []
        self._states = {field: dict(getattr(*field)) for field in THREAD_STATE}
        self._bindings = tensors_reached([*self._call, *self._states.values()], variables=True)
        tensors = [value for _, value in self._bindings if isinstance(value, DTensor)]
        self._shapes = [(tensor, tensor.shape) for tensor in tensors]
        owners = {id(owner): owner for owner in (owner_of(t)[0] for t in tensors)}.values()
        self._meshes = dict.fromkeys(x.mesh for x in owners if not x._spec.is_replicated)
        self._flush()
        self._inputs = []
        for owner in owners:
            settle(owner)
            refresh(owner)
            self._inputs.append((owner, owner._track, Saved(owner, always_copy=True)))

    def _flush(self) -> None:
        """Finish recorded work as a whole, since ranks may differ in which tensors they reach."""
        for mesh in self._meshes:
            need_values("ht.recompute", mesh)

    def drop(self, saved: Saved) -> None:
        """Let go of a value that the first call saves."""
        self._dropped.append((weakref.ref(saved), saved.get().spec))
        saved.drop(self._redo)

    def _redo(self) -> None:
        function, args, kwargs = self._call
        if any(tensor.shape != shape for tensor, shape in self._shapes):
            raise RuntimeError(
                f"ht.recompute: the shape of a tensor that {function} can reach was set after its "
                "first call: use .reshape"
            )
        fresh: list[Saved] = []
        with (
            self._as_at_first(),
            setting(SAVING, keeper=fresh.append),
            setting(_DRAWS, logs=(), replayed=iter(self.draws)),
            ExitStack() as stack,
            GradMode(True),
            self._mesh or nullcontext(),
        ):
            for (state, name), first in self._states.items():
                stack.enter_context(setting(state, **{name: dict(first)}))
            function(*args, **kwargs)
        if [getattr(saved.tensor, "spec", None) for saved in fresh] != [
            spec for _, spec in self._dropped
        ]:
            raise RuntimeError(
                f"ht.recompute: {function} did not repeat the operations of its first call"
            )
        for (reference, _), again in zip(self._dropped, fresh, strict=True):
            if (saved := reference()) is not None:
                saved.redo = None
                saved.hold(again.get())

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        """Put the old values, histories and bindings back for a while."""
        bindings, present = [], []
        self._flush()
        for owner, track, _ in self._inputs:
            refresh(owner)
            present.append((owner, owner._track, Saved(owner, always_copy=True)))
            owner._track = track
        for owner, _, old in self._inputs:
            _restore(owner, old)
        for path, value in self._bindings:
            bindings.append((path, path.get()))
            if path.get() is not value:
                path.set(value)
        try:
            yield
            self._flush()
        finally:
            for path, value in reversed(bindings):
                if path.get() is not value:
                    path.set(value)
            for owner, track, now in present:
                owner._track = track
                _restore(owner, now)


def _restore(owner: DTensor, saved: Saved) -> None:
    """Write saved values back, if a write has made them a copy."""
    values = saved.get()
    if values._buffer is not owner._buffer:
        writable(owner, "ht.recompute", recorded=True)[...] = values._local
        owner._buffer.written()
