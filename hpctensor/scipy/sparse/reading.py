"""Reading what a constructor is given. Arrays that are no tensors are the same on every rank."""

import operator
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.operands import first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import as_dtype
from hpctensor.layout.split import Split
from hpctensor.scipy.sparse import lists
from hpctensor.scipy.sparse.pattern import Pattern, Triplets, columns_for
from hpctensor.scipy.unsupported import refuse
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import dtype_kind, is_float, parse_dtype


class Stored(NamedTuple):
    """A matrix in the format "csr", "coo" or "csc". The last has the pattern of its transpose.

    ``data`` may be the user's own tensor, in any layout.
    """

    format: str
    structure: Any
    data: DTensor


def as_shape(shape: Any) -> tuple[int, int]:
    """Read a matrix's shape."""
    extents = tuple(map(operator.index, shape))
    if len(extents) != 2:
        refuse("sparse", f"the shape {extents}", "a sparse array has two dims")
    if min(extents) < 0:
        raise ValueError(f"a sparse matrix can't have the shape {extents}")
    return extents[0], extents[1]


def is_shape(given: tuple[Any, ...]) -> bool:
    """Tell a shape, whose extents may be tensors such as ``cells.max() + 1``, from a tuple of arrays."""
    return all(isinstance(x, int) or getattr(x, "ndim", 1) == 0 for x in given)


def as_rows(given: Any, mesh: ProcessMesh) -> Any:
    """Return a matrix as it is, and a dense vector or a scalar as one row."""
    if hasattr(given, "tocsr"):
        return given
    array = lists.as_array(given, mesh)
    return array.reshape(1, -1) if array.ndim < 2 else array


def checked_dtype(dtype: Any) -> "np.dtype[Any]":
    """Return a dtype that a sparse matrix can hold."""
    if (found := parse_dtype(dtype)).char not in "?bhilqBHILQfdFD":
        raise ValueError(f"a sparse matrix can't hold dtype {found}: use .astype")
    return as_dtype(found)


def row_split(mesh: ProcessMesh, count: int, like: DTensor | None) -> Split:
    """Return how a new matrix's rows are cut: evenly, or as the vector ``like`` is."""
    if like is None:
        return lists.balanced(mesh, count)
    split = like.spec.splits[0] if like.ndim else None
    if like.mesh is not mesh or split is not Split.from_lengths(range(mesh.ndim), _lengths(like)):
        raise ValueError(f"like= must be sharded along dim 0 over all of {mesh}, in order")
    if split.extent != count:
        raise ValueError(f"like= has {split.extent} rows, but the matrix has {count}")
    return split


def _lengths(like: DTensor) -> list[int]:
    return like.spec.splits[0].lengths.tolist() if like.ndim else []


def read(given: Any, format: str, shape: Any, mesh: ProcessMesh, like: DTensor | None) -> Stored:
    """Read a SciPy matrix, a shape, triplets, the arrays of a format, or a dense matrix. Collective."""
    if scipy.sparse.issparse(given):
        shape = as_shape(given.shape)
        if given.format == "coo":
            return _triplets(given.data, given.row, given.col, shape, mesh, like)
        given = given if given.format == "csc" else given.tocsr()
        return _compressed(given.format, given.data, given.indices, given.indptr, shape, mesh, like)
    if not isinstance(given, tuple):
        return _dense(lists.as_array(given, mesh), mesh, like)
    if is_shape(given):
        nothing = np.empty(0, int)
        return _triplets(np.empty(0), nothing, nothing, as_shape(given), mesh, like)
    shape = None if shape is None else as_shape(shape)
    if len(given) == 2 and len(given[1]) == 2:
        return _triplets(given[0], given[1][0], given[1][1], shape, mesh, like)
    if len(given) == 3 and format != "coo":
        return _compressed(format, given[0], given[1], given[2], shape, mesh, like)
    raise ValueError(
        "a sparse matrix is made from a shape, (data, (row, col)), another matrix or, if it is "
        "compressed, (data, indices, indptr)"
    )


def _vectors(mesh: ProcessMesh, **given: Any) -> list[Any]:
    arrays = [lists.as_array(value, mesh) for value in given.values()]
    for name, array in zip(given, arrays, strict=True):
        if array.ndim != 1:
            raise ValueError(f"{name} must have one dim, but it has the shape {array.shape}")
    return arrays


def values_for(data: Any, mesh: ProcessMesh, entries: Split) -> DTensor:
    """Return a tensor itself, so that writes to it reach the matrix, and else a copy."""
    if isinstance(data, DTensor) and data.mesh is mesh:
        return data
    return lists.values_of(data, mesh, entries)


