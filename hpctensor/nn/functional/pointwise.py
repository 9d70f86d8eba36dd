"""Elementwise operators that are one compiled loop eagerly, and fuse with their neighbours under jit."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import retyped
from hpctensor.core.op import Op, Plan, Pointwise
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding.planner import choose
from hpctensor.sharding.rule import broadcast_rule
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import accumulator
from hpctensor_kernels.expr import Expr
from hpctensor_kernels.formula import Formula, is_block
from hpctensor_kernels.rows import RowFormula

_ROW_POINTS = 1 << 18


def float_type(*specs: DTensorSpec) -> "np.dtype[Any]":
    """Return the dtype of a result from these operands, of which the first must be floating-point."""
    dtype = np.result_type(*(spec.dtype for spec in specs))
    for found in (specs[0].dtype, dtype):
        if accumulator(found).char not in "fd":
            raise TypeError(f"the input must be float16, bfloat16, float32 or float64, not {found}")
    return dtype


def widened(name: str, x: DTensor, *others: DTensor | None) -> tuple[list[Any], "np.dtype[Any]"]:
    """Return operands in the one dtype that kernels compute in, and the dtype of the result."""
    dtype = x._spec.dtype
    for other in others:
        if other is not None and other._spec.dtype is not dtype:
            break
    else:
        if dtype.char in "fd":
            return [x, *others], dtype
    try:
        dtype = float_type(x.spec, *(other.spec for other in others if other is not None))
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None
    work = accumulator(dtype)
    return [t if t is None or t.dtype == work else t.astype(work) for t in (x, *others)], dtype


def narrowed(x: DTensor, dtype: "np.dtype[Any]") -> DTensor:
    """Return a result in the dtype that :func:`widened` gave. A pending sum stays pending."""
    return retyped(x, dtype)


def pointwise(name: str, build: Callable[..., Expr]) -> Op:
    """Declare the operator that applies an expression to tensors, which broadcast, and to scalars."""

    def scalar(x: Expr, *others: Expr) -> Expr:
        return build(x, *(other.cast(x.dtype) for other in others))

    as_row = RowFormula(scalar)

    @cache
    def formula(dtype: "np.dtype[Any]") -> Formula:
        return Formula(lambda *values: scalar(*values).cast(dtype))

    def plan(*kinds: Any) -> Plan:
        specs = [kind for kind in kinds if isinstance(kind, DTensorSpec)]
        dtype, backend = float_type(*specs), specs[0].mesh.backend
        operands, result = choose(broadcast_rule([spec.shape for spec in specs]), specs, dtype)

        def kernel(x: Array, *others: Any) -> Array:
            return formula(dtype)(backend, x.astype(dtype, copy=False), *others)

        def streaming(*given: Any) -> Array:
            if not all(x.flags.c_contiguous for x in given if is_block(x)):
                return kernel(*given)
            return as_row(backend, *given, dims=tuple(range(result.ndim)))

        # Like blocks are each one long row, for which the CPU has a quicker kernel.
        large = math.prod(result.local_shape) >= _ROW_POINTS and specs[
            0
        ].dtype == dtype == accumulator(dtype)
        alike = all(
            spec.local_shape == result.local_shape and spec.dtype.char in "fd?" for spec in operands
        )
        fused = Pointwise(
            (accumulator(dtype),) * len(kinds),
            lambda *values: build(*values).cast(dtype),
            compiled=True,
        )
        return Plan(
            streaming if large and alike else kernel,
            result,
            operands,
            trusted=True,
            pointwise=fused,
        )

    op = Op(name, plan)
    op.elementwise = True
    return op
