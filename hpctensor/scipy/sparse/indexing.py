"""Reading and writing a matrix's rows, columns and single entries. All of it is collective."""

import math
import operator
from typing import Any, NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.operands import as_tensor
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape, Split
from hpctensor.ops.create.creation import zeros
from hpctensor.scipy.sparse import algebra, lists
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.pattern import assemble
from hpctensor_kernels import Array


class Key(NamedTuple):
    """An index for each dim: a range, or an array of integers, which has no dims for one integer."""

    row: Any
    col: Any
    #: Whether it selects every pair of a row and a column, and not the pairs at the same place.
    outer: bool

    @property
    def shape(self) -> Shape:
        """The shape of the selection, where an integer beside a range counts as a dim."""
        if self.outer:
            return _size(self.row), _size(self.col)
        try:
            return np.broadcast_shapes(self.row.shape, self.col.shape)
        except ValueError:
            shapes = f"{self.row.shape} and {self.col.shape}"
            raise IndexError(f"index arrays of the shapes {shapes} don't broadcast") from None


def _size(index: Any) -> int:
    return len(index) if isinstance(index, range) else int(index.size)


def parse(key: Any, shape: tuple[int, int], mesh: ProcessMesh) -> Key:
    """Read what stands between the brackets."""
    items = list(key) if isinstance(key, tuple) else [key]
    for at in [at for at, item in enumerate(items) if item is ...][:1]:
        items[at : at + 1] = [slice(None)] * (3 - len(items))
    if len(items) == 1 and not isinstance(items[0], slice):
        mask = items[0] if hasattr(items[0], "nonzero") else lists.as_array(items[0], mesh)
        if mask.ndim == 2 and mask.dtype == bool:
            if mask.shape != shape:
                raise IndexError(
                    f"a mask of shape {mask.shape} doesn't fit a matrix of shape {shape}"
                )
            items = list(mask.nonzero())
    if len(items) > 2:
        raise IndexError(f"a matrix has 2 dims, but {len(items)} were indexed")
    items += [slice(None)] * (2 - len(items))
    row, col = (_index(item, extent, mesh) for item, extent in zip(items, shape, strict=True))
    if isinstance(row, range) or isinstance(col, range):
        if any(math.prod(getattr(x, "shape", ())[1:]) > 1 for x in (row, col)):
            raise IndexError("beside a slice, an index array must have one dim")
        return Key(row, col, True)
    crossed = row.ndim == 2 and row.shape[1] == 1 and col.shape in ((col.size,), (1, col.size))
    return Key(row, col, crossed)


def _index(item: Any, extent: int, mesh: ProcessMesh) -> Any:
    if isinstance(item, slice):
        return range(extent)[item]
    index = lists.as_array(item, mesh)
    if index.dtype == bool and index.shape == (extent,):
        return index.nonzero()[0]
    if index.dtype == bool:
        raise IndexError(f"a mask of shape {index.shape} doesn't fit a dim of extent {extent}")
    if index.ndim > 2 or (index.size and index.dtype.kind not in "iu"):
        raise IndexError("a sparse matrix takes integers, slices, and arrays of up to 2 dims")
    return index if index.ndim else np.asarray(operator.index(index))


def _part(
    index: Any, extent: int, mesh: ProcessMesh, split: Split | None = None
) -> tuple[Array, Split]:
    """Return this rank's share of an index, not negative. If one is out of range, all ranks raise."""
    index = index if isinstance(index, range) else index.reshape(-1)
    split = split or lists.balanced(mesh, len(index))
    if isinstance(index, range):
        mine = index[slice(*split.mine(mesh))]
        return np.arange(mine.start, mine.stop, mine.step), split
    part = lists.part_of(index, mesh, split)
    with AxisGroup(mesh).agreement():
        for bad in part[(part < -extent) | (part >= extent)][:1]:
            raise IndexError(f"index {bad} is out of bounds for an axis with size {extent}")
    part = part.astype(np.int64)
    return np.where(part < 0, part + extent, part), split


def _is_all(index: Any, extent: int) -> bool:
    return isinstance(index, range) and index == range(extent)


