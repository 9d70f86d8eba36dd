"""SciPy's elementwise functions that are no ufuncs. Each becomes an operator that calls it on blocks."""

import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import scipy.special

from hpctensor.core.operands import first_tensor
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.user.foreign_ufuncs import Foreign, through_host
from hpctensor.ops.user.special_gradients import GRADIENTS
from hpctensor.scipy.unsupported import refuse

_NONE = NotImplemented


@cache
def _operator(name: str, nin: int, **options: Any) -> Foreign:
    """Return the operator that calls SciPy's function with these options."""
    function = getattr(scipy.special, name)

    def on_host(*blocks: Any) -> Any:
        shape = np.broadcast_shapes(*map(np.shape, blocks))
        if all(type(x) in (bool, int, float, complex) for x in blocks):
            return function(*blocks, **options)
        if 0 in shape:  # Some of these functions return an empty array as it is, in any dtype.
            ones = [np.ones(1, x.dtype) if isinstance(x, np.ndarray) else x for x in blocks]
            return np.empty(shape, function(*ones, **options).dtype)
        arrays = [np.atleast_1d(x) if isinstance(x, np.ndarray) else x for x in blocks]
        return function(*arrays, **options).reshape(shape)

    gradients = _GRADIENTS[name](name, **options) if name in _GRADIENTS else ()
    return Foreign(through_host(on_host), name=name, nin=nin, grad=gradients)


def _next_derivative(name: str, n: int) -> tuple[Any, ...]:
    return _NONE, lambda g, a, b: g * _operator(name, 2, n=n + 1)(a, b.conjugate()).conjugate()


def _spherical(name: str, derivative: bool) -> tuple[Any, ...]:
    below, above = {"i": (1, 1), "k": (-1, -1)}.get(name[-2], (1, -1))

    def slope(n: Any, z: Any) -> Any:
        return _operator(name, 2, derivative=True)(n, z)

    def curvature(g: Any, a: Any, b: Any) -> Any:
        """A slope is a combination of the two neighbouring orders, and so its own is of theirs."""
        n = a * 1.0 // 1
        sides = below * n * slope(abs(n - 1), b) + above * (n + 1) * slope(n + 1, b)
        return g * sides / (2 * n + 1)

    return _NONE, curvature if derivative else lambda g, a, b: g * slope(a, b)


def _factorial(name: str, extend: str) -> tuple[Any, ...]:
    def slope(g: Any, a: Any, out: Any) -> Any:
        return g * out * scipy.special.psi(a + 1 if extend == "complex" else where(a < 0, 1, a + 1))

    return (slope,)


#: By the function's name: given that and its options, the gradient of each operand.
_GRADIENTS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "factorial": _factorial,
    "lambertw": lambda name, tol: GRADIENTS["_lambertw"],
    "polygamma": lambda name: (_NONE, lambda g, a, b: g * polygamma(a + 1, b)),
    "zeta": lambda name: GRADIENTS["_zeta"],
    **dict.fromkeys(["h1vp", "h2vp", "ivp", "jvp", "kvp", "yvp"], _next_derivative),
    **dict.fromkeys([f"spherical_{kind}n" for kind in "ijky"], _spherical),
}


def _inexact(name: str, operands: tuple[Any, ...], exact: bool, **options: Any) -> Any:
    """Call a function that has an ``exact`` form, whose dtype depends on the values."""
    if not exact:
        return _operator(name, len(operands), **options)(*operands)
    if first_tensor(operands) is not None:
        if any(np.ndim(x) for x in operands):
            refuse(name, "exact=True", "leave it out for floats, or pass t.numpy()")
        operands = tuple(x.item() if hasattr(x, "item") else x for x in operands)
    return getattr(scipy.special, name)(*operands, exact=True, **options)


def factorial(n: Any, exact: bool = False, extend: str = "zero") -> Any:
    """Return ``gamma(n + 1)``, by default with zero for negative numbers. Nothing communicates."""
    return _inexact("factorial", (n,), exact, extend=extend)


def factorial2(n: Any, exact: bool = False, extend: str = "zero") -> Any:
    """Return the double factorial. Nothing communicates."""
    return _inexact("factorial2", (n,), exact, extend=extend)


def comb(N: Any, k: Any, *, exact: bool = False, repetition: bool = False) -> Any:
    """Return the number of ways to choose ``k`` of ``N``. Communicates only to align them."""
    return _inexact("comb", (N, k), exact, repetition=bool(repetition))


def perm(N: Any, k: Any, exact: bool = False) -> Any:
    """Return the number of ways to arrange ``k`` of ``N``. Communicates only to align them."""
    return _inexact("perm", (N, k), exact)


def polygamma(n: Any, x: Any) -> Any:
    """Return the ``n``-th derivative of digamma. Communicates only to align the operands."""
    return _operator("polygamma", 2)(n, x)


def zeta(x: Any, q: Any = None, out: Any = None) -> Any:
    """Return Riemann's zeta function, or Hurwitz's. Communicates only to align the operands."""
    operands = (x,) if q is None else (x, q)
    return _operator("zeta", len(operands))(*operands, out=out)


def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Any:
    """Return branch ``k`` of the inverse of ``w * exp(w)``. Communicates only to align them."""
    return _operator("lambertw", 2, tol=float(tol))(z, k)


def sph_harm_y(n: Any, m: Any, theta: Any, phi: Any, *, diff_n: int = 0) -> Any:
    """Return spherical harmonics. Communicates only to align the operands."""
    if diff_n:
        refuse("sph_harm_y", "diff_n")
    return _operator("sph_harm_y", 4)(n, m, theta, phi)


def _named(function: Callable[..., Any], name: str, what: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"Return {what}. Communicates only to align the operands."
    return function


def _spherical_bessel(name: str) -> Callable[..., Any]:
    def function(n: Any, z: Any, derivative: bool = False) -> Any:
        return _operator(name, 2, derivative=bool(derivative))(n, z)

    return _named(function, name, "a spherical Bessel function, or its derivative")


def _bessel_derivative(name: str) -> Callable[..., Any]:
    def function(v: Any, z: Any, n: int = 1) -> Any:
        return _operator(name, 2, n=operator.index(n))(v, z)

    return _named(function, name, "the ``n``-th derivative of a Bessel or Hankel function")


spherical_in, spherical_jn = map(_spherical_bessel, ["spherical_in", "spherical_jn"])
spherical_kn, spherical_yn = map(_spherical_bessel, ["spherical_kn", "spherical_yn"])
h1vp, h2vp, ivp = map(_bessel_derivative, ["h1vp", "h2vp", "ivp"])
jvp, kvp, yvp = map(_bessel_derivative, ["jvp", "kvp", "yvp"])
