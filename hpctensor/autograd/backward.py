"""The backward pass. Nodes run in reverse order of creation, which all ranks agree on."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any, NoReturn

from hpctensor.autograd.buckets import Buckets
from hpctensor.autograd.cotangents import Sum, fitted, follow, spread, unwrite
from hpctensor.autograd.derivatives import Derivatives, split_off
from hpctensor.autograd.graph import FORWARD, Edge, Leaf, Node, Write, edge_of, sever, twin
from hpctensor.autograd.tape import attach
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, GradMode, explaining, setting, user_frame
from hpctensor.core.tensor import DTensor, wrap

Seed = tuple[Edge, DTensor]

_SEVERED = (
    "backward: an operand of {} comes from a gradient that was taken without create_graph=True, so "
    "it counts as a constant. Pass create_graph=True where it is taken, or .detach() it if that is meant"
)


def _mode(create_graph: bool) -> AbstractContextManager[None]:
    """A pass is itself recorded if that is asked for, and inside ``ht.jvp`` it carries tangents."""
    if not create_graph and FORWARD.levels and STATE.recording:
        return setting(STATE, taping=False)
    return GradMode(create_graph)


def accumulate(seeds: Sequence[Seed], retain: bool, create_graph: bool = False) -> None:
    """Send gradients back from some edges, and add what arrives at each leaf to its ``grad``."""
    buckets, reached = Buckets(), list[Any]()

    def arrived(leaf: Node, index: int, total: Sum) -> None:
        reached.append(leaf)
        _add(buckets, leaf, *total.value())

    with _mode(create_graph):
        _run(seeds, None, arrived, retain)
        buckets.flush()
    if retain and not create_graph:  # Another pass is to come, perhaps from these gradients.
        for leaf in reached:
            sever(leaf.grad)


def _add(buckets: Buckets, leaf: Node, gradient: DTensor, owned: bool) -> None:
    assert isinstance(leaf, Leaf)

    def store(total: DTensor) -> None:
        if leaf.grad is None:
            leaf.grad = total
        elif STATE.recording:
            leaf.grad = leaf.grad + total
        elif edge_of(leaf.grad) is not None:  # Its history would no longer be true of it.
            leaf.grad = leaf.grad + total
            sever(leaf.grad)
        else:
            leaf.grad += total

    buckets.deliver(gradient, owned, leaf.grad_spec, store)


class Passes:
    """Backward passes, such as those of micro-batches, whose pending sums are taken only once."""

    def __init__(self) -> None:
        self._pending: dict[Node, Sum] = {}

    def run(
        self, seeds: Sequence[Seed], inputs: Sequence[Node] = (), *, split: bool = False
    ) -> list[Seed]:
        """Accumulate gradients. Only those of the leaves ``inputs`` are sure to be in ``grad`` yet.

        With ``split``, do only the work that those need, and return the seeds of all the rest.
        """
        buckets, first = Buckets(), set(inputs)

        def arrived(leaf: Node, index: int, total: Sum) -> None:
            assert isinstance(leaf, Leaf)
            gradient, owned = total.value()
            # A gradient that is kept sharded to save memory is reduced at once.
            waits = gradient._spec.partial and gradient._spec.tiling == leaf.grad_spec.tiling
            if waits and leaf not in first:
                self._pending.setdefault(leaf, Sum(total.spec)).add(gradient, owned)
            else:
                _add(buckets, leaf, gradient, owned)

        with GradMode(False):
            rest = _run(seeds, None, arrived, False, first if split else None)
            buckets.flush()
        return rest

    def finish(self) -> None:
        """Take the pending sums, and add them to their leaves' ``grad``."""
        buckets = Buckets()
        with GradMode(False):
            for leaf in list(self._pending):
                _add(buckets, leaf, *self._pending.pop(leaf).value())
            buckets.flush()


