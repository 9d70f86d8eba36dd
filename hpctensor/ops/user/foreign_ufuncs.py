"""Other libraries' elementwise ufuncs, such as SciPy's and Numba's, applied to each rank's block."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Op, Plan
from hpctensor.core.operands import as_operands, first_tensor
from hpctensor.core.table import SPECIALS
from hpctensor.layout.geometry import result_order
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.ufunc import Ufunc, deliver, sample
from hpctensor.ops.user.special_gradients import GRADIENTS, SLOPES
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule
from hpctensor_kernels import cuda, on_gpu
from hpctensor_kernels.expr import Expr
from hpctensor_kernels.special import EXPRESSIONS


def through_host(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function of host arrays as one of either device's blocks."""

    def run(*blocks: Any) -> Any:
        if not any(map(on_gpu, blocks)):
            return function(*blocks)
        made = function(*(cuda.to_host(x) if on_gpu(x) else x for x in blocks))
        return tuple(map(cuda.bring, made)) if isinstance(made, tuple) else cuda.bring(made)

    return run


def _on_blocks(ufunc: np.ufunc, scipys: bool) -> Callable[..., Any]:
    """Return what applies a ufunc to blocks. On a GPU that is CuPy's, if it has the same loop."""
    on_host = through_host(ufunc)

    def run(*blocks: Any) -> Any:
        if scipys and any(map(on_gpu, blocks)):
            from hpctensor_kernels.cuda.special import counterpart

            if (on_device := counterpart(ufunc, blocks)) is not None:
                return on_device(*blocks)
        return on_host(*blocks)

    return run


class Foreign(Ufunc):
    """An elementwise function of another library's, which has none of a NumPy ufunc's folds."""

    def _unsupported(self, *args: Any, **options: Any) -> Any:
        raise TypeError(f"{self.__name__} can be called on tensors, but has no method except outer")

    at = accumulate = reduce = reduceat = _unsupported

    def _options(self, dtype: Any, casting: str) -> dict[str, Any]:
        if dtype is not None:
            raise TypeError(f"{self.__name__} takes no dtype on tensors: cast the operands")
        return super()._options(dtype, casting)


def _with_several_results(ufunc: np.ufunc) -> Callable[..., Any]:
    name, kernel = ufunc.__name__, _on_blocks(ufunc, True)

    def plan(*kinds: Any) -> Plan:
        specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
        dtypes = [made.dtype for made in ufunc(*map(sample, kinds))]
        operands, result = choose(broadcast_rule([x.shape for x in specs]), specs, dtypes[0])
        results = tuple(result.replace(dtype=dtype) for dtype in dtypes)
        return Plan(kernel, results, operands, order=result_order)

    def gradient(g: Any, operands: Any, out: Any) -> Any:
        slopes = zip(g, SLOPES[name](*operands, *out), strict=True)
        return sum(part * slope.conjugate() for part, slope in slopes if part is not None)

    op = Op(name, plan)
    if name in SLOPES:
        op.differentiate(a=gradient)

    def call(*args: Any, out: Any = None) -> Any:
        operands, targets = args[: ufunc.nin], out or args[ufunc.nin :] or [None] * ufunc.nout
        if len(operands) != ufunc.nin or len(targets) != ufunc.nout:
            raise TypeError(f"{name} takes {ufunc.nin} operands, and {ufunc.nout} outputs or none")
        given = as_operands(*operands)
        made = ufunc(*given) if first_tensor(given) is None else apply(op, *given)
        return tuple(deliver(x, target, name) for x, target in zip(made, targets, strict=True))

    call.__name__ = call.__qualname__ = name
    call.__doc__ = (
        f"Return the {ufunc.nout} results of SciPy's. Communicates only to align operands."
    )
    return call


def _in_double(build: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *values: build(*(value.cast(float) for value in values))


@lru_cache(maxsize=512)
def _foreign(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """Return a ufunc's counterpart. Of those with several results, only SciPy's have one."""
    name = ufunc.__name__
    scipys = getattr(sys.modules.get("scipy.special._ufuncs"), name, None) is ufunc
    if ufunc.nout > 1:
        return _with_several_results(ufunc) if scipys else None
    return Foreign(
        _on_blocks(ufunc, scipys),
        _in_double(EXPRESSIONS[name]) if scipys and name in EXPRESSIONS else None,
        "f",
        name=name,
        nin=ufunc.nin,
        grad=GRADIENTS.get(name, ()) if scipys else (),
        may_fail=lambda *kinds: not scipys,  # SciPy's give NaN. Others may raise on some ranks.
    )


SPECIALS["foreign ufunc"] = _foreign
