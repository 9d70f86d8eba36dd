"""The backward pass of a jitted function: traced right after its forward, and fused in the same way."""

from collections.abc import Sequence
from typing import Any

from hpctensor.core import backward as engine
from hpctensor.core.cotangents import spread
from hpctensor.core.tape import (
    Edge,
    Node,
    Track,
    check_writable,
    edge_of,
    owner_of,
    save,
    set_track,
)
from hpctensor.core.tensor import DTensor
from hpctensor.jit.program import Program
from hpctensor.jit.steps import Access, Slots, fetcher
from hpctensor.jit.tracer import Tracer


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
        self._saved: list[int] = []
        self._failure: Exception | None = None
        if not changed:
            return
        forward, prelude, tracer.steps, tracer.prelude = tracer.steps, tracer.prelude, [], []
        try:
            given = [tracer.new_input(spec) for _, spec in self._results]
            self._given = [tracer.access(gradient).slot for gradient in given]
            seeds = [
                (edge, g) for edge, g in zip(map(edge_of, changed), given, strict=True) if edge
            ]
            wanted = [Edge(leaf, 0, (), leaf.grad_spec) for leaf in leaves.values()]
            gradients = engine.gradients(seeds, wanted, False, settled=False)
            found = [None if g is None else tracer.access(g) for g in gradients]
            self._found = found
            self._program = Program(tracer, [a for a in found if a], checked=False)
            reads = [a for step in tracer.steps for a in step.reads] + [a for a in found if a]
            earlier = [access for access in reads if access.slot < self._size]
            self.kept += earlier
            self._saved = list(dict.fromkeys(access.slot for access in earlier))
        except RuntimeError as error:  # It only matters if backward is run.
            self._failure = error
        self._blank = [None] * (tracer.size - self._size)
        tracer.steps, tracer.prelude = forward, prelude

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
        scalars = [None if isinstance(x, DTensor | list | dict) else x for x in slots[: self._size]]
        saved = {slot: save(slots[slot]) for slot in self._saved}

        def backward(*gradients: DTensor | None) -> list[Any]:
            if self._failure is not None:
                raise self._failure
            values = scalars + self._blank
            for slot, value in saved.items():
                values[slot] = value.get()
            for slot, (_, spec), g in zip(self._given, self._results, gradients, strict=True):
                plain = g is not None and g._spec is spec and g._view is None
                values[slot] = g if plain else spread(0 if g is None else g, spec)
            self._program.start(values)
            self._program.finish(values)
            return [access and fetcher(access)(values) for access in self._found]

        node = Node(
            self._name, edges, [spec for _, spec in self._results], backward, list(saved.values())
        )
        for index, (slot, _) in enumerate(self._results):
            owner = slots[slot]
            set_track(owner, Track(node, index, owner._track and owner._track.leaf))
