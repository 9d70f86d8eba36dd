"""The autograd tape: nodes for global tensors, the values that they save, and how writes treat those.

History belongs to the tensor that owns a buffer. A view reaches it through its chain of bases, so
it sees every later write to any view of that buffer.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from operator import attrgetter
from typing import Any, NamedTuple

from hpctensor.core.buffer import Buffer
from hpctensor.core.derivative import Derivative
from hpctensor.core.state import STATE, WATCHERS
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, Scalar, View, wrap
from hpctensor.core.trees import leaves
from hpctensor.core.views import derived
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec

_serials = itertools.count()
#: Makes a named tuple without the Python call that its constructor is.
_new_tuple, _spec = tuple.__new__, attrgetter("_spec")


class Hop(NamedTuple):
    """One step from a tensor with spec ``base`` to a view of it with spec ``view``.

    ``how`` is a Selection, or else the view's ``Alias.again``.
    """

    how: Any
    base: DTensorSpec
    view: DTensorSpec


class Edge(NamedTuple):
    """A differentiable operand with this ``spec``: a view, by ``path``, of result ``index`` of a node."""

    node: "Node"
    index: int  # type: ignore[assignment]
    path: tuple[Hop, ...]
    spec: DTensorSpec


class Node:
    """One recorded operation. ``backward`` maps its results' gradients to one for each edge."""

    __slots__ = ("backward", "edges", "name", "saved", "scope", "serial", "specs")

    def __init__(
        self,
        name: str,
        edges: Sequence[Edge | None],
        specs: Sequence[DTensorSpec],
        backward: Callable[..., Sequence[Any]] | None = None,
        saved: Sequence["Saved"] = (),
    ) -> None:
        self.name, self.edges, self.specs = name, edges, specs
        #: None once a backward pass has used the node up.
        self.backward, self.saved = backward, saved
        self.serial = next(_serials)
        #: If it was made in a jitted call: gives the context in which its backward is recorded too.
        active = STATE.recorder if WATCHERS else None
        self.scope = active and active.call and active.call.backward


class Leaf(Node):
    """Where gradients end up. They take ``grad_spec``, by default the tensor's own."""

    __slots__ = ("grad", "grad_spec", "tensor")

    def __init__(self, spec: DTensorSpec, tensor: DTensor | None = None) -> None:
        self.tensor = None if tensor is None else weakref.ref(tensor)
        self.grad_spec = spec.replace(partial=())
        super().__init__("leaf", (), (self.grad_spec,))
        self.grad: DTensor | None = None


class Write(Node):
    """An assignment to the view at ``path``. Its edges are the owner before it, and the value."""

    __slots__ = ("path",)

    path: tuple[Hop, ...]


class Track(NamedTuple):
    """An owner's current values are result ``index`` of ``node``. It began as ``leaf``, if any."""

    node: Node
    index: int = 0  # type: ignore[assignment]
    leaf: Leaf | None = None


class Saved:
    """A value kept for backward. A recorded write copies it first; any other write spoils it."""

    __slots__ = ("__weakref__", "always_copy", "redo", "tensor")

    def __init__(self, tensor: DTensor, *, always_copy: bool = False) -> None:
        self.always_copy = always_copy
        #: For a value that ht.recompute dropped: the call that brings it back.
        self.redo: Callable[[], None] | None = None
        #: None once it is spoilt or dropped.
        self.tensor: DTensor | None = None
        self.hold(tensor)

    def hold(self, tensor: DTensor) -> None:
        """Keep a tensor's values without its history, which would make a reference cycle."""
        self.tensor = twin(tensor)
        buffer = tensor._shared()
        buffer.plain = False
        family = buffer.family
        if family.saved is None:
            family.saved = weakref.WeakKeyDictionary()
        family.saved[self] = None
        if buffer.log is not None:
            buffer.log.saved.add(family)

    def get(self) -> DTensor:
        """Return the values as they were."""
        if self.redo is not None:
            self.redo()
        assert self.tensor is not None
        return self.tensor


