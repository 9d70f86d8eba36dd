"""Reading and writing by a sharded mask of the leading dims, with every selected row at home.

That takes a tensor which is cut along the first of those dims alone, and ranks then exchange only their
counts. Another is recut so if much of it is selected. All other masks go the way of index arrays.
"""

from operator import getitem, setitem
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.cotangents import spread
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.op import Plan, operator
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.index.nonzero import counted
from hpctensor_kernels import Array

#: Recutting a tensor costs about as much as routing this fraction of its rows one by one.
_DENSE = 1 / 16
_SAMPLE = 1024


class MaskedRows(NamedTuple):
    """The rows of a tensor that a mask selects."""

    x: DTensor
    #: The layout of the tensor in which they stay at home, and the mask with those ranges.
    home: DTensorSpec
    mask: DTensor
    spec: DTensorSpec

    def get(self) -> DTensor:
        """Return a copy of them."""
        rows: DTensor = apply(SELECT_ROWS, _as(self.x, self.home), self.mask, spec=self.spec)
        return rows

    def set(self, values: DTensor) -> None:
        """Assign values, which have their number of dims."""
        target = _as(self.x, self.home)
        mutate(PLACE_ROWS, target, values, self.mask, spec=self.spec)
        if target is not self.x:
            assign(self.x, target)


def rows_of(x: DTensor, mask: Any) -> MaskedRows | None:
    """Count what a mask of the leading dims selects, if this is the way to reach it. Collective."""
    if not isinstance(mask, DTensor) or mask.dtype.kind != "b" or mask.mesh is not x.mesh:
        return None
    home, depth = x._spec.replace(partial=()), mask.ndim
    axes = [axis for split in home.splits[:depth] for axis in split.axes]
    if mask.shape != x.shape[:depth] or not axes or {*axes} != {*mask._spec.tiling.axes}:
        return None
    if recut := len(axes) > len(home.splits[0].axes):
        if len(x) < 4 * x.mesh.parts(axes):  # The ranks' shares would be too uneven.
            return None
        first, rest = Split.balanced(x.mesh, axes, len(x)), map(Split.whole, x.shape[1:depth])
        home = home.replace(splits=(first, *rest, *home.splits[depth:]))
    mask = _as(mask, mask._spec.replace(splits=home.splits[:depth], partial=()))
    split, _ = counted("nonzero", mask, lambda block: (int(np.count_nonzero(block)), None))
    if recut and split.extent < _DENSE * mask.size:
        return None
    return MaskedRows(x, home, mask, home.replace(splits=(split, *home.splits[depth:])))


def _as(x: DTensor, spec: DTensorSpec) -> DTensor:
    return x if x._spec.splits == spec.splits else x.reshard(spec)


def _quickest(block: Array, chosen: Array) -> tuple[Array, Array]:
    """Return a view of a block, and an index of the rows that a mask selects.

    NumPy copies a mask's runs one by one. Where a sample shows short ones, positions are quicker.
    """
    if type(block) is np.ndarray and chosen.size > _SAMPLE and block.flags.c_contiguous:
        middle = (chosen.size - _SAMPLE) // 2
        sample = chosen.flat[middle : middle + _SAMPLE]
        if np.count_nonzero(sample[1:] != sample[:-1]) > _SAMPLE // 8:
            return block.reshape(chosen.size, *block.shape[chosen.ndim :]), np.flatnonzero(chosen)
    return block, chosen


@operator("gather")
def SELECT_ROWS(x: DTensorSpec, mask: DTensorSpec, *, spec: DTensorSpec) -> Plan:
    """Copy the rows that a mask selects, which have a spec that was counted beforehand."""
    return Plan(lambda *blocks: getitem(*_quickest(*blocks)), spec.replace(dtype=x.dtype))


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
            setitem(*_quickest(block, chosen), given)

    return Plan(kernel, None, [x, wanted, mask])


def _placed(base: Any, values: DTensor, x: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    result = spread(base, x.replace(dtype=values.dtype, partial=()))
    mutate(PLACE_ROWS, result, values, mask, spec=spec)
    return result


def _to_unwritten(g: DTensor, x_spec: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    zero = spread(0, DTensorSpec.replicated(g.mesh, (1,) * spec.ndim, g.dtype))
    return _placed(g, zero, x_spec, mask, spec)


def _to_values(g: DTensor, x_spec: DTensorSpec, mask: DTensor, spec: DTensorSpec) -> Any:
    return apply(SELECT_ROWS, _as(g, x_spec), mask, spec=spec)


SELECT_ROWS.differentiate(x=lambda g, x_spec, mask, spec: _placed(0, g, x_spec, mask, spec))
PLACE_ROWS.differentiate(x=_to_unwritten, values=_to_values)
SELECT_ROWS.linear_in("x")
PLACE_ROWS.linear_in("x", "values")
