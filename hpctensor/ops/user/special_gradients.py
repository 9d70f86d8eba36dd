"""The gradients of the ufuncs in ``scipy.special``. Orders and degrees have none."""

import math
import sys
from collections.abc import Callable
from typing import Any

from hpctensor.autograd.tape import wanted
from hpctensor.core.table import counterpart
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.composites import sine_ratio
from hpctensor.ops.elementwise.operators import (
    clip,
    cos,
    cosh,
    exp,
    log,
    log1p,
    sign,
    sin,
    sqrt,
    trunc,
    where,
)

Gradients = tuple[Any, ...]
_NONE = NotImplemented
_ERF_SLOPE = 2 / math.sqrt(math.pi)


def _special(name: str, *operands: Any) -> Any:
    return counterpart(getattr(sys.modules["scipy.special._ufuncs"], name))(*operands)


def _signed(n: Any) -> Any:
    """Return an order in a type that doesn't wrap when it is raised or lowered."""
    if isinstance(n, DTensor):
        return n.astype(int) if n.dtype.kind in "biu" else n
    return n.item() if hasattr(n, "item") else n


def _bell(x: Any) -> Any:
    return exp(-x * x) * _ERF_SLOPE


def _density(x: Any) -> Any:
    return exp(x * x / -2) / math.sqrt(2 * math.pi)


def _ratio(a: Any, b: Any) -> Any:
    """Return ``a / b``, and zero where both are."""
    return a / where((a == 0) & (b == 0), 1, b)


def _over(value: Any, x: Any, limit: Any) -> Any:
    """Return ``value / x``, and its limit where ``x`` is zero."""
    return where(x == 0, limit, value / where(x == 0, 1, x))


def _first_order_slope(kind: str, x: Any, out: Any) -> Any:
    """Return the slope of a Bessel function of order 1. Only the slower form is smooth at zero."""
    zeroth, general = {"j": ("j0", "jv"), "i": ("i0", "iv"), "ie": ("i0e", "ive")}[kind]
    if not wanted(x):
        return _special(zeroth, x) - _over(out, x, 0.5)
    return (_special(zeroth, x) + (-1 if kind == "j" else 1) * _special(general, 2.0, x)) / 2


def _psi_gap(a: Any, b: Any) -> Any:
    return _special("psi", a) - _special("psi", a + b)


def _gamma_density(a: Any, x: Any) -> Any:
    return exp(_special("xlogy", a - 1.0, x) - x - _special("gammaln", a))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    powers = _special("xlogy", a - 1.0, x) + _special("xlog1py", b - 1.0, -1.0 * x)
    return exp(powers - _special("betaln", a, b))


def _rgamma_slope(x: Any) -> Any:
    """At the poles of gamma, where the product rule has zero times infinity, it is reflected."""
    pole = (x.imag == 0) & (x.real <= 0) & (x.real % 1 == 0)
    smooth, mirror = where(pole, 1, x), 1 - where(pole, x, 0)
    turn = math.pi * mirror
    at_poles = -_special("gamma", mirror) * (
        cos(turn) + _special("psi", mirror) * sin(turn) / math.pi
    )
    return where(pole, at_poles, -_special("rgamma", smooth) * _special("psi", smooth))


def _exprel_slope(x: Any) -> Any:
    """Return the derivative of ``expm1(x) / x`` in a form that doesn't cancel near zero."""
    return _special("hyp1f1", 2.0, 3.0, x) / 2


def _bessel(name: str, below: float, above: float) -> Gradients:
    """The derivative is this combination of the two neighbouring orders."""

    def slope(g: Any, a: Any, b: Any) -> Any:
        # kn and yn truncate their order. The conjugation is undone, which matters on the branch cut.
        order, z = _signed(trunc(a) if name in ("kn", "yn") else a), b.conjugate()
        sides = below * _special(name, order - 1, z) + above * _special(name, order + 1, z)
        return g * sides.conjugate()

    return _NONE, slope


def _scaled(unscaled: Gradients, rate: Callable[[Any, Any], Any]) -> Gradients:
    """Add the gradient of an exponential factor. ``rate`` gives that of its exponent."""
    return _NONE, lambda g, a, b, out: unscaled[1](g, a, b) + rate(g * out, b)


def _lowered(name: str, n: Any, *others: Any) -> Any:
    """Return the polynomial of the degree before ``n``, and zero for the degree 0."""
    n = _signed(n)
    return _special(name, n - 1 + (n == 0), *others) * (n != 0)


def _legendre_slope(g: Any, a: Any, b: Any) -> Any:
    n = _signed(a)  # The degrees n and -n - 1 give the same function.
    return g * _lowered("eval_gegenbauer", n - (n < -0.5) * (2 * n + 1), 1.5, b)


def _chebyu_slope(g: Any, a: Any, b: Any) -> Any:
    n = _signed(a)  # The degrees n and -n - 2 differ only in sign, and -1 gives zero.
    mirrored = n - (n < -1) * (2 * n + 2) + (n == -1)
    return 2 * g * sign(n + 1) * _lowered("eval_gegenbauer", mirrored, 2.0, b)


