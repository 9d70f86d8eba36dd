"""Other libraries' elementwise ufuncs, such as SciPy's and Numba's, applied to each rank's block."""

import math
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor.core.table import SPECIALS
from hpctensor.ops.elementwise.operators import exp, log, log1p, where
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor_kernels import cuda, on_gpu


def _special(name: str, *operands: Any) -> Any:
    return _foreign(getattr(sys.modules["scipy.special._ufuncs"], name))(*operands)


def _bell(x: Any) -> Any:
    return exp(-x * x) * (2 / math.sqrt(math.pi))


def _density(x: Any) -> Any:
    return exp(x * x / -2) / math.sqrt(2 * math.pi)


def _ratio(a: Any, b: Any) -> Any:
    """Return ``a / b``, and zero where ``a`` is, whatever ``b``."""
    return a / where(a == 0, 1, b)


#: By the name of a function in ``scipy.special``, the gradient of each operand.
_GRADIENTS: dict[str, tuple[Callable[..., Any], ...]] = {
    "entr": (lambda g, a: -g * (log(a) + 1),),
    "erf": (lambda g, a: g * _bell(a),),
    "erfc": (lambda g, a: -g * _bell(a),),
    "erfinv": (lambda g, out: g / _bell(out),),
    "expit": (lambda g, out: g * out * (1 - out),),
    "gamma": (lambda g, a, out: g * out * _special("psi", a),),
    "gammaln": (lambda g, a: g * _special("psi", a),),
    "logit": (lambda g, a: g / (a * (1 - a)),),
    "ndtr": (lambda g, a: g * _density(a),),
    "ndtri": (lambda g, out: g / _density(out),),
    "rel_entr": (
        lambda g, a, b: g * where(a == 0, 0, log(where(a == 0, 1, _ratio(a, b))) + 1),
        lambda g, a, b: -g * _ratio(a, b),
    ),
    "xlog1py": (lambda g, b: g * log1p(b), lambda g, a, b: g * _ratio(a, 1 + b)),
    "xlogy": (
        lambda g, a, b: g * log(where((a == 0) & (b == 0), 1, b)),
        lambda g, a, b: g * _ratio(a, b),
    ),
}


class _Foreign(Ufunc):
    """A ufunc that has only a loop for host memory."""

    def _unsupported(self, *args: Any, **options: Any) -> Any:
        raise TypeError(f"{self.__name__} can be called on tensors, but has no method except outer")

    at = accumulate = reduce = reduceat = _unsupported

    def _options(self, dtype: Any, casting: str) -> dict[str, Any]:
        if dtype is not None:
            raise TypeError(f"{self.__name__} takes no dtype on tensors: cast the operands")
        return super()._options(dtype, casting)


@lru_cache(maxsize=256)
def _foreign(ufunc: np.ufunc) -> Ufunc:
    def on_host(*blocks: Any) -> Any:
        if not any(map(on_gpu, blocks)):
            return ufunc(*blocks)
        return cuda.bring(ufunc(*(cuda.to_host(x) if on_gpu(x) else x for x in blocks)))

    name = ufunc.__name__
    scipys = getattr(sys.modules.get("scipy.special._ufuncs"), name, None) is ufunc
    return _Foreign(
        on_host,
        name=name,
        nin=ufunc.nin,
        grad=_GRADIENTS.get(name, ()) if scipys else (),
        may_fail=lambda *kinds: not scipys,  # SciPy's give NaN. Others may raise on some ranks.
    )


SPECIALS["foreign ufunc"] = _foreign
