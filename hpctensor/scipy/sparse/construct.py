"""Matrices that are made from diagonals, from products of others, and from blocks."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import scipy.sparse

from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse import algebra, lists, reading
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.classes import coo_array, csr_array
from hpctensor.scipy.sparse.formats import Storage, holding, sparray
from hpctensor.scipy.sparse.reading import Stored

#: The default dtype of ``diags_array``, for which integers become floats.
_FLOATING: Any = object()


def _made(result: Csr, legacy: bool, format: str | None, default: str = "coo") -> Any:
    """Return a matrix in a format. Without one it is "csr", and stands for SciPy's default."""
    return holding(Stored("csr", *result), legacy, None if format else default).asformat(format)


def _is_legacy(*operands: Any) -> bool:
    """SciPy returns an array if any operand is one."""
    return not any(isinstance(x, sparray | scipy.sparse.sparray) for x in operands)


def _as_matrix(value: Any, mesh: ProcessMesh) -> Any:
    if isinstance(value, Storage) and value.mesh is mesh:
        return value
    return csr_array(reading.as_rows(value, mesh), mesh=mesh)


def diags_array(
    diagonals: Any,
    /,
    *,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = _FLOATING,
    mesh: ProcessMesh | None = None,
) -> Any:
    """Return a ``csr_array`` with these diagonals, which go to the owners of their rows."""
    mesh, offsets = mesh or mesh_of(diagonals), as_tensor(offsets).numpy()
    if not offsets.ndim and (not len(diagonals) or np.ndim(diagonals[0]) == 0):
        diagonals = [diagonals]
    vectors = [FUNCTIONS["atleast_1d"](as_tensor(diagonal, mesh)) for diagonal in diagonals]
    offsets = [operator.index(k) for k in offsets.reshape(-1)]
    if len(vectors) != len(offsets) or any(vector.ndim != 1 for vector in vectors):
        raise ValueError(
            f"there must be a vector or a scalar for each of the {len(offsets)} offsets"
        )
    if len(set(offsets)) < len(offsets):
        raise ValueError(f"the offsets {offsets} name a diagonal twice")
    m, n = reading.as_shape([len(vectors[0]) + abs(offsets[0])] * 2 if shape is None else shape)
    samples = [np.empty(0, vector.dtype) for vector in vectors]
    if dtype is None or dtype is _FLOATING:
        dtype = (np.result_type if dtype is None else np.common_type)(*samples)
    parts = []
    for vector, k in zip(vectors, offsets, strict=True):
        length = min(m + k, n - k, m, n)
        if length < 0 or 1 != len(vector) < length:
            raise ValueError(
                f"{len(vector)} values at the offset {k} don't fit a matrix of shape {(m, n)}"
            )
        at = lists.numbers(mesh, split := lists.balanced(mesh, length)).astype(np.int64)
        values = lists.values_of(np.broadcast_to(vector[:length], (length,)), mesh, split)
        parts.append((at - min(k, 0), at + max(k, 0), values))
    made = algebra.from_parts(mesh, (m, n), parts, reading.checked_dtype(dtype))
    return _made(algebra.pruned(made), False, format, "dia")


def diags(
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = _FLOATING,
) -> Any:
    """As ``diags_array``, for a ``csr_matrix``."""
    made = diags_array(diagonals, offsets=offsets, shape=shape, dtype=dtype)
    return _made(made._csr(), True, format, "dia")


