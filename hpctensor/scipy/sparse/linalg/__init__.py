"""Solvers and eigensolvers for sparse matrices, and for operators on tensors of any shape."""

from scipy.sparse.linalg import ArpackError, ArpackNoConvergence

from hpctensor.scipy.sparse.linalg.eigen import eigsh
from hpctensor.scipy.sparse.linalg.iterative import bicgstab, cg, gmres, minres
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, aslinearoperator
from hpctensor.scipy.unsupported import missing as _missing

__all__ = [
    "ArpackError", "ArpackNoConvergence", "LinearOperator", "aslinearoperator", "bicgstab", "cg",
    "eigsh", "gmres", "minres",
]  # fmt: skip
__getattr__ = _missing(__name__)
