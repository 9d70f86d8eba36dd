"""Solvers and eigensolvers for sparse matrices, and for operators on tensors of any shape."""

from hpctensor.scipy.sparse.linalg.iterative import bicgstab, cg
from hpctensor.scipy.sparse.linalg.operator import LinearOperator, aslinearoperator
from hpctensor.scipy.unsupported import missing as _missing

__all__ = ["LinearOperator", "aslinearoperator", "bicgstab", "cg"]
__getattr__ = _missing(__name__)
