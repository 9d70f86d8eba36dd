"""DTensorSpec: all that ranks must agree on about a tensor, and its spellings as placements."""

import math
import operator
import threading
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np

from hpctensor.layout.dist_attr import DistAttr, Placements, assign_axes
from hpctensor.layout.grid import Grid
from hpctensor.layout.placements import Partial, Placement, PlacementList, Replicate, Shard
from hpctensor.layout.split import Box, Shape, Split, Tiling, box_shape
from hpctensor_kernels.dtypes import accumulator, is_number, parse_dtype

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

_interned: "WeakValueDictionary[object, DTensorSpec]" = WeakValueDictionary()
_lock = threading.RLock()
_SEQUENCES = tuple, list, range


class DTensorSpec:
    """A tensor's mesh, global shape and dtype, and the exact ranges that each rank holds.

    Specs are immutable and interned, so equal specs are one object. Nothing here communicates.

    Parameters
    ----------
    mesh : ProcessMesh
    placements : sequence of placements or DistAttr, optional
        They get the default, balanced ranges. Without them, the leading dims are sharded.
    shape : int or tuple of int
    dtype : dtype, optional
    """

    mesh: Any
    shape: Shape
    dtype: "np.dtype[Any]"
    splits: tuple[Split, ...]
    partial: tuple[int, ...]
    ndim: int
    size: int
    tiling: Tiling
    box: Box
    local_shape: Shape
    #: Whether every placement is Replicate.
    is_replicated: bool = False

    def __new__(
        cls,
        mesh: Grid,
        placements: Placements | None = None,
        shape: int | Iterable[int] = (),
        dtype: "DTypeLike" = float,
    ) -> "DTensorSpec":
        if not isinstance(mesh, Grid):
            raise TypeError(f"mesh must be a ProcessMesh, not {type(mesh).__name__}")
        if isinstance(placements, DistAttr) and placements.mesh is not mesh:
            raise ValueError(f"the DistAttr is for {placements.mesh}, but the mesh is {mesh}")
        balanced = _default if placements is None else _balanced
        return balanced(mesh, placements, as_shape(shape), parse_dtype(dtype))

    @classmethod
    def of(
        cls, mesh: Grid, splits: Iterable[Split], dtype: "DTypeLike", partial: Iterable[int] = ()
    ) -> "DTensorSpec":
        """Return the spec with exactly these splits, each of which must partition its dim."""
        key = (mesh, tuple(splits), as_dtype(dtype), tuple(sorted(partial)))
        with _lock:
            spec = _interned.get(key)
            if spec is None:
                tiling = Tiling(mesh, key[1])
                shape = tuple(split.extent for split in tiling.splits)
                spec = object.__new__(cls)
                vars(spec).update(
                    zip(("mesh", "splits", "dtype", "partial"), key, strict=True),
                    shape=shape,
                    ndim=len(shape),
                    size=math.prod(shape),
                    tiling=tiling,
                    box=tiling.box,
                    is_replicated=not key[3] and not tiling.axes,
                    # A rank outside the mesh holds no element, even of a 0-d tensor.
                    local_shape=box_shape(tiling.box) if shape or mesh.rank is not None else (0,),
                )
                _interned[key] = spec
        return spec

    def replace(
        self,
        *,
        splits: Iterable[Split] | None = None,
        dtype: "DTypeLike | None" = None,
        partial: Iterable[int] | None = None,
    ) -> "DTensorSpec":
        """Return the spec that differs from this one in the given fields."""
        if splits is None and (dtype is None or dtype is self.dtype):  # noqa: SIM102
            if partial is None or partial == self.partial:
                return self
        return DTensorSpec.of(
            self.mesh,
            self.splits if splits is None else splits,
            self.dtype if dtype is None else dtype,
            self.partial if partial is None else partial,
        )

    @classmethod
    def replicated(cls, mesh: Grid, shape: Sequence[int], dtype: "DTypeLike") -> "DTensorSpec":
        """Return the spec of a tensor that every rank holds whole."""
        return _replicated(mesh, tuple(shape), parse_dtype(dtype))

    @property
    def placements(self) -> tuple[Placement, ...]:
        """One placement for each mesh axis: a summary, which omits ranges and nesting order."""
        dims = {axis: dim for dim, split in enumerate(self.splits) for axis in split.axes}
        return PlacementList(
            Shard(dims[axis])
            if axis in dims
            else Partial()
            if axis in self.partial
            else Replicate()
            for axis in range(self.mesh.ndim)
        )

    @property
    def block_dtype(self) -> "np.dtype[Any]":
        """The dtype that operators give blocks. Addends of a half type are float32.

        So a pending sum is rounded once, however many ranks there are. Its blocks may also have
        the half type itself, as those of ``from_local`` do, and whatever reads them takes either.
        """
        return accumulator(self.dtype) if self.partial else self.dtype

    @property
    def nbytes(self) -> int:
        """The size of the global tensor in bytes."""
        return self.size * self.dtype.itemsize

    @property
    def largest_block(self) -> int:
        """The number of elements on the rank that holds most."""
        return math.prod(split.longest for split in self.splits)

    @property
    def local_slices(self) -> tuple[slice, ...]:
        """Where this rank's block lies in the global tensor."""
        return tuple(slice(*bounds) for bounds in self.box)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError("a DTensorSpec is immutable")

    def __copy__(self) -> "DTensorSpec":
        return self

    def __deepcopy__(self, memo: object) -> "DTensorSpec":
        return self

    def __repr__(self) -> str:
        return (
            f"DTensorSpec(shape={self.shape}, dtype={self.dtype}, "
            f"placements={list(self.placements)}, mesh={self.mesh})"
        )


def _balanced(mesh: Grid, placements: Any, shape: Shape, dtype: "np.dtype[Any]") -> DTensorSpec:
    axes, partial = assign_axes(mesh, placements, len(shape))
    splits = [Split.balanced(mesh, a, n) for a, n in zip(axes, shape, strict=True)]
    return DTensorSpec.of(mesh, splits, dtype, partial)


_default = lru_cache(maxsize=256)(_balanced)


@lru_cache(maxsize=256)
def _replicated(mesh: Grid, shape: Shape, dtype: "np.dtype[Any]") -> DTensorSpec:
    return DTensorSpec.of(mesh, map(Split.whole, shape), dtype)


def as_ints(values: Any) -> tuple[int, ...]:
    """Read an integer, or a sequence of them, as NumPy reads a shape."""
    if isinstance(values, _SEQUENCES) or getattr(values, "ndim", 0) > 0:
        return tuple(map(operator.index, values))
    return (operator.index(values),)


def as_shape(shape: Any) -> Shape:
    """Read the shape of a new tensor."""
    extents = as_ints(shape)
    if extents and min(extents) < 0:
        raise ValueError(f"negative dimensions are not allowed: shape {extents}")
    return extents


def as_dtype(dtype: "DTypeLike") -> "np.dtype[Any]":
    """Return a dtype that tensors can hold, in native byte order."""
    found = parse_dtype(dtype)
    if not is_number(found):
        raise TypeError(f"tensors hold bool, integer, float or complex values, not dtype {found}")
    return found if found.isnative else found.newbyteorder("=")
