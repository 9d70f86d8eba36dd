"""Operators that approximate a matrix's inverse, for a solver's ``M``."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import scipy.sparse.linalg
from numpy.linalg import LinAlgError

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.tensor import DTensor
from hpctensor.scipy.sparse import algebra
from hpctensor.scipy.sparse.algebra import Csr
from hpctensor.scipy.sparse.linalg import petsc
from hpctensor.scipy.sparse.linalg.diagonal import Diagonal
from hpctensor.scipy.sparse.linalg.direct import superlu
from hpctensor.scipy.sparse.linalg.inverse import Inverse, square_rows
from hpctensor.scipy.sparse.linalg.operator import LinearOperator
from hpctensor_kernels import Array
from hpctensor_kernels.cpu.sparse import IncompleteLU

#: The coarsening and interpolation that keep BoomerAMG's coarse matrices sparse in three dims.
_BOOMERAMG = {
    "pc_type": "hypre",
    "pc_hypre_boomeramg_coarsen_type": "HMIS",
    "pc_hypre_boomeramg_interp_type": "ext+i",
    "pc_hypre_boomeramg_agg_nl": 1,
}


def _require_diagonal(name: str, a: Csr) -> DTensor:
    diagonal = algebra.diagonal(a, 0)
    if not diagonal.all():
        raise LinAlgError(f"{name}: the diagonal is zero in row {int((diagonal == 0).argmax())}")
    return diagonal


def jacobi(A: Any) -> LinearOperator:
    """Return the operator that divides by a matrix's diagonal. Applying it sends nothing."""
    a = square_rows("jacobi", A)
    return Diagonal(1 / _require_diagonal("jacobi", a))


def _own_block(a: Csr) -> Any:
    """Return the entries of this rank's rows that are in the columns with the same numbers."""
    block = a.block()[:, slice(*a.pattern.rows.mine(a.pattern.mesh))]
    block.sort_indices()
    return block


def block_ilu(A: Any) -> LinearOperator:
    """Return block Jacobi with ILU(0): each rank factors its diagonal block, with no fill-in.
    Applying it sends nothing. It is Hermitian if the matrix is, so ``cg`` can use it.

    Blocks are ranks, so more ranks take more iterations. A zero pivot raises LinAlgError.
    """
    a = square_rows("block_ilu", A)
    block = _own_block(a)

    @cache
    def factors(adjoint: bool) -> IncompleteLU:
        with AxisGroup(a.pattern.mesh).agreement():
            made = IncompleteLU(block.conj().T.tocsr() if adjoint else block)
            if made.zero_pivot is not None:
                row = made.zero_pivot + a.pattern.rows.mine(a.pattern.mesh)[0]
                raise LinAlgError(
                    f"block_ilu: the pivot of row {row} is zero. Try spilu, which pivots"
                )
        return made

    def solve(b: Array, x: Array, adjoint: bool) -> None:
        factors(adjoint).solve(b, x)

    factors(False)
    return Inverse("block_ilu", a, solve, exact=False)


def spilu(A: Any, *arguments: Any, **options: Any) -> Inverse:
    """Apply SciPy's ``spilu`` to each rank's diagonal block. Its ``.solve`` sends nothing.

    It takes SciPy's arguments. The entries that join the ranks' blocks are dropped too.
    """
    a = square_rows("spilu", A)

    def factor(block: Any) -> Any:
        return scipy.sparse.linalg.spilu(block, *arguments, **options)

    return Inverse(
        "spilu", a, superlu(factor, _own_block(a), AxisGroup(a.pattern.mesh)), exact=False
    )


def multigrid(A: Any, options: Mapping[str, Any] | None = None) -> LinearOperator:
    """Return one cycle of algebraic multigrid, which PETSc sets up and runs on all ranks.

    Parameters
    ----------
    A : matrix
    options : dict, optional
        PETSc's options for its preconditioner, such as ``{"pc_type": "gamg"}``. The default is
        hypre's BoomerAMG with HMIS coarsening, ext+i interpolation and one aggressive level, or
        GAMG if PETSc lacks hypre.
    """
    a = square_rows("multigrid", A)
    PETSc = petsc.load(a.pattern.mesh)
    if why := petsc.obstacle(PETSc, a):
        raise ValueError(f"multigrid: {why}")
    _require_diagonal("multigrid", a)
    given = {name.lstrip("-"): value for name, value in (options or {}).items()}
    default = _BOOMERAMG if PETSc.Sys.hasExternalPackage("hypre") else {"pc_type": "gamg"}
    same = given.get("pc_type", default["pc_type"]) == default["pc_type"]
    cycle = petsc.Preconditioner(PETSc, a, {**default, **given} if same else given, set(given))
    return Inverse("multigrid", a, cycle, dtype=PETSc.ScalarType, exact=False)
