"""Kernels for elementwise operators on the half types, where NumPy's own are slow or missing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.core.op import Pointwise
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array, backend_of
from hpctensor_kernels.dtypes import FLOAT32, DType, is_bfloat16, is_float, is_half
from hpctensor_kernels.expr import APPROXIMATE, Expr, nodes
from hpctensor_kernels.formula import Formula, is_block
from hpctensor_kernels.mixed_precision import cast_block, may_compile

#: From this many elements on a rank, an operator is worth a compiled loop.
_COMPILED_SIZE = 1 << 14
#: An update in place computes so many elements at a time, which stay in the cache.
_STRIP_SIZE = 1 << 17


def in_float32(function: Callable[..., Array], dtype: DType) -> Callable[..., Array]:
    """Return a function that widens its operands for another, and gives floats in a dtype."""

    def kernel(*operands: Any) -> Array:
        made = function(*(cast_block(x, FLOAT32) if hasattr(x, "dtype") else x for x in operands))
        return cast_block(made, dtype) if is_float(made.dtype) else made

    return kernel


def gains_by_compiling(
    pointwise: Pointwise, operands: Sequence[DTensorSpec], result: DTensorSpec
) -> bool:
    """Tell whether an operator is large, all in one half type, and compiles to NumPy's own bits."""
    first, *others = {*pointwise.dtypes, *(spec.dtype for spec in operands)}
    if others or not is_half(first) or math.prod(result.local_shape) < _COMPILED_SIZE:
        return False
    value = pointwise.build(*(Expr("load", dtype, value=0) for dtype in pointwise.dtypes))
    return all(node.op not in APPROXIMATE for node in nodes([value]))


def gains_by_widening(pointwise: Pointwise, result: DTensorSpec) -> bool:
    """Tell whether a large function of one bfloat16 operand is left, which ml_dtypes does singly."""
    unary = pointwise.dtypes == (result.dtype,) and is_bfloat16(result.dtype)
    return unary and math.prod(result.local_shape) >= _COMPILED_SIZE


def compiled(ufunc: Callable[..., Array], pointwise: Pointwise) -> Callable[..., Array]:
    """Return the kernel that converts whole vectors, where NumPy converts single elements."""
    formula, scalar = Formula(pointwise.build), pointwise.dtypes[0].type

    def kernel(*operands: Any) -> Array:
        blocks = list(filter(is_block, operands))
        if not all(may_compile(x) and x.flags.c_contiguous for x in blocks):
            return ufunc(*operands)
        rounded = (x if is_block(x) else scalar(x) for x in operands)
        return formula(backend_of(blocks[0]), *rounded)

    return kernel


def compiled_update(ufunc: Callable[..., Array], pointwise: Pointwise) -> Callable[..., None]:
    """Return the kernel of ``x += y`` and its like. It goes by strips, and so needs no second block."""
    compute = compiled(ufunc, pointwise)

    def kernel(block: Array, _: None, x: Any, y: Any) -> None:
        alike = is_block(y) and y.shape == block.shape and y.flags.c_contiguous
        fits = x is block and may_compile(x) and x.flags.c_contiguous and (alike or not np.ndim(y))
        if not fits or np.may_share_memory(x, y):
            ufunc(x, y, out=block)
            return
        x, y = x.reshape(-1), y.reshape(-1) if alike else y
        for start in range(0, x.size, _STRIP_SIZE):
            strip = slice(start, start + _STRIP_SIZE)
            x[strip] = compute(x[strip], y[strip] if alike else y)

    return kernel
