"""The public classes of the three stored formats, and wrapping each rank's own rows."""

from typing import Any

import numpy as np
import scipy.sparse

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.core import distribute
from hpctensor.core.tensor import DTensor
from hpctensor.io.staging import require_same
from hpctensor.layout.spec import DTensorSpec
from hpctensor.scipy.sparse import lists, reading
from hpctensor.scipy.sparse.formats import holding, register, sparray, spmatrix
from hpctensor.scipy.sparse.matrix import Matrix
from hpctensor.scipy.sparse.reading import Stored
from hpctensor.scipy.unsupported import refuse


class _Compressed(Matrix):
    @property
    def indices(self) -> DTensor:
        """Each entry's column, or in "csc" its row. It is read-only."""
        return self._index_tensor("indices")

    @property
    def indptr(self) -> DTensor:
        """Where each row's entries start, or in "csc" each column's. It is read-only."""
        return self._index_tensor("indptr")

    @property
    def has_canonical_format(self) -> bool:
        """Whether the indices are sorted, without repeats."""
        return bool(self._stored.structure.canonical)

    has_sorted_indices = has_canonical_format

    def sort_indices(self) -> None:
        """Do what ``sum_duplicates`` does."""
        self.sum_duplicates()

    def sorted_indices(self) -> Any:
        """Return a copy with sorted indices, in which repeats are summed."""
        return self._summed().copy()


class _Rows(_Compressed):
    format = "csr"

    @property
    def local_slices(self) -> tuple[slice, slice]:
        """Where this rank's rows lie in the matrix."""
        return slice(*self._stored.structure.rows.mine(self.mesh)), slice(0, self.shape[1])

    @property
    def local(self) -> Any:
        """This rank's rows as SciPy's ``csr_array``, which shares their values. Nothing communicates."""
        pattern = self._stored.structure
        if self._stored.data.spec is not DTensorSpec.of(
            self.mesh.on("cpu"), [pattern.entries], self.dtype
        ):
            raise ValueError(
                ".local needs the values on the host, on the ranks that have their rows: use "
                'csr_array(A, mesh=A.mesh.on("cpu")).copy() first'
            )
        return pattern.block(self._stored.data.local)


class _Columns(_Compressed):
    format = "csc"


class _Coordinates(Matrix):
    format = "coo"

    @property
    def row(self) -> DTensor:
        """Each entry's row. It is read-only."""
        return self._index_tensor("row")

    @property
    def col(self) -> DTensor:
        """Each entry's column. It is read-only."""
        return self._index_tensor("col")

    @property
    def coords(self) -> tuple[DTensor, DTensor]:
        """The rows and the columns."""
        return self.row, self.col


class _Legacy(spmatrix):
    """The methods that only the ``*_matrix`` classes have."""

    def getH(self: Any) -> Any:
        """Return the conjugate transpose."""
        return self.conj().T

    def getrow(self: Any, i: int) -> Any:
        """Return a row."""
        return self.tocsr()[i, :]

    def getcol(self: Any, j: int) -> Any:
        """Return a column."""
        return self[:, j]

    def getnnz(self: Any, axis: int | None = None) -> Any:
        """Return the number of stored entries, in all or in each column or row."""
        if axis is None:
            return self.nnz
        return csr_array(self._with(np.ones_like(self._stored.data, np.intp))).sum(axis)

    def asfptype(self: Any) -> Any:
        """Return the matrix in a floating-point dtype."""
        return self.astype(np.result_type(self.dtype, np.float32), copy=False)

    def get_shape(self: Any) -> Any:
        """Return the shape."""
        return self.shape

    def getformat(self: Any) -> Any:
        """Return the format."""
        return self.format


@register
class csr_array(_Rows, sparray):
    """Compressed rows, of which each rank holds a range. ``A @ x`` exchanges only the rows of ``x``
    that a rank's columns name, while it multiplies the rows that need none.

    Parameters
    ----------
    arg1
        A sparse or dense matrix, a shape, ``(data, (row, col))`` or ``(data, indices, indptr)``.
        SciPy's matrices and NumPy's arrays must be the same on every rank, and are copied.
    shape, dtype, copy
        As in SciPy.
    mesh : ProcessMesh, optional
        By default that of the tensors, or the default mesh. The rows are sharded over all its axes.
    like : DTensor, optional
        A vector whose ranges the rows take. By default they are cut as a new vector is.
    """


@register
class csc_array(_Columns, sparray):
    """Compressed columns, of which each rank holds a range: the transpose of a ``csr_array``."""


@register
class coo_array(_Coordinates, sparray):
    """Triplets on any ranks. ``tocsr()`` sends them to their rows' owners, and sums repeats. After
    that it sends only values, and returns the same pattern."""


@register
class csr_matrix(_Rows, _Legacy):
    """As ``csr_array``, but ``*`` is the matrix product, and a ``numpy.matrix`` result is gathered."""


@register
class csc_matrix(_Columns, _Legacy):
    """The same for ``csc_array``."""


@register
class coo_matrix(_Coordinates, _Legacy):
    """The same for ``coo_array``."""


def isspmatrix(x: object) -> bool:
    """Tell whether a value is a ``*_matrix``, ours or SciPy's."""
    return isinstance(x, spmatrix | scipy.sparse.spmatrix)


def isspmatrix_csr(x: object) -> bool:
    """Tell whether a value is a ``csr_matrix``."""
    return isinstance(x, csr_matrix | scipy.sparse.csr_matrix)


def isspmatrix_csc(x: object) -> bool:
    """Tell whether a value is a ``csc_matrix``."""
    return isinstance(x, csc_matrix | scipy.sparse.csc_matrix)


def isspmatrix_coo(x: object) -> bool:
    """Tell whether a value is a ``coo_matrix``."""
    return isinstance(x, coo_matrix | scipy.sparse.coo_matrix)


def from_local(block: Any, mesh: ProcessMesh | None = None) -> Any:
    """Wrap each rank's rows as one ``csr_array``, without a copy. Only their numbers are exchanged.

    Parameters
    ----------
    block : scipy.sparse.csr_array or csr_matrix
        Any number of rows, with the global columns. The blocks follow each other in mesh order.
        Its values stay shared. Its index arrays become read-only, since we keep plans for them.
    mesh : ProcessMesh, optional
    """
    mesh = mesh or default_mesh()
    mesh.require_member("sparse.from_local")
    group = AxisGroup(mesh)
    if mesh.device != "cpu":
        refuse(
            "sparse.from_local",
            "a mesh on GPUs",
            "use csr_array(from_local(block, host), mesh=gpus)",
        )
    with group.agreement():
        if not scipy.sparse.issparse(block) or block.format != "csr" or block.ndim != 2:
            raise TypeError(
                f"sparse.from_local wraps SciPy's csr_array, not a {type(block).__name__}"
            )
        reading.checked_dtype(block.dtype)
        block.check_format()
    require_same(
        group, "the blocks' number of columns and dtype", (block.shape[1], str(block.dtype))
    )
    rows = lists.following(mesh, block.shape[0])
    pattern = reading.pattern_of(mesh, rows, block.shape[1], block.indptr, block.indices)
    block.indptr.flags.writeable = block.indices.flags.writeable = False
    return holding(Stored("csr", pattern, distribute.from_local(block.data, mesh)), False)
