"""Solvers and eigensolvers for sparse matrices, and for operators on tensors of any shape."""

from scipy.sparse.linalg import MatrixRankWarning

from hpctensor.scipy.sparse.linalg.direct import factorized, splu, spsolve
from hpctensor.scipy.sparse.linalg.iterative import bicgstab, cg
from hpctensor.scipy.sparse.linalg.norms import norm
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, aslinearoperator
from hpctensor.scipy.sparse.linalg.preconditioners import block_ilu, jacobi, multigrid, spilu
from hpctensor.scipy.unsupported import missing as _missing

__all__ = ["LinearOperator", "aslinearoperator", "bicgstab", "cg"]
__all__ += [
    "MatrixRankWarning",
    "block_ilu",
    "factorized",
    "jacobi",
    "multigrid",
    "norm",
    "spilu",
    "splu",
    "spsolve",
]
__getattr__ = _missing(__name__)
