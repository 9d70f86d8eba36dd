"""Direct solves: by MUMPS on all ranks if PETSc has it, and else by SciPy's SuperLU on the first."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.sparse.linalg

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Split
from hpctensor.scipy import sparse
from hpctensor.scipy.parameters import mesh_for
from hpctensor.scipy.sparse import algebra, lists
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.formats import warn_if_large
from hpctensor.scipy.sparse.linalg import petsc
from hpctensor.scipy.sparse.linalg.inverse import Inverse, Solve, square_rows
from hpctensor_kernels import Array


def superlu(factor: Callable[[Any], Any], block: Any, group: AxisGroup) -> Solve:
    """Factor each rank's square block with one of SciPy's functions. If one fails, all ranks raise."""
    with group.agreement():
        factors = factor(block.tocsc()) if block.shape[0] else None

    def solve(b: Array, x: Array, adjoint: bool) -> None:
        if factors is not None:
            x[...] = factors.solve(b, "H" if adjoint else "N")

    return solve


def _factored(name: str, a: Csr, *tuning: Any) -> Inverse:
    mesh, count = a.pattern.mesh, a.pattern.shape[0]
    PETSc, why = None, "this PETSc lacks MUMPS"
    try:
        # MUMPS takes no matrix without entries.
        PETSc = petsc.load(mesh) if mesh.size > 1 and a.data.size else None
    except ImportError as error:
        why = str(error)
    if PETSc and PETSc.Sys.hasExternalPackage("mumps") and not (why := petsc.obstacle(PETSc, a)):
        return Inverse(name, a, petsc.ParallelLU(PETSc, a), dtype=PETSc.ScalarType, exact=True)
    nbytes = a.data.nbytes + 4 * a.data.size
    warn_if_large(name, nbytes, mesh, f"PETSc would solve on all ranks, but {why}")
    rows = Split.from_lengths(a.pattern.rows.axes, [count] + [0] * (mesh.size - 1))
    block = algebra.rows_of(
        Csr(a.pattern, a.data.detach()), lists.numbers(mesh, rows), rows
    ).block()
    solve = superlu(lambda whole: scipy.sparse.linalg.splu(whole, *tuning), block, AxisGroup(mesh))
    return Inverse(name, a, solve, rows=rows, exact=True)


def splu(
    A: Any,
    permc_spec: str | None = None,
    diag_pivot_thresh: float | None = None,
    relax: int | None = None,
    panel_size: int | None = None,
    options: Any = None,
) -> Inverse:
    """Factor a matrix, for ``.solve(b, trans)`` or as an operator. With PETSc all ranks do that.
    Without it the first gathers the matrix and each right-hand side, and warns if that is large.

    The other arguments are SciPy's, which tune SuperLU. A singular matrix raises RuntimeError.
    """
    tuning = permc_spec, diag_pivot_thresh, relax, panel_size, options
    return _factored("splu", square_rows("splu", A), *tuning)


def factorized(A: Any) -> Callable[[Any], DTensor]:
    """Return ``splu(A).solve``."""
    return splu(A).solve


def spsolve(A: Any, b: Any, permc_spec: str | None = None, use_umfpack: bool = True) -> Any:
    """Solve a system through ``splu``. The gradient takes one more solve with the same factors.

    As in SciPy, a singular matrix gives a MatrixRankWarning and NaN, on every rank.
    """
    a = square_rows("spsolve", A, b)
    mesh, is_sparse = a.pattern.mesh, sparse.issparse(b)
    rhs = sparse.csr_array(b, mesh=mesh).toarray() if is_sparse else as_tensor(b, mesh)
    if rhs.ndim not in (1, 2) or len(rhs) != a.pattern.shape[0]:
        raise ValueError(f"spsolve: the shapes {a.pattern.shape} and {rhs.shape} don't fit")
    rhs = rhs[:, 0] if rhs.shape[1:] == (1,) else rhs
    a = Csr(a.pattern, a.data.astype(np.result_type(a.data.dtype, rhs.dtype), copy=False))
    try:
        x = _factored("spsolve", a, permc_spec).solve(rhs)
    except RuntimeError as error:
        if "singular" not in str(error):
            raise
        category = scipy.sparse.linalg.MatrixRankWarning
        warnings.warn("Matrix is exactly singular", category, stacklevel=user_frame()[1])
        x = lists.laid(rhs * (a.data.sum() * np.nan), a.pattern.rows)
    if is_sparse and x.ndim == 2:
        kind = sparse.csc_matrix if sparse.isspmatrix(A) else sparse.csc_array
        return kind(x).asformat("csr" if getattr(A, "format", None) == "csr" else None)
    return x


def spsolve_triangular(
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> DTensor:
    """Solve with a triangle of a matrix, through ``splu``, so without PETSc the first rank gathers it.

    Nothing is overwritten. A zero on the diagonal raises LinAlgError on every rank.
    """
    name, mesh = "spsolve_triangular", mesh_for(A, b)
    matrix, rhs, skip = sparse.csr_array(A, mesh=mesh), as_tensor(b, mesh), int(unit_diagonal)
    part = sparse.tril(matrix, -skip) if lower else sparse.triu(matrix, skip)
    part = part.astype(np.result_type(matrix.dtype, np.float32, rhs.dtype), copy=False)
    if unit_diagonal:
        part = part + sparse.eye_array(*part.shape, dtype=part.dtype, mesh=mesh)
    a = square_rows(name, part)
    if not algebra.diagonal(a, 0).all():
        raise np.linalg.LinAlgError(f"{name}: the matrix is singular, with a zero on its diagonal")
    return _factored(name, a, "NATURAL", 0.0).solve(rhs)  # In this order nothing fills in.
