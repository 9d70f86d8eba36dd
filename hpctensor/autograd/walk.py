"""One walk back over the tape. Nodes run in reverse order of creation, which all ranks agree on."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any, NoReturn

from hpctensor.autograd.accumulation import is_pending, is_unsynced
from hpctensor.autograd.cotangents import fitted, follow, spread, unwrite
from hpctensor.autograd.derivatives import LARGEST, SMALLEST, Derivatives, Factors, split_off
from hpctensor.autograd.graph import FORWARD, SEVERANCES, Edge, Leaf, Node, Write, edge_of, twin
from hpctensor.autograd.local_tensors import note_calls
from hpctensor.autograd.row_sparse import Gradient, RowSparse
from hpctensor.autograd.stencils import Spares, scaled
from hpctensor.autograd.sums import Edit, Sum
from hpctensor.autograd.tape import attach
from hpctensor.core.state import STATE, GradMode, eager, setting, user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec

Seed = tuple[Edge, Gradient]


def run(
    seeds: Sequence[Seed],
    wanted: set[tuple[Node, int]] | None,
    arrived: Callable[[Node, int, Sum], None],
    retain: bool,
    first: set[Node] | None = None,
    independent: bool = False,
) -> list[Seed]:
    """Call ``arrived`` with the gradient of each wanted result, by default of each leaf.

    Work that leads to none of the leaves ``first`` is left undone, and its seeds are returned.
    """
    if STATE.autocast:  # Gradients are computed in the dtypes that forward has chosen.
        with setting(STATE, autocast=()):
            return run(seeds, wanted, arrived, retain, first, independent)
    walk = _Walk([edge.node for edge, _ in seeds], wanted, first, arrived, independent)
    note_calls(walk.nodes)
    for start, gradient in seeds:
        walk.send(start, gradient, False)
    for scope, group in groupby(walk.nodes, attrgetter("scope")):
        with nullcontext() if scope is None else scope():
            for node in group:
                walk.visit(node)
                if not retain:
                    node.backward, node.saved, node.edges = None, (), ()
                for saved in node.saved:
                    if saved.remake is not None:
                        saved.drop(saved.remake)
            while walk.sliced:
                walk.sliced.popitem()[0].settle()
    for node, totals in walk.sums.items():
        walk.report(node, totals)
    return walk.rest


class _Walk:
    """One pass: the nodes in their order, and the gradients that have reached them so far."""

    def __init__(
        self,
        roots: Sequence[Node],
        wanted: set[tuple[Node, int]] | None,
        first: set[Node] | None,
        arrived: Callable[[Node, int, Sum], None],
        independent: bool,
    ) -> None:
        self.nodes, self._live = _needed(roots, wanted, independent)
        self._wanted, self._arrived, self._splits = wanted, arrived, first is not None
        self._inputs = {node for node, _ in wanted or ()}
        self._urgent = urgent = self._live if first is None else set(first)
        if first is not None:
            for node in reversed(self.nodes):
                if any(edge is not None and edge.node in urgent for edge in node.edges):
                    urgent.add(node)
            self.nodes = [node for node in self.nodes if node in urgent]
        self.rest: list[Seed] = []
        self._spares: Spares = {}
        self.sums: dict[Node, dict[int, Sum]] = {}
        #: The sums that slices have been added to under jit, in order.
        self.sliced: dict[Sum, None] = {}
        # A leaf is finished as soon as its last user has run, which frees its addends early.
        self._users = Counter(
            [e.node for node in self.nodes for e in node.edges if e and type(e.node) is Leaf]
        )

    def send(self, edge: Edge, gradient: Any, owned: bool, factor: float = 1) -> None:
        """Add a multiple of a gradient to the sum at the end of an edge."""
        node, index, path, spec, _ = edge
        if node not in self._urgent:
            if node in self._live:
                self.rest.append((edge, scaled(_whole(gradient, spec), factor)))
            return
        if (totals := self.sums.get(node)) is None:
            totals = self.sums[node] = {}
        if (total := totals.get(index)) is None:
            defers = bool(path) and type(node) is Leaf and (is_unsynced(node) or is_pending(node))
            total = totals[index] = Sum(node.specs[index], self._spares, defers)
        if type(gradient) is Edit:
            total.edit(path, gradient.change)
            return
        if type(gradient) is RowSparse:
            if path:
                gradient, owned = gradient.to_dense(), True
        elif gradient._spec is not spec:
            fit = fitted(gradient, spec)
            gradient, owned = fit, owned or fit._buffer is not gradient._buffer
        if path:
            total.add_through(path, gradient, owned, factor)
            if not eager():
                self.sliced[total] = None
        else:
            total.add(gradient, owned, factor)

    def report(self, node: Node, totals: dict[int, Sum]) -> None:
        """Hand over those of a node's gradients that were asked for."""
        for index, total in totals.items():
            if (node, index) in self._wanted if self._wanted is not None else type(node) is Leaf:
                self._arrived(node, index, total)

    def visit(self, node: Node) -> None:
        """Carry a node's gradients on to its operands."""
        if totals := self.sums.pop(node, None):
            if node.severed:
                message = (
                    f"backward: an operand of {node.name} comes from {SEVERANCES[id(node.severed)]}"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1])
            # What has been handed over must not be written to.
            if not (may_own := node not in self._inputs):
                self.report(node, totals)
            if type(node.backward) is Factors:
                self._scale(node.edges, node.backward, totals[0], may_own)
            else:
                self._derive(node, totals, may_own)
            for total in totals.values():
                self.sliced.pop(total, None)
        for edge in node.edges:
            if edge is not None and type(leaf := edge.node) is Leaf:
                self._users[leaf] -= 1
                if not self._users[leaf]:
                    self.report(leaf, self.sums.pop(leaf, {}))

    def _scale(self, edges: Sequence[Any], factors: Factors, total: Sum, may_own: bool) -> None:
        gradient, factor, owned = total.factored()
        if not SMALLEST <= abs(factor) <= LARGEST:
            gradient, factor, owned = gradient * factor, 1, True
        ways = [(e, own) for e, own in zip(edges, factors, strict=False) if e and own is not None]
        for edge, own in ways:
            self.send(edge, gradient, owned and may_own and len(ways) == 1, factor * own)

    def _derive(self, node: Node, totals: dict[int, Sum], may_own: bool) -> None:
        value = Sum.gradient if node.takes_sparse else Sum.value
        given: dict[int, Any] = {index: value(total) for index, total in totals.items()}
        if self._splits:
            places = {i for i, edge in enumerate(node.edges) if edge and edge.node in self._urgent}
            if (other := split_off(node, places)) is not None:
                self.rest += [
                    (Edge(other, i, (), other.specs[i]), g) for i, (g, _) in given.items()
                ]
                may_own = False
        backward = node.backward
        if self._wanted is not None and type(backward) is Derivatives:
            live = {i for i, edge in enumerate(node.edges) if edge and edge.node in self._live}
            backward = backward.serving(live)
        found = _step(node, backward, given, may_own)
        for edge, (gradient, owned) in zip(node.edges, found, strict=False):
            if edge is not None and gradient is not None:
                self.send(edge, gradient, owned)


