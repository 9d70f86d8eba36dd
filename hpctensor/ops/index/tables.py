"""Look-ups in a small table by long index tensors, which fuse with the work on their results.

Only the check of the indices runs at once, so that its error reaches the user's ``try``.
"""

from collections.abc import Sequence

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, Pointwise, operator, with_steps
from hpctensor.core.state import recorder
from hpctensor.core.tensor import DTensor
from hpctensor.layout.lookup import Lookup
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.ufunc import compiles
from hpctensor.ops.index.routing import Router
from hpctensor.sharding import cost
from hpctensor_kernels import Array
from hpctensor_kernels.expr import Expr, where

_INDEX = np.dtype(np.int64)


@operator("gather")
def CHECKED_TABLE(table: DTensorSpec, *indices: DTensorSpec) -> Plan:
    """Return a replicated copy of a table, or raise on all ranks if an index is out of its range."""
    whole, first = DTensorSpec.replicated(table.mesh, table.shape, table.dtype), indices[0]
    lookup = Lookup.of(table.shape, (None,) * table.ndim, first.shape)
    router = Router(lookup, whole, first, ())

    def kernel(block: Array, *given: Array) -> Array:
        router.check(given)
        return block

    return Plan(with_steps(kernel, router.askers), whole, [whole, *indices])


@operator("look_up")
def LOOK_UP(table: DTensorSpec, *operands: DTensorSpec) -> Plan:
    """Read a checked table. Its indices are followed by its extents, so that those compile nothing."""
    n = table.ndim

    def build(origin: Expr, *values: Expr) -> Expr:
        flat, size = values[0].like(0), values[0].like(1)
        for index, extent in zip(values[:n], values[n:], strict=True):
            flat, size = flat * extent + where(index < 0, index + extent, index), size * extent
        # A vector may overlap one whose indices the same kernel has overwritten.
        inside = flat.view(np.uint64) < size.view(np.uint64)
        return Expr("lookup", origin.dtype, (origin, where(inside, flat, 0)))

    fused = Pointwise((table.dtype, *[_INDEX] * 2 * n), build, table=True)
    result = operands[0].replace(dtype=table.dtype)
    return Plan(lambda block, *given: block[given[:n]], result, scalar=False, pointwise=fused)


def looked_up(table: DTensor, indices: Sequence[DTensor]) -> DTensor | None:
    """Return ``table[indices]`` as an operator that fuses, if jit is recording and it can be one."""
    active, spec, first = recorder(), table._spec, indices[0]._spec
    fits = (
        active is not None
        and active.call is not None
        and 0 < spec.size <= first.largest_block
        and spec.nbytes <= cost.GATHER_BYTES
        and compiles(spec.dtype)
        and not table.requires_grad
        and not first.is_replicated
        and all(index._spec.tiling == first.tiling for index in indices)
    )
    if not fits:
        return None
    result: DTensor = apply(LOOK_UP, apply(CHECKED_TABLE, table, *indices), *indices, *spec.shape)
    return result
