"""Meshes of ranks that don't exist, for planning on."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import index
from typing import Any, NoReturn, cast

import numpy as np

from hpctensor.comm.context import Context, Group
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.layout.grid import axis_names
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Split


class SimulatedMesh(ProcessMesh):
    """A mesh that can be planned for, as one of its ranks, but not communicated on."""


class _Nobody:
    """Stands for a context and its communicators. Plans may hold their methods, but not call them."""

    one_node = False

    def __init__(self, size: int, rank: int) -> None:
        self.size, self.rank, self.world_ranks = size, rank, tuple(range(size))
        self.comm = self.divergence = self
        self.meshes: dict[object, Any] = {}

    def group(self, ids: tuple[int, ...]) -> Group:
        return Group(self, self)

    def check(self, *call: object) -> None:
        """There are no other ranks to differ from."""

    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        def refuse(*args: object, **options: object) -> NoReturn:
            raise RuntimeError("a simulated mesh can't communicate: it is for ht.explain")

        return refuse


def simulated_mesh(
    shape: int | Sequence[int], dim_names: Sequence[str] | None = None, *, rank: int | None = None
) -> ProcessMesh:
    """Return a mesh of any size for specs that are given to ``explain`` or ``visualize``. Local.

    Parameters
    ----------
    shape : int or sequence of int
    dim_names : sequence of str, optional
    rank : int, optional
        The rank whose work is planned. By default the middle one, which has the most neighbours.
    """
    extents = as_ints(shape)
    if not extents or min(extents) < 1:
        raise ValueError(f"a simulated mesh's extents must be positive, not {extents}")
    middle = np.ravel_multi_index(tuple((n - 1) // 2 for n in extents), extents)
    rank = int(middle) if rank is None else index(rank)
    if not 0 <= rank < math.prod(extents):
        raise ValueError(f"a mesh of shape {extents} has no rank {rank}")
    return _simulated(extents, axis_names(dim_names, len(extents)), rank)


@lru_cache(maxsize=64)
def _simulated(shape: tuple[int, ...], names: tuple[str, ...], rank: int) -> ProcessMesh:
    nobody = _Nobody(math.prod(shape), rank)
    context = cast(Context, nobody)
    return SimulatedMesh._build(context, shape, nobody.world_ranks, names, "cpu", None)


def carried_over(spec: DTensorSpec, mesh: ProcessMesh) -> DTensorSpec:
    """Return a like spec on another mesh: placed alike if it has as many axes, else by default."""
    if spec.mesh is mesh:
        return spec
    if spec.mesh.ndim != mesh.ndim and not spec.is_replicated:
        return DTensorSpec(mesh, None, spec.shape, spec.dtype)
    splits = [Split.balanced(mesh, split.axes, split.extent) for split in spec.splits]
    return DTensorSpec.of(mesh, splits, spec.dtype, spec.partial)
