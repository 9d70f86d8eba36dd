"""Stand-ins for float arguments. Arithmetic on them is recorded, and done again on each call."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np

from hpctensor.core.operands import SCALARS
from hpctensor.core.state import Symbol
from hpctensor.core.table import counterpart


class Recorder(Protocol):
    """What a symbol needs of its tracer."""

    def compute(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """Record a call on scalars, and return the symbol for its result."""

    def refuse(self, action: str) -> Exception:
        """Return the error for something that needs the value."""


def _arithmetic(function: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: "TracedScalar", *others: Any) -> Any:
        if others and isinstance(others[0], np.ndarray):
            return NotImplemented  # NumPy then hands the operation to __array_ufunc__.
        if not all(isinstance(other, SCALARS) for other in others):
            return NotImplemented
        return self.recorder.compute(function, (*others, self) if reflected else (self, *others))

    return method


def _both(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _arithmetic(function), _arithmetic(function, reflected=True)


class TracedScalar(Symbol):
    """A scalar in a slot of the replay. Its ``example`` value serves only to find result types."""

    shape, ndim = (), 0

    def __init__(self, recorder: Recorder, slot: int, kind: type, example: Any) -> None:
        self.recorder, self.slot, self.kind, self.example = recorder, slot, kind, example

    def lift(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return a version of a function of scalars that the trace records."""
        return lambda *args, **options: self.recorder.compute(partial(function, **options), args)

    __add__, __radd__ = _both(operator.add)
    __sub__, __rsub__ = _both(operator.sub)
    __mul__, __rmul__ = _both(operator.mul)
    __truediv__, __rtruediv__ = _both(operator.truediv)
    __floordiv__, __rfloordiv__ = _both(operator.floordiv)
    __mod__, __rmod__ = _both(operator.mod)
    __pow__, __rpow__ = _both(operator.pow)
    __and__, __rand__ = _both(operator.and_)
    __or__, __ror__ = _both(operator.or_)
    __lt__, __le__, __gt__, __ge__ = map(
        _arithmetic, (operator.lt, operator.le, operator.gt, operator.ge)
    )
    __eq__, __ne__ = _arithmetic(operator.eq), _arithmetic(operator.ne)
    __neg__, __pos__, __abs__ = map(_arithmetic, (operator.neg, operator.pos, abs))
    conjugate = _arithmetic(operator.methodcaller("conjugate"))
    real, imag = (property(_arithmetic(operator.attrgetter(part))) for part in ("real", "imag"))

    def _needs_value(self, *args: object, **options: object) -> NoReturn:
        raise self.recorder.refuse("using a float argument as a Python value")

    __bool__ = __float__ = __int__ = __complex__ = __index__ = __round__ = __array__ = _needs_value
    __hash__ = _needs_value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(x[()] if isinstance(x, np.ndarray) else x for x in inputs)
        if (
            method == "__call__"
            and "out" not in options
            and all(isinstance(x, SCALARS) for x in inputs)
        ):
            return self.lift(ufunc)(*inputs, **options)
        return getattr(counterpart(ufunc), method)(*inputs, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return counterpart(function)(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<traced {self.kind.__name__}>"
