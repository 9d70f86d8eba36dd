from tests.support.cases import case, floats

X, Y = floats(9), floats(9, 2)

CASES = [
    case("xp.polyfit(a, b, 2), xp.polyfit([0, 1, 2], [1, 3, 4], 1)", X, Y[:, 0]),
    case("xp.polyfit(a, b, 1, w=c, cov=True)", X, Y, floats(9, low=0.5)),
    case("xp.polyfit(a, b, 1, full=True)[:2], xp.polyfit(a, b, 0, cov='unscaled')", X, Y[:, 1]),
    case("xp.poly1d([1, 2, 3])(a), xp.polynomial.legendre.legval(a, [1, 2, 3])", X),
    case("xp.polyfit(a, b[1:], 1)", X, Y, raises=TypeError),
    case("xp.polyfit(a, a, -1)", X, raises=ValueError),
    case("xp.poly(a[:3]), xp.roots([1, -3, 2]), xp.polyadd(a, [1, 2]), xp.polysub(b[0], a), xp.polymul(a, b[1]), xp.polydiv(a, b[2])", X, Y),
    case("xp.polyder(a, 2), xp.polyint(a, k=3), xp.poly(b[:2]), xp.polyder(xp.poly1d([1, 2, 3])).coeffs", X, Y),
    case("xp.roots(a)", Y, raises=ValueError),
]  # fmt: skip