def dia_array(arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> Any:
    """Return a ``csr_array`` from ``(data, offsets)``, where ``data[k, j]`` is in column ``j``."""
    if not isinstance(arg1, tuple) or reading.is_shape(arg1):
        return csr_array(arg1, shape, dtype, copy)
    if shape is None:
        raise ValueError("a matrix that is made from (data, offsets) needs a shape")
    (m, n), data = reading.as_shape(shape), FUNCTIONS["atleast_2d"](as_tensor(arg1[0]))
    offsets = as_tensor(arg1[1]).numpy().reshape(-1).tolist()
    if data.ndim != 2 or len(data) != len(offsets):
        raise ValueError(
            f"data of shape {data.shape} has no row for each of {len(offsets)} offsets"
        )
    data = FUNCTIONS["pad"](data, [(0, 0), (0, n - data.shape[1])]) if data.shape[1] < n else data
    inside = {at: k for at, k in enumerate(offsets) if -m < k < n}
    diagonals = [data[at, max(k, 0) :] for at, k in inside.items()]
    dtype = dtype or data.dtype
    return diags_array(
        diagonals, offsets=[*inside.values()], shape=shape, dtype=dtype, mesh=data.mesh
    )


def dia_matrix(arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False) -> Any:
    """As ``dia_array``, for a ``csr_matrix``."""
    return _made(dia_array(arg1, shape, dtype, copy)._csr(), True, None, "dia")


def spdiags(data: Any, diags: Any, m: Any = None, n: Any = None, format: str | None = None) -> Any:
    """As ``dia_matrix``, with the shape as one or two arguments."""
    shape = (m, n) if n is not None else [len(data[0])] * 2 if m is None else m
    return dia_matrix((data, diags), shape).asformat(format)


def eye_array(
    m: int,
    n: int | None = None,
    *,
    k: int = 0,
    dtype: Any = float,
    format: str | None = None,
    mesh: ProcessMesh | None = None,
) -> Any:
    """Return a ``csr_array`` with ones on a diagonal."""
    shape = int(m), int(m if n is None else n)
    return diags_array([1], offsets=k, shape=shape, dtype=dtype, format=format, mesh=mesh)


def eye(
    m: int, n: int | None = None, k: int = 0, dtype: Any = float, format: str | None = None
) -> Any:
    """As ``eye_array``, for a ``csr_matrix``."""
    return _made(eye_array(m, n, k=k, dtype=dtype)._csr(), True, format, "dia")


def identity(n: int, dtype: Any = "d", format: str | None = None) -> Any:
    """Return the identity as a ``csr_matrix``."""
    return eye(n, dtype=dtype, format=format)


def kron(A: Any, B: Any, format: str | None = None) -> Any:
    """Return the Kronecker product. A rank fetches the rows of both factors that its own are made of."""
    mesh = mesh_for(A, B)
    made = algebra.kronecker(_as_matrix(A, mesh)._csr(), _as_matrix(B, mesh)._csr())
    return _made(made, _is_legacy(A, B), format)


def kronsum(A: Any, B: Any, format: str | None = None) -> Any:
    """Return ``kron(I, A) + kron(B, I)`` for square matrices."""
    mesh = mesh_for(A, B)
    a, b = _as_matrix(A, mesh), _as_matrix(B, mesh)
    if a.shape[0] != a.shape[1] or b.shape[0] != b.shape[1]:
        raise ValueError(f"kronsum takes square matrices, not the shapes {a.shape} and {b.shape}")
    ones = [
        eye_array(x.shape[0], dtype=np.result_type(a.dtype, b.dtype), mesh=mesh) for x in (a, b)
    ]
    return _made((kron(ones[1], a) + kron(b, ones[0]))._csr(), _is_legacy(A, B), format)


def block_array(blocks: Any, *, format: str | None = None, dtype: Any = None) -> Any:
    """Join a grid of matrices, in which None is empty. Entries go to the owners of their new rows."""
    return _joined(_cells(blocks), format, dtype, False)


def bmat(blocks: Any, format: str | None = None, dtype: Any = None) -> Any:
    """As ``block_array``, but for a ``csr_matrix`` unless a block is a sparse array."""
    return _joined(_cells(blocks), format, dtype)


def hstack(blocks: Sequence[Any], format: str | None = None, dtype: Any = None) -> Any:
    """Join matrices side by side."""
    return bmat([blocks], format, dtype)


def vstack(blocks: Sequence[Any], format: str | None = None, dtype: Any = None) -> Any:
    """Join matrices one below the other."""
    return bmat([[block] for block in blocks], format, dtype)


def block_diag(mats: Sequence[Any], format: str | None = None, dtype: Any = None) -> Any:
    """Join matrices along the diagonal."""
    return _joined({(at, at): block for at, block in enumerate(mats)}, format, dtype)


def _cells(blocks: Any) -> dict[tuple[int, int], Any]:
    if len({len(row) for row in blocks}) != 1:
        raise ValueError("blocks must be a grid, with as many in each row")
    return {(i, j): x for i, row in enumerate(blocks) for j, x in enumerate(row) if x is not None}


def _joined(
    cells: dict[tuple[int, int], Any], format: str | None, dtype: Any, legacy: bool = True
) -> Any:
    if not cells:
        raise ValueError("there is no matrix to join")
    mesh = mesh_for(*cells.values())
    matrices = {place: _as_matrix(block, mesh) for place, block in cells.items()}
    starts = []
    for dim, name in enumerate(("rows", "columns")):
        extents: dict[int, int] = {}
        for place, matrix in matrices.items():
            if (known := extents.setdefault(place[dim], matrix.shape[dim])) != matrix.shape[dim]:
                raise ValueError(f"block {place} has {matrix.shape[dim]} {name}, and not {known}")
        starts.append([0, *accumulate(extents.get(at, 0) for at in range(max(extents) + 1))])
    parts = []
    for (i, j), matrix in matrices.items():
        triplets, data = matrix._triplets()
        parts.append(
            (triplets.row + np.int64(starts[0][i]), triplets.col + np.int64(starts[1][j]), data)
        )
    dtype = reading.checked_dtype(dtype or np.result_type(*(x.dtype for x in matrices.values())))
    made = algebra.from_parts(mesh, (starts[0][-1], starts[1][-1]), parts, dtype)
    return _made(made, legacy and _is_legacy(*cells.values()), format)


def tril(A: Any, k: int = 0, format: str | None = None) -> Any:
    """Return the entries on and below a diagonal. They stay where they are."""
    return _triangle(A, np.less_equal, k, format)


def triu(A: Any, k: int = 0, format: str | None = None) -> Any:
    """Return the entries on and above a diagonal. They stay where they are."""
    return _triangle(A, np.greater_equal, k, format)


def _triangle(matrix: Any, side: np.ufunc, k: int, format: str | None) -> Any:
    triplets, data = _as_matrix(matrix, mesh_for(matrix))._triplets()
    kept = algebra.sifted(triplets, data, side(triplets.col - triplets.row, k))
    return holding(Stored("coo", *kept), _is_legacy(matrix)).asformat(format)


def find(A: Any) -> tuple[DTensor, DTensor, DTensor]:
    """Return the rows, the columns and the values of the elements that are not zero."""
    found = coo_array(
        _made(algebra.nonzeros(_as_matrix(A, mesh_for(A))._csr()), False, None), copy=True
    )
    return found.row.copy(), found.col.copy(), found.data
