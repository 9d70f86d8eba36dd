"""Gradients between a tensor on a mesh and the ranks' own tensors, each on its one-rank mesh.

The ranks' own histories differ, but their backward passes must meet at the same collective nodes.
``from_local`` sees to that, by giving zero gradients to whatever a rank's own history leaves out.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from hpctensor.autograd.cotangents import spread
from hpctensor.autograd.graph import FORWARD, Edge, Leaf, Node, Track, edge_of, set_track, taped
from hpctensor.comm.attendance import judged
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, known_default
from hpctensor.core.dispatch import readable, refresh
from hpctensor.core.observe.divergence import checksum
from hpctensor.core.state import STATE, need_values
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.dist_attr import assign_axes
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array


class ToLocal(Node):
    """A call of ``to_local``. All ranks of the mesh know it by one number."""

    __slots__ = ("in_pass", "key")

    key: tuple[ProcessMesh, int]
    #: For the first that a backward pass reaches on that mesh: the numbers of all that it does.
    in_pass: list[int]


class _FromLocal(Node):
    __slots__ = ()
    joins_ranks = True


_numbers: dict[ProcessMesh, Iterator[int]] = defaultdict(itertools.count)
_calls: "WeakValueDictionary[tuple[ProcessMesh, int], ToLocal]" = WeakValueDictionary()
#: The latest calls that gave an empty block. Such a result may well be dropped, and holds little.
_empty_calls: deque[ToLocal] = deque(maxlen=256)
_DIFFERENT_CALLS = (
    "backward reached different calls of to_local on different ranks: every rank's loss must use the "
    "same ones. Or join the losses, by ht.from_local(loss, mesh, [ht.Partial()])"
)


class _Outstanding(threading.local):
    def __init__(self) -> None:
        #: By mesh, the numbers of this thread's calls that neither backward nor from_local has met.
        self.numbers: dict[ProcessMesh, set[int]] = defaultdict(set)


_OUTSTANDING = _Outstanding()


def _copied(block: Array, spec: DTensorSpec) -> DTensor:
    spec.mesh.backend.activate()
    return wrap(spec.mesh.backend.bring(block).astype(spec.block_dtype, order="C"), spec)


def _sum_of(block: Array, spec: DTensorSpec) -> tuple[int, int]:
    """Return which of a tensor's distinct blocks or addends this rank has, and its checksum."""
    mesh, axes = spec.mesh, [*spec.tiling.axes, *spec.partial]
    has_replicas = mesh.parts(axes) < mesh.size
    return mesh.part(axes), checksum(mesh.backend.to_host(block)) if has_replicas else 0


def _replicas_differ(sums: Sequence[tuple[int, int]]) -> bool:
    return len(set(sums)) > len({part for part, _ in sums})


def _edge(tensor: Any) -> Edge | None:
    return edge_of(tensor) if STATE.recording else None


def _refuse_tangents(name: str, found: bool) -> None:
    if found and FORWARD.levels:
        raise NotImplementedError(f"ht.jvp can't follow {name}: .detach() its operand")


def to_local(tensor: DTensor, mesh: ProcessMesh | None, grad_placements: Any) -> DTensor:
    """See :meth:`DTensor.to_local`."""
    tensor.mesh.require_member("to_local")
    if mesh is None:
        mesh = default if (default := known_default()) and default.is_alone else tensor.mesh.alone()
    if not (isinstance(mesh, ProcessMesh) and mesh.size == 1 and mesh.rank is not None):
        raise ValueError(
            f"to_local: mesh must be of this rank alone, as mesh.alone() and rpc.local_mesh() are, "
            f"not {mesh!r}"
        )
    need_values("to_local")
    tensor._require_values("to_local")
    refresh(tensor)
    spec = tensor._spec
    back = _gradient_spec(spec, grad_placements)
    own = _copied(tensor._local, DTensorSpec.replicated(mesh, spec.local_shape, spec.dtype))
    _refuse_tangents("to_local", bool((edge := _edge(tensor)) and edge.tangents))
    if (edge := taped(edge)) is not None and STATE.taping:
        number, in_pass = next(_numbers[spec.mesh]), list[int]()
        node = ToLocal("to_local", [edge], [own._spec], partial(_to_whole, back, number, in_pass))
        node.key, node.in_pass = (spec.mesh, number), in_pass
        _calls[node.key] = node
        if spec.mesh.size > 1:
            _OUTSTANDING.numbers[spec.mesh].add(number)
        if not own.size:
            _empty_calls.append(node)
        set_track(own, Track(node))
    return own


def _gradient_spec(spec: DTensorSpec, placements: Any) -> DTensorSpec:
    if placements is None:
        return spec.replace(partial=())
    axes, pending = assign_axes(spec.mesh, placements, spec.ndim)
    cut_alike = [set(on) for on in axes] == [set(split.axes) for split in spec.splits]
    if not cut_alike or set(pending) & set(spec.partial):
        raise ValueError(
            f"to_local: grad_placements {placements} don't fit the placements {list(spec.placements)}: "
            "keep each Shard, give Replicate or Partial for Replicate, and Replicate for Partial"
        )
    return spec.replace(partial=tuple(pending))