def _delta(phi: Any, m: Any) -> Any:
    return sqrt(1 - m * sin(phi) ** 2)


def _carlson_d(phi: Any, m: Any, swapped: bool) -> Any:
    """Return the integral up to ``phi`` of ``sin**2`` over ``delta``, or if ``swapped`` its cube."""

    def integral(sine: Any, cosine: Any) -> Any:
        last = (1 - m * sine * sine, 1.0)
        return sine**3 / 3 * _special("elliprd", cosine * cosine, *last[:: -1 if swapped else 1])

    turns = (phi / math.pi + 0.5) // 1
    rest = phi - turns * math.pi
    return integral(sin(rest), cos(rest)) + where(turns == 0, 0, 2 * turns * integral(1.0, 0.0))


#: By the ufunc's name, the gradient of each operand. Complex values arrive conjugated.
GRADIENTS: dict[str, Gradients] = {
    # Exponentials, logarithms and information.
    "cbrt": (lambda g, out: g / (3 * out * out),),
    "cosm1": (lambda g, a: -g * sin(a),),
    "entr": (lambda g, a: -g * (log(a) + 1),),
    "exp10": (lambda g, out: g * out * math.log(10),),
    "exp2": (lambda g, out: g * out * math.log(2),),
    "expit": (lambda g, out: g * out * (1 - out),),
    "expm1": (lambda g, a: g * exp(a),),
    "exprel": (lambda g, a: g * _exprel_slope(a),),
    "huber": (
        lambda g, a, b: g * clip(abs(b) - a, 0, None),
        lambda g, a, b: g * clip(b, -1.0 * a, a),
    ),
    "kl_div": (
        lambda g, a, b: g * log(where(a == 0, 1, _ratio(a, b))),
        lambda g, a, b: g * (1 - _ratio(a, b)),
    ),
    "log1p": (lambda g, a: g / (1 + a),),
    "log_expit": (lambda g, a: g * _special("expit", -a),),
    "logit": (lambda g, a: g / (a * (1 - a)),),
    "rel_entr": (
        lambda g, a, b: g * where(a == 0, 0, log(where(a == 0, 1, _ratio(a, b))) + 1),
        lambda g, a, b: -g * _ratio(a, b),
    ),
    "xlog1py": (lambda g, b: g * log1p(1.0 * b), lambda g, a, b: g * _ratio(a, 1 + b)),
    "xlogy": (
        lambda g, a, b: g * log(where((a == 0) & (b == 0), 1.0, b)),
        lambda g, a, b: g * _ratio(a, b),
    ),
    "_lambertw": (lambda g, out: g * exp(-out) / (1 + out),),
    # The error function.
    "dawsn": (lambda g, a, out: g * (1 - 2 * a * out),),
    "erf": (lambda g, a: g * _bell(a),),
    "erfc": (lambda g, a: -g * _bell(a),),
    "erfcinv": (lambda g, out: -g / _bell(out),),
    "erfcx": (lambda g, a, out: g * (2 * a * out - _ERF_SLOPE),),
    "erfi": (lambda g, a: g * exp(a * a) * _ERF_SLOPE,),
    "erfinv": (lambda g, out: g / _bell(out),),
    "log_ndtr": (lambda g, a: g * math.sqrt(2 / math.pi) / _special("erfcx", a * -math.sqrt(0.5)),),
    "ndtr": (lambda g, a: g * _density(a),),
    "ndtri": (lambda g, out: g / _density(out),),
    "wofz": (lambda g, a, out: g * (-2 * a * out - 1j * _ERF_SLOPE),),
    # Gamma and beta.
    "beta": (
        lambda g, a, b, out: g * out * _psi_gap(a, b),
        lambda g, a, b, out: g * out * _psi_gap(b, a),
    ),
    "betainc": (_NONE, _NONE, lambda g, a, b, c: g * _beta_density(a, b, c)),
    "betaincc": (_NONE, _NONE, lambda g, a, b, c: -g * _beta_density(a, b, c)),
    "betaincinv": (_NONE, _NONE, lambda g, a, b, out: g / _beta_density(a, b, out)),
    "betaln": (lambda g, a, b: g * _psi_gap(a, b), lambda g, a, b: g * _psi_gap(b, a)),
    "gamma": (lambda g, a, out: g * out * _special("psi", a),),
    "gammainc": (_NONE, lambda g, a, b: g * _gamma_density(a, b)),
    "gammaincc": (_NONE, lambda g, a, b: -g * _gamma_density(a, b)),
    "gammainccinv": (_NONE, lambda g, a, out: -g / _gamma_density(a, out)),
    "gammaincinv": (_NONE, lambda g, a, out: g / _gamma_density(a, out)),
    "gammaln": (lambda g, a: g * _special("psi", a),),
    "gammasgn": (None,),
    "loggamma": (lambda g, a: g * _special("psi", a),),
    "psi": (lambda g, a: g * _special("_zeta", 2.0, a),),
    "rgamma": (lambda g, a: g * _rgamma_slope(a),),
    "_zeta": (_NONE, lambda g, a, b: -g * a * _special("_zeta", a + 1.0, b)),
    # Exponential integrals and hypergeometric functions.
    "exp1": (lambda g, a: -g * exp(-a) / a,),
    "expi": (lambda g, a: g * exp(a) / a,),
    "expn": (
        _NONE,
        lambda g, a, b: -g * where(a < 1, exp(-b) * (1 + b) / (b * b), _lowered("expn", a, b)),
    ),
    "hyp0f1": (_NONE, lambda g, a, b: g / a * _special("hyp0f1", a + 1.0, b)),
    "hyp1f1": (
        _NONE,
        _NONE,
        lambda g, a, b, c: g * a / b * _special("hyp1f1", a + 1.0, b + 1.0, c),
    ),
    # Bessel functions.
    "hankel1": _bessel("hankel1", 0.5, -0.5),
    "hankel2": _bessel("hankel2", 0.5, -0.5),
    "i0": (lambda g, a: g * _special("i1", a),),
    "i0e": (lambda g, a, out: g * (_special("i1e", a) - sign(a) * out),),
    "i1": (lambda g, a, out: g * _first_order_slope("i", a, out),),
    "i1e": (lambda g, a, out: g * (_first_order_slope("ie", a, out) - sign(a) * out),),
    "iv": _bessel("iv", 0.5, 0.5),
    "ive": _scaled(_bessel("ive", 0.5, 0.5), lambda g, z: -g.real * sign(z.real)),
    "j0": (lambda g, a: -g * _special("j1", a),),
    "j1": (lambda g, a, out: g * _first_order_slope("j", a, out),),
    "jv": _bessel("jv", 0.5, -0.5),
    "k0": (lambda g, a: -g * _special("k1", a),),
    "k0e": (lambda g, a, out: g * (out - _special("k1e", a)),),
    "k1": (lambda g, a, out: -g * (_special("k0", a) + out / a),),
    "k1e": (lambda g, a, out: g * (out - _special("k0e", a) - out / a),),
    "kn": _bessel("kn", -0.5, -0.5),
    "kv": _bessel("kv", -0.5, -0.5),
    "kve": _scaled(_bessel("kve", -0.5, -0.5), lambda g, z: g),
    "y0": (lambda g, a: -g * _special("y1", a),),
    "y1": (lambda g, a, out: g * (_special("y0", a) - out / a),),
    "yn": _bessel("yn", 0.5, -0.5),
    "yv": _bessel("yv", 0.5, -0.5),
    # Elliptic integrals, in Carlson's forms, which don't cancel where the parameter is small.
    "ellipe": (lambda g, a: g * _special("elliprd", 0.0, 1 - a, 1.0) / -6,),
    "ellipeinc": (
        lambda g, a, b: g * _delta(a, b),
        lambda g, a, b: g * _carlson_d(a, b, False) / -2,
    ),
    "ellipk": (lambda g, a: g * _special("elliprd", 0.0, 1.0, 1 - a) / 6,),
    "ellipkinc": (
        lambda g, a, b: g / _delta(a, b),
        lambda g, a, b: g * _carlson_d(a, b, True) / 2,
    ),
    "ellipkm1": (lambda g, a: g * _special("elliprd", 0.0, 1.0, a) / -6,),
    # Orthogonal polynomials.
    "eval_chebyt": (_NONE, lambda g, a, b: g * a * _lowered("eval_chebyu", a, b)),
    "eval_chebyu": (_NONE, _chebyu_slope),
    "eval_gegenbauer": (
        _NONE,
        _NONE,
        lambda g, a, b, c: 2 * g * b * _lowered("eval_gegenbauer", a, b + 1.0, c),
    ),
    "eval_genlaguerre": (
        _NONE,
        _NONE,
        lambda g, a, b, c: -g * _lowered("eval_genlaguerre", a, b + 1.0, c),
    ),
    "eval_hermite": (_NONE, lambda g, a, b: 2 * g * a * _lowered("eval_hermite", a, b)),
    "eval_hermitenorm": (_NONE, lambda g, a, b: g * a * _lowered("eval_hermitenorm", a, b)),
    "eval_laguerre": (_NONE, lambda g, a, b: -g * _lowered("eval_genlaguerre", a, 1.0, b)),
    "eval_legendre": (_NONE, _legendre_slope),
}

#: For a ufunc with several results: their derivatives by the first operand, given the operands
#: and the results.
SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "airy": lambda z, ai, aip, bi, bip: (aip, z * ai, bip, z * bi),
    "ellipj": lambda u, m, sn, cn, dn, phi: (cn * dn, -sn * dn, -sn * cn * m, dn),
    "fresnel": lambda z, s, c: (sin(math.pi / 2 * z * z), cos(math.pi / 2 * z * z)),
    "shichi": lambda z, shi, chi: (sine_ratio(z, hyperbolic=True), cosh(z) / z),
    "sici": lambda z, si, ci: (sine_ratio(z), cos(z) / z),
}
