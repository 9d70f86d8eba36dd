"""The jitted function: it finds the trace for a call's signature, or makes one, and replays it."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from hpctensor.comm.job.runtime import enabled
from hpctensor.comm.mesh import known_default
from hpctensor.core.state import STATE, WATCHERS, GradMode, tracing
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import refill, repack, unpack
from hpctensor.core.views import read_only
from hpctensor.jit.adjoint import Adjoint
from hpctensor.jit.bindings import Bindings
from hpctensor.jit.run.program import Program
from hpctensor.jit.schedule.steps import Access, Slots, fetcher
from hpctensor.jit.signature import FLOATS, Static, describe, held_weakly
from hpctensor.jit.symbols import TracedScalar
from hpctensor.jit.tracer import Tracer

_MOST_SIGNATURES = 256

Fetch = Callable[[Slots], Any]


class Trace:
    """One traced call, with the ways in for captured tensors, and the ways out for results."""

    def __init__(
        self,
        function: Callable[..., Any],
        count: int,
        names: tuple[str, ...],
        inputs: list[Any],
        seen: dict[int, int],
    ) -> None:
        """Trace a call with ``count`` positional arguments, then keywords, as ``describe`` listed them."""
        tracer = self._tracer = Tracer(
            getattr(function, "__name__", type(function).__name__), inputs
        )
        self._objects: list[Any] = []
        self._outputs: list[Access] = []
        self._given: dict[int, tuple[int, Any]] = {}
        self._containers: list[tuple[int, Any, Any]] = []
        with tracing(tracer):
            entries = iter(enumerate(inputs))
            values = [self._stand_in(entries) for _ in range(count + len(names))]
            bindings = Bindings(function, self._objects)
            try:
                result = function(*values[:count], **dict(zip(names, values[count:], strict=True)))
            finally:
                rebound = bindings.undo(tracer)
            self._result = self._fetcher(result)
            self._rebinds = [(path, self._fetcher(new)) for path, new in rebound]
            self._refills = [
                (slot, now[0], [self._fetcher(item) for item in now[1]])
                for slot, made, (keys, items) in self._containers
                if (now := unpack(made))
                and (now[0] != keys or any(a is not b for a, b in zip(now[1], items, strict=True)))
            ]
            self._adjoint = Adjoint(tracer, self._outputs) if tracer.leaves else None
        self._assumptions = tracer.assumptions
        self._blank = [None] * (tracer.size - len(inputs))
        #: The slots for the call that was traced, which it takes away.
        self.first = inputs + self._blank
        for slot, tensor in tracer.captured:
            self.first[slot] = tensor
        self.reusable = bindings.steady
        if self.reusable:
            self._watch = bindings.watch(tracer, seen)
        # The others may be known to the signature by their id alone.
        self._objects = [value for value in self._objects if not held_weakly(value)]
        self._program = Program(
            tracer, self._outputs + (self._adjoint.kept if self._adjoint else [])
        )
        tracer.close()
        del self._tracer, self._given, self._containers

    def _stand_in(self, entries: Iterator[tuple[int, Any]]) -> Any:
        slot, value = next(entries)
        made: Any
        if isinstance(value, DTensor):
            made = self._tracer.adopt(value)
        elif isinstance(value, FLOATS):
            made = TracedScalar(self._tracer, slot, type(value), value)
        elif (contents := unpack(value)) is not None:
            keys, items = contents[0], [self._stand_in(entries) for _ in contents[1]]
            twins = [made for at, made, _ in self._containers if self._given[id(made)][1] is value]
            made = twins[0] if twins else repack(value, keys, items)
            if not twins and not isinstance(value, tuple):
                self._containers.append((slot, made, (keys, items)))
        else:
            self._objects.append(made := value.value if isinstance(value, Static) else value)
            return made
        if not isinstance(made, tuple):
            self._given[id(made)] = slot, value
        return made

    def _fetcher(self, value: Any) -> Fetch:
        """Return the function that gives the real form of a traced result."""
        if id(value) in self._given:
            slot = self._given[id(value)][0]
            return lambda slots: slots[slot]
        if isinstance(value, DTensor):
            stand_in = self._tracer.adopt(value)
            self._outputs.append(access := self._tracer.access(stand_in))
            fetch = fetcher(access)
            forbidden = stand_in._view is not None and not stand_in._view.writeable
            return (lambda slots: read_only(fetch(slots))) if forbidden else fetch
        if (contents := unpack(value)) is not None:
            keys, fetchers = contents[0], [self._fetcher(item) for item in contents[1]]
            return lambda slots: repack(value, keys, [fetch(slots) for fetch in fetchers])
        return fetcher(value)

    def slots_for(self, inputs: list[Any], seen: dict[int, int]) -> Slots | None:
        """Return the slots for a call, or None if the captured tensors no longer fit this trace."""
        if self._assumptions and not all(holds() for holds in self._assumptions):
            return None
        slots = inputs + self._blank
        return slots if not self._watch.paths or self._watch.fill(slots, seen) else None

    def replay(self, slots: Slots) -> Any:
        """Do the call, with its changes to the containers and variables that hold tensors."""
        self._program.start(slots)
        if self._adjoint is None:
            self._program.finish(slots)
        else:
            edges = self._adjoint.edges(slots)
            with GradMode(False):
                self._program.finish(slots)
            self._adjoint.attach(slots, edges)
        for slot, keys, fetchers in self._refills:
            refill(slots[slot], keys, [fetch(slots) for fetch in fetchers])
        for path, fetch in self._rebinds:
            path.set(fetch(slots))
        return self._result(slots)


def jitted(function: Callable[..., Any], static: list[int | str]) -> Callable[..., Any]:
    """See :func:`hpctensor.jit`."""
    if not callable(function):
        raise TypeError(f"ht.jit takes a function, not {function!r}")
    fixed = _static_arguments(function, static)
    if not enabled("HPCTENSOR_JIT"):
        return function
    traces: dict[tuple[Any, ...], list[Trace]] = {}

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if WATCHERS and STATE.tracer is not None:
            return STATE.tracer.inline(function, args, kwargs)
        names, values = (tuple(kwargs), (*args, *kwargs.values())) if kwargs else ((), args)
        if fixed:
            values = tuple(
                Static(v) if at in fixed else v
                for at, v in zip((*range(len(args)), *names), values, strict=True)
            )
        key: list[Any] = [known_default(), STATE.recording, names]
        inputs: list[Any] = []
        seen: dict[int, int] = {}
        describe(values, key, inputs, seen, values)
        signature = tuple(key)
        for trace in traces.get(signature, ()):
            if (slots := trace.slots_for(inputs, seen)) is not None:
                return trace.replay(slots)
        trace = Trace(function, len(args), names, inputs, seen)
        if trace.reusable:
            for old in list(traces):
                if any(type(item) is weakref.ref and item() is None for item in old):
                    traces.pop(old, None)
            if len(traces) >= _MOST_SIGNATURES:
                traces.pop(next(iter(traces), ()), None)
            traces[signature] = [trace, *traces.get(signature, [])[:15]]
        slots, trace.first = trace.first, []
        return trace.replay(slots)

    return call


def _static_arguments(function: Callable[..., Any], static: list[int | str]) -> set[int | str]:
    """Return both the positions and the names of the static arguments."""
    if not static:
        return set()
    parameters = inspect.signature(function).parameters.values()
    positional = [
        p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]
    kinds = {p.kind for p in parameters}
    for item in static:
        if isinstance(item, str):
            known = (
                any(p.name == item for p in parameters) or inspect.Parameter.VAR_KEYWORD in kinds
            )
        else:
            known = item >= 0 and (
                item < len(positional) or inspect.Parameter.VAR_POSITIONAL in kinds
            )
        if not known:
            raise ValueError(
                f"ht.jit: static names {item!r}, which is not an argument of {function}"
            )
    return {
        *static,
        *(both for pair in enumerate(positional) if set(pair) & set(static) for both in pair),
    }
