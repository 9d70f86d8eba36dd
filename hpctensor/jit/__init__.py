"""``ht.jit``: trace a function once for each signature, fuse it, and replay it."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

F = TypeVar("F", bound=Callable[..., Any])
Static = int | str | Iterable[int | str]


@overload
def jit(function: F, /, *, static: Static = ()) -> F: ...
@overload
def jit(*, static: Static = ()) -> Callable[[F], F]: ...
def jit(function: Any = None, /, *, static: Static = ()) -> Any:
    """Fuse a function of tensors into few kernels and halo exchanges, with the same result.

    Runs of elementwise operators, slices, slice assignments and trailing reductions become one
    kernel each. Other operators run, and communicate, as they do eagerly. Tracing and compiling
    never communicate. Setting ``HPCTENSOR_JIT=0`` leaves functions as they are.

    Tensors and floats among the arguments, and tensors that the function reaches through
    closures, globals or objects, are read on every call. Other arguments select a trace by their
    value. All other Python state is frozen when the function is traced.

    Parameters
    ----------
    function : callable
    static : int, str or iterable of them, optional
        Positions or names of arguments whose floats and arrays select a trace by value too, so
        that Python code can branch on them.
    """
    if function is None:
        return lambda later: jit(later, static=static)
    from hpctensor.jit.function import jitted

    return jitted(function, [static] if isinstance(static, int | str) else list(static))
