import numpy as np
from numpy.linalg import LinAlgError

from tests.support.cases import case, floats, ints


def positive(*shape, dtype="f8"):
    """Return positive definite matrices."""
    a = floats(*shape, dtype=dtype)
    return a @ a.conj().mT + np.eye(shape[-1], dtype=dtype)


def with_zero(a, index):
    a[index] = 0
    return a


def triangular(options, matrix):
    """NumPy has no triangular solver, so its general one is the oracle."""
    return f"(np.linalg.solve({matrix}, b) if xp is np else xp.linalg.solve_triangular(a, b, {options}))"


#: tests/linalg runs these again, with panels so small that the distributed algorithms take them.
FACTORISATIONS = [
    case(
        "xp.linalg.solve(a, b), xp.linalg.solve(a, b[:, 0]), xp.linalg.inv(a), xp.linalg.det(a)",
        with_zero(floats(11, 11), (0, 0)),
        floats(11, 3),
    ),
    case(
        "xp.linalg.solve(a, b), xp.linalg.slogdet(a)",
        floats(18, 18, dtype="c8"),
        floats(18, dtype="f4"),
    ),
    case("xp.linalg.solve(a, b), xp.linalg.solve(a, b[0, :, :0])", ints(5, 5), floats(2, 5, 2)),
    case("xp.linalg.solve(a, b), xp.linalg.slogdet(a)", floats(2, 4, 4), floats(4)),
    case(
        "xp.linalg.cholesky(a + np.triu(np.ones(18), 1)), xp.linalg.cholesky(a, upper=True)",
        positive(18, 18, dtype="c16"),
    ),
    case(
        "xp.linalg.slogdet(a), xp.linalg.det(a), xp.linalg.cond(a, 1), xp.linalg.cond(a + np.eye(5), 'fro')",
        with_zero(floats(5, 5), 3),
    ),
    case(
        triangular("", "np.triu(a)") + ", " + triangular("'C', True", "np.tril(a).conj().T"),
        positive(11, 11, dtype="c16"),
        floats(11, 2),
    ),
    case(
        triangular("lower=True, unit_diagonal=True", "np.tril(a, -1) + np.eye(6)"),
        with_zero(floats(6, 6), (2, 2)),
        floats(6),
    ),
    case(
        "xp.linalg.qr(a), xp.linalg.qr(a, 'r'), xp.linalg.qr(a[:6].real.astype('f4'))",
        floats(13, 3, dtype="c16"),
    ),
    case("xp.linalg.qr(a)", np.triu(floats(9, 3))),
    case(
        "(lambda q, r: (q @ r, q.T @ q))(*xp.linalg.qr(a)), xp.linalg.matrix_rank(a), xp.linalg.lstsq(a, a[:, 0] ** 2)[:3]",
        with_zero(floats(9, 3), np.s_[:, 1]),
    ),
    case(
        "[(abs(u), s, (u * s) @ vh) for u, s, vh in (xp.linalg.svd(x, False) for x in (a, a.T))], xp.linalg.svdvals(a.T), xp.linalg.pinv(a), xp.linalg.pinv(a.T, rtol=0.7)",
        floats(9, 3, dtype="c16"),
    ),
    case(
        "xp.linalg.lstsq(a, b), xp.linalg.lstsq(a.T, b[:3, 0]), xp.linalg.cond(a), xp.linalg.norm(a, 2)",
        floats(9, 3, dtype="f4"),
        floats(9, 2, dtype="f4"),
    ),
    case("xp.linalg.inv(a)", with_zero(floats(6, 6), np.s_[:, 4]), raises=LinAlgError),
    case("xp.linalg.inv(a)", with_zero(floats(4, 3, 3), 1), raises=LinAlgError),
    case("xp.linalg.solve(a, a[0])", with_zero(floats(6, 6), 5), raises=LinAlgError),
    case("xp.linalg.cholesky(a)", with_zero(positive(6, 6), (4, 4)), raises=LinAlgError),
    case(
        triangular("", "np.triu(a)"), with_zero(floats(6, 6), (4, 4)), floats(6), raises=LinAlgError
    ),
    case("xp.linalg.svdvals(a * np.nan)", floats(8, 2), raises=LinAlgError),
]

