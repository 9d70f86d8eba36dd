"""``a[m]`` put off, so that ``a[m] = f(a[m])`` can run as the select ``where(m, f(a), a)``.

Its length is unknown until the ranks have counted, so the user's code must never get hold of one. The
recorder allows it only in a statement that hands it to nothing but elementwise operators.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import apply, kind_of, plan_for
from hpctensor.core.op import Op
from hpctensor.core.operands import SCALARS
from hpctensor.core.table import FUNCTIONS, SPECIALS
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.layout.spec import DTensorSpec, as_dtype


def covers(mask: Any, x: DTensor) -> bool:
    """Tell whether an index is a mask with one element for each of a tensor's."""
    array = type(mask) is np.ndarray or (isinstance(mask, DTensor) and mask.mesh is x.mesh)
    return array and mask.dtype.kind == "b" and mask.shape == x.shape != ()


def _in_place(name: str) -> Callable[[Any, Any], Any]:
    def method(self: "Masked", other: Any) -> Any:
        if _is_pointwise(other):  # The assignment that follows does the cast.
            result = SPECIALS[name](self, other)
            if np.can_cast(result.dtype, self.dtype, "same_kind"):
                return result
        return SPECIALS[f"i{name}"](self.gathered(), _gathered(other))

    return method


class Masked(DTensor):
    """An elementwise expression of selections by one mask. Of its spec, only mesh and dtype are real."""

    __slots__ = ("_function", "_operands", "_sharded", "_whole")

    #: Its values are ``_function(*_operands)``. For a selection itself, ``_whole`` is the tensor.
    _function: Callable[..., DTensor]
    _operands: Sequence[Any]
    _whole: DTensor | None
    #: Whether any tensor that it selects from is sharded.
    _sharded: bool

    @staticmethod
    def of(x: DTensor, mask: Any, gather: Callable[[DTensor, Any], DTensor]) -> "Masked":
        """Stand for ``x[mask]``, which ``gather`` computes."""
        made = _deferred(DTensorSpec.replicated(x.mesh, (0,), x.dtype), gather, (x, mask))
        made._whole, made._sharded = x, not x.spec.is_replicated
        return made

    def gathered(self) -> DTensor:
        """Compute the values of the selected elements, as eager code does. Collective."""
        return self._function(*map(_gathered, self._operands))

    def everywhere(self) -> DTensor:
        """Compute the values of all elements, selected or not."""
        if self._whole is not None:
            return self._whole
        return self._function(*map(_everywhere, self._operands))

    def fits(self, target: DTensor, mask: Any) -> bool:
        """Tell whether a select can do ``target[mask] = self``, without assembling a sharded tensor."""
        sharded = self._sharded or (isinstance(mask, DTensor) and not mask.spec.is_replicated)
        return covers(mask, target) and not (sharded and target.spec.is_replicated)

    def _then(self, dtype: Any, function: Callable[[DTensor], DTensor]) -> Any:
        return _deferred(self.spec.replace(dtype=dtype), function, (self,))

    def astype(self, dtype: Any, *options: Any, **named: Any) -> Any:
        """Put off a cast."""
        return self._then(as_dtype(dtype), lambda x: x.astype(dtype, *options, **named))

    def _part(self, name: str) -> Any:
        return self._then(np.empty(0, self.dtype).real.dtype, FUNCTIONS[name])

    real, imag = property(partial(_part, name="real")), property(partial(_part, name="imag"))
    __iadd__, __isub__, __imul__, __ipow__ = map(_in_place, ("add", "sub", "mul", "pow"))
    __itruediv__, __ifloordiv__, __imod__ = map(_in_place, ("truediv", "floordiv", "mod"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("and", "or", "xor"))
    __ilshift__, __irshift__ = map(_in_place, ("lshift", "rshift"))


def _gathered(x: Any) -> Any:
    return x.gathered() if type(x) is Masked else x


def _everywhere(x: Any) -> Any:
    return x.everywhere() if type(x) is Masked else x


def _is_pointwise(x: Any) -> bool:
    """Tell whether an operand is a selection too, or the same for every element."""
    if isinstance(x, DTensor):
        return type(x) is Masked or (not x.ndim and x.spec.is_replicated)
    return isinstance(x, SCALARS)


def _deferred(spec: Any, function: Callable[..., DTensor], operands: Sequence[Any]) -> Masked:
    made: Any = wrap(None, spec, Masked, _BUFFER)
    made._function, made._operands, made._whole = function, operands, None
    made._sharded = any(type(x) is Masked and x._sharded for x in operands)
    return made  # type: ignore[no-any-return]


def _defer(op: Op, operands: Sequence[Any], static: dict[str, Any]) -> Any:
    """Put off an elementwise operator too, or else gather its operands."""
    if all(map(_is_pointwise, operands)):
        spec: Any = plan_for(op, list(map(kind_of, operands)), static).result
        # Alone among ufuncs, an integer power fails on some values, which may not be selected.
        natural = type(operands[-1]) is int and operands[-1] >= 0
        if op.name != "power" or spec.dtype.kind != "i" or natural:
            return _deferred(spec, partial(apply, op, **static), operands)
    return apply(op, *map(_gathered, operands), **static)


_BUFFER = Buffer(dense=False)
_BUFFER.deferrer = _defer
