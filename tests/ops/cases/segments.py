from tests.support.cases import bools, case, floats, ints

CASES = [
    case("xp.add.reduceat(a, b)", floats(9), [1, 2, 2, 7]),
    case("np.maximum.reduceat(a, [3, 0, 4, 1], axis=1)", floats(3, 5)),
    case("xp.add.reduceat(a, [0, 2], out=b), xp.add.reduceat(a, [])", floats(5, 2), floats(2, 2)),
    case("xp.add.reduceat(a, [0, 3]), xp.multiply.reduceat(b, [2])", bools(5), ints(5, dtype="i1")),
    case("xp.add.reduceat(a, b)", floats(4), [0, 4], raises=IndexError),
    case("xp.add.reduceat(a, b)", floats(4), [0.0, 1.0], raises=TypeError),
]  # fmt: skip