def _whole(gradient: Any, spec: DTensorSpec) -> Any:
    if type(gradient) is Edit:
        change, gradient = gradient.change, spread(0, spec)
        change(gradient)
    return gradient


def _step(
    node: Node, backward: Any, given: dict[int, tuple[DTensor, bool]], may_own: bool
) -> list[tuple[Any, bool]]:
    """Run one node, and return for each edge its gradient and whether nothing else refers to that."""
    if isinstance(node, Write):
        gradient, owned = given[0]
        if node.edges[0] is None:
            return [(None, False), (follow(gradient, node.path), False)]
        before, part = unwrite(gradient, owned and may_own, node.path)
        return [(before, True), (part, owned and may_own and len(node.path) <= 1)]
    incoming = [given[i][0] if i in given else None for i in range(len(node.specs))]
    results = list(_recorded(node, backward, incoming) if STATE.recording else backward(*incoming))
    if node.takes_sparse:
        return [(t, False) for t in results]
    # Only tensors can share memory, so the others step aside while that is looked into.
    edits = {at: x for at, x in enumerate(results) if type(x) in (Edit, RowSparse)}
    for at, edit in edits.items():
        results[at] = edit.start if type(edit) is Edit else None
    others = [g for g, owned in given.values() if not (owned and may_own)]
    others += [saved.tensor for saved in node.saved]
    families = [t._shared().family for t in (*others, *results) if t is not None]
    if len(families) == len(set(families)):
        found = [(t, True) for t in results]
    else:
        shared = Counter(families)
        found = [(t, t is not None and shared[t._buffer.family] == 1) for t in results]
    for at, edit in edits.items():
        (start, owned), edge = found[at], node.edges[at]
        if start is not None and edge is not None:
            if not (owned and start._writeable and start._spec is edge.spec):
                start = spread(start, edge.spec)
            edit.change(start)
        found[at] = edit if start is None else start, True
    return found


def _recorded(node: Node, backward: Any, incoming: list[Any]) -> Sequence[Any]:
    """Run a node's backward so that its results have derivatives, or else raise when those are used."""
    if isinstance(backward, Derivatives):
        return backward.recorded(node, incoming)
    if node.any_order:
        return backward(*incoming)  # type: ignore[no-any-return]
    with GradMode(False):
        results = [g if g is None else twin(g.copy()) for g in backward(*incoming)]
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
    roots: Sequence[Node], wanted: set[tuple[Node, int]] | None, independent: bool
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
            if independent and node in live:
                continue
            # A used-up node has lost its edges, so it may have led to any input older than it.
            hidden = node.backward is None or node.joins_ranks or (node.remote and STATE.recording)
            may_lead = hidden and node.serial > first and node not in live
            if may_lead or any(edge is not None and edge.node in live for edge in node.edges):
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