def gradients(
    seeds: Sequence[Seed],
    inputs: Sequence[Edge],
    retain: bool,
    *,
    settled: bool = True,
    create_graph: bool = False,
) -> list[DTensor | None]:
    """Return the gradients of some inputs, each in its own spec unless not ``settled``."""
    found: dict[tuple[Node, int], DTensor] = {}
    buckets = Buckets()

    def arrived(node: Node, index: int, total: Sum) -> None:
        gradient, owned = total.value()
        if settled:
            spec = total.spec.replace(partial=())
            buckets.deliver(
                gradient, owned and not node.edges, spec, lambda g: found.update({(node, index): g})
            )
        else:
            found[node, index] = gradient

    with _mode(create_graph):
        _run(seeds, {(edge.node, edge.index) for edge in inputs}, arrived, retain)
        buckets.flush()
        wholes = [found.get((edge.node, edge.index)) for edge in inputs]
        return [
            None if g is None else follow(g, edge.path)
            for g, edge in zip(wholes, inputs, strict=True)
        ]


def _run(
    seeds: Sequence[Seed],
    wanted: set[tuple[Node, int]] | None,
    arrived: Callable[[Node, int, Sum], None],
    retain: bool,
    first: set[Node] | None = None,
) -> list[Seed]:
    """Call ``arrived`` with the gradient of each wanted result, by default of each leaf.

    Work that leads to none of the leaves ``first`` is left undone, and its seeds are returned.
    """
    nodes, live = _needed([edge.node for edge, _ in seeds], wanted)
    urgent = live
    rest: list[Seed] = []
    if first is not None:
        urgent = set(first)
        for node in reversed(nodes):
            if any(edge is not None and edge.node in urgent for edge in node.edges):
                urgent.add(node)
        nodes = [node for node in nodes if node in urgent]
    sums: dict[Node, dict[int, Sum]] = {}
    # A leaf is finished as soon as its last user has run, which frees its addends early.
    users: dict[Node, int] = {}
    for edge in [edge for node in nodes for edge in node.edges if edge and type(edge.node) is Leaf]:
        users[edge.node] = users.get(edge.node, 0) + 1

    def send(edge: Edge, gradient: DTensor, owned: bool) -> None:
        if edge.node not in urgent:
            rest.append((edge, gradient))
            return
        totals = sums.setdefault(edge.node, {})
        if edge.index not in totals:
            totals[edge.index] = Sum(edge.node.specs[edge.index])
        fit = gradient if gradient._spec is edge.spec else fitted(gradient, edge.spec)
        totals[edge.index].add_through(edge.path, fit, owned or fit._buffer is not gradient._buffer)

    def report(node: Node, totals: dict[int, Sum]) -> None:
        for index, total in totals.items():
            if (node, index) in wanted if wanted is not None else type(node) is Leaf:
                arrived(node, index, total)

    for start, gradient in seeds:
        if start.node in live:
            send(start, gradient, False)

    def visit(node: Node) -> None:
        totals = sums.pop(node, {})
        if wanted is not None:
            report(node, totals)
        given, may_own = {index: total.value() for index, total in totals.items()}, wanted is None
        if first is not None:
            places = {i for i, edge in enumerate(node.edges) if edge and edge.node in urgent}
            if (other := split_off(node, places)) is not None:
                rest.extend((Edge(other, i, (), other.specs[i]), g) for i, (g, _) in given.items())
                may_own = False
        for edge, (gradient, owned) in zip(node.edges, _step(node, given, may_own), strict=False):
            if edge is not None and gradient is not None and edge.node in live:
                send(edge, gradient, owned)
        for edge in node.edges:
            if edge is not None and edge.node in users:
                users[edge.node] -= 1
                if not users[edge.node]:
                    report(edge.node, sums.pop(edge.node, {}))
        if not retain:
            node.backward, node.saved, node.edges = None, (), ()

    for scope, group in groupby(nodes, attrgetter("scope")):
        with nullcontext() if scope is None else scope():
            for node in group:
                visit(node)
    for node, totals in sums.items():
        report(node, totals)
    return rest


def _step(
    node: Node, given: dict[int, tuple[DTensor, bool]], may_own: bool
) -> list[tuple[Any, bool]]:
    """Run one node, and return for each edge its gradient and whether nothing else refers to that."""
    if not given:
        return []
    if node.severed:
        warnings.warn(_SEVERED.format(node.name), RuntimeWarning, stacklevel=user_frame()[1])
    if isinstance(node, Write):
        gradient, owned = given[0]
        if node.edges[0] is None:
            return [(None, False), (follow(gradient, node.path), False)]
        before, part = unwrite(gradient, owned and may_own, node.path)
        return [(before, True), (part, owned and may_own and len(node.path) == 1)]
    assert node.backward is not None
    incoming = [given[i][0] if i in given else None for i in range(len(node.specs))]
    results = _recorded(node, incoming) if STATE.recording else node.backward(*incoming)
    others = [g for g, owned in given.values() if not (owned and may_own)] + [
        s.tensor for s in node.saved
    ]
    families = [t._shared().family for t in (*others, *results) if t is not None]
    if len(families) == len(set(families)):
        return [(t, True) for t in results]
    shared = Counter(families)
    return [(t, t is not None and shared[t._buffer.family] == 1) for t in results]


