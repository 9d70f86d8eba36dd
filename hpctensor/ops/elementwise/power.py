"""``power``, which fuses to a few multiplications where the exponent is a common number."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.ufunc import DType, Ufunc
from hpctensor_kernels.dtypes import is_float
from hpctensor_kernels.expr import QUICK_EXPONENTS, Expr

_NUMBERS = frozenset({int, float, np.int32, np.int64, np.float32, np.float64})
#: The exponents that are compiled into a kernel of integers. All larger powers of 2 overflow.
_WHOLE = range(65)


def _signed_exponent(dtype: DType, base: Any, exponent: Any) -> bool:
    given = exponent.dtype if isinstance(exponent, DTensorSpec) else np.dtype(exponent)
    return dtype.kind == "i" and given.kind == "i"


class Power(Ufunc):
    """Plans see only a scalar's type, so each exponent that is compiled in has a row of its own."""

    def __init__(self, grad: Sequence[Callable[..., Any]]) -> None:
        super().__init__(
            np.power, lambda a, b: a.call("power", b), "f", may_fail=_signed_exponent, grad=grad
        )
        self._grad, self._rows = grad, dict[Any, Ufunc]()
        general = self._entry

        def entry(base: Any, exponent: Any) -> Any:
            row = self._row(base, exponent)
            return general(base, exponent) if row is None else row._entry(base, exponent)

        self._entry = entry

    def _call(self, *args: Any, **options: Any) -> Any:
        return Ufunc._call(self._row(*args) or self, *args, **options)

    def _row(self, base: Any, exponent: Any) -> Ufunc | None:
        if type(exponent) not in _NUMBERS or not isinstance(base, DTensor):
            return None
        whole = base.dtype.kind in "biu" and isinstance(exponent, int | np.integer)
        if not (int(exponent) in _WHOLE if whole else exponent in QUICK_EXPONENTS):
            return None
        if (row := self._rows.get(value := float(exponent))) is None:

            def scalar(a: Expr, b: Expr) -> Expr:
                if a.dtype.kind == "c":
                    return a * a if value == 2 else a * a * (a if value == 3 else a * a)
                if not is_float(a.dtype):
                    return a.call("integer_power", value)
                return a.call("power", value if value in QUICK_EXPONENTS else b)

            kinds = "iufc" if value in (2, 3, 4) else "iuf"
            row = self._rows.setdefault(value, Ufunc(np.power, scalar, kinds, grad=self._grad))
        return row