class _Saving(threading.local):
    #: Who is told of each saved value, while ht.recompute runs a function.
    keeper: Callable[[Saved], None] | None = None
    #: Whether other threads may step the weights before this one's backward, as in an rpc context.
    contended = False


SAVING = _Saving()


def save(tensor: DTensor) -> Saved:
    """Keep a tensor for a node's backward."""
    buffer = tensor._buffer
    # The user may refill a NumPy operand before backward, and nothing would tell us.
    exposed = buffer.foreign and not buffer.dense and tensor._spec.is_replicated
    if exposed and tensor._local is not None and edge_of(tensor) is None:
        tensor = _snapshot(tensor)
    saved = Saved(tensor, always_copy=SAVING.contended)
    if SAVING.keeper is not None:
        SAVING.keeper(saved)
    return saved


def twin(tensor: DTensor) -> DTensor:
    """Return a tensor with the same memory, and neither a history nor a base."""
    if (view := tensor._view) is not None and tensor._base is not None:
        view = View(view.geometry, writeable=view.writeable)
    kind = Scalar if isinstance(tensor, Scalar) else DTensor
    return derived(tensor, _same, tensor._spec, view, kind)


def _same(block: Any) -> Any:
    return block


def protect(buffer: Buffer, region: Geometry | None, recorded: bool) -> None:
    """Copy, or else mark as spoilt, the saved values that a write to a region is about to change.

    Which of them are still alive may differ between ranks, so this never communicates.
    """
    watching = buffer.family.saved
    if not watching:
        return
    copies: dict[Any, DTensor] = {}
    # Another thread may save meanwhile, and only this way of listing is atomic.
    for saved in filter(None, [ref() for ref in watching.keyrefs()]):
        tensor = saved.tensor
        if tensor is not None:
            if (
                tensor._buffer is buffer
                and region is not None
                and not region.overlaps(tensor._geometry)
            ):
                continue
            key = (tensor._buffer, tensor._spec, tensor._geometry)
            if not (recorded or saved.always_copy):
                saved.tensor = None
            else:
                saved.tensor = (
                    copies[key] if key in copies else copies.setdefault(key, _snapshot(tensor))
                )
        watching.pop(saved, None)


def _snapshot(tensor: DTensor) -> DTensor:
    if tensor._local is None:
        return wrap(None, tensor._spec)
    order = tensor._geometry.order if tensor.mesh.rank is not None else range(tensor._local.ndim)
    turned = tensor._local.transpose(order)
    block = tensor.mesh.backend.empty(turned.shape, turned.dtype)
    block[...] = turned
    geometry = Geometry.dense(tensor.shape, tensor.itemsize, tensor._geometry.order)
    copy = wrap(block.transpose(sorted(range(block.ndim), key=order.__getitem__)), tensor._spec)
    if geometry.permuted:
        copy._view = View(geometry)
    return copy


def owner_of(tensor: DTensor) -> tuple[DTensor, tuple[Hop, ...]]:
    """Return the tensor that holds a view's history, and the path from it to the view."""
    path: tuple[Hop, ...] = ()
    while (view := tensor._view) is not None and (base := tensor._base) is not None:
        tensor, path = base, (Hop(view.selection or view.again, base._spec, tensor._spec), *path)
    return tensor, path


def edge_of(tensor: Any) -> Edge | None:
    """Return the edge for an operand, or None if no gradient flows to it."""
    if not isinstance(tensor, DTensor) or tensor._buffer.plain:
        return None
    owner, path = (tensor, ()) if tensor._view is None else owner_of(tensor)
    track = owner._track
    if track is None or (path and any(hop.how is None for hop in path)):
        return None
    return _new_tuple(Edge, (track.node, track.index, path, tensor._spec))


