import numpy as np

from tests.scipy.cases.sparse import given, holed
from tests.support.cases import case, floats, ints

A, B = holed(floats(6, 6)) + 7 * np.eye(6), floats(6, 2)
CSC = {"A": "S.csc_array(a)"}
CASES = [
    case(given("S.linalg.spsolve(A, b), S.linalg.spsolve(A.T, b[:, :1]), S.linalg.spsolve(A, 1j * b[:, 0]), S.linalg.spsolve(A, A[:, :2]).toarray(), S.linalg.splu(A).solve(b, 'T'), S.linalg.factorized(A)(b[:, 1])", **CSC), A, B),
    case(given("S.linalg.spsolve(A, b), S.linalg.spilu(A).solve(b)", **CSC), np.diag(ints(3, low=1)), [1, 2, 3]),
    case(given("[S.linalg.norm(A, *args) for args in [(), (1,), (-np.inf,), (1, (1, 0)), (None, 0), (3, -1), (1, 1)]]", **CSC), holed(floats(4, 3, dtype="c16"))),
    case(given("S.linalg.spsolve_triangular(S.tril(A, format='csr'), b), S.linalg.spsolve_triangular(S.triu(A, format='csc'), 1j * b[:, 0], False, unit_diagonal=True)", **CSC), A, B),
    case(given("S.linalg.spsolve_triangular(S.tril(A, -1, 'csr'), b)", **CSC), A, B, raises=np.linalg.LinAlgError),
    case(given("S.linalg.spsolve(A, b[1:])", **CSC), A, B, raises=ValueError),
    case(given("S.linalg.splu(A[1:])", **CSC), A, raises=ValueError),
]  # fmt: skip
