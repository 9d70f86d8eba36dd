"""CuPy's versions of the ufuncs in ``scipy.special``, in the dtypes that SciPy would compute in."""

from collections.abc import Callable, Sequence
from typing import Any

import cupy
import cupyx.scipy.special
import numpy as np


def counterpart(ufunc: np.ufunc, operands: Sequence[Any]) -> Callable[..., Any] | None:
    """Return what applies a ufunc to such operands on the GPU, or None if CuPy lacks that loop."""
    theirs = getattr(cupyx.scipy.special, ufunc.__name__, None)
    if not isinstance(theirs, cupy.ufunc):
        return None
    kinds = [type(x) if type(x) in (int, float, complex) else _dtype(x) for x in operands]
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    chars = "".join(dtype.char for dtype in loop)
    if f"{chars[: ufunc.nin]}->{chars[ufunc.nin :]}" not in theirs.types:
        return None
    return lambda *blocks: theirs(*map(cupy.asarray, blocks, loop))


def _dtype(operand: Any) -> "np.dtype[Any]":
    return np.dtype(getattr(operand, "dtype", type(operand)))
