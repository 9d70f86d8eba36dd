"""Work on blocks of the half types, in float32: quick casts, matrix products and scattered sums.

NumPy converts float16 one element at a time, and has no BLAS for either half type.
"""

from functools import cache
from typing import Any

import numpy as np

from hpctensor_kernels import Array, backend_of, cpu
from hpctensor_kernels.dtypes import FLOAT32, DType, is_half
from hpctensor_kernels.formula import Formula
from hpctensor_kernels.portable import portable

#: Below this many elements, NumPy has converted a block before a kernel has started.
_COMPILED_SIZE = 1 << 13
#: So many elements of a large matrix are widened at a time, and are still in the cache for BLAS.
_STRIP_SIZE = 1 << 17
#: A product with up to so many rows is quicker when it reads the half matrix itself.
_FEW_ROWS = 4

_LENIENT = frozenset({"ignore", "warn"})
_SUM_OF_PRODUCTS = Formula(lambda a, b: a * b, "add")


@cache
def _cast_formula(dtype: DType) -> Formula:
    return Formula(lambda x: x.cast(dtype))


def has_quick_cast(given: DType, wanted: DType) -> bool:
    """Tell whether a cast is between float32 and a half type."""
    return (is_half(given) and wanted == FLOAT32) or (given == FLOAT32 and is_half(wanted))


def may_compile(block: Array) -> bool:
    """Tell whether a compiled loop may replace NumPy's, although it reports no floating-point error."""
    return type(block) is np.ndarray and block.flags.aligned and {*np.geterr().values()} <= _LENIENT


def cast_block(block: Array, dtype: DType) -> Array:
    """Do ``block.astype(dtype, copy=False)``, by vector instructions for a large half block."""
    if block.dtype == dtype:
        return block
    if block.size < _COMPILED_SIZE or not (
        has_quick_cast(block.dtype, dtype) and may_compile(block)
    ):
        return block.astype(dtype)
    if block.flags.c_contiguous:
        return _cast_formula(dtype)(cpu, block)
    order = sorted(range(block.ndim), key=lambda dim: -abs(block.strides[dim]))
    return _cast_formula(dtype)(cpu, block.transpose(order)).transpose(np.argsort(order))


def wide_matmul(a: Array, b: Array, out: Array) -> Array:
    """Multiply stacks of matrices, of which some are half, into a C-ordered block of float32."""
    backend = backend_of(out)
    if backend is cpu and out.ndim == 2 and max(a.size, b.size) >= _COMPILED_SIZE and out.size:
        # The larger operand is never widened whole. As a weight, it is read from memory just once.
        if b.size >= a.size and is_half(b.dtype):
            _by_strips(cast_block(a, FLOAT32), b, out)
            return out
        if is_half(a.dtype):
            _by_strips(cast_block(b, FLOAT32).T, a.T, out.T)
            return out
    return portable(np.matmul, backend)(cast_block(a, FLOAT32), cast_block(b, FLOAT32), out)


def _by_strips(a: Array, b: Array, out: Array) -> None:
    (m, k), n = a.shape, b.shape[1]
    if m <= _FEW_ROWS and b.flags.aligned and a.flags.aligned and b.itemsize in b.strides:
        for row, result in zip(np.ascontiguousarray(a), out, strict=True):
            if b.strides[0] == b.itemsize:
                result[...] = _SUM_OF_PRODUCTS(cpu, row, b.T, dims=(1,))[:, 0]
            else:
                result[...] = _SUM_OF_PRODUCTS(cpu, row[:, None], b, dims=(0,))[0]
        return
    # BLAS packs all of ``a`` again for each strip, which must stay a small part of its work.
    width = max(_STRIP_SIZE // k, min(16 * m, 2048), 64)
    for start in range(0, n, width):
        strip = slice(start, start + width)
        np.matmul(a, cast_block(b[:, strip], FLOAT32), out[:, strip])


def combine_at(combine: Any, rows: Array, index: tuple[Array, ...], values: Array) -> None:
    """Do ``combine.at`` on half rows, for 1-D indices, in float32. Each row is rounded only once."""
    backend, extents = backend_of(rows), rows.shape[: len(index)]
    places = index[0]
    for along, extent in zip(index[1:], extents[1:], strict=True):
        places = places * extent + along
    _, first, turn = backend.xp.unique(places, return_index=True, return_inverse=True)
    named = tuple(along[first] for along in index)
    totals = cast_block(rows[named], FLOAT32)
    wide = cast_block(values, FLOAT32) if is_half(values.dtype) else values
    portable(combine, backend).at(totals, (turn,), wide)
    rows[named] = cast_block(totals, rows.dtype)
