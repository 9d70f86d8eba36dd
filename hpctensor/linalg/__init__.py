"""NumPy's linear algebra on tensors, and SciPy's ``solve_triangular``.

Stacks run locally, over their batch dims. A sharded matrix is factorised where it lies, in panels
of rows; only eigenproblems, and QR and SVD that are nearly square or complete, assemble it.
"""

from numpy.linalg import LinAlgError as LinAlgError

from hpctensor.core.table import register as _register
from hpctensor.linalg.norms import cond, matrix_norm, norm, vector_norm
from hpctensor.linalg.products import (
    cross,
    diagonal,
    matmul,
    matrix_power,
    matrix_transpose,
    multi_dot,
    outer,
    tensordot,
    tensorinv,
    tensorsolve,
    trace,
    vecdot,
)  # fmt: skip
from hpctensor.linalg.solvers import cholesky, det, inv, slogdet, solve, solve_triangular
from hpctensor.linalg.svd_eig import (
    eig,
    eigh,
    eigvals,
    eigvalsh,
    lstsq,
    matrix_rank,
    pinv,
    svd,
    svdvals,
)  # fmt: skip
from hpctensor.linalg.tsqr import qr

__all__ = [
    "cholesky", "cond", "cross", "det", "diagonal", "eig", "eigh", "eigvals",
    "eigvalsh", "inv", "lstsq", "matmul", "matrix_norm", "matrix_power", "matrix_rank",
    "matrix_transpose", "multi_dot", "norm", "outer", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd", "svdvals", "tensordot", "tensorinv", "tensorsolve", "trace",
    "vecdot", "vector_norm",
]  # fmt: skip

_register(globals(), "linalg.")
__all__ += ["LinAlgError"]  # It is no function, so it stays out of the table.
