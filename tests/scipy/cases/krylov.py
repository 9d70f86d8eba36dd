"""Linear operators, iterative solvers and eigsh."""

import numpy as np

from tests.support.cases import case, floats

L = "sp.sparse.linalg"
general = floats(5, 5) / 4 + 3 * np.eye(5)
definite = general @ general.T
complexes = floats(5, 5, dtype="c16") / 4 + 3 * np.eye(5)
hermitian = complexes @ complexes.conj().T
indefinite = definite - 9 * np.eye(5)
b = floats(5)
operator = f"{L}.aslinearoperator(a)"
functions = f"{L}.LinearOperator((5, 3), lambda x: a @ x, lambda y: a.T.conj() @ y)"
pair = f"(lambda w, v: (w, abs(v)))(*{L}.eigsh(a, 2, which='SA'))"

CASES = [
    case(
        f"(lambda A: (A @ b, A.H @ a, A.T @ a[:, :1], a.T @ A))({functions})",
        floats(5, 3, dtype="c16"),
        floats(3),
    ),
    case(f"(lambda A: ((2j * A - A**2 / 2).H @ A.T) * b)({operator})", complexes, b),
    case(f"{operator} @ b", general, floats(4), raises=ValueError),
    case(f"{operator} + {L}.aslinearoperator(a[1:])", general, raises=ValueError),
    case(f"{operator} ** -1", general, raises=ValueError),
    case(f"{L}.LinearOperator((5,), abs)", raises=ValueError),
    case(f"{L}.aslinearoperator(abs)", raises=TypeError),
    case(f"{L}.cg(a, b, rtol=1e-12)", hermitian, b),
    case(f"{L}.cg(a, b[:, None], b, maxiter=2, M=np.diag([1, 2, 3, 2, 1]))", definite, b),
    case(f"{L}.cg(a, b, atol=0.1)", definite.astype("f4"), b.astype("f4")),
    case(f"{L}.cg(a, 0 * b, b)", definite, np.arange(5)),
    case(f"{L}.cg(a, b)", definite, floats(4), raises=ValueError),
    case(f"{L}.cg(a[1:], b)", definite, b, raises=ValueError),
    case(f"{L}.cg(a, b, M=np.eye(4))", definite, b, raises=ValueError),
    case(f"{L}.cg(a, b, atol=-1)", definite, b, raises=ValueError),
    case(f"{L}.bicgstab(a, b, 'Mb', rtol=1e-2, M=np.eye(5) / 3)", complexes, b),
    case(f"{L}.bicgstab(a, b)", [[0.0, 1], [1, 0]], [1.0, 0]),
    case(f"{L}.gmres(a, b, restart=2, maxiter=2, M=np.diag([1, 2, 3, 2, 1]))", complexes, b),
    case(f"{L}.gmres(a, b)", [[0.0, 1], [1, 0]], [1.0, 0]),
    case(f"{L}.gmres(a, b, callback_type='r')", general, b, raises=ValueError),
    case(f"{L}.minres(a, b, shift=9, rtol=1e-10, check=True)", definite, b),
    case(f"{L}.minres(a, b, b, maxiter=2, M=np.diag([1, 2, 3, 2, 1]))", indefinite, b),
    case(f"{L}.minres(a, b, M=-np.eye(5))", definite, b, raises=ValueError),
    case(f"{L}.minres(a, b, check=True)", general, b, raises=ValueError),
    case(pair, indefinite),
    case(f"{L}.eigsh(a, 2, b, sigma=0.1, return_eigenvectors=False)", indefinite, definite),
    case(f"{L}.eigsh(a, 0)", definite, raises=ValueError),
    case(f"{L}.eigsh(a, 2, ncv=2)", definite, raises=ValueError),
    case(f"{L}.eigsh(a, 2, which='LR')", definite, raises=ValueError),
    case(f"{L}.eigsh(a, 2, OPinv=a)", definite, raises=ValueError),
    case(f"{L}.eigsh({operator}, 5)", definite, raises=TypeError),
]