def wanted(*operands: Any) -> bool:
    """Tell whether an operation on these operands would be recorded."""
    return STATE.recording and any(edge_of(x) is not None for x in operands)


def set_track(owner: DTensor, track: Track | None) -> None:
    """Give an owner a history. It thereby leaves dispatch's fast path."""
    owner._track = track
    owner._shared().plain = False


def attach(
    name: str,
    results: Sequence[DTensor],
    edges: Sequence[Edge | None],
    backward: Callable[..., Sequence[Any]],
    saved: Sequence[Saved] = (),
) -> None:
    """Record that new tensors were computed from the operands behind ``edges``."""
    node = Node(name, edges, list(map(_spec, results)), backward, saved)
    for index, result in enumerate(results):
        if result._spec.dtype.kind in "fc":
            set_track(result, _new_tuple(Track, (node, index, None)))


def record(op: Any, operands: Sequence[Any], static: dict[str, Any], made: Any) -> None:
    """Record an operator that ran, if any operand has a history."""
    edges = list(map(edge_of, operands))
    results = made if type(made) is tuple else (made,)
    for result in results if any(edges) else ():
        if result._spec.dtype.kind in "fc":
            attach(op.name, results, edges, *_prepared(op, operands, edges, static, made))
            return


def record_mutation(
    op: Any, operands: Sequence[Any], static: dict[str, Any]
) -> Callable[[], None] | None:
    """Prepare for an operator that changes its first operand. Return what records it, once it has run."""
    target, edges = operands[0], [edge_of(x) for x in operands]
    owner, path = owner_of(target)
    if owner._track is None and (not any(edges) or target.dtype.kind not in "fc"):
        return None
    check_writable(owner)
    if any(hop.how is None for hop in path):
        raise RuntimeError(
            "a write through a view as another dtype has no gradient: use ht.no_grad()"
        )
    if op.name == "assign":
        value = edges[1]
    else:
        node = Node(op.name, edges, [target._spec], *_prepared(op, operands, edges, static, None))
        value = Edge(node, 0, (), target._spec)
    write = Write("assign", (edge_of(owner), value), (owner._spec,), lambda gradient: ())
    write.path = path
    return lambda: set_track(owner, Track(write, 0, owner._track and owner._track.leaf))


def check_writable(owner: DTensor) -> None:
    """Refuse a recorded write to a tensor of a class that only optimizers may change."""
    if owner._track is not None and owner._guarded:
        raise RuntimeError(
            f"a {type(owner).__name__} that requires a gradient can't be changed in place while "
            "gradients are recorded: do it under ht.no_grad(), or change a copy"
        )


def _prepared(
    op: Any,
    operands: Sequence[Any],
    edges: Sequence[Edge | None],
    static: dict[str, Any],
    made: Any,
) -> tuple[Callable[..., list[Any]], list[Saved]]:
    """Save what an operator's derivatives need, and return the function that runs them."""
    cases = tuple(map(static.get, op.cases))
    missing, recipe = _recipe(op, tuple(map(bool, edges)), tuple(static), cases)
    saved: dict[int, Saved] = {}
    calls: list[tuple[Derivative, Sequence[int], dict[str, Any]]] = []
    for derivative, places, wants in recipe:
        given = {}
        for name, form, source in wants:
            if form == "static":
                given[name] = static[name]
            elif form == "constant":
                given[name] = source
            else:
                value = made if source == "out" else _source(source, operands, made)
                if form == "value":
                    given[name] = _kept(value, saved)
                else:
                    given[name] = _spec_of(value) if form == "spec" else value._geometry.order
        calls.append((derivative, places, given))
    return Derivatives(op.name, len(edges), type(made) is tuple, missing, calls), [*saved.values()]


def _source(source: Any, operands: Sequence[Any], made: Any) -> Any:
    if type(source) is int:
        return operands[source]
    if source == "extras":
        return made[1:] if type(made) is tuple else ()
    return tuple(operands[source])


