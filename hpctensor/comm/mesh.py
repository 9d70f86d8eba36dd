"""ProcessMesh, a grid of ranks with its communicators and device, and the default mesh."""

import math
import threading
from collections.abc import Sequence
from functools import cache
from itertools import combinations
from typing import Any

import numpy as np

from hpctensor.comm.context import Context, context_of
from hpctensor.comm.debug.divergence import Fact
from hpctensor.comm.job.runtime import DEBUG, mpi
from hpctensor.layout.grid import Grid, axis_names
from hpctensor.layout.spec import as_ints
from hpctensor_kernels import Backend, backend_for, cuda

#: The names of the axes of ``rpc.local_mesh()``.
LOCAL_AXES = ("rpc",)


class ProcessMesh(Grid):
    """Ranks of a communicator, arranged over named axes.

    Building a mesh is collective over ``comm``. Equal arguments give the same mesh.

    Parameters
    ----------
    mesh : nested sequence of int
        Rank ids in ``comm``. Ranks that are left out hold empty blocks.
    dim_names : sequence of str, optional
    comm : mpi4py.MPI.Intracomm, optional
        By default the world. The library works on private duplicates of it.
    device : {"cpu", "cuda"}, optional
        With "cuda", blocks are CuPy arrays on each rank's GPU. If any rank has none, all raise.

    Attributes
    ----------
    shape, size, ndim, dim_names
    rank : int or None
        This rank's row-major position in the mesh, which is its rank in ``comm``.
    coordinate : tuple of int or None
        This rank's index along each axis. Both are None outside the mesh.
    comm : mpi4py.MPI.Intracomm
        A communicator over the mesh's ranks, for the user's own calls. Don't free it.
    """

    context: Context
    device: str
    backend: Backend
    comm: Any
    #: For a sub-mesh, the mesh that it was cut from and its axes there.
    parent: "tuple[ProcessMesh, tuple[int, ...]] | None"

    def __new__(
        cls,
        mesh: Any,
        dim_names: Sequence[str] | None = None,
        *,
        comm: Any = None,
        device: str = "cpu",
    ) -> "ProcessMesh":
        context = context_of(comm)
        try:
            ids = np.array(mesh)
        except ValueError:
            raise ValueError(
                f"a mesh must be a rectangular array of rank ids, not {mesh}"
            ) from None
        if not ids.ndim or not ids.size or ids.dtype.kind not in "iu":
            raise ValueError(f"a mesh must be a non-empty array of integer rank ids, not {mesh!r}")
        if len(set(ids.flat)) != ids.size or ids.min() < 0 or ids.max() >= context.comm.size:
            raise ValueError(
                f"the mesh {ids.tolist()} must list distinct ranks from 0 to {context.comm.size - 1}: "
                f"the communicator has {context.comm.size}"
            )
        names = axis_names(dim_names, ids.ndim)
        if DEBUG:
            wanted = Fact("the mesh", f"{ids.tolist()} with axes {names} on {device}")
            context.divergence.check(range(context.comm.size), "building a mesh", [wanted])
        if backend_for(device) is cuda:
            context.take_gpus()
        return cls._build(context, ids.shape, tuple(ids.ravel().tolist()), names, device, None)

    def __init__(
        self,
        mesh: Any,
        dim_names: Sequence[str] | None = None,
        *,
        comm: Any = None,
        device: str = "cpu",
    ) -> None:
        """Do nothing: ``__new__`` may have returned a mesh that already exists."""

    @classmethod
    def _build(
        cls,
        context: Context,
        shape: tuple[int, ...],
        ids: tuple[int, ...],
        names: tuple[str, ...],
        device: str,
        parent: "tuple[ProcessMesh, tuple[int, ...]] | None",
    ) -> "ProcessMesh":
        backend = backend_for(device)
        key = (shape, ids, names, device, parent)
        if key not in context.meshes:
            mesh = object.__new__(cls)
            Grid.__init__(mesh, shape, names, ids=ids, me=context.comm.rank)
            mesh.context, mesh.device, mesh.backend, mesh.parent = context, device, backend, parent
            mesh.comm = mpi().COMM_NULL
            if mesh.rank is not None:
                # Every communicator is made now, because making a plan must never make one.
                for count in range(1, mesh.ndim + 1):
                    for axes in combinations(range(mesh.ndim), count):
                        context.group(mesh.group(axes))
                mesh.comm = context.group(ids).public
            context.meshes.setdefault(key, mesh)
        found: ProcessMesh = context.meshes[key]
        return found

    def __getitem__(self, names: str | int | tuple[str | int, ...]) -> "ProcessMesh":
        """Return the sub-mesh along these axes that passes through this rank. Nothing communicates."""
        axes = tuple(map(self.axis_index, names if isinstance(names, tuple) else (names,)))
        if not axes or list(axes) != sorted(set(axes)):
            raise ValueError(
                f"name distinct axes in the mesh's own order {self.dim_names}, not {names}"
            )
        if len(axes) == self.ndim:
            return self
        ids = (
            self.group(axes)
            if self.rank is not None
            else tuple(self.ids[o] for o in self.offsets(axes))
        )
        top, above = self.parent or (self, tuple(range(self.ndim)))
        shape, kept = tuple(self.shape[a] for a in axes), tuple(self.dim_names[a] for a in axes)
        return self._build(
            self.context, shape, ids, kept, self.device, (top, tuple(above[a] for a in axes))
        )

    __iter__ = None

    def alone(self) -> "ProcessMesh":
        """Return the mesh of just this rank, on the same device. No other rank takes part."""
        return self._build(self.context, (1,), (self.me,), ("alone",), self.device, None)

    @property
    def is_alone(self) -> bool:
        """Whether this is ``alone()`` or ``rpc.local_mesh()``, which are another mesh on each rank."""
        return self.size == 1 and self.dim_names in (LOCAL_AXES, ("alone",))

    def on(self, device: str) -> "ProcessMesh":
        """Return this mesh on another device. Its first use of GPUs is collective over its ranks."""
        if backend_for(device) is self.backend:
            return self
        if device == "cuda":
            self.context.take_gpus((self.me,) if self.rank is None else self.ids)
        return self._twin(device)

    def _twin(self, device: str) -> "ProcessMesh":
        parent = self.parent and (self.parent[0]._twin(device), self.parent[1])
        return self._build(self.context, self.shape, self.ids, self.dim_names, device, parent)

    def is_twin(self, other: "ProcessMesh") -> bool:
        """Tell whether another mesh differs from this one in its device alone."""
        return other.device != self.device and self._twin("cpu") is other._twin("cpu")

    def require_member(self, action: str) -> None:
        """Raise on a rank outside the mesh, which holds nothing to read."""
        if self.rank is None:
            raise RuntimeError(f"{action}: rank {self.me} is outside {self}, so it holds no values")

    def __enter__(self) -> "ProcessMesh":
        self.backend.activate()
        _defaults.stack.append(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _defaults.stack.pop()

    def __repr__(self) -> str:
        text = super().__repr__()
        return text if self.device == "cpu" else f"{text[:-1]}, device={self.device!r})"

    def __copy__(self) -> "ProcessMesh":
        return self

    def __deepcopy__(self, memo: object) -> "ProcessMesh":
        return self


class _Defaults(threading.local):
    def __init__(self) -> None:
        self.stack: list[ProcessMesh] = []
        self.last: ProcessMesh | None = None


_defaults = _Defaults()


def init_mesh(
    shape: int | Sequence[int] | None = None,
    dim_names: Sequence[str] | None = None,
    *,
    comm: Any = None,
    device: str = "cpu",
) -> ProcessMesh:
    """Build a mesh over all ranks of a communicator, and make it this thread's default.

    Collective over ``comm``.

    Parameters
    ----------
    shape : int or sequence of int, optional
        By default one axis. One extent may be -1, for whatever is left.
    dim_names : sequence of str, optional
    comm : mpi4py.MPI.Intracomm, optional
        By default the world.
    device : {"cpu", "cuda"}, optional
        With "cuda", blocks are CuPy arrays on each rank's GPU. If any rank has none, all raise.
    """
    size = context_of(comm).comm.size
    extents = (size,) if shape is None else as_ints(shape)
    known = math.prod(extent for extent in extents if extent != -1)
    if not extents or extents.count(-1) > 1 or any(n < 1 and n != -1 for n in extents):
        raise ValueError(f"a mesh's extents must be positive, with at most one -1, not {extents}")
    if size % known if -1 in extents else size != known:
        raise ValueError(
            f"a mesh of shape {extents} does not fit the communicator's {size} ranks: change the "
            f"shape, or launch {'a multiple of ' * (-1 in extents)}{known}"
        )
    mesh = ProcessMesh(np.arange(size).reshape(extents), dim_names, comm=comm, device=device)
    _defaults.last = mesh
    return mesh


def default_mesh() -> ProcessMesh:
    """Return the innermost ``with mesh:``, else the last ``init_mesh``, else the world."""
    return _defaults.stack[-1] if _defaults.stack else _defaults.last or _world()


def _world() -> ProcessMesh:
    """Make the world the default. That is local if its communicators exist, for debugging too."""
    context = context_of()
    ids = tuple(range(context.comm.size))
    if not context.has_group(ids):
        return init_mesh()
    _defaults.last = ProcessMesh._build(context, (len(ids),), ids, axis_names(None, 1), "cpu", None)
    return _defaults.last


@cache
def world_ranks(mesh: ProcessMesh) -> frozenset[int]:
    """Return a mesh's ranks as the world numbers them, so that any two meshes can be compared."""
    return frozenset(mesh.context.world_ranks[rank] for rank in mesh.ids)


def known_default() -> ProcessMesh | None:
    """Return the default mesh if this thread has one yet. Unlike making one, this is local."""
    return _defaults.stack[-1] if _defaults.stack else _defaults.last
