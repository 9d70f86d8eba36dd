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
    case("a @ a", floats(5, 3), raises=ValueError),
    case("a @ 2", floats(3), raises=ValueError),
    case("xp.vdot(a, a[1:])", floats(3), raises=ValueError),
]
