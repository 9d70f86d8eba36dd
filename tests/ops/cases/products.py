from tests.support.cases import bools, case, floats, ints

CASES = [
    case("a @ b, xp.matmul(a, b), xp.dot(a, b), a.dot(b)", floats(5, 3), floats(3, 4)),
    case(
        "a @ b, c @ a, b @ b, xp.dot(b, b), xp.dot(a, 2)",
        floats(5, 3),
        floats(3, dtype="f4"),
        ints(5),
    ),
    case("a @ b", floats(2, 1, 3, 2), floats(3, 2, 4)),
    case("a @ b, xp.dot(a, b), xp.dot(a[0, 0], b)", floats(2, 3, 4), floats(2, 4, 2)),
    case("a @ b", floats(3, 0), floats(0, 2)),
    case("a @ a.T, b @ b.T", bools(3, 5), ints(2, 9, dtype="i1", high=100)),
    case("xp.vdot(a, b), xp.vdot(a, b.T), xp.vdot(a, a)", floats(3, 4, dtype="c16"), floats(3, 4)),
    case("xp.matmul(a, a, out=b), a.__imatmul__(b)", floats(3, 3), floats(3, 3)),
    case(
        "xp.tensordot(a, b, ([0, 2], [2, 0])), xp.tensordot(a, b, 1), xp.tensordot(a[0], b[0], 0)",
        floats(2, 3, 4),
        ints(4, 3, 2),
    ),
    case(
        "xp.inner(a, a), xp.inner(a, b), xp.inner(b, a), xp.inner(2, b), xp.tensordot(a, a)",
        floats(3, 4, dtype="c8"),
        floats(4, dtype="f4"),
    ),
    case(
        "xp.vecdot(a, b), xp.vecdot(a, a, axis=0, keepdims=True), xp.matvec(a, b), xp.vecmat(b, a.mT)",
        floats(2, 3, 4, dtype="c16"),
        floats(1, 4, dtype="c16"),
    ),
    case(
        "xp.einsum('ij,jk', a, b), xp.einsum('ij,jk->ki', a, b), xp.einsum('ij,kl->li', a, b), xp.einsum(a, [0, 1], b, [1, 2], [2])",
        floats(5, 3),
        ints(3, 4),
    ),
    case(
        "xp.einsum('ba', a), xp.einsum('ij->', a), xp.einsum('ij,ij->i', a, a), xp.einsum('ij,->j', a, 2), xp.einsum('ij,ik', a > 0, a < 3)",
        ints(5, 3, dtype="i1"),
    ),
    case(
        "xp.einsum('...ij,...j', a, b), xp.einsum('i...j,kj->k...i', a, b), xp.einsum('aij,ij->ija', a, b)",
        floats(2, 3, 4),
        floats(1, 4),
    ),
    case(
        "xp.einsum('ij,jk,kl,l', a, b, a, b[:, 0], optimize='optimal'), xp.einsum('ij,jk,ki', a, b, a @ b), xp.einsum('ij,jk,kl', a, b, a, optimize=['einsum_path', (1, 2), (0, 1)])",
        floats(4, 3),
        floats(3, 4),
    ),
    case(
        "xp.einsum('ij,kj', a, a, out=b), xp.einsum('ij,ij', a, a, dtype='c16')",
        floats(3, 2),
        floats(3, 3),
    ),
    case(
        "xp.einsum('iji', a), xp.einsum('iji->ij', a), xp.einsum('ii', a[:, 0]), xp.einsum('iji,kjk->ik', a, a)",
        ints(3, 2, 3),
    ),
    case("xp.einsum('ij,jk', a, a)", floats(3, 2), raises=ValueError),
    case("xp.einsum('ij->k', a)", floats(3, 2), raises=ValueError),
    case("xp.einsum('ii', a)", floats(3, 2), raises=ValueError),
    case("xp.einsum('ij,ij', a, a, dtype='f4')", floats(3, 2), raises=TypeError),
    case("xp.tensordot(a, a, 1)", floats(3, 2), raises=ValueError),
    case("xp.vecdot(a, a[:, :1])", floats(3, 2), raises=ValueError),
    case("xp.matvec(a, a)", floats(3), raises=ValueError),
    case("a @ a", floats(5, 3), raises=ValueError),
    case("a @ 2", floats(3), raises=ValueError),
    case("xp.vdot(a, a[1:])", floats(3), raises=ValueError),
]
