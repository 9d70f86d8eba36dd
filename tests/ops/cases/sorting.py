import numpy as np

from tests.support.cases import bools, case, floats, ints

BOTH = "xp.sort(a{0}), xp.argsort(a{0}, kind='stable')"
WILD = np.array([np.nan, 2, -np.inf, 0, np.nan, 2, np.inf, -1, 2, np.nan, 0.5])
LINES = (
    WILD,
    WILD.astype("f2"),
    WILD + 1j * ints(11),
    bools(9),
    ints(23, dtype="i1"),
    np.ones(9),
    floats(2),
    floats(0),
)
CASES = [case(BOTH.format(""), line, exact=True) for line in LINES]
CASES += [
    case(BOTH.format(", 0") + ", xp.sort(a), xp.sort(a, None)", ints(9, 3)),
    case(BOTH.format(", 1"), ints(2, 4, 2)),
    case("xp.sort(a[::-1], stable=True), xp.sort_complex(a), xp.argsort(b)", ints(7, dtype="i2"), floats()),
    case("xp.partition(a, 3)[3], xp.sort(xp.argpartition(a, [2, -1])[:2])", floats(7)),
    case("xp.lexsort((a, b)), xp.lexsort(c), xp.lexsort((c, -c % 2), 0)", ints(9), bools(9), ints(3, 5, high=-6)),
    case("a.sort(0), a.T.sort(0)", ints(5, 3)),
    case("xp.sort(a, 1)", WILD, raises=np.exceptions.AxisError),
    case("xp.sort(a, kind='bubble')", WILD, raises=ValueError),
    case("xp.argsort(a, order='x')", WILD, raises=ValueError),
    case("xp.partition(a, 11)", WILD, raises=ValueError),
    case("xp.argpartition(a, 1.5)", WILD, raises=TypeError),
    case("xp.lexsort((a, a[1:]))", WILD, raises=ValueError),
]  # fmt: skip
