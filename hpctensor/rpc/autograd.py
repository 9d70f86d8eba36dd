"""Backward across ranks, with gradients kept for each context.

A pass first follows the history to find the gradient edges that it will reach, so nobody waits for the
gradient of an unused result. Then every rank runs the engine once, over its own part. A departure
waits there for its gradient, which can't deadlock: each rank works backward in time, and a tensor
left before it arrived.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from hpctensor.autograd import backward as engine
from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import Edge, Leaf, Node, edge_of
from hpctensor.autograd.local_tensors import ToLocal
from hpctensor.core.state import STATE, GradMode
from hpctensor.core.tensor import DTensor
from hpctensor.rpc.calls import RRef, remote, rpc_sync, wait_all
from hpctensor.rpc.future import Future
from hpctensor.rpc.grad_edges import RUNNING, Arrival, Departure, GradEdge
from hpctensor.rpc.refcounts import Claim
from hpctensor.rpc.scope import SCOPE, adopt
from hpctensor.rpc.session import current

_serials = itertools.count(1)
#: This rank's open contexts, each with the store of every rank that its gradients have reached.
_open: dict[int, dict[int, RRef]] = {}


class Gradients(Mapping[DTensor, DTensor]):
    """Leaves' gradients. It goes by identity, as ``==`` is elementwise."""

    def __init__(self, pairs: Iterable[tuple[DTensor, DTensor]] = ()) -> None:
        self._pairs = {id(pair[0]): pair for pair in pairs}

    def __getitem__(self, tensor: DTensor) -> DTensor:
        if id(tensor) not in self._pairs:
            raise KeyError("no gradient of this context has reached that tensor, on this rank")
        return self._pairs[id(tensor)][1]

    def __iter__(self) -> Iterator[DTensor]:
        return (tensor for tensor, _ in self._pairs.values())

    def __len__(self) -> int:
        return len(self._pairs)

    def __reduce__(self) -> Any:
        return Gradients, (list(self._pairs.values()),)


class Store:
    """The gradients of one context on one rank."""

    def __init__(self) -> None:
        self._found: dict[Leaf, DTensor] = {}
        self._lock = threading.Lock()

    def add(self, leaf: Leaf, gradient: DTensor) -> None:
        """Add to a leaf's gradient, without changing one that was handed out."""
        with self._lock:
            self._found[leaf] = self._found[leaf] + gradient if leaf in self._found else gradient

    def gradients(self) -> Gradients:
        """Return the gradients so far of the tensors that are still alive."""
        pairs = ((leaf.tensor(), g) for leaf, g in self._found.copy().items() if leaf.tensor)
        return Gradients((tensor, g) for tensor, g in pairs if tensor is not None)


@contextmanager
def context() -> Iterator[int]:
    """Record the tensors that this thread's calls carry between ranks: ``with context() as ctx``.

    Calls that those make are recorded too. ``ctx`` is a number that any rank may use until the block
    ends, which frees the gradients. Nothing communicates.
    """
    agent = current()
    if SCOPE.context is not None:
        raise RuntimeError("this thread is already in an rpc context, and they don't nest")
    ctx = next(_serials) * agent.size + agent.rank
    _open[ctx] = {}
    adopt(ctx, STATE.recording)
    try:
        yield ctx
    finally:
        adopt(None, STATE.recording)
        del _open[ctx]


def stores(ctx: int, ranks: Iterable[int]) -> dict[int, RRef]:
    """Return a context's stores on some ranks. The rank that opened it keeps them alive."""
    agent = current()
    if type(ctx) is not int:
        raise TypeError(f"a context is what `with rpc.context() as ctx` gives, not {ctx!r}")
    if ctx % agent.size != agent.rank:
        found: dict[int, RRef] = rpc_sync(ctx % agent.size, stores, (ctx, list(ranks)), None, None)
        return found
    if (known := _open.get(ctx)) is None:
        raise RuntimeError(f"the rpc context {ctx} is not open: use it inside its `with` block")
    return {
        rank: known.get(rank) or known.setdefault(rank, remote(rank, Store, timeout=None))
        for rank in ranks
    }


def get_gradients(ctx: int) -> Mapping[DTensor, DTensor]:
    """Return a context's gradients of this rank's leaves, so far, by tensor.

    On another rank than the one that opened the context, this asks that one.
    """
    (store,) = stores(ctx, [current().rank]).values()
    gradients: Gradients = store.local_value().gradients()
    return gradients


class _Stopped(Exception):
    """Another part of the pass has failed."""


