import numpy as np

from tests.support.cases import case, floats, ints

TABLE = np.array([-np.inf, -3, 0, 0, 0, 0, 0, 2, 5, 5, np.nan, np.nan])
KEYS = np.array([[0, 5, np.nan], [-9, 1, np.inf], [-np.inf, 0, 2]])
XP, X = np.array([-2, -1, 0, 0.5, 1, 3, 4]), np.array([-3, -2, 0.2, 0.5, np.nan, 4, 3.5, 9, -0.5])
CASES = [
    case("xp.searchsorted(a, b), xp.searchsorted(a, b, 'right'), xp.searchsorted(a, 0), xp.searchsorted(a[::-1][::-1][:0], b)", TABLE, KEYS),
    case("xp.searchsorted(a[::-1], b), xp.searchsorted(a[-3:][::-1], b), xp.searchsorted(a[::-1], b[:0])", TABLE[::-1], np.zeros(8)),
    case("xp.searchsorted(a, b, sorter=xp.argsort(a))", ints(9), floats(4)),
    case("xp.digitize(a, b), xp.digitize(a, b[::-1], True), xp.digitize(a, [3, 1, 0])", X, XP),
    case("xp.interp(a, b, c), xp.interp(a, b, c, -7, 7), xp.interp(0.3, b, c), xp.interp(a, b[:1], c[:1], 5)", X, XP, floats(7)),
    case("xp.interp(a, b, c, period=7.25)", floats(2, 3, high=20), XP, floats(7, dtype="c8")),
    case("xp.interp(a, b, c)", X, XP, [1, np.inf, np.inf, 2, np.nan, 1, -np.inf]),
    case("xp.searchsorted(a, 0)", KEYS, raises=ValueError),
    case("xp.searchsorted(a, 0, 'middle')", XP, raises=ValueError),
    case("xp.searchsorted(a, 0, sorter=[9] * 7)", XP, raises=ValueError),
    case("xp.digitize(1, a)", [1, 2, 3, 0], raises=ValueError),
    case("xp.interp(1, a, a[1:])", XP, raises=ValueError),
    case("xp.interp(1, a, a, period=0)", XP, raises=ValueError),
]  # fmt: skip