def submatrix(a: Csr, key: Key) -> Csr:
    """Return the rows and columns of an outer key, as a new matrix."""
    mesh, (m, n) = a.pattern.mesh, a.pattern.shape
    if _is_all(key.row, m) and _is_all(key.col, n):
        return Csr(a.pattern, a.data.copy())
    if not _is_all(key.row, m):
        a = algebra.rows_of(a, *_part(key.row, m, mesh))
    if not _is_all(key.col, n):
        a = algebra.transposed(algebra.rows_of(algebra.transposed(a), *_part(key.col, n, mesh)))
    return a


def pairs(key: Key, shape: tuple[int, int], mesh: ProcessMesh) -> tuple[Array, Array, Split]:
    """Return this rank's share of the rows and columns that a key names, in row-major order."""
    split = lists.balanced(mesh, math.prod(key.shape))
    if key.outer:
        places = np.divmod(lists.numbers(mesh, split), max(key.shape[1], 1))
        return *mapped(key, shape, mesh, places, split), split
    row, col = (
        _part(np.broadcast_to(index, key.shape), extent, mesh, split)[0]
        for index, extent in zip(key[:2], shape, strict=True)
    )
    return row, col, split


def mapped(
    key: Key, shape: tuple[int, int], mesh: ProcessMesh, places: Any, split: Split
) -> tuple[Array, Array]:
    """Return the rows and columns in the matrix of some rows and columns of an outer selection."""
    host, found = mesh.on("cpu"), []
    for index, extent, at in zip(key[:2], shape, places, strict=True):
        part, its_split = _part(index, extent, mesh)
        found.append(lists.taken(lists.listed(host, its_split, part), at, split))
    return lists.part_of(found[0], host, split), lists.part_of(found[1], host, split)


def elements(a: Csr, key: Key) -> DTensor:
    """Return the values at the pairs of a key."""
    mesh = a.pattern.mesh
    row, col, split = pairs(key, a.pattern.shape, mesh)
    positions = a.pattern.locate(row, col)
    found = np.flatnonzero(positions >= 0)
    values = lists.taken(a.data, positions[found], lists.following(mesh, len(found)))
    flat = lists.summed(mesh, split, values.dtype, [(found + split.mine(mesh)[0], values)])
    made: DTensor = flat.reshape(key.shape) if key.shape else flat[0]
    return made


def spread(value: Any, key: Key, mesh: ProcessMesh, dtype: Any) -> DTensor:
    """Return a dense value for each of a key's pairs."""
    tensor, shape = as_tensor(value, mesh).astype(dtype), key.shape
    if [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]:
        tensor = tensor.reshape(shape)
    flat: DTensor = FUNCTIONS["broadcast_to"](tensor, shape).reshape(-1)
    return flat


def cleared(pattern: Any, key: Key) -> DTensor:
    """Return the positions of the entries in an outer selection."""
    mesh, (m, n) = pattern.mesh, pattern.shape
    chosen, positions = pattern.select(*_part(key.row, m, mesh))
    if not _is_all(key.col, n):
        host, (col, split) = mesh.on("cpu"), _part(key.col, n, mesh)
        marks = zeros(n, placements=DTensorSpec.of(host, [pattern.columns], bool), dtype=bool)
        marks[lists.listed(host, split, col)] = True
        inside = lists.taken(marks, chosen.indices, chosen.entries)
        positions = positions[lists.part_of(inside, host, chosen.entries)]
    return lists.listed(mesh, lists.following(mesh, len(positions)), positions)


def assigned(a: Csr, row: Array, col: Array, values: DTensor) -> Csr:
    """Write values at each rank's pairs: in place if the matrix has them all, and else in a new one."""
    old, mesh = a.pattern, a.pattern.mesh
    positions = old.locate(row, col)
    if lists.anywhere(mesh, (lacking := positions < 0).any()):
        had = old.triplets()
        grown = assemble(
            mesh, old.shape, old.rows, [(had.row, had.col), (row[lacking], col[lacking])]
        )
        a, positions = (
            Csr(grown.pattern, grown.values(lists.laid(a.data, old.entries), None)),
            grown.pattern.locate(row, col),
        )
    a.data[lists.listed(mesh, values.spec.splits[0], positions)] = values
    return a
