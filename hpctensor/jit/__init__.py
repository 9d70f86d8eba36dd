"""``ht.jit``: record a function's operators while its Python runs, and fuse them."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])
Static = int | str | Iterable[int | str]


@overload
def jit(function: F, /, *, static: Static = (), flush_subnormals: bool = False) -> F: ...
@overload
def jit(*, static: Static = (), flush_subnormals: bool = False) -> Callable[[F], F]: ...
def jit(function: Any = None, /, *, static: Static = (), flush_subnormals: bool = False) -> Any:
    """Fuse a function's operators into few kernels and halo exchanges, with the eager result.

    It may go on a step, a method, a model or a whole program, whose Python runs as ever.
    Elementwise operators, slice assignments and reductions are put off until a value is needed or
    the function returns, and then run fused. The others run, and communicate, as they do eagerly.

    Inside, call :func:`flush` before touching raw memory, such as ``.local``. NumPy arrays among
    the arguments arrive as replicated tensors. ``HPCTENSOR_JIT=0`` leaves functions as they are.

    Parameters
    ----------
    function : callable
    static : int, str or iterable of them, optional
        Positions or names of arguments whose NumPy arrays arrive as they are.
    flush_subnormals : bool, optional
        Let fused kernels on sharded tensors take subnormal numbers as zero, which is faster where
        a field decays into them. The thread's floating-point mode stays as it was.
    """
    if function is None:
        return lambda later: jit(later, static=static, flush_subnormals=flush_subnormals)
    from hpctensor.jit.record.function import jitted

    names = [static] if isinstance(static, int | str) else list(static)
    return jitted(function, names, bool(flush_subnormals))
