"""Banded and tridiagonal solves, and SciPy's spellings of the dense algebra in ``hpctensor.linalg``."""

from numpy.linalg import LinAlgError

from hpctensor.linalg import solve_triangular
from hpctensor.scipy.linalg.banded import solve_banded, solve_tridiagonal, solveh_banded
from hpctensor.scipy.linalg.dense import (
    cho_factor,
    cho_solve,
    cholesky,
    det,
    eigh,
    eigvalsh,
    inv,
    norm,
    pinv,
    qr,
    solve,
    svd,
    svdvals,
)
from hpctensor.scipy.unsupported import missing as _missing

__all__ = [
    "LinAlgError", "cho_factor", "cho_solve", "cholesky", "det", "eigh", "eigvalsh", "inv", "norm",
    "pinv", "qr", "solve", "solve_banded", "solve_triangular", "solve_tridiagonal", "solveh_banded",
    "svd", "svdvals",
]  # fmt: skip
__getattr__ = _missing(__name__)
