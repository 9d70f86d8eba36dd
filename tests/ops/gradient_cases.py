"""Rows that only gradients need: repeats, zeros, equal singular values, and every operand in turn."""

import numpy as np

from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import Ufunc
from tests.support.cases import case

_rng = np.random.default_rng(4)


def real(*shape):
    return _rng.normal(size=shape)


def both(*shape):
    return real(*shape) + 1j * real(*shape)


TWICE = np.array([3, 0, 3, 1, 3, 0])
ZEROS = np.array([[2, 0, 3, 0, 5], [0, 2, 3, 4, 5], [1, 2, 3, 4, 0], [1, 2, -3, 4, 5.0]])
_GAUGED = "(lambda u, s, v: (s, u * s[..., None, :] ** 2 @ v, abs(u), abs(v)))"

ROWS = [
    case("a[c], a[:, c % 3], a[c, c % 3], put(a, c, b)", real(5, 3), real(6, 3), TWICE),
    case(
        "put(a, (c[:, None], c % 3), b), xp.put_along_axis(a, c[None, :3] % 2, b[:3], 0)",
        both(5, 3),
        both(6),
        TWICE,
    ),
    *(
        case(f"xp.{name}.at(a, c, b)", real(5, 3), real(6, 3), TWICE)
        for name in ("add", "subtract", "multiply", "maximum", "fmin")
    ),
    case("xp.multiply.at(a, c, b)", both(5), np.array([0, 2j, 3, 0, 0, 5]), TWICE),
    case("a.cumprod(1), a.cumprod(0), (a * 1j).cumprod(), a.prod(1)", ZEROS),
    case(
        "[f.accumulate(a, 1) for f in (xp.logaddexp, xp.logaddexp2, xp.hypot, xp.minimum, xp.divide)], "
        "xp.logaddexp.accumulate(400 * a), [f.reduce(a) for f in (xp.logaddexp, xp.logaddexp2, xp.hypot)]",
        real(4, 5),
    ),
    case(
        "[(f.reduce(a, 1), "
        "f.reduce(a, initial=2, where=b, keepdims=True)) for f in (xp.subtract, xp.divide)]",
        both(4, 3),
        real(4, 3) > 0,
    ),
    case(
        "[xp.convolve(a, b, m) for m in ('full', 'same', 'valid')], xp.correlate(b, a, 'same')",
        both(9),
        both(4),
    ),
    case("xp.convolve(a, b, 'same')", real(1100), real(1030)),
    case(
        "xp.interp(a, b, c), xp.interp(a, b, c, c[1], c[2]), xp.interp(a, b, c, period=5)",
        2 * real(9),
        np.sort(real(6)),
        both(6),
    ),
    case(
        "xp.bincount(b, a), xp.histogram(b, 2, (0, 2), True, a)[0], xp.histogram2d(b, b, weights=a)[0]",
        real(6),
        TWICE,
    ),
    case(
        "xp.linspace(a[0], a[1], 4), xp.geomspace(1, a * a, 3), xp.pad(a, 2, constant_values=a[:2])",
        real(3),
    ),
    case("xp.pad(a, 2, 'linear_ramp', end_values=a[1]), xp.full((2, 3), a)", real(3)),
    case(
        "xp.linalg.slogdet(a), xp.linalg.det(a), xp.linalg.inv(a), xp.linalg.solve(a, b)",
        both(2, 4, 4),
        both(4),
    ),
    case(
        "[(lambda w, v: (w, abs(v)))(*xp.linalg.eigh(a, side)) for side in 'LU'], "
        "xp.linalg.eigvalsh(a, 'U'), "
        "xp.linalg.svd(a, compute_uv=False, hermitian=True), xp.linalg.pinv(a, hermitian=True), "
        "[xp.linalg.cholesky(a + 9 * np.eye(4), upper=upper) for upper in (True, False)]",
        both(4, 4),
    ),
    case("(lambda w, v: (w, abs(v)))(*xp.linalg.eig(a))", both(4, 4)),
    case(f"[{_GAUGED}(*xp.linalg.svd(x, False)) for x in (a, a.mT, a[:, :3])]", both(2, 7, 3)),
    case("xp.linalg.qr(a), xp.linalg.qr(a.T), xp.linalg.qr(a, 'complete')[0][:, :3]", both(7, 3)),
    case(
        f"xp.linalg.qr(a), {_GAUGED}(*xp.linalg.svd(a, False)), xp.linalg.svdvals(a.T), "
        "xp.linalg.lstsq(a, b)",
        real(140, 3),
        both(140, 2),
    ),
    case(
        "xp.linalg.pinv(a), xp.linalg.pinv(a.T), xp.linalg.lstsq(a, b)[:2], xp.linalg.norm(a, 'nuc')",
        np.eye(5, 3),
        real(5),
    ),
    case(
        "a**2, a**3, a**4.0, xp.sinc(a), a.prod(), a[:2].prod((0, 1)), (a + 4) ** b",
        ZEROS,
        0 * ZEROS,
    ),
    case(
        "a.prod(), a.prod(0), a.cumprod(), a[:, :1].prod(1)", np.array([[0, 2.0], [3, 0], [1, 2]])
    ),
    case(
        "a @ b, b @ a.mT, a[0, 0, 0] @ b, a[:, :1] @ b, a[:1] @ b[None], xp.linalg.solve(b, a.mT)",
        both(3, 2, 1, 4),
        real(2, 4, 4),
    ),
    case("xp.linalg.pinv(a), xp.linalg.pinv(a.T), xp.linalg.lstsq(a.T, a[0])[0]", both(5, 3)),
    case("xp.linalg.pinv(a, 0.6), xp.linalg.lstsq(a.T, b, 0.6)[0]", both(5, 3), both(3, 2)),
]
# The table's rows for ufuncs have special values, and so few smooth points.
for _name in operators.__all__:
    if isinstance(getattr(operators, _name), Ufunc):
        _ufunc = getattr(np, _name)
        _call = f"xp.{_name}({', '.join('ab'[: _ufunc.nin])})"
        for _char, _draw in (("d", real), ("D", both)):
            if any(types.startswith(_char * _ufunc.nin + "-") for types in _ufunc.types):
                ROWS.append(case(_call, *(1.5 * _draw(12) for _ in range(_ufunc.nin))))
