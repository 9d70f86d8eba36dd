"""Sections: the meshes of the ranks at one position along an axis, as every rank sees them.

``mesh["x"]`` is another mesh on each row of ranks. A section is the same mesh on all of them, so a
tensor on it is known everywhere, and has an empty block outside.
"""

from functools import cache

from hpctensor.comm.mesh import ProcessMesh

_WHOLES: dict[ProcessMesh, ProcessMesh] = {}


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
