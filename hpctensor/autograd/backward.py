"""Backward passes: where they start, and where their gradients end up."""

from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any

from hpctensor.autograd.accumulation import add_to, is_pending, is_unsynced
from hpctensor.autograd.buckets import Buckets
from hpctensor.autograd.cotangents import follow, spread
from hpctensor.autograd.graph import FORWARD, Edge, Leaf, Node, sever
from hpctensor.autograd.row_sparse import RowSparse
from hpctensor.autograd.sums import Sum
from hpctensor.autograd.walk import Seed as Seed
from hpctensor.autograd.walk import run
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import STATE, GradMode, explaining, setting
from hpctensor.core.tensor import DTensor, wrap


def _mode(create_graph: bool) -> AbstractContextManager[None]:
    """A pass is itself recorded if that is asked for, and inside ``ht.jvp`` it carries tangents."""
    if not create_graph and FORWARD.levels and STATE.recording:
        return setting(STATE, taping=False)
    return GradMode(create_graph)


def accumulate(
    seeds: Sequence[Seed],
    retain: bool,
    create_graph: bool = False,
    only: Sequence[Leaf] | None = None,
) -> None:
    """Send gradients back from some edges, and add to the ``grad`` of each leaf, or ``only`` some."""
    buckets, reached = Buckets(), list[Any]()

    def arrived(leaf: Node, index: int, total: Sum) -> None:
        assert isinstance(leaf, Leaf)
        reached.append(leaf)
        defer = is_unsynced(leaf) and not STATE.recording
        add_to(leaf, *total.gradient(pending=defer or is_pending(leaf)), buckets, defer)

    with _mode(create_graph):
        run(seeds, None if only is None else {(leaf, 0) for leaf in only}, arrived, retain)
        buckets.flush()
    if retain and not create_graph:  # Another pass is to come, perhaps from these gradients.
        for leaf in reached:
            if not leaf.grad.is_sparse:
                sever(leaf.grad)


class Passes:
    """Backward passes, such as those of micro-batches, whose pending sums are taken only once."""

    def __init__(self, unsynced: Collection[Leaf] = ()) -> None:
        """The sums of the ``unsynced`` leaves stay pending even after ``finish``."""
        self._pending: dict[Leaf, Sum] = {}
        self._unsynced = unsynced

    def run(
        self, seeds: Sequence[Seed], inputs: Sequence[Node] = (), *, split: bool = False
    ) -> list[Seed]:
        """Accumulate gradients. Only those of the leaves ``inputs`` are sure to be in ``grad`` yet.

        With ``split``, do only the work that those need, and return the seeds of all the rest.
        """
        buckets, first = Buckets(), set(inputs)

        def arrived(leaf: Node, index: int, total: Sum) -> None:
            assert isinstance(leaf, Leaf)
            defer = leaf in self._unsynced
            gradient, owned = total.gradient(pending=defer)
            # A gradient that is kept sharded to save memory is reduced at once.
            waits = gradient._spec.partial and gradient._spec.tiling == leaf.grad_spec.tiling
            if (waits or gradient.is_sparse) and not defer and leaf not in first:
                self._pending.setdefault(leaf, Sum(total.spec)).add(gradient, owned)
            else:
                add_to(leaf, gradient, owned, buckets, defer)

        with GradMode(False):
            rest = run(seeds, None, arrived, False, first if split else None)
            buckets.flush()
        return rest

    def finish(self) -> None:
        """Take the pending sums, and add them to their leaves' ``grad``."""
        buckets = Buckets()
        with GradMode(False):
            for leaf in list(self._pending):
                add_to(leaf, *self._pending.pop(leaf).gradient(), buckets, False)
            buckets.flush()


def gradients(
    seeds: Sequence[Seed],
    inputs: Sequence[Edge],
    retain: bool,
    *,
    settled: bool = True,
    create_graph: bool = False,
    independent: bool = False,
    sparse: bool = False,
) -> list[Any]:
    """Return the gradients of some inputs, each in its own spec unless not ``settled``.

    If they are to count as ``independent``, nothing flows on from one input to another. With
    ``sparse``, the gradient of a whole table may be a RowSparse. Inputs that none reaches get None.
    """
    found: dict[tuple[Node, int], Any] = {}
    buckets = Buckets()

    def arrived(node: Node, index: int, total: Sum) -> None:
        gradient, owned = total.gradient() if sparse else total.value()
        if isinstance(gradient, RowSparse):
            found[node, index] = gradient.copy().coalesce() if settled else gradient.copy()
        elif settled:
            spec = total.spec.replace(partial=())
            buckets.deliver(
                gradient, owned and not node.edges, spec, lambda g: found.update({(node, index): g})
            )
        else:
            found[node, index] = gradient

    with _mode(create_graph):
        run(seeds, {(edge.node, edge.index) for edge in inputs}, arrived, retain, None, independent)
        buckets.flush()
        wholes = [found.get((edge.node, edge.index)) for edge in inputs]
        return [
            follow(g.to_dense(), edge.path) if g is not None and edge.path else g
            for g, edge in zip(wholes, inputs, strict=True)
        ]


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
