"""Reading and writing by a sharded mask of the leading dims, where every selected row stays at home.

Ranks exchange only their counts. Other masks become positions, and go the way of index arrays.
"""

from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import spread
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.op import Plan, operator
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.index.nonzero import counted
from hpctensor_kernels import Array


def stays_home(x: DTensor, mask: Any) -> bool:
    """Tell whether a mask of a tensor's leading dims is cut as that is: along the first of them alone."""
    if not isinstance(mask, DTensor) or mask.dtype.kind != "b" or not 0 < mask.ndim <= x.ndim:
        return False
    ours, theirs = x._spec, mask._spec
    axes = [[split.axes for split in spec.splits[: mask.ndim]] for spec in (ours, theirs)]
    fits = theirs.mesh is ours.mesh and theirs.shape == ours.shape[: mask.ndim]
    return fits and axes[0] == axes[1] and bool(axes[0][0]) and not any(axes[0][1:])


def selected_spec(x: DTensor, mask: DTensor) -> tuple[DTensor, DTensorSpec]:
    """Return the mask with the tensor's ranges, and the spec of what it selects. Collective."""
    splits, depth = x._spec.splits, mask.ndim
    if mask._spec.splits != splits[:depth]:
        mask = mask.reshard(mask._spec.replace(splits=splits[:depth], partial=()))
    rows, _ = counted("nonzero", mask, lambda block: (int(np.count_nonzero(block)), None))
    return mask, x._spec.replace(splits=(rows, *splits[depth:]), partial=())


@operator("gather")
def SELECT_ROWS(x: DTensorSpec, mask: DTensorSpec, *, spec: DTensorSpec) -> Plan:
    """Copy the rows that a mask selects, which have a spec that was counted beforehand."""
    return Plan(lambda block, chosen: block[chosen], spec.replace(dtype=x.dtype))


@operator("scatter")
def PLACE_ROWS(
    x: DTensorSpec, values: DTensorSpec, mask: DTensorSpec, *, spec: DTensorSpec
) -> Plan:
    """Write values, which have as many dims as ``spec`` and broadcast to it, where a mask holds."""
    pairs = zip(values.shape, spec.splits, strict=True)
    wanted = values.replace(splits=[s if n == s.extent else Split.whole(1) for n, s in pairs])
    overlap = x.mesh.backend.xp.may_share_memory

    def kernel(block: Array, *operands: Array) -> None:
        given, chosen = (y.copy() if overlap(block, y) else y for y in operands)
        if 0 not in spec.local_shape:
            block[chosen] = given

    return Plan(kernel, None, [x, wanted, mask])


def _placed(base: Any, values: DTensor, x: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    result = spread(base, x.replace(dtype=values.dtype, partial=()))
    mutate(PLACE_ROWS, result, values, mask, spec=spec)
    return result


def _to_unwritten(g: DTensor, x_spec: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    zero = spread(0, DTensorSpec.replicated(g.mesh, (1,) * spec.ndim, g.dtype))
    return _placed(g, zero, x_spec, mask, spec)


def _to_values(g: DTensor, x_spec: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    fits = g._spec.splits == x_spec.splits
    return apply(SELECT_ROWS, g if fits else g.reshard(x_spec), mask, spec=spec)


SELECT_ROWS.differentiate(x=lambda g, x_spec, mask, spec: _placed(0, g, x_spec, mask, spec))
PLACE_ROWS.differentiate(x=_to_unwritten, values=_to_values)