@lru_cache(maxsize=4096)
def _recipe(
    op: Any, needed: tuple[bool, ...], static: tuple[str, ...], cases: tuple[Any, ...]
) -> tuple[frozenset[int], list[tuple[Derivative, Sequence[int], list[tuple[str, str, Any]]]]]:
    """Return the operands that lack a derivative, and for each one that applies what it is given."""
    sources: dict[str, Any] = {name: at for at, name in enumerate(op.operand_names[: len(needed)])}
    sources |= {**op.rest, "operands": slice(None), "out": "out", "extras": "extras"}
    missing, recipe = {at for at, need in enumerate(needed) if need}, []
    for derivative in op.derivatives:
        places = derivative.places or range(len(needed))
        fits = all(cases[op.cases.index(k)] == v for k, v in derivative.case.items())
        if missing.isdisjoint(places) or not fits:
            continue
        wants: list[tuple[str, str, Any]] = []
        for name in derivative.wants:
            stem, _, form = name.rpartition("_")
            if name in static:
                wants.append((name, "static", None))
            elif name in sources:
                wants.append((name, "value", sources[name]))
            elif form in ("spec", "order") and stem in sources:
                wants.append((name, form, sources[stem]))
            elif name == "needs":
                wants.append((name, "constant", tuple(at in missing for at in places)))
        recipe.append((derivative, places, wants))
        missing.difference_update(places)
    return frozenset(missing), recipe


@dataclass(slots=True)
class Derivatives:
    """An operator's backward: a call for each of its derivatives, with the values that it needs."""

    name: str
    operands: int
    several: bool
    #: The operands that need a gradient and have no derivative.
    missing: frozenset[int]
    calls: list[tuple[Derivative, Sequence[int], dict[str, Any]]]

    def __call__(self, *gradients: Any) -> list[Any]:
        if self.missing:
            raise NotImplementedError(
                f"{self.name} has no gradient with respect to operand {min(self.missing)}, as it "
                "was called: .detach() that operand if it is meant to be a constant"
            )
        found: list[Any] = [None] * self.operands
        for derivative, places, given in self.calls:
            restored = {k: _restored(v) for k, v in given.items()} if given else given
            values = derivative.function(gradients if self.several else gradients[0], **restored)
            if not derivative.joint:
                found[places[0]] = values
                continue
            for place, value in zip(places, values, strict=True):
                if place < self.operands:
                    found[place] = value
        return found


def split_off(node: Node, urgent: set[int]) -> Node | None:
    """Move the derivatives that serve none of these operands to a new node, if there are any."""
    whole = node.backward
    if not isinstance(whole, Derivatives):
        return None
    if not (later := [call for call in whole.calls if urgent.isdisjoint(call[1])]):
        return None
    node.backward = replace(whole, calls=[c for c in whole.calls if not urgent.isdisjoint(c[1])])
    saved = [x for x in leaves([given for _, _, given in later]) if type(x) is Saved]
    edges = [None if place in urgent else edge for place, edge in enumerate(node.edges)]
    return Node(node.name, edges, node.specs, replace(whole, calls=later), saved)


# Not closures: one that calls itself is a cycle, which would keep saved values until a collection.
def _kept(value: Any, saved: dict[int, Saved]) -> Any:
    if type(value) is tuple:
        return tuple(_kept(item, saved) for item in value)
    if not isinstance(value, DTensor):
        return value
    return saved[id(value)] if id(value) in saved else saved.setdefault(id(value), save(value))


def _spec_of(value: Any) -> Any:
    return tuple(map(_spec_of, value)) if type(value) is tuple else getattr(value, "_spec", None)


def _restored(value: Any) -> Any:
    if type(value) is Saved:
        return value.get()
    return tuple(map(_restored, value)) if type(value) is tuple else value


SPECIALS.update({"tape": record, "tape write": record_mutation, "protect": protect})
