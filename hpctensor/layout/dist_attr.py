"""A layout spelt per tensor dim, and the reading of either spelling into mesh axes per dim."""

import operator
from collections.abc import Iterable, Sequence

from hpctensor.layout.grid import Grid
from hpctensor.layout.placements import Partial, Placement, Replicate, Shard

AxisSpec = str | int | Sequence[str | int] | None


class DistAttr:
    """A layout with one entry per tensor dim. It is accepted wherever placements are.

    Parameters
    ----------
    mesh : ProcessMesh
    sharding_specs : sequence
        For each tensor dim, None, the name of the mesh axis that splits it, or a tuple of
        names, major axis first.
    """

    def __init__(self, mesh: Grid, sharding_specs: Sequence[AxisSpec]) -> None:
        if not isinstance(mesh, Grid):
            raise TypeError(f"DistAttr takes a ProcessMesh first, not {type(mesh).__name__}")
        if isinstance(sharding_specs, str):
            raise TypeError(f"sharding_specs has an entry per tensor dim: try [{sharding_specs!r}]")
        self.mesh = mesh
        self.sharding_specs = list(sharding_specs)
        self._axes = tuple(_axes_of(mesh, entry) for entry in self.sharding_specs)
        _check_distinct(mesh, [axis for axes in self._axes for axis in axes])

    @property
    def multi_dims_mapping(self) -> list[list[int]]:
        """For each tensor dim, the indices of the mesh axes that split it."""
        return [list(axes) for axes in self._axes]

    @property
    def dims_mapping(self) -> list[int]:
        """For each tensor dim, the index of the mesh axis that splits it, or -1."""
        if any(len(axes) > 1 for axes in self._axes):
            raise ValueError(f"{self} nests mesh axes in one dim: use multi_dims_mapping")
        return [axes[0] if axes else -1 for axes in self._axes]

    @property
    def placements(self) -> list[Placement]:
        """The same layout with one entry per mesh axis, less the order of nested axes."""
        dims = {axis: dim for dim, axes in enumerate(self._axes) for axis in axes}
        return [Shard(dims[a]) if a in dims else Replicate() for a in range(self.mesh.ndim)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DistAttr) and (self.mesh, self._axes) == (other.mesh, other._axes)

    def __hash__(self) -> int:
        return hash((self.mesh, self._axes))

    def __repr__(self) -> str:
        return f"DistAttr({self.mesh}, sharding_specs={self.sharding_specs})"


Placements = Sequence[Placement] | Placement | DistAttr


def dims_mapping_to_placements(
    mapping: Sequence[int | Sequence[int]], mesh: Grid, partial: Iterable[int | str] = ()
) -> list[Placement]:
    """Turn a dims mapping into placements. Nothing communicates.

    Parameters
    ----------
    mapping : sequence
        For each tensor dim, the index of a mesh axis, -1 for none, or a list of indices.
    mesh : ProcessMesh
    partial : iterable, optional
        The mesh axes along which the tensor is a pending sum.
    """
    placements = DistAttr(mesh, mapping).placements
    for axis in map(mesh.axis_index, partial):
        if isinstance(placements[axis], Shard):
            raise ValueError(
                f"mesh axis {mesh.dim_names[axis]!r} can't be both sharded and partial"
            )
        placements[axis] = Partial()
    return placements


def assign_axes(
    mesh: Grid, placements: Placements | None, ndim: int
) -> tuple[list[list[int]], list[int]]:
    """Return the mesh axes of each tensor dim, and the Partial axes."""
    if isinstance(placements, DistAttr):
        if len(placements.sharding_specs) != ndim:
            raise ValueError(f"{placements} needs one entry for each of the tensor's {ndim} dims")
        return placements.multi_dims_mapping, []
    if placements is None:
        placements = [Shard(min(a, ndim - 1)) if ndim else Replicate() for a in range(mesh.ndim)]
    elif isinstance(placements, Placement):
        placements = [placements]
    if not isinstance(placements, Sequence) or not all(
        isinstance(p, Placement) for p in placements
    ):
        raise TypeError(
            "placements must be a DistAttr or a list of Shard(dim), Replicate() and Partial(), "
            f"not {placements!r}"
        )
    if len(placements) != mesh.ndim:
        raise ValueError(
            f"placements {list(placements)} need one entry for each of the {mesh.ndim} axes of {mesh}"
        )
    axes: list[list[int]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        if isinstance(placement, Shard):
            if not -ndim <= placement.dim < ndim:
                raise ValueError(f"{placement} is out of range for a tensor with {ndim} dims")
            axes[placement.dim].append(axis)
    return axes, [axis for axis, p in enumerate(placements) if isinstance(p, Partial)]


def _axes_of(mesh: Grid, entry: AxisSpec) -> tuple[int, ...]:
    if entry is None:
        return ()
    if isinstance(entry, str):
        return (mesh.axis_index(entry),)
    if isinstance(entry, Sequence):
        return tuple(axis for item in entry for axis in _axes_of(mesh, item))
    index = operator.index(entry)
    if index < -1:
        raise ValueError(f"a dims mapping holds mesh axes or -1, not {index}")
    return () if index == -1 else (mesh.axis_index(index),)


def _check_distinct(mesh: Grid, axes: list[int]) -> None:
    for axis in axes:
        if axes.count(axis) > 1:
            raise ValueError(f"mesh axis {mesh.dim_names[axis]!r} is used twice: it splits one dim")
