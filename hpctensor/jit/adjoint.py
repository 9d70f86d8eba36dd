"""The backward pass of a jitted function: traced right after its forward, and fused in the same way."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.tape import (
    Edge,
    Node,
    Track,
    check_writable,
    edge_of,
    owner_of,
    save,
    set_track,
)
from hpctensor.core.state import tracing
from hpctensor.core.tensor import DTensor
from hpctensor.jit.run.program import Program
from hpctensor.jit.schedule.steps import Access, Slots, fetcher
from hpctensor.jit.signature import FLOATS
from hpctensor.jit.tracer import Tracer


class _Pass(NamedTuple):
    """A backward program: the slots of the gradients that it is given, and where it leaves its own."""

    program: Program
    given: dict[int, int]
    found: list[Access | None]
    #: What it reads of the forward program's slots.
    earlier: list[Access]
    size: int


class Adjoint:
    """Makes each replay one node of the tape. What backward reads of forward's slots is what it saves.

    ``kept`` are the accesses that the forward program must leave in their slots for that.
    """

    def __init__(self, tracer: Tracer, outputs: Sequence[Access]) -> None:
        """Trace backward, under the tracer that has just traced forward and is left without its steps."""
        self._name = f"jit {tracer.name}"
        leaves = tracer.leaves
        owners = {
            id(owner): owner for owner in (owner_of(a.base)[0] for a in (*outputs, *tracer.inputs))
        }
        changed = [
            o
            for o in owners.values()
            if o._track is not None and o._track.node not in leaves.values()
        ]
        self.kept = [tracer.access(owner) for owner in changed]
        self._results = [(access.slot, access.spec.replace(partial=())) for access in self.kept]
        self._sources, self._size = list(leaves), tracer.size
        self._tracer, self._lock, self._specs = tracer, threading.Lock(), tracer.specs()
        self._seeds = [edge_of(owner) for owner in changed]
        self._wanted = [Edge(leaf, 0, (), leaf.grad_spec) for leaf in leaves.values()]
        self._saved: list[int] = []
        #: By which of the results have a gradient.
        self._passes: dict[tuple[bool, ...], _Pass] = {}
        self._failure: Exception | None = None
        try:
            if changed:
                every = (True,) * len(changed)
                self._whole = self._passes[every] = self._trace(every)
                self.kept += self._whole.earlier
                self._saved = list(dict.fromkeys(access.slot for access in self._whole.earlier))
        except RuntimeError as error:  # It only matters if backward is run.
            self._failure = error.with_traceback(None)
        #: The slots of the tensors that only derivatives reach.
        self._constants = [slot for slot, _ in tracer.captured if slot >= self._size]

    def _trace(self, used: tuple[bool, ...]) -> _Pass:
        tracer = self._tracer
        forward, prelude, tracer.steps, tracer.prelude = tracer.steps, tracer.prelude, [], []
        try:
            given = {
                i: tracer.new_input(spec) for i, (_, spec) in enumerate(self._results) if used[i]
            }
            seeds = [(edge, g) for i, g in given.items() if (edge := self._seeds[i])]
            gradients = engine.gradients(seeds, self._wanted, True, settled=False)
            found = [None if g is None else tracer.access(g) for g in gradients]
            outputs = [access for access in found if access]
            reads = [access for step in tracer.steps for access in step.reads] + outputs
            return _Pass(
                Program(tracer, outputs, checked=False),
                {i: tracer.access(g).slot for i, g in given.items()},
                found,
                [access for access in reads if access.slot < self._size],
                tracer.size,
            )
        finally:
            tracer.steps, tracer.prelude = forward, prelude
            for tensor, spec in self._specs:
                tensor._spec = spec

    def _pass_for(self, used: tuple[bool, ...]) -> _Pass:
        """Leave out unused results. Zeros for their gradients would give NaN at an infinite slope."""
        if self._failure is not None:
            raise self._failure
        if used not in self._passes:
            with self._lock, tracing(self._tracer):
                made = self._trace(used)
                saved = {access.slot for access in made.earlier}.issubset(self._saved)
                self._passes[used] = made if saved and not self._tracer.captured else self._whole
                self._tracer.close()
        return self._passes[used]

    def edges(self, slots: Slots) -> list[Edge | None]:
        """Return the node's edges, before the replay changes anything."""
        for slot, _ in self._results:
            if slots[slot] is not None:
                check_writable(slots[slot])
        return [edge_of(slots[slot]) for slot in self._sources]

    def attach(self, slots: Slots, edges: list[Edge | None]) -> None:
        """Record a replay that has finished."""
        if not self._results:
            return
        known = [
            x
            if isinstance(x, FLOATS) or not (at < self._tracer.arguments or isinstance(x, DTensor))
            else None
            for at, x in enumerate(slots[: self._size])
        ]
        constants = {slot: slots[slot] for slot in self._constants}
        saved = {slot: save(slots[slot]) for slot in self._saved}

        def backward(*gradients: DTensor | None) -> list[Any]:
            program, given, found, _, size = self._pass_for(tuple(g is not None for g in gradients))
            values: Slots = known + [None] * (size - self._size)
            for slot, tensor in constants.items():
                values[slot] = tensor
            for slot, value in saved.items():
                values[slot] = value.get()
            for index, slot in given.items():
                g, spec = gradients[index], self._results[index][1]
                plain = g is not None and g._spec is spec and g._view is None
                values[slot] = g if plain else spread(0 if g is None else g, spec)
            program.start(values)
            program.finish(values)
            return [access and fetcher(access)(values) for access in found]

        node = Node(
            self._name, edges, [spec for _, spec in self._results], backward, list(saved.values())
        )
        for index, (slot, _) in enumerate(self._results):
            owner = slots[slot]
            set_track(owner, Track(node, index, owner._track and owner._track.leaf))
