"""SciPy's special functions. The elementwise ones run on each rank's block.

Every other ufunc of ``scipy.special`` is here too, and SciPy's own ufuncs reach the same operators.
"""

import inspect as _inspect
import typing as _typing

import numpy as _numpy
import scipy.special as _scipy

from hpctensor.core.table import counterpart as _counterpart
from hpctensor.ops.elementwise.composites import sinc
from hpctensor.scipy.special.elementwise import (
    comb,
    factorial,
    factorial2,
    h1vp,
    h2vp,
    ivp,
    jvp,
    kvp,
    lambertw,
    perm,
    polygamma,
    sph_harm_y,
    spherical_in,
    spherical_jn,
    spherical_kn,
    spherical_yn,
    yvp,
    zeta,
)
from hpctensor.scipy.special.exponentials import log_softmax, logsumexp, softmax, softplus
from hpctensor.scipy.unsupported import missing as _missing

_UFUNCS = """
    airy beta betainc betaincc betaincinv betaln binom cbrt cosm1 dawsn digamma ellipe ellipeinc
    ellipj ellipk ellipkinc ellipkm1 entr erf erfc erfcinv erfcx erfi erfinv eval_chebyt eval_chebyu
    eval_gegenbauer eval_genlaguerre eval_hermite eval_hermitenorm eval_jacobi eval_laguerre
    eval_legendre exp1 exp10 exp2 expi expit expm1 expn exprel fresnel gamma gammainc gammaincc
    gammainccinv gammaincinv gammaln gammasgn hankel1 hankel2 huber hyp0f1 hyp1f1 hyp2f1 i0 i0e i1
    i1e iv ive j0 j1 jn jv k0 k0e k1 k1e kl_div kn kv kve log1p log_expit log_ndtr loggamma logit
    lpmv ndtr ndtri poch psi rel_entr rgamma shichi sici wofz xlog1py xlogy y0 y1 yn yv
""".split()  # noqa: SIM905
#: These take a count or a degree, and no array.
_SCIPYS_OWN = """
    ai_zeros bernoulli chebyt chebyu gegenbauer genlaguerre hermite hermitenorm jacobi jn_zeros
    jnp_zeros laguerre legendre roots_chebyt roots_chebyu roots_gegenbauer roots_genlaguerre
    roots_hermite roots_hermitenorm roots_jacobi roots_laguerre roots_legendre yn_zeros ynp_zeros
""".split()  # noqa: SIM905

__all__ = [
    "comb", "factorial", "factorial2", "h1vp", "h2vp", "ivp", "jvp", "kvp", "lambertw",
    "log_softmax", "logsumexp", "perm", "polygamma", "sinc", "softmax", "softplus", "sph_harm_y",
    "spherical_in", "spherical_jn", "spherical_kn", "spherical_yn", "yvp", "zeta",
]  # fmt: skip
__all__ += _UFUNCS + _SCIPYS_OWN


def __getattr__(name: str) -> _typing.Any:
    # In Array API mode, SciPy wraps its ufuncs.
    function = _inspect.unwrap(getattr(_scipy, name, None))  # type: ignore[arg-type]
    if isinstance(function, _numpy.ufunc):
        return globals().setdefault(name, _counterpart(function))
    return function if name in _SCIPYS_OWN else _missing(__name__)(name)