def compare_own_losses(edge: Edge) -> None:
    """Before backward from a rank's own loss, raise on all ranks if theirs reach different calls.

    A rank that reaches none would leave the others waiting. But its pass may be its own affair, so
    it doesn't wait long for them, and only while some call has yet to be reached.
    """
    for mesh, outstanding in _OUTSTANDING.numbers.items():
        if outstanding and edge.spec.mesh.size == 1:
            kept = {number for number in outstanding if (mesh, number) in _calls}
            outstanding.clear()
            found = judged(mesh, "to_local", (_calls_behind(edge, mesh), kept), list) or []
            outstanding.update(*(kept for _, kept in found))
            if any(reached != found[0][0] for reached, _ in found):
                outstanding.clear()
                raise RuntimeError(_DIFFERENT_CALLS)


def note_calls(nodes: Sequence[Node]) -> None:
    """Tell a pass's calls of ``to_local`` of each other, so that ranks compare them all at the first.

    A rank that lacks a later one would otherwise leave the others waiting there.
    """
    calls = [node for node in nodes if type(node) is ToLocal] if _calls else []
    numbers = defaultdict(list)
    for call in calls:
        numbers[call.key[0]].append(call.key[1])
    for call in calls:
        call.in_pass[:] = numbers.pop(call.key[0], ())


def _to_whole(
    spec: DTensorSpec, number: int, in_pass: list[int], gradient: DTensor
) -> list[DTensor]:
    need_values("the gradient of to_local", spec.mesh)
    whole = _copied(readable(gradient, "the gradient of to_local"), spec)
    numbers, sums = zip(
        *AxisGroup(spec.mesh).share(((number, *in_pass), _sum_of(whole._local, spec))), strict=True
    )
    if len(set(numbers)) > 1:
        raise RuntimeError(_DIFFERENT_CALLS)
    _OUTSTANDING.numbers[spec.mesh].discard(number)
    if _replicas_differ(sums):
        raise RuntimeError(
            "to_local: ranks that had the same block have found different gradients for it. If they "
            "are to be added up, give Partial() for those mesh axes in grad_placements"
        )
    return [whole]


def join_histories(whole: DTensor, own: Any) -> None:
    """Give a result of ``from_local`` the history of this rank's tensor, if any rank's has one."""
    mesh, spec, edge = whole.mesh, whole._spec, _edge(own)
    reached = _calls_behind(taped(edge), mesh)
    # Only what the ranks have told each other may depend on which nodes are still alive.
    alive = {key[1]: node for key, node in list(_calls.items()) if key[0] is mesh and node.backward}
    facts = _sum_of(whole._local, spec), bool(taped(edge)), bool(edge and edge.tangents)
    sums, taping, tangents, needs, has = zip(
        *AxisGroup(mesh).share((*facts, reached, set(alive))), strict=True
    )
    if _replicas_differ(sums):
        raise ValueError(
            "from_local: along a Replicate axis the ranks' tensors must be equal, but they differ: "
            "give Shard to join them, or Partial to add them up"
        )
    _refuse_tangents("from_local", any(tangents))
    if not (any(taping) and STATE.recording and STATE.taping):
        return
    needed = set().union(*needs)
    _OUTSTANDING.numbers[mesh] &= set().union(*has) - needed
    if any(not needed <= kept | used for kept, used in zip(has, needs, strict=True)):
        raise RuntimeError(
            "from_local: some ranks' tensors come from a result of to_local that another rank has "
            "dropped, so that one could not take part in backward: keep that result in a variable"
        )
    unused = [Edge(alive[n], 0, (), alive[n].specs[0]) for n in sorted(needed - reached)]
    if (edge := taped(edge)) is None:
        local = DTensorSpec.replicated(mesh.alone(), spec.local_shape, spec.dtype)
        edge = Edge(Leaf(local), 0, (), local)
    backward = partial(_to_own, spec.replace(partial=()), [e.spec for e in (edge, *unused)])
    set_track(whole, Track(_FromLocal("from_local", [edge, *unused], [spec], backward)))


def _calls_behind(edge: Edge | None, mesh: ProcessMesh) -> set[int]:
    """Return the numbers of the calls of ``to_local`` on a mesh at which a history ends."""
    found, seen, stack = set(), set(), [edge.node] if edge and _calls else []
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            if isinstance(node, ToLocal) and node.key[0] is mesh:
                found.add(node.key[1])
            else:
                stack += [e.node for e in node.edges if e is not None]
    return found


def _to_own(spec: DTensorSpec, own: list[DTensorSpec], gradient: DTensor) -> list[DTensor]:
    need_values("the gradient of from_local")
    placed = gradient if gradient._spec is spec else gradient.reshard(spec)
    block = readable(placed, "the gradient of from_local")
    return [_copied(block, own[0].replace(partial=())), *(spread(0, x) for x in own[1:])]


SPECIALS.update({"to local": to_local, "join histories": join_histories})