class _Part:
    """One rank's share of a backward pass."""

    def __init__(self, seeds: Sequence[engine.Seed] = ()) -> None:
        self._seeds, self._seen = list(seeds), set[Node]()
        self._is_callers = bool(seeds)
        self._leaves: list[Leaf] = []
        self._inbox: dict[object, Future] = {}
        self._deliveries: list[Future] = []
        self._parts: dict[int, RRef] = {}

    def reach(self, departures: list[Claim]) -> list[Claim]:
        """Follow the history from the seeds and from departures. Return the new ones that it meets."""
        stack = [edge.node for edge, _ in self._seeds] if not self._seen else []
        stack += [claim.value() for claim in departures]
        origins = []
        while stack:
            if (node := stack.pop()) in self._seen:
                continue
            self._seen.add(node)
            if type(node) is Leaf:
                self._leaves.append(node)
            elif node.backward is None:
                raise RuntimeError(
                    f"rpc.backward reached {node.name} a second time, but the first pass freed "
                    "what it had saved: pass retain_graph=True to that one, or compute it again"
                )
            if isinstance(node, ToLocal) and node.key[0].size > 1 and not self._is_callers:
                raise RuntimeError(
                    "rpc.backward reached a result of to_local on another rank, and the gradient of "
                    "that is collective: .detach() it before it is sent"
                )
            if isinstance(node, GradEdge):
                self._seeds.append((node.dummy, spread(0, node.dummy.spec)))
            if isinstance(node, Departure):
                self._inbox[node.token] = current().future()
            if isinstance(node, Arrival):
                origins.append(node.origin)
            stack += [edge.node for edge in node.edges if edge is not None]
        return origins

    def run(self, parts: dict[int, RRef], store: RRef, retain: bool) -> None:
        """Run the engine. A failure stops all parts, and only the one that failed raises."""
        self._parts, outer, RUNNING.courier = parts, RUNNING.courier, self
        try:
            ends = [Edge(leaf, 0, (), leaf.specs[0]) for leaf in self._leaves]
            found = engine.gradients(self._seeds, ends, retain, sparse=True)
            for leaf, gradient in zip(self._leaves, found, strict=True):
                if gradient is not None:
                    store.local_value().add(leaf, gradient)
        except _Stopped:
            pass
        except BaseException:
            _stop_all(parts)
            raise
        finally:
            self._parts, RUNNING.courier = {}, outer  # Else the parts would keep each other alive.
        wait_all(self._deliveries)

    def take(self, token: object) -> DTensor | None:
        gradient: DTensor | None = self._inbox[token].wait()
        return gradient

    def give(self, origin: Claim, gradient: DTensor | None) -> None:
        parts = self._parts

        def check(delivery: Future) -> None:
            try:
                delivery.wait()
            except Exception:
                _stop_all(parts)
                raise

        self._deliveries.append(
            parts[origin.owner].rpc_async(None).put(origin, gradient).then(check)
        )

    def put(self, departure: Claim, gradient: DTensor | None) -> None:
        """Take delivery of a gradient."""
        self._inbox[departure.value().token]._resolve(gradient)

    def stop(self) -> None:
        """Stop waiting for gradients."""
        for future in self._inbox.values():
            future._fail(_Stopped, "")


def _stop_all(parts: dict[int, RRef]) -> None:
    for part in parts.values():
        part.rpc_async(None).stop()


def backward(ctx: int, roots: Sequence[DTensor], retain_graph: bool = False) -> None:
    """Add the gradients of some losses to a context, on every rank that their history reaches.

    Only this rank calls it, unless the history crosses a larger mesh, as by ``ht.from_local``: then
    each of its ranks does, in its own context. No ``.grad`` changes: see :func:`get_gradients`.

    Parameters
    ----------
    ctx : int
        From :func:`context`.
    roots : sequence of DTensor
        Tensors of this rank's, each of one element.
    retain_graph : bool, optional
        Keep the saved values, so that backward can run through them again.
    """
    me = current().rank
    if not isinstance(roots, list | tuple) or not all(isinstance(x, DTensor) for x in roots):
        raise TypeError(f"rpc.backward takes a list of tensors, such as [loss], not {roots!r}")
    seeds = []
    for root in roots:
        if root.size != 1:
            raise ValueError(f"rpc.backward: a loss has one element, not shape {root.shape}")
        if (edge := edge_of(root)) is None:
            raise RuntimeError(
                "rpc.backward: the loss does not require a gradient: it must be computed, outside "
                "ht.no_grad(), from a tensor with requires_grad=True"
            )
        seeds.append(engine.seed(root, edge, None))
    with GradMode(False):
        mine = _Part(seeds)
        parts, origins = {me: RRef(mine)}, mine.reach([])
        while origins:
            by_rank = defaultdict(list)
            for origin in origins:
                by_rank[origin.owner].append(origin)
            parts |= {rank: remote(rank, _Part, timeout=None) for rank in by_rank.keys() - parts}
            waves = wait_all([parts[r].rpc_async(None).reach(x) for r, x in by_rank.items()])
            origins = [origin for wave in waves for origin in wave]
        kept = stores(ctx, parts)
        others = [
            parts[rank].rpc_async(None).run(parts, kept[rank], retain_graph)
            for rank in parts.keys() - {me}
        ]
        try:
            mine.run(parts, kept[me], retain_graph)
        finally:
            wait_all(others)
