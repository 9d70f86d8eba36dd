"""Comparing whole tensors. Answers are Python bools, equal on every rank."""

from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensors
from hpctensor.ops.elementwise.operators import isnan
from hpctensor.ops.elementwise.ufunc import Ufunc

__all__ = ["allclose", "array_equal", "array_equiv", "isclose"]

ISCLOSE = Ufunc(np.isclose, nin=5)


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    """Tell where ``abs(a - b) <= atol + rtol * abs(b)``. Communicates only to align the operands."""
    return ISCLOSE(a, b, rtol, atol, bool(equal_nan))


def allclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> bool:
    """Tell whether :func:`isclose` holds everywhere. It aligns the operands, and takes one all-reduce."""
    return bool(isclose(a, b, rtol, atol, equal_nan).all())


def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    """Tell whether shapes and values are equal. It aligns the operands, and takes one all-reduce."""
    x, y = as_tensors(a1, a2)
    if x.shape != y.shape:
        return False
    return bool(((x == y) | (isnan(x) & isnan(y)) if equal_nan else x == y).all())


def array_equiv(a1: Any, a2: Any) -> bool:
    """Tell whether values are equal once broadcast. It aligns the operands, and takes one all-reduce."""
    x, y = as_tensors(a1, a2)
    try:
        np.broadcast_shapes(x.shape, y.shape)
    except ValueError:
        return False
    return bool((x == y).all())
