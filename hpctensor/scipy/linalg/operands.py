"""SciPy's rules for the operands of LAPACK: their dtype, and ``check_finite``."""

from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import PROVIDED
from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.operators import isfinite
from hpctensor_kernels.dtypes import is_inexact


def finite(name: str, x: DTensor, *others: DTensor) -> DTensor:
    """Return a copy of ``x``, or raise on every rank if it or another has an inf or a NaN."""
    checks = [isfinite(t).all() for t in (x, *others) if is_inexact(t.dtype)]
    if not checks:
        return x
    holds = checks[0]
    for check in checks[1:]:
        holds = holds & check
    message = f"{name}: array must not contain infs or NaNs"
    checked: DTensor = apply(PROVIDED, x, holds, error=ValueError, message=message)
    return checked


def lapack_dtype(name: str, *operands: Any) -> "np.dtype[Any]":
    """Return the dtype that holds some tensors and scalars. Narrow integers give single precision."""
    dtype = np.result_type(np.float32, *(getattr(x, "dtype", x) for x in operands))
    if dtype.char not in "fdFD":
        raise TypeError(f"{name}: array type {dtype} is unsupported in linalg")
    return dtype


def lapack_operands(name: str, check_finite: bool, *values: Any) -> list[DTensor]:
    """Return operands as tensors of one of LAPACK's dtypes. The last carries the check, if any."""
    tensors = as_tensors(*values)
    dtype = lapack_dtype(name, *tensors)
    if check_finite:
        tensors[-1] = finite(name, *tensors[::-1])
    return [x.astype(dtype, copy=False) for x in tensors]
