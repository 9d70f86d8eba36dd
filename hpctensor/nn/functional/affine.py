"""Products with a weight."""

import math
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.contract.panels import product_plan
from hpctensor.ops.contract.products import CONTRACT
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array
from hpctensor_kernels.mixed_precision import cast_block


@operator("linear")
def LINEAR(x: DTensorSpec, weight: DTensorSpec, bias: DTensorSpec | None) -> Plan:
    """Do ``...k,nk->...n`` as one matrix product, and add a bias of the result's dtype in place."""
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"an input of shape {x.shape} doesn't fit a weight of shape {weight.shape}, which is "
            "(out_features, in_features)"
        )
    if "c" in (x.dtype.kind, weight.dtype.kind):
        raise TypeError("complex values are not supported: use ht.matmul")
    rows = tuple(range(x.ndim - 1))

    rule = Rule(((*rows, "k"), ("n", "k")), (*rows, "n"))
    plan = product_plan(rule, [x, weight], lambda a, b: (_as_rows(a), b.T), rounds=False)
    product, result = plan.kernel, plan.result
    assert isinstance(result, DTensorSpec)
    dtype = result.block_dtype
    # Of the addends of a Partial result, one gets the bias.
    adds = bias is not None and x.mesh.rank is not None and not x.mesh.part(result.partial)

    def kernel(a: Array, b: Array, shift: Array) -> Array:
        total = product(a, b)
        if adds:
            total += shift.astype(total.dtype, copy=False)
        return total if total.dtype is dtype else cast_block(total, dtype)

    with_steps(kernel, product)
    aligned = [] if bias is None else [bias.replace(splits=result.splits[-1:], partial=())]
    return Plan(kernel, result, [*(plan.operands or (x, weight)), *aligned], trusted=True)


def _as_rows(block: Array) -> Array:
    shape = block.shape
    return block if len(shape) == 2 else block.reshape(math.prod(shape[:-1]), shape[-1])


@operator("linear backward")
def _TO_WEIGHT(g: DTensorSpec, x: DTensorSpec) -> Plan:
    rows = tuple(range(x.ndim - 1))
    rule = Rule(((*rows, "n"), (*rows, "k")), ("n", "k"))
    plan = product_plan(rule, [g, x], lambda a, b: (_as_rows(a).T, _as_rows(b)))
    plan.trusted = True
    return plan


LINEAR.differentiate(
    x=lambda g, weight: apply(CONTRACT, g, weight, batch=0, summed=1),
    weight=lambda g, x: apply(_TO_WEIGHT, g, x),
    bias=lambda g: g,
)
LINEAR.linear_in("weight", "bias")
LINEAR.linear_in("x", "bias")
_TO_WEIGHT.differentiate(
    g=lambda outer, x: apply(LINEAR, x, outer, None),
    x=lambda outer, g: apply(CONTRACT, g, outer, batch=0, summed=1),
)
_TO_WEIGHT.linear_in("g")
_TO_WEIGHT.linear_in("x")


@autocasts("half")
def linear(input: Any, weight: Any, bias: Any = None) -> DTensor:
    """Return ``input @ weight.T + bias``. Only a row-parallel weight needs a sum over ranks.

    That result is Partial, bias included, so its sum can still be taken as a reduce-scatter.
    """
    x, weight = as_tensors(input, weight)
    inside = isinstance(bias, DTensor) and bias.shape == weight.shape[:1]
    if not inside and bias is not None and np.shape(bias) not in (weight.shape[:1], (1,), ()):
        raise ValueError(
            f"linear: a bias of shape {np.shape(bias)} doesn't fit a weight of shape {weight.shape}"
        )
    inside = inside and bias.dtype == x.dtype == weight.dtype
    product: DTensor = apply(LINEAR, x, weight, bias if inside else None)
    if bias is None or inside:
        return product
    pending = product.spec.partial
    if (
        pending
        and isinstance(bias, DTensor)
        and bias.spec.is_replicated
        and bias.dtype == product.dtype
    ):
        bias = bias.reshard(bias.spec.replace(partial=pending))  # One addend gets it.
    total: DTensor = product + bias
    return total
