import numpy as np

from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import Ufunc
from tests.support.cases import bools, case, floats, ints

SPECIAL = np.array([0.0, -0.0, 1.0, -1.5, 2.5, np.inf, -np.inf, np.nan, 1e-310])
CASES = []
for name in operators.__all__:
    if isinstance(getattr(operators, name), Ufunc):
        ufunc = getattr(np, name)
        call = f"xp.{name}({', '.join('ab'[: ufunc.nin])})"
        if "d" * ufunc.nin in {types.partition("-")[0] for types in ufunc.types}:
            CASES.append(case(call, *(SPECIAL, np.roll(SPECIAL, 2))[: ufunc.nin]))
        CASES.append(
            case(call, *(ints(5, dtype="i2", low=1), ints(5, dtype="u1", low=0))[: ufunc.nin])
        )

A, B, ROW, COLUMN = floats(5, 3), floats(5, 3), floats(3), floats(5, 1)
CASES += [
    case("a + b, a - c, c * d, 2 / a, a // d, a % 0.7, -a, +a, abs(a)", A, B, ROW, COLUMN, exact=True),
    case("a < b, a <= 0, a == a, a != b, 0 > a, a >= b", A, B),
    case("a & b, a | 3, 5 ^ a, ~a, a << 2, a >> 1, divmod(a, 4), xp.divmod(7, b)", ints(4, 3), ints(3, low=1)),
    case("a ** 2, a ** 0.5, a ** -1, a ** 3, 2 ** a, b ** 2, c ** 2", floats(7, low=0.1), ints(7), bools(7)),
    case("a * 0.1, a + np.float64(1), a + 1j, b * 2, b * 2.0, b + True", floats(5, dtype="f4"), ints(5, dtype="i1"), exact=True),
    case("a + b, a * 3", floats(6, dtype="f2"), ints(6, dtype="i1"), exact=True),
    case("a * b, a / b, abs(a), xp.conj(a)", floats(4, 2, dtype="c16"), floats(2, dtype="c8")),
    case("a + np.arange(3), [1, 2, 3] - a, np.ones((2, 5, 1)) * a, np.sin(a), np.array(2.0) * a", A),
    case("a + b", floats(0, 3), ROW),
    case("a + b", floats(1, 1), floats(4, 0)),
    case("a * b, a + 1", floats(), floats(3)),
    case("a < 300, a == -1", ints(5, dtype="u1", low=0)),
    case("xp.add(a, b, out=c), xp.negative(a, c)", A, ROW, B),
    case("xp.add(a, 1, out=b)", ROW, B),
    case("xp.divide(a, b, out=c, where=b != 0)", A, ints(5, 3, low=0, high=2), B),
    case("xp.multiply(a, a, dtype='f4'), xp.add(a, 0.5, out=b, casting='unsafe')", A, ints(5, 3)),
    case("a.__iadd__(b), a.__imul__(2), a.__isub__(a[::-1]), a.__ipow__(2)", A, COLUMN),
    case("a[1:].__iadd__(a[:-1])", ints(9)),
    case("xp.where(a > 0, a, b), xp.where(c, 1, 2.5), xp.where(c, a, 0)", A, ROW, bools(5, 1)),
    case("xp.clip(a, -1, 1), xp.clip(a, b, None), a.clip(max=b), xp.clip(a, None, None)", A, ROW),
    case("xp.clip(a, -300, 5), xp.clip(a, 0, 3, out=a)", ints(7, dtype="i1")),
    case("xp.round(a), xp.around(a, 1), a.round(2), xp.round(b, -1), xp.round(b)", A, ints(5, high=99)),
    case("xp.modf(a), xp.frexp(a)", A),
    case("xp.sqrt(4.0), xp.maximum(1, 2), xp.sqrt([4.0, 9.0])"),
    case("a + b", A, floats(5), raises=ValueError),
    case("a.__iadd__(b)", ROW, A, raises=ValueError),
    case("a.__iadd__(0.5)", ints(3), raises=TypeError),
    case("a - a", bools(3), raises=TypeError),
    case("a + 1000", ints(1, dtype="i1"), raises=OverflowError),
    case("a ** b", ints(4), [1, 2, 3, -1], raises=ValueError),
    case("a ** -2", ints(1), raises=ValueError),
    case("a + 'text'", A, raises=TypeError),
    case("xp.add(a, 1, order='F', subok=True).strides, np.exp(a.T, order='C').strides, xp.add(a.T, 1, order='A').strides", floats(4, 3)),
]  # fmt: skip
