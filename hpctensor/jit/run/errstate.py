"""NumPy's floating-point error state, read and set far more quickly than ``np.errstate`` does."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np


def _variable() -> ContextVar[Any]:
    """Return the context variable that NumPy keeps the state in: the one that ``errstate`` changes."""
    before = copy_context()
    with np.errstate(all="ignore"):
        return next(v for v, value in copy_context().items() if before.get(v) is not value)


ERRSTATE = _variable()
#: The latest state that was found not to be strict.
LENIENT: list[Any] = [None]


def is_strict() -> bool:
    """Tell whether a floating-point error would now raise, or call the user's code."""
    if lenient := {"ignore", "warn"}.issuperset(np.geterr().values()):
        LENIENT[0] = ERRSTATE.get()
    return not lenient


def under(errstate: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Call a function in a state that ``ERRSTATE`` had earlier, or with None in the present one."""
    if errstate in (None, ERRSTATE.get()):
        return function(*args)
    token = ERRSTATE.set(errstate)
    try:
        return function(*args)
    finally:
        ERRSTATE.reset(token)
