"""``ht.recompute_loop``: a time loop as one node of the tape, which reverses it from snapshots.

Every run of a step is recorded, so that it takes the same operators each time, and its history is
cut at the next step. Backward makes a small backward pass for each step, from the last to the first.
"""

import gc
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

from hpctensor.autograd import backward as engine
from hpctensor.autograd.graph import Edge, Leaf, Node, edge_of, serials, taped
from hpctensor.autograd.replay import Replay, grad_mode, logging_draws, repeating_draws
from hpctensor.autograd.revolve import advance
from hpctensor.autograd.saved import SAVING, Saved
from hpctensor.autograd.snapshots import Carry, DrawLog, Key, Snapshot
from hpctensor.autograd.sums import Sum
from hpctensor.core.state import STATE, eager, explaining, setting
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves

S = TypeVar("S")
#: One result of a node.
Source = tuple[Node, int]

_NAME = "ht.recompute_loop"


def recompute_loop(
    step: Callable[[S, int], S], state: S, steps: int, snapshots: int | None = None
) -> S:
    """Run ``state = step(state, i)`` for each ``i`` in ``range(steps)``, keeping few states for backward.

    Backward runs steps again from those, as few as is possible (binomial checkpointing). It repeats
    their communication, and adds a small all-reduce for each step. The results, the gradients and
    the effects on tensors, those of the first state included, are the plain loop's. Steps are
    repeated as ``ht.recompute`` repeats a call, and backward raises if one differs.

    Parameters
    ----------
    step : callable
        The tensors that it captures get gradients. It may write to them, and to the state.
    state : tensors and other values, in any nest of tuples, lists, dicts and dataclasses
    steps : int
    snapshots : int, optional
        How many states to keep, the first included. By default, two for each binary digit of ``steps``.
    """
    if not callable(step):
        raise TypeError(f"{_NAME} takes a function step(state, i), not {step!r}")
    steps = _count("steps", steps, 0)
    snapshots = 2 * steps.bit_length() if snapshots is None else _count("snapshots", snapshots, 1)
    if steps and STATE.recording and STATE.taping and not explaining():
        return _Loop(step, state, steps, snapshots).forward(state)  # type: ignore[no-any-return]
    for index in range(steps):
        state = step(state, index)
    return state