def checked_indices(
    mesh: ProcessMesh, name: str, part: Array, extent: int | None
) -> tuple[Array, int]:
    """Return a copy of each rank's indices, and their extent. If one is bad, all ranks raise."""
    if dtype_kind(part.dtype) not in "iuf":
        raise TypeError(f"{name} indices must be integers, not {part.dtype}")
    group, low, high = AxisGroup(mesh), 0, -1
    with group.agreement():
        if is_float(part.dtype) and not (whole := np.isfinite(part) & (part == part.round())).all():
            raise ValueError(f"the {name} index {part[~whole][0]} is not a whole number")
        if part.size:
            low, high = int(part.min()), int(part.max())
        if low < 0 or high >= (1 << 62 if extent is None else extent):
            bad = f"the {name} index {low if low < 0 else high}"
            raise ValueError(
                f"{bad} is negative" if low < 0 else f"{bad} exceeds the {extent} {name}s"
            )
    if extent is None:
        extent = int(group.all_reduce(np.asarray(high), np.maximum)) + 1
        if not extent:
            raise ValueError("the shape of a sparse matrix without entries must be given")
    return part.astype(lists.index_dtype(extent)), extent


def _triplets(
    data: Any, row: Any, col: Any, shape: Any, mesh: ProcessMesh, like: DTensor | None
) -> Stored:
    data, row, col = _vectors(mesh, data=data, row=row, col=col)
    lists.require_shared(mesh, "the triplets of a sparse matrix", (shape, len(data)), row, col)
    if not len(data) == len(row) == len(col):
        raise ValueError(
            f"data, row and col must have one length, not {len(data)}, {len(row)} and {len(col)}"
        )
    first = first_tensor([data, row, col])
    entries = lists.split_of(data if first is None else first, mesh)
    (row, m), (col, n) = (
        checked_indices(mesh, name, lists.part_of(index, mesh, entries), extent)
        for name, index, extent in zip(
            ("row", "column"), (row, col), shape or [None] * 2, strict=True
        )
    )
    triplets = Triplets(mesh, (m, n), entries, row, col, row_split(mesh, m, like))
    return Stored("coo", triplets, values_for(data, mesh, entries))


def _compressed(
    format: str,
    data: Any,
    indices: Any,
    indptr: Any,
    shape: Any,
    mesh: ProcessMesh,
    like: DTensor | None,
) -> Stored:
    data, indices, indptr = _vectors(mesh, data=data, indices=indices, indptr=indptr)
    lists.require_shared(
        mesh, "a matrix that is not distributed", (shape, len(data)), indices, indptr
    )
    turned, count = format == "csc", len(indptr) - 1
    if count < 0 or (shape and shape[turned] != count):
        raise ValueError(f"indptr has {len(indptr)} items, which doesn't fit the shape {shape}")
    if len(data) != len(indices):
        raise ValueError(f"data has {len(data)} items, but indices has {len(indices)}")
    rows = row_split(mesh, count, like) if not turned else lists.balanced(mesh, count)
    if turned and shape:
        rows = columns_for(mesh, shape, row_split(mesh, shape[0], like))
    starts, stops = (
        lists.part_of(x, mesh, rows).astype(np.int64) for x in (indptr[:-1], indptr[1:])
    )
    total = int(indptr[-1])
    if lists.anywhere(mesh, (stops < starts).any()) or int(indptr[0]) or total > len(data):
        raise ValueError(f"indptr must start at 0, never fall, and end at {len(data)} or less")
    if total < len(data):
        data, indices = data[:total], indices[:total]
    indptr = np.append(0, (stops - starts).cumsum())
    entries = lists.following(mesh, indptr[-1])
    part, name = lists.part_of(indices, mesh, entries), "row" if turned else "column"
    indices, extent = checked_indices(mesh, name, part, shape and shape[not turned])
    return Stored(
        format, pattern_of(mesh, rows, extent, indptr, indices), values_for(data, mesh, entries)
    )


def pattern_of(
    mesh: ProcessMesh, rows: Split, columns: int, indptr: Array, indices: Array
) -> Pattern:
    """Return the pattern of rows that may be unsorted, or repeat a column. Collective."""
    ascends = np.ones(len(indices) + 1, bool)
    np.greater(indices[1:], indices[:-1], out=ascends[1:-1])
    ascends[indptr] = True
    canonical = not lists.anywhere(mesh, not ascends.all())
    return Pattern.of(mesh, rows, columns, indptr, indices, canonical)


def _dense(array: Any, mesh: ProcessMesh, like: DTensor | None) -> Stored:
    shape = as_shape(array.shape)
    if not isinstance(array, DTensor):
        matrix = scipy.sparse.csr_array(array.astype(checked_dtype(array.dtype), copy=False))
        return read(matrix, "csr", None, mesh, like)
    rows = row_split(mesh, shape[0], like)
    array = lists.values_of(array, mesh, rows)
    row, col = lists.part_of(array != 0, mesh, rows).nonzero()
    indptr = np.searchsorted(row, np.arange(array.spec.local_shape[0] + 1))
    pattern = Pattern.of(mesh, rows, shape[1], indptr, col, True)
    at = (lists.listed(mesh, pattern.entries, x) for x in (row + rows.mine(mesh)[0], col))
    return Stored("csr", pattern, array[tuple(at)])
