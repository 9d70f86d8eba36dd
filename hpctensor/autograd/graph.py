"""The graph that the tape is made of, and how a tensor leads into it.

History belongs to the tensor that owns a buffer. A view reaches it through its chain of bases, so
it sees every later write to any view of that buffer. Forward mode's tangents are kept there too.
"""

import itertools
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hpctensor.core.state import STATE, WATCHERS
from hpctensor.core.tensor import DTensor, Scalar, View
from hpctensor.core.views import derived
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.dtypes import is_inexact

serials = itertools.count()
#: Makes a named tuple without the Python call that its constructor is.
new_tuple = tuple.__new__

#: By the ``Level`` of each ``ht.jvp`` in progress: an owner's tangent, or the error that it has none.
Tangents = Mapping[Any, DTensor | Exception]


class _Forward(threading.local):
    #: How many calls of ``ht.jvp`` are in progress.
    depth = 0
    #: Those whose tangents operators carry on, outermost first. A tangent's own work has only outer ones.
    levels: tuple[Any, ...] = ()


FORWARD = _Forward()


class Hop(NamedTuple):
    """One step from a tensor with spec ``base`` to a view of it with spec ``view``.

    ``how`` is a Selection, or else the view's ``Alias.again``.
    """

    how: Any
    base: DTensorSpec
    view: DTensorSpec


class Edge(NamedTuple):
    """A differentiable operand with this ``spec``: a view, by ``path``, of result ``index`` of a node.

    Inside ``ht.jvp`` it may have its owner's tangents, with or without a node. Nodes never keep those.
    """

    node: "Node"
    index: int  # type: ignore[assignment]
    path: tuple[Hop, ...]
    spec: DTensorSpec
    tangents: Tangents | None = None


class Node:
    """One recorded operation. ``backward`` maps its results' gradients to one for each edge."""

    __slots__ = (
        "__weakref__", "any_order", "backward", "edges", "name", "oldest", "saved", "scope",
        "serial", "severed", "specs",
    )  # fmt: skip
    #: Whether its history goes on where this rank can't see it, and so may lead to any older node.
    remote = False
    #: Whether other ranks need it to run, even if nothing that this rank wants lies behind it.
    joins_ranks = False
    #: Whether its backward takes a RowSparse. Other nodes get such a gradient made dense.
    takes_sparse = False

    def __init__(
        self,
        name: str,
        edges: Sequence[Edge | None],
        specs: Sequence[DTensorSpec],
        backward: Callable[..., Sequence[Any]] | None = None,
        saved: Sequence[Any] = (),
    ) -> None:
        self.name, self.edges, self.specs = name, edges, specs
        #: None once a backward pass has used the node up.
        self.backward, self.saved = backward, saved
        self.serial = next(serials)
        #: Whether recording ``backward`` gives its right derivatives. If not, those raise.
        self.any_order = False
        #: If an operand's history was left out: the track that says why.
        self.severed: Track | None = None
        #: If its history starts only at the arguments of transforms: the serial of the oldest.
        self.oldest = 0
        if FORWARD.depth:
            self.oldest = min([edge.node.oldest for edge in edges if edge], default=0)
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
        #: A tensor or a RowSparse, once a gradient has arrived.
        self.grad: Any = None


class Write(Node):
    """An assignment to the view at ``path``. Its edges are the owner before it, and the value."""

    __slots__ = ("path",)

    path: tuple[Hop, ...]


class Track(NamedTuple):
    """An owner's current values are result ``index`` of ``node``. It began as ``leaf``, if any."""

    node: Node | None
    index: int = 0  # type: ignore[assignment]
    leaf: Leaf | None = None
    tangents: Tangents | None = None


#: By the id of each track that ``severance`` has made: where such a tensor comes from, and the remedy.
SEVERANCES: dict[int, str] = {}


def severance(reason: str) -> Track:
    """Return a track, to keep for ever, for tensors whose history was left out and their results."""
    SEVERANCES[id(track := Track(None))] = reason
    return track


SEVERED = severance(
    "a gradient that was taken without create_graph=True, so it counts as a constant. Pass "
    "create_graph=True where it is taken, or .detach() it if that is meant"
)


def twin(tensor: DTensor) -> DTensor:
    """Return a tensor with the same memory, and neither a history nor a base."""
    if (view := tensor._view) is not None and tensor._base is not None:
        view = View(view.geometry, writeable=view.writeable)
    kind = Scalar if isinstance(tensor, Scalar) else DTensor
    return derived(tensor, _same, tensor._spec, view, kind)


def _same(block: Any) -> Any:
    return block


def owner_of(tensor: DTensor) -> tuple[DTensor, tuple[Hop, ...]]:
    """Return the tensor that holds a view's history, and the path from it to the view."""
    path: tuple[Hop, ...] = ()
    while (view := tensor._view) is not None and (base := tensor._base) is not None:
        hop = new_tuple(Hop, (view.selection or view.again, base._spec, tensor._spec))
        tensor, path = base, (hop, *path)
    return tensor, path


def edge_of(tensor: Any) -> Edge | None:
    """Return the edge for an operand, or None if no derivative flows through it."""
    if not isinstance(tensor, DTensor) or tensor._buffer.plain:
        return None
    owner, path = (tensor, ()) if tensor._view is None else owner_of(tensor)
    if (track := owner._track) is None:
        return None
    node, index, _, tangents = track
    if node is None and not tangents:
        return None
    for hop in path:
        if hop.how is None:
            return None
    return new_tuple(Edge, (node, index, path, tensor._spec, tangents))


def taped(edge: Edge | None) -> Edge | None:
    """Return what a node may keep of an edge."""
    if edge is None or edge.tangents is None:
        return edge
    return None if edge.node is None else new_tuple(Edge, (*edge[:4], None))


def set_track(owner: DTensor, track: Track | None) -> None:
    """Give an owner a history. It thereby leaves dispatch's fast path."""
    owner._track = track
    owner._shared().plain = False


def sever(gradient: DTensor, why: Track = SEVERED) -> None:
    """Mark a tensor without history as one whose derivatives were left out."""
    owner = gradient._owner
    if owner._track is None and is_inexact(owner._spec.dtype):
        set_track(owner, why)


def any_severed(operands: Sequence[Any]) -> Track | None:
    """Return the mark that ``sever`` has given any of these."""
    for x in operands:
        if isinstance(x, DTensor):
            track: Track | None = (x if x._base is None else x._owner)._track
            if track is not None and id(track) in SEVERANCES:
                return track
    return None


def linked(values: DTensor, edge: Edge | None, name: str) -> DTensor:
    """Give a tensor that nobody else has seen the history behind an edge, through a node of its own."""
    if edge is not None and edge.node is not None:
        node = Node(name, [taped(edge)], [values._spec], _passed_on)
        node.any_order = True
        set_track(values, Track(node))
    return values


def _passed_on(gradient: DTensor) -> list[DTensor]:
    return [gradient]
