"""Calling a function again as it was first called: with the same tensors, variables and draws."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NoReturn

import numpy as np

from hpctensor.autograd.captures import within_reach
from hpctensor.autograd.fingerprints import Fingerprints
from hpctensor.autograd.graph import FORWARD
from hpctensor.autograd.kept import Kept
from hpctensor.autograd.variables import Variables, refill_if_changed
from hpctensor.comm.mesh import known_default
from hpctensor.core.state import (
    STATE,
    explaining,
    need_values,
    recorder,
    setting,
    unrecorded,
)
from hpctensor.core.tensor import DTensor

#: Dicts of higher layers that a second call sees as the first did, each as a thread's field.
THREAD_STATE: list[tuple[threading.local, str]] = []


class _Draws(threading.local):
    #: Who is told of each random draw in a first call, and the draws that a second call repeats.
    logs: tuple[Callable[[Any], None], ...] = ()
    replayed: Iterator[Any] | None = None


_DRAWS = _Draws()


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


def logging_draws(draws: list[Any]) -> AbstractContextManager[None]:
    """Return a context that lists the values of ``on_each_call``."""
    return setting(_DRAWS, logs=(*_DRAWS.logs, draws.append))


def repeating_draws(draws: Sequence[Any]) -> AbstractContextManager[None]:
    """Return a context in which ``on_each_call`` gives these values."""
    return setting(_DRAWS, logs=(), replayed=iter(draws))


def grad_mode() -> Callable[[], AbstractContextManager[None]]:
    """Return what brings back, for a while, how this thread now differentiates."""
    recording, taping, depth, levels = STATE.recording, STATE.taping, FORWARD.depth, FORWARD.levels

    @contextmanager
    def again() -> Iterator[None]:
        with (
            setting(STATE, recording=recording, taping=taping),
            setting(FORWARD, depth=depth, levels=levels),
        ):
            yield

    return again


@contextmanager
def undone(function: Any, mesh: Any) -> Iterator[None]:
    """Afterwards, take back what calls did to the variables, containers and arrays within reach.

    That covers the tensors on one mesh, NumPy's generators, and its arrays of up to a few MiB.
    """
    reach, fingerprints = within_reach([function]), Fingerprints(set())
    owners = {id(x._owner): x._owner for x in reach.tensors if x.mesh is mesh}.values()
    need_values("a trial call", mesh)
    tensors = [(owner, Kept(owner, fingerprints)) for owner in owners]
    writeable = [x for x in reach.others if isinstance(x, np.ndarray) and x.flags.writeable]
    arrays = [(x, x.copy()) for x in writeable if x.nbytes <= 1 << 22]
    containers = [*reach.containers, *(x for x in reach.others if isinstance(x, set | deque))]
    containers += reach.namespaces  # An attribute may be new, or have been the class's until now.
    generators = [x.bit_generator for x in reach.others if isinstance(x, np.random.Generator)]
    states = [generator.state for generator in generators]
    contents = [dict(x) if isinstance(x, dict) else list(x) for x in containers]
    try:
        yield
    finally:
        need_values("a trial call", mesh)
        for owner, kept in tensors:
            kept.write_values(owner)
            owner._track = kept.track
        for array, values in arrays:
            array[...] = values
        for generator, state in zip(generators, states, strict=True):
            generator.state = state
        for container, items in zip(containers, contents, strict=True):
            refill_if_changed(container, items)
        for path, value in reach.bindings:
            if path.links and path.get() is not value:
                path.set(value)


class Replay:
    """All that is within reach of a function and its arguments, as it is before the first call."""

    def __init__(self, name: str, function: Any, arguments: Sequence[Any]) -> None:
        self.name, self._mesh, self._grad_mode = name, known_default(), grad_mode()
        self._autocast = STATE.autocast
        self._function = getattr(function, "__qualname__", type(function).__name__)
        active = recorder()
        #: A second call is jitted if the first was, since some functions choose their operators by that.
        self._scope = active and active.call and active.call.backward
        self._states = {field: dict(getattr(*field)) for field in THREAD_STATE}
        reach = within_reach([function, *arguments, *self._states.values()])
        self.variables = Variables(reach.bindings, reach.containers)
        self._shapes = [(tensor, tensor.shape) for tensor in reach.tensors]
        owners = {id(owner): owner for owner in (x._owner for x in reach.tensors)}.values()
        self._meshes = dict.fromkeys(x.mesh for x in owners if not x._spec.is_replicated)
        self.flush()
        self.fingerprints = Fingerprints({owner._shared().family for owner in owners})
        #: By its id: each tensor that owns memory within reach, and how it was.
        self.captured = {id(owner): (owner, Kept(owner, self.fingerprints)) for owner in owners}

    def flush(self, tensors: Sequence[DTensor] = ()) -> None:
        """Finish recorded work as a whole, since ranks may differ in which tensors they reach."""
        self._meshes.update((x.mesh, None) for x in tensors if not x._spec.is_replicated)
        for mesh in self._meshes:
            need_values(self.name, mesh)

    def differs(self) -> RuntimeError:
        """Return the error for a second call that is not the first."""
        return RuntimeError(
            f"{self.name}: the second call of {self._function} did not repeat its first, so the "
            "gradient would be wrong. It reads something that has changed since, such as a NumPy "
            "array, a list that grew, a count, or a generator that is not of ht.random: pass that "
            "in as an argument or in the state, or keep it in a tensor"
        )

    def refuse_backward(self) -> NoReturn:
        """Raise for a saved value that a jitted function has dropped, and then asks for itself."""
        raise RuntimeError(
            f"{self.name}: {self._function} takes a gradient of jitted work itself, whose saved "
            "values have been dropped: take that gradient outside ht.jit"
        )

    @contextmanager
    def as_at_first(self) -> Iterator[None]:
        """Put the old values, histories, variables and modes back for a while."""
        if any(tensor.shape != shape for tensor, shape in self._shapes):
            raise RuntimeError(
                f"{self.name}: the shape of a tensor that {self._function} can reach was set after "
                "its first call: use .reshape"
            )
        self.flush()
        present = [(owner, Kept(owner, self.fingerprints)) for owner, _ in self.captured.values()]
        try:
            for owner, first in self.captured.values():
                first.write_values(owner)
                first.give_history(owner)
            with ExitStack() as stack:
                stack.enter_context(self.variables.as_at_first())
                stack.enter_context(self._scope() if self._scope else unrecorded(self.name))
                stack.enter_context(setting(STATE, observers=(), autocast=self._autocast))
                stack.enter_context(self._mesh or nullcontext())
                stack.enter_context(self._grad_mode())
                for (state, name), items in self._states.items():
                    stack.enter_context(setting(state, **{name: dict(items)}))
                yield
                self.flush()
        finally:
            for owner, now in present:
                now.write_values(owner)
                owner._track = now.track
