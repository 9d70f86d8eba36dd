"""Solvers and eigensolvers for sparse matrices, and for operators on tensors of any shape."""

from hpctensor.scipy.unsupported import missing as _missing

__all__: list[str] = []
__getattr__ = _missing(__name__)
