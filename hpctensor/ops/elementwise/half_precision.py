"""Kernels for elementwise operators on the half types, where NumPy's own are slow or missing."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from hpctensor.core.op import Pointwise
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels import Array, backend_of
from hpctensor_kernels.dtypes import FLOAT32, DType, is_float, is_half
from hpctensor_kernels.expr import APPROXIMATE, Expr, nodes
from hpctensor_kernels.formula import Formula, is_block
from hpctensor_kernels.mixed_precision import cast_block, may_compile

#: From this many elements on a rank, an operator is worth a compiled loop.
_COMPILED_SIZE = 1 << 14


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
