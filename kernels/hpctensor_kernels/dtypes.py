"""What a dtype is like. Ask here, and not ``dtype.kind``: to NumPy, bfloat16 is of the kind "V".

bfloat16 comes from ml_dtypes, which takes most of a second to import. So it loads only when someone
names that dtype, and everything here knows bfloat16 by its character code.
"""

from typing import Any

import numpy as np

DType = np.dtype[Any]

FLOAT32 = np.dtype(np.float32)
_BFLOAT16 = "E"
_HALVES = "e" + _BFLOAT16


def bfloat16() -> DType:
    """Return the dtype bfloat16."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def parse_dtype(given: Any) -> DType:
    """Do ``np.dtype``, which by itself knows the name "bfloat16" only once ml_dtypes has loaded."""
    return bfloat16() if type(given) is str and given == "bfloat16" else np.dtype(given)


def dtype_text(dtype: DType) -> str:
    """Return text from which ``parse_dtype`` makes the dtype again, byte order included."""
    return "bfloat16" if dtype.char == _BFLOAT16 else dtype.str


def dtype_kind(dtype: DType) -> str:
    """Return ``dtype.kind``, with "f" for bfloat16."""
    return "f" if dtype.char == _BFLOAT16 else dtype.kind


def is_number(dtype: DType) -> bool:
    """Tell whether tensors can hold a dtype: bool, integer, float or complex."""
    return dtype.kind in "biufc" or dtype.char == _BFLOAT16


def is_float(dtype: DType) -> bool:
    """Tell whether a dtype is real floating-point."""
    return dtype.kind == "f" or dtype.char == _BFLOAT16


def is_inexact(dtype: DType) -> bool:
    """Tell whether a dtype is floating-point, real or complex."""
    return dtype.kind in "fc" or dtype.char == _BFLOAT16


def is_half(dtype: DType) -> bool:
    """Tell whether a dtype is float16 or bfloat16."""
    return dtype.char in _HALVES


def is_bfloat16(dtype: DType) -> bool:
    """Tell whether a dtype is bfloat16."""
    return dtype.char == _BFLOAT16


def accumulator(dtype: DType) -> DType:
    """Return the dtype to multiply and add in: float32 for the half types, and otherwise the same."""
    return FLOAT32 if dtype.char in _HALVES else dtype
