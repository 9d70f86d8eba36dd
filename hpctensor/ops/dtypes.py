"""Questions about the type of a tensor, which its metadata answers."""

from typing import Any

import numpy as np

from hpctensor.core.operands import first_symbolic
from hpctensor.core.state import Symbol
from hpctensor.core.tensor import DTensor, Scalar

__all__ = [
    "can_cast", "finfo", "iinfo", "iscomplexobj", "isrealobj", "isscalar", "result_type",
]  # fmt: skip


def _type_of(value: Any) -> Any:
    """Return what stands for a value in NumPy's rules of promotion."""
    if isinstance(value, Symbol):
        return value.kind(0)
    return value.dtype if isinstance(value, DTensor | np.ndarray) else value


def result_type(*arrays_and_dtypes: Any) -> "np.dtype[Any]":
    """Return the dtype that tensors, dtypes and scalars promote to. Nothing communicates."""
    return np.result_type(*map(_type_of, arrays_and_dtypes))


def can_cast(from_: Any, to: Any, casting: Any = "safe") -> bool:
    """Tell whether a dtype, or a tensor's, casts to another by a rule. Nothing communicates."""
    return np.can_cast(_type_of(from_), to, casting)


def finfo(dtype: Any) -> Any:
    """Return the limits of a floating-point dtype, or of a tensor's. Nothing communicates."""
    return np.finfo(_type_of(dtype))


def iinfo(int_type: Any) -> Any:
    """Return the limits of an integer dtype, or of a tensor's. Nothing communicates."""
    return np.iinfo(_type_of(int_type))


def isscalar(element: Any) -> bool:
    """Tell whether a value is a scalar, as the result of a full reduction is. Nothing communicates."""
    return isinstance(element, Scalar | Symbol) or np.isscalar(element)


def iscomplexobj(x: Any) -> bool:
    """Tell whether the dtype is complex. Nothing communicates."""
    if isinstance(x, list | tuple) and first_symbolic(x) is not None:
        return any(map(iscomplexobj, x))
    return result_type(x).kind == "c" if isinstance(x, DTensor | Symbol) else np.iscomplexobj(x)


def isrealobj(x: Any) -> bool:
    """Tell whether the dtype is not complex. Nothing communicates."""
    return not iscomplexobj(x)
