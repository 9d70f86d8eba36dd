"""``ht.recompute``: drop what a function saves for backward, and run it again when that is needed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np

from hpctensor.autograd.captures import tensors_reached
from hpctensor.autograd.tape import Saved, owner_of
from hpctensor.comm.mesh import known_default
from hpctensor.core.dispatch import refresh, settle, writable
from hpctensor.core.state import STATE, GradMode, explaining, need_values, with_skips
from hpctensor.core.tensor import DTensor

T = TypeVar("T")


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
    with _hooks(rerun.drop, rerun.draws.append, None):
        return function(*args, **kwargs)


def _kept(argument: Any) -> Any:
    """Copy an array, which the user may refill before backward."""
    return argument.copy() if isinstance(argument, np.ndarray) else argument


@contextmanager
def _hooks(keeper: Any, log: Any, replayed: Any) -> Iterator[None]:
    before = STATE.keeper, STATE.draw_logs, STATE.replayed_draws
    STATE.keeper = keeper
    if log is None:
        STATE.draw_logs, STATE.replayed_draws = (), replayed
    else:
        STATE.draw_logs = (*STATE.draw_logs, log)
    try:
        yield
    finally:
        STATE.keeper, STATE.draw_logs, STATE.replayed_draws = before


class _Rerun:
    """A call, with the state of every tensor within its reach."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.draws: list[Any] = []
        self._call, self._mesh = (function, args, kwargs), known_default()
        self._dropped: list[tuple[weakref.ref[Saved], Any]] = []
        self._skips = dict(STATE.skips)
        self._bindings = tensors_reached([*self._call, self._skips], variables=True)
        tensors = (value for _, value in self._bindings if isinstance(value, DTensor))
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
        del saved.get()._buffer.family.saved[saved]
        saved.tensor, saved.redo = None, self._redo

    def _redo(self) -> None:
        function, args, kwargs = self._call
        fresh: list[Saved] = []
        with (
            self._as_at_first(),
            _hooks(fresh.append, None, iter(self.draws)),
            with_skips(dict(self._skips)),
            GradMode(True),
            self._mesh or nullcontext(),
        ):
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