def _recorded(node: Node, incoming: list[Any]) -> Sequence[Any]:
    """Run a node's backward so that its results have derivatives, or else raise when those are used."""
    assert node.backward is not None
    if isinstance(node.backward, Derivatives):
        return node.backward.recorded(node, incoming)
    if node.any_order:
        return node.backward(*incoming)
    with GradMode(False):
        results = [g if g is None else twin(g.copy()) for g in node.backward(*incoming)]
    error = NotImplementedError(f"{node.name} has no second derivative")

    def refuse(*_: Any) -> NoReturn:
        raise error

    made = [g for g in results if g is not None]
    attach(node.name, made, [*map(edge_of, incoming), *node.edges], refuse)
    for level in FORWARD.levels:  # The node's edges don't tell whether its operands had tangents.
        for gradient in made:
            level.give(gradient, error)
    return results


def _needed(
    roots: Sequence[Node], wanted: set[tuple[Node, int]] | None
) -> tuple[list[Node], set[Node]]:
    """Return the nodes that must run, in order and checked, and all nodes that gradients must reach."""
    reached, stack = set(roots), list(roots)
    # What is older than every input can't lead to one.
    first = min((node.serial for node, _ in wanted or ()), default=0)
    while stack:
        for edge in stack.pop().edges:
            if edge is not None and edge.node not in reached and edge.node.serial >= first:
                reached.add(edge.node)
                stack.append(edge.node)
    ordered = sorted((node for node in reached if type(node) is not Leaf), key=attrgetter("serial"))
    live = reached
    if wanted is not None:
        live, candidates, ordered = {node for node, _ in wanted}, ordered, []
        for node in candidates:
            # A used-up node has lost its edges, so it may have led to any input older than it.
            used_up = node.backward is None and node.serial > first and node not in live
            if used_up or any(edge is not None and edge.node in live for edge in node.edges):
                live.add(node)
                ordered.append(node)
    for node in ordered:
        if node.backward is None:
            raise RuntimeError(
                f"backward reached {node.name} a second time, but the first pass freed what it had "
                "saved: pass retain_graph=True to that one, or compute the result again"
            )
        if any(saved.tensor is None and saved.redo is None for saved in node.saved):
            raise RuntimeError(
                f"a value that {node.name} saved for backward was overwritten under ht.no_grad() or "
                "by an optimizer step: run backward before that write, or write to a copy"
            )
    return ordered[::-1], live


def other_sources(start: Edge, leaves: Sequence[Edge], since: int) -> list[Edge]:
    """Return where a history leaves what was recorded after serial ``since``, but for some leaves."""
    seen, stack, found = {edge.node for edge in leaves}, [start], []
    while stack:
        if (node := (edge := stack.pop()).node) not in seen:
            seen.add(node)
            if type(node) is Leaf or node.serial < since:
                found.append(edge)
            else:
                stack += filter(None, node.edges)
    return found


def seed(tensor: DTensor, edge: Edge, gradient: Any) -> Seed:
    """Check the gradient that a user gives for a tensor. None stands for ones."""
    if gradient is None and not explaining() and not (spec := tensor._spec).partial:
        ones = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
        ones.fill(1)
        return edge, wrap(ones, spec)
    if gradient is None:
        return edge, spread(1, tensor.spec)
    return edge, matching(tensor, gradient, "backward: the gradient")


def matching(tensor: DTensor, given: Any, role: str) -> DTensor:
    """Return a user's gradient or tangent for a tensor as a tensor, after checking that it fits."""
    if getattr(given, "mesh", tensor.mesh) is not tensor.mesh:
        raise ValueError(f"{role} is on {given.mesh}, but the tensor on {tensor.mesh}")
    found = as_tensor(given, tensor.mesh)
    if found.shape != tensor.shape:
        raise ValueError(f"{role} has shape {found.shape}, but the tensor {tensor.shape}")
    return found
