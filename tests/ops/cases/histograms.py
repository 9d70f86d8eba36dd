import numpy as np

from tests.support.cases import case, floats, ints

X, W, N = floats(23), floats(23, low=0), ints(23, low=0)
RULES = ("auto", "fd", "doane", "scott", "rice", "sturges", "sqrt")
CASES = [
    case("xp.histogram(a), xp.histogram(a, 4, (-1, 1), True, b), xp.histogram(a, [-1, 0, 0.1, 3], weights=b)", X, W),
    case("xp.histogram(a, 3), xp.histogram(a, b), xp.histogram(a[:0]), xp.histogram(a * 0, 2)", ints(4, 3), [-5, 0, 9]),
    case("xp.histogram(a, 7, (-1.1, 1.3)), xp.histogram(a, weights=b)", X.astype("f4"), N),
    case(f"[xp.histogram_bin_edges(x, rule) for x in (a**3, b) for rule in {RULES}], xp.histogram(a, 'auto', (0, 1))", X, N),
    case("xp.bincount(a), xp.bincount(a, b, 14), xp.bincount(a[:0], minlength=2), xp.bincount(a > 3)", N, W),
    case("xp.histogram2d(a, b, 3), xp.histogram2d(a, b, [2, [0, 1, 4]], density=True, weights=b), xp.histogram2d(a, b, [0, 1, 2])", X, N),
    case("xp.histogramdd(a, (2, 3, 2), [(-1, 1), None, (0, 2)]), xp.histogramdd(a[:, 0], 3)", floats(9, 3)),
    case("xp.histogram(a)", [1, 2, np.nan], raises=ValueError),
    case("xp.histogram(a, [2, 1])", X, raises=ValueError),
    case("xp.histogram(a, 'best')", X, raises=ValueError),
    case("xp.histogram(a, 'auto', weights=a)", X, raises=TypeError),
    case("xp.histogram(a, weights=a[1:])", X, raises=ValueError),
    case("xp.histogram2d(a, a[1:])", X, raises=ValueError),
    case("xp.bincount(a)", [1, 2, -1], raises=ValueError),
    case("xp.bincount(a)", X, raises=TypeError),
]  # fmt: skip
