"""Solvers and eigensolvers for sparse matrices, and for operators on tensors of any shape."""

from scipy.sparse.linalg import ArpackError, ArpackNoConvergence, MatrixRankWarning

from hpctensor.scipy.sparse.linalg.direct import factorized, splu, spsolve, spsolve_triangular
from hpctensor.scipy.sparse.linalg.eigen import eigsh
from hpctensor.scipy.sparse.linalg.iterative import bicgstab, cg, gmres, minres
from hpctensor.scipy.sparse.linalg.norms import norm
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, aslinearoperator
from hpctensor.scipy.sparse.linalg.preconditioners import block_ilu, jacobi, multigrid, spilu
from hpctensor.scipy.unsupported import missing as _missing

__all__ = [
    "ArpackError", "ArpackNoConvergence", "LinearOperator", "MatrixRankWarning", "aslinearoperator",
    "bicgstab", "block_ilu", "cg", "eigsh", "factorized", "gmres", "jacobi", "minres", "multigrid",
    "norm", "spilu", "splu", "spsolve", "spsolve_triangular",
]  # fmt: skip
__getattr__ = _missing(__name__)