def _count(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{_NAME}: {name} must be an integer, not {value!r}")
    if (count := operator.index(value)) < least:
        raise ValueError(f"{_NAME}: {name} must be at least {least}, not {count}")
    return count


class _Boundary(NamedTuple):
    """The carried tensors that have a history, between two steps, by their keys in the carry."""

    #: The history of each as the step before left it, and the node that has taken its place.
    before: dict[Key, Edge]
    after: dict[Key, Edge]
    fingerprints: dict[Key, int]
    #: Nodes with a lower serial are not the next step's.
    serial: int


class _Loop:
    """One call of ``recompute_loop``."""

    def __init__(self, step: Callable[..., Any], state: Any, steps: int, snapshots: int) -> None:
        self._step, self._steps, self._room = step, steps, snapshots
        self._replay = Replay(_NAME, step, leaves(state))
        self._draws, self._serial = DrawLog(), next(serials)
        self._snapshots = [Snapshot(self._replay, Carry(self._replay, state), 0)]
        #: The histories that steps have used and not made, and those of them from before the loop.
        self._inputs: dict[Source, Edge] = {}
        self._older: list[Edge] = []
        #: The tensors that steps have made require a gradient, for as long as anything refers to them.
        self._new_leaves = weakref.WeakValueDictionary[int, DTensor]()
        #: Whether the first run is over, and whether steps make backward passes of their own.
        self._repeating, self._differentiates = False, [False]
        #: The two ends of the last step, whose tape the first run keeps.
        self._last: tuple[_Boundary, _Boundary] | None = None

    def forward(self, state: Any) -> Any:
        """Run all steps for the first time, and give what they leave the loop's node as its history."""
        carry, start, end = self._run(lambda: state, 0, self._steps)
        self._refuse_new_leaves(carry.tree[0])
        self._replay.variables.find_counts()
        self._repeating, self._last, self._final = True, (start, end), end.fingerprints
        self._inputs = dict(sorted(self._inputs.items(), key=lambda item: _order(item[1])))
        self._outputs = list(end.before)
        specs = [edge.spec for edge in end.before.values()]
        node = Node(_NAME, list(self._inputs.values()), specs, self._backward)
        node.any_order = True
        for index, key in enumerate(self._outputs):
            owner = carry.owners[key]
            owner._track = owner._track._replace(node=node, index=index)
        return carry.tree[0]

    def _refuse_new_leaves(self, state: Any) -> None:
        """Raise if a step has made a leaf that outlives it. Its repeats would each make another."""
        for tensor in leaves(state):
            self._new_leaves.pop(id(tensor), None)
        if self._new_leaves:
            gc.collect()
        if self._replay.fingerprints.agreed(bool(self._new_leaves)):
            raise RuntimeError(
                f"{_NAME}: a step has made a tensor with requires_grad=True that is still in use, and "
                "that would get no gradient: make it before the loop"
            )

    def _run(
        self, state: Callable[[], Any], index: int, stop: int
    ) -> tuple[Carry, _Boundary, _Boundary]:
        """Go on from the latest snapshot, taking more. Return the carry, and the last step's two ends.

        A function gives the state, so that no caller keeps that alive.
        """
        replay, snapshots = self._replay, self._snapshots
        carry = Carry(replay, state())
        end, due = self._cut(carry), index
        while True:
            if index == due < stop - 1:
                if index > snapshots[-1].index:
                    snapshots.append(Snapshot(replay, carry, index))
                due += advance(stop - index, self._room - len(snapshots) + 1)
            start = end._replace(before={})
            del end
            carry = Carry(replay, self._call(carry.tree[0], index, index == stop - 1))
            end, index = self._cut(carry), index + 1
            if not self._repeating:
                self._note_inputs(start, end)
            if index == stop:
                return carry, start, end

    def _call(self, state: Any, index: int, keep: bool) -> Any:
        draws: list[Any] = []
        with (
            setting(SAVING, keeper=None if keep else self._keeper(index)),
            repeating_draws(self._draws[index]) if self._repeating else logging_draws(draws),
            self._replay.fingerprints.following(),
        ):
            state = self._step(state, index)
        if not self._repeating:
            self._draws.append(index, draws)
        return state

    def _keeper(self, index: int) -> Callable[[Saved], None] | None:
        """Return what drops a jitted step's saved values at once, so that they are never stored.

        The first step keeps them, and shows whether steps need them for gradients of their own.
        """
        differentiates, refuse = self._differentiates, self._replay.refuse_backward

        def watch(saved: Saved) -> None:
            saved.redo = lambda: differentiates.__setitem__(0, True)

        def drop(saved: Saved) -> None:
            if not eager():
                saved.drop(refuse)

        if differentiates[0]:
            return None
        return drop if index or self._repeating else watch

    def _cut(self, carry: Carry) -> _Boundary:
        """Give the carried tensors new histories, so that nothing refers to the step that made them."""
        found = [(key, edge) for key, x in carry.owners.items() if (edge := taped(edge_of(x)))]
        # The order of creation is the same on all ranks, which may differ in what they capture.
        before = dict(sorted(found, key=lambda item: _order(item[1])))
        after, fingerprints = {}, {}
        for key, edge in list(before.items()):
            if edge.node.serial < self._serial:  # No step has made or changed it.
                del before[key]
                continue
            owner = carry.owners[key]
            node = Node("a step", self._older, [edge.spec], _refuse_leak)
            node.any_order, node.oldest = True, edge.node.oldest
            owner._track = owner._track._replace(node=node, index=0)
            after[key] = Edge(node, 0, (), edge.spec)
            fingerprints[key] = self._replay.fingerprints.of(owner)
        return _Boundary(before, after, fingerprints, next(serials))

    def _note_inputs(self, start: _Boundary, end: _Boundary) -> None:
        carried = {edge.node for edge in start.after.values()}
        nodes, sources = _walk(end.before.values(), start.serial)
        for node in nodes:
            if type(node) is Leaf and node.tensor and (tensor := node.tensor()) is not None:
                self._new_leaves[id(tensor)] = tensor
        for source, edge in sources.items():
            if edge.node not in carried and source not in self._inputs:
                self._inputs[source] = edge
                if edge.node.serial < self._serial:
                    self._older.append(edge)

    def _backward(self, *given: DTensor | None) -> list[Any]:
        cotangents = {key: g for key, g in zip(self._outputs, given, strict=True) if g is not None}
        totals: dict[Source, Sum] = {}
        last, self._last = self._last, None
        if STATE.recording and STATE.taping:
            self._reverse_whole(cotangents, totals)
        elif last is None:
            self._reverse_steps(self._steps, self._final, cotangents, totals)
        else:
            cotangents = self._reverse(*last, cotangents, totals, retain=True)
            expected, last = last[0].fingerprints, None
            self._reverse_steps(self._steps - 1, expected, cotangents, totals)
        return [totals[x].gradient()[0] if x in totals else None for x in self._inputs]

    def _reverse_steps(
        self,
        stop: int,
        expected: dict[Key, int],
        cotangents: dict[Key, DTensor],
        totals: dict[Source, Sum],
    ) -> None:
        """Reverse the steps before ``stop``. Each must give what the next one was given."""
        replay, snapshots, mode = self._replay, self._snapshots, grad_mode()
        snapshots[:] = [x for x in snapshots if x.is_complete(replay)]
        try:
            with replay.as_at_first():
                changed = replay.fingerprints.host_memory_changed()
                while stop and cotangents:
                    at = len(snapshots) - 1
                    state = partial(snapshots[at].restore, replay)
                    start, end = self._run(state, snapshots[at].index, stop)[1:]
                    if replay.fingerprints.agreed(changed or end.fingerprints != expected):
                        raise replay.differs()
                    expected, stop = start.fingerprints, stop - 1
                    if snapshots[-1].index == stop > 0:
                        snapshots.pop()
                    del state
                    with mode():
                        cotangents = self._reverse(start, end, cotangents, totals, retain=False)
                    del start, end
                    replay.flush()
        finally:
            del snapshots[1:]

    def _reverse_whole(self, cotangents: dict[Key, DTensor], totals: dict[Source, Sum]) -> None:
        """Tape the whole loop and its backward pass, for gradients that have a history themselves."""
        replay, mode = self._replay, grad_mode()
        del self._snapshots[1:]
        with replay.as_at_first():
            changed = replay.fingerprints.host_memory_changed()
            carry = Carry(replay, self._snapshots[0].restore(replay))
            start = self._cut(carry)
            for index in range(self._steps):
                carry = Carry(replay, self._call(carry.tree[0], index, True))
            end = self._cut(carry)
            if replay.fingerprints.agreed(changed or end.fingerprints != self._final):
                raise replay.differs()
            with mode():
                self._reverse(start, end, cotangents, totals, retain=True)

    def _reverse(
        self,
        start: _Boundary,
        end: _Boundary,
        cotangents: dict[Key, DTensor],
        totals: dict[Source, Sum],
        *,
        retain: bool,
    ) -> dict[Key, DTensor]:
        """Take gradients from one boundary to another. Return the carry's, and add up the others."""
        seeds = [(edge, cotangents[key]) for key, edge in end.before.items() if key in cotangents]
        keys = {edge.node: key for key, edge in start.after.items()}
        earlier = {}
        for source, gradient in _gradients_within(seeds, start.serial, retain).items():
            if source[0] in keys:
                earlier[keys[source[0]]] = gradient
            elif source in self._inputs:
                totals.setdefault(source, Sum(self._inputs[source].spec)).add(gradient, False)
            else:
                _refuse_leak()
        return earlier


def _gradients_within(
    seeds: Sequence[engine.Seed], serial: int, retain: bool
) -> dict[Source, DTensor]:
    """Run backward through the nodes after a serial, and return what it sends to older ones.

    For that pass a stand-in takes the place of each older result, one of which may lead to another.
    """
    create_graph = STATE.recording and STATE.taping
    nodes, sources = _walk([edge for edge, _ in seeds], serial)
    ends: dict[Source, Edge] = {}
    for source, edge in sorted(sources.items(), key=lambda item: _order(item[1])):
        end = Node("an input", [edge], [edge.spec], lambda gradient: [gradient])
        # It comes before all of those nodes, in a place of its own, which orders it on every rank.
        end.serial = serial + len(ends) / len(sources)  # type: ignore[assignment]
        end.any_order = True
        ends[source] = Edge(end, 0, (), edge.spec)

    def ended(edge: Any) -> Any:
        end = edge and ends.get(edge[:2])
        return edge if end is None else Edge(end.node, 0, edge.path, edge.spec)

    edges = [node.edges for node in nodes] if retain and not create_graph else ()
    for node in nodes:
        node.edges = list(map(ended, node.edges))
    try:
        seeds = [(ended(edge), gradient) for edge, gradient in seeds]
        found = engine.gradients(
            seeds,
            list(ends.values()),
            retain,
            settled=False,
            create_graph=create_graph,
            sparse=True,
        )
    finally:  # The pass that has called this one may go through those nodes too.
        for node, former in zip(nodes, edges, strict=False):
            node.edges = former
    return {source: g for source, g in zip(ends, found, strict=True) if g is not None}


def _walk(roots: Iterable[Edge], serial: int) -> tuple[list[Node], dict[Source, Edge]]:
    """Return the nodes behind some edges from a serial on, and the older results that they use."""
    nodes, sources, stack = dict[Node, None](), {}, list(roots)
    while stack:
        node, index = stack.pop()[:2]
        if node.serial < serial:
            sources[node, index] = Edge(node, index, (), node.specs[index])
        elif node not in nodes:
            nodes[node] = None
            stack += filter(None, node.edges)
    return list(nodes), sources


def _order(edge: Edge) -> tuple[int, int]:
    return edge.node.serial, edge.index


def _refuse_leak(*gradients: Any) -> NoReturn:
    raise RuntimeError(
        f"{_NAME}: backward reached a tensor that a step handed out, as by appending it to a list, "
        "and whose history is not kept: return it in the state, write it into a tensor "
        "(record[i] = value), or .detach() it"
    )
