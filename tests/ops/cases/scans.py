import numpy as np

from tests.support.cases import bools, case, floats, ints

A = floats(5, 3)
CASES = [
    case("xp.cumsum(a), xp.cumsum(a, 0), xp.cumprod(a, -1), xp.cumprod(a, 0, 'f4')", A),
    case("xp.cumsum(a, axis=1)", np.ones((2, 6), "i4")),
    case("xp.cumsum(a), xp.cumsum(b, dtype='i1'), xp.cumsum(c), xp.cumprod(d)", bools(9), ints(9, high=120), floats(9, dtype="f2"), floats(6, dtype="c8")),
    case("xp.cumprod(a), xp.cumprod(1 / a)", [1e-300, 1.0, 1e200, 1e200, 1e-200, 1e-200, 1e150, 2.0]),
    case("xp.nancumsum(a, 0), xp.nancumprod(a)", np.where(bools(5, 3), np.nan, A)),
    case("xp.cumulative_sum(a, axis=0, include_initial=True), xp.cumulative_prod(a, axis=1, include_initial=True)", A),
    case("xp.cumulative_sum(a, include_initial=True), xp.cumsum(a), xp.cumsum(b), xp.cumulative_prod(b)", floats(0), floats()),
    case("xp.cumsum(a[::-1], out=b), xp.cumsum(a, out=a)", ints(7), floats(7)),
    case("xp.maximum.accumulate(a), xp.subtract.accumulate(a, 1), xp.logical_xor.accumulate(a > 0), xp.divide.accumulate(a)", A),
    case("xp.power.accumulate(a)", [2, 1, 1, 1, -1, 1], raises=ValueError),
    case("xp.add.accumulate(a, None)", A, raises=ValueError),
    case("xp.cumulative_sum(a)", A, raises=ValueError),
    case("xp.cumsum(a, 2)", A, raises=np.exceptions.AxisError),
]  # fmt: skip
