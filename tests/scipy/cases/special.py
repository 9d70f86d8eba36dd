"""Special functions. Those that take the same operands share a row."""

import numpy as np

from tests.support.cases import case, floats, ints

UNIT, ROWS = floats(3, low=0.1, high=0.9), floats(5, 3)
EXTREME = np.array([[0, -40, -np.inf], [-np.inf] * 3, [np.inf, 1, 2], [1000, 1000, 999]])


def each(operands, names):
    calls = ", ".join(f"sp.special.{name}({operands})" for name in names.split())
    return case(f"xp.stack([{calls}])", UNIT)


CASES = [
    each("a", """
        cbrt cosm1 dawsn digamma ellipe ellipk ellipkm1 entr erf erfc erfcinv erfcx erfi erfinv exp1
        exp10 exp2 expi expit expm1 exprel factorial gamma gammaln gammasgn i0 i0e i1 i1e j0 j1 k0 k0e
        k1 k1e lambertw log1p log_expit log_ndtr loggamma logit ndtr ndtri psi rgamma sinc softplus
        wofz y0 y1 zeta
    """),
    each("2, a", """
        beta betaln binom comb ellipeinc ellipkinc eval_chebyt eval_chebyu eval_hermite
        eval_hermitenorm eval_laguerre eval_legendre expn gammainc gammaincc gammainccinv gammaincinv
        h1vp h2vp hankel1 hankel2 huber hyp0f1 iv ive ivp jn jv jvp kl_div kn kv kve kvp perm poch
        polygamma rel_entr spherical_in spherical_jn spherical_kn spherical_yn xlog1py xlogy yn yv yvp
        zeta
    """),
    each("2, 3, a", "betainc betaincc betaincinv eval_gegenbauer eval_genlaguerre hyp1f1 lpmv"),
    each("2, 1, 3, a", "eval_jacobi hyp2f1 sph_harm_y"),
    case("sp.special.airy(a), sp.special.fresnel(a), sp.special.sici(a), sp.special.shichi(a)", UNIT),
    case("sp.special.ellipj(a, b)", ROWS.astype("f4"), UNIT),
    case("sp.special.erf(a), sp.special.jv(b, a), sp.special.struve(1, b)", floats(5, 3, dtype="c8"), ints(3)),
    case("sp.special.factorial(a), sp.special.factorial2(a), sp.special.comb(a, 2, repetition=True)", ints(3)),
    case("sp.special.factorial(a[0], exact=True), sp.special.comb(30, 15, exact=True)", [20, 3]),
    case("sp.special.spherical_jn(a, b, derivative=True), sp.special.jvp(a, b, 2)", ints(5, 1, low=0), UNIT),
    case("sp.special.logsumexp(a), sp.special.logsumexp(a, 0, b, True, True)", ROWS, ints(5, 3)),
    case("sp.special.logsumexp(a, 1), sp.special.log_softmax(a, 1)", EXTREME),
    case("sp.special.logsumexp(a, (0, 1), 2.0), sp.special.softmax(a.real, 0)", floats(3, 2, dtype="c8")),
    case("sp.special.jv(a, b)", ROWS, floats(4), raises=ValueError),
    case("sp.special.j0(a)", floats(3, dtype="c16"), raises=TypeError),
    case("sp.special.factorial2(a)", UNIT, raises=ValueError),
    case("sp.special.jvp(1, a, -1)", UNIT, raises=ValueError),
    case("sp.special.ellipj(a)", UNIT, raises=TypeError),
    case("sp.special.softmax(a, 2)", ROWS, raises=IndexError),
]  # fmt: skip
