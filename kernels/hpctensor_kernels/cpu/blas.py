"""Adding a matrix product to an array in place.

NumPy can only overwrite with a product, and SciPy's wrappers copy strided arguments, so this calls
the ``gemm`` that SciPy exports for compiled code.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np

_PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}
#: Without BLAS, the temporary is this fraction of the target.
_STRIPS = 8


def add_product(target: Any, a: Any, b: Any, sign: int = 1) -> None:
    """Add (1) or subtract (-1) ``a @ b``. All three are matrices, or stacks that broadcast."""
    if not target.size or not a.shape[-1]:
        return
    a, b = a.astype(target.dtype, copy=False), b.astype(target.dtype, copy=False)
    gemm = _gemm(target.dtype.char)
    if target.ndim > 2:
        a, b = (np.broadcast_to(x, (*target.shape[:-2], *x.shape[-2:])) for x in (a, b))
        if len(target) < _STRIPS:
            for matrices in zip(target, a, b, strict=True):
                add_product(*matrices, sign=sign)
            return
    elif gemm and _pitch(target) and max(*target.shape, len(b)) < 1 << 31:
        # BLAS is column-major, so it computes the transpose, b.T @ a.T.
        (b_flag, b, b_pitch), (a_flag, a, a_pitch) = _for_blas(b), _for_blas(a)
        scales = np.array([sign, 1], target.dtype)
        m, n = target.shape
        k = a.shape[a_flag == b"N"]
        gemm(
            b_flag, a_flag, _int(n), _int(m), _int(k), scales.ctypes.data,
            b.ctypes.data, _int(b_pitch), a.ctypes.data, _int(a_pitch),
            scales[1:].ctypes.data, target.ctypes.data, _int(_pitch(target)),
        )  # fmt: skip
        return
    add_in_strips(target, a, b, sign)


def add_in_strips(target: Any, a: Any, b: Any, sign: int) -> None:
    """Add or subtract ``a @ b`` a part at a time, on either device, which keeps the temporary small."""
    if target.ndim > 2:
        a, b = (np.broadcast_to(x, (*target.shape[:-2], *x.shape[-2:])) for x in (a, b))
    combine, step = np.add if sign > 0 else np.subtract, -(-len(target) // _STRIPS)
    for start in range(0, len(target), step):
        strip = slice(start, start + step)
        combine(target[strip], a[strip] @ (b[strip] if b.ndim > 2 else b), out=target[strip])


def _int(value: int) -> Any:
    return ctypes.byref(ctypes.c_int(value))


def _pitch(matrix: Any) -> int:
    """Return the distance between rows in elements, or 0 if BLAS can't walk the matrix by rows."""
    (rows, columns), (down, across) = matrix.shape, matrix.strides
    pitch, rest = divmod(down, matrix.itemsize) if rows > 1 else (columns, 0)
    dense = columns == 1 or across == matrix.itemsize
    return (
        int(pitch)
        if dense and matrix.flags.aligned and not rest and columns <= pitch < 1 << 31
        else 0
    )


def _for_blas(matrix: Any) -> tuple[bytes, Any, int]:
    """Return the transpose flag, an array with dense rows, and their pitch."""
    if not _pitch(matrix) and _pitch(matrix.T):
        return b"T", matrix.T, _pitch(matrix.T)
    matrix = matrix if _pitch(matrix) else matrix.copy()
    return b"N", matrix, _pitch(matrix)


@cache
def _gemm(char: str) -> Any:
    if char not in _PREFIXES:
        return None
    from scipy.linalg import cython_blas

    capsule, api = cython_blas.__pyx_capi__[f"{_PREFIXES[char]}gemm"], ctypes.pythonapi
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))
    address_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", api)
    )
    signature = name_of(capsule)
    if not signature.startswith(b"void (char *, char *, int *"):  # A build with 64-bit integers.
        return None
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address_of(capsule, signature))
