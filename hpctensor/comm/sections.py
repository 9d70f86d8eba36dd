"""Sections: the meshes of the ranks at one position along an axis, as every rank sees them.

``mesh["x"]`` is another mesh on each row of ranks. A section is the same mesh on all of them, so a
tensor on it is known everywhere, and has an empty block outside.
"""

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache

from hpctensor.comm.mesh import ProcessMesh

_WHOLES: dict[ProcessMesh, ProcessMesh] = {}
#: The threads that may now communicate only within a mesh, with that mesh and the reason.
FENCES: list[tuple[int, ProcessMesh, str]] = []


@cache
def sections(mesh: ProcessMesh, axis: int) -> tuple[ProcessMesh, ...]:
    """Return the mesh at each position along an axis, which it keeps with extent 1. This is local."""
    if mesh.shape[axis] == 1:
        return (mesh,)
    shape = (*mesh.shape[:axis], 1, *mesh.shape[axis + 1 :])
    across = mesh.offsets(a for a in range(mesh.ndim) if a != axis)
    found = []
    for start in mesh.offsets([axis]):
        ids = tuple(mesh.ids[start + offset] for offset in across)
        equal = ProcessMesh._build(mesh.context, shape, ids, mesh.dim_names, mesh.device, None)
        # An object of its own, since the same ranks may be a section of another mesh too.
        found.append(section := object.__new__(ProcessMesh))
        vars(section).update(vars(equal))
        _WHOLES[section] = mesh
    return tuple(found)


def enclosing(mesh: ProcessMesh) -> ProcessMesh:
    """Return the mesh that a section was cut from. Any other mesh encloses itself."""
    return _WHOLES.get(mesh, mesh)


@contextmanager
def fenced(mesh: ProcessMesh, reason: str) -> Iterator[None]:
    """Make it an error to communicate with ranks outside a mesh, which would never answer."""
    FENCES.append(fence := (threading.get_ident(), mesh, reason))
    try:
        yield
    finally:
        FENCES.remove(fence)


def require_inside(mesh: ProcessMesh, peers: Iterable[int]) -> None:
    """Raise if some ranks, by their ids in a mesh, are beyond one of this thread's fences."""
    wanted = {mesh.context.world_ranks[peer] for peer in peers}
    for thread, fence, reason in tuple(FENCES):
        inside = (fence.context.world_ranks[rank] for rank in fence.ids)
        if thread == threading.get_ident() and (outside := wanted.difference(inside)):
            raise RuntimeError(
                f"an operation on {mesh} needs rank {min(outside)}, which is outside {fence}: {reason}"
            )
