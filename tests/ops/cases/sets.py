import numpy as np

from tests.support.cases import case, floats, ints

NANS = np.array([np.nan, 2, 0, np.nan, 2, -1, 2, np.nan])
A, B = ints(11, low=0), ints(6, dtype="i2", low=0)
CASES = [
    case("xp.unique(a), xp.unique(a, True, True, True)", a)
    for a in (NANS, ints(4, 3, low=5), floats(0), floats())
]
CASES += [
    case("xp.unique(a, True, True, True, 0), xp.unique(a.T, axis=1)", ints(7, 2, low=0, high=2)),
    case("xp.unique_all(a), xp.unique_counts(a), xp.unique_inverse(a), xp.sort(xp.unique_values(a)), xp.unique(b, equal_nan=False)", A, NANS),
    case("xp.isin(a, b), xp.isin(b, a, invert=True), xp.isin(a, []), xp.isin(2, b)", NANS.reshape(4, 2), [2, np.nan, 7, -1]),
    case("xp.isin(a, b), xp.isin(b, a)", [2**62 + 1, -1, 5], np.array([2**62, 2**62 + 1, 2**64 - 1], "u8")),
    case("xp.union1d(a, b), xp.intersect1d(a, b), xp.intersect1d(a, b, return_indices=True), xp.setdiff1d(a, b), xp.setxor1d(a, b)", A, B),
    case("xp.setdiff1d(a, b, True), xp.setxor1d(a, b, True), xp.intersect1d(a, b, True)", [5, 1, 4, 2], [4, 9, 0]),
    case("xp.unique(a, axis=1)", A, raises=np.exceptions.AxisError),
    case("xp.isin(a, a, kind='table')", NANS, raises=ValueError),
]  # fmt: skip