CASES = [
    *FACTORISATIONS,
    case(
        "xp.linalg.cholesky(a), xp.linalg.inv(a), xp.linalg.det(a), xp.linalg.eigvalsh(a), abs(xp.linalg.eigh(a, 'U').eigenvectors), xp.linalg.pinv(a, hermitian=True), xp.linalg.cond(a, -2)",
        positive(3, 2, 2),
    ),
    case(
        "xp.linalg.eig(a), xp.linalg.eigvals(a + a.mT), xp.linalg.matrix_rank(a, 1.0), xp.linalg.matrix_rank(a[0, 0])",
        floats(2, 4, 4, dtype="f4"),
    ),
    case("xp.linalg.qr(a, 'complete'), xp.linalg.qr(a.T, 'raw'), xp.linalg.svd(a)", floats(4, 3)),
    case(
        "xp.linalg.inv(a), xp.linalg.det(a), xp.linalg.qr(a), xp.linalg.norm(a), xp.linalg.pinv(a)",
        floats(0, 0),
    ),
    case(
        "[xp.linalg.norm(a, p) for p in (None, 'nuc', 1, -1, -2, np.inf, -np.inf)], [xp.linalg.norm(a, p, 0) for p in (2, 0, 1, 3, -np.inf)]",
        floats(4, 3, dtype="c8"),
    ),
    case(
        "xp.linalg.vector_norm(a, axis=(2, 0), ord=np.inf, keepdims=True), xp.linalg.vector_norm(a), xp.linalg.matrix_norm(a), xp.linalg.norm(a, 1, (2, 0), True)",
        ints(2, 3, 4),
    ),
    case(
        "[xp.linalg.matrix_power(a, n) for n in (0, 1, 5, -2)], xp.linalg.multi_dot([a[0], a, a[:, :2], a[:2]]), xp.linalg.multi_dot([a, a])",
        ints(3, 3),
    ),
    case(
        "xp.linalg.tensorinv(a, 1), xp.linalg.tensorsolve(a, b), xp.linalg.tensorsolve(a.T, b, (1, 0))",
        floats(6, 2, 3),
        floats(6),
    ),
    case(
        "xp.linalg.matmul(a, xp.linalg.matrix_transpose(a)), xp.linalg.tensordot(a, a), xp.linalg.vecdot(a, a, axis=0)",
        floats(4, 3),
    ),
    case(
        "xp.linalg.outer(a[0], a[1]), xp.linalg.cross(a, a[::-1]), xp.linalg.diagonal(a, offset=1), xp.linalg.trace(a, offset=-1, dtype='f4')",
        ints(4, 3),
    ),
    case("xp.linalg.inv(a)", floats(2, 3), raises=LinAlgError),
    case("xp.linalg.det(a)", floats(3), raises=LinAlgError),
    case("xp.linalg.inv(a)", floats(2, 2, dtype="f2"), raises=TypeError),
    case("xp.linalg.solve(a, a[0, 1:])", floats(3, 3), raises=ValueError),
    case("xp.linalg.lstsq(a, a[0])", floats(3, 2), raises=LinAlgError),
    case("xp.linalg.qr(a, 'thin')", floats(3, 2), raises=ValueError),
    case("xp.linalg.norm(a, 3)", floats(3, 2), raises=ValueError),
    case("xp.linalg.norm(a, 'fro')", floats(3), raises=ValueError),
    case("xp.linalg.matrix_power(a, 0.5)", floats(2, 2), raises=TypeError),
    case("xp.linalg.cross(a, a)", floats(2), raises=ValueError),
]
