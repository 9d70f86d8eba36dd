"""Look-ups of rows in a table."""

import operator as builtin_operator
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.takes import take
from hpctensor_kernels import Array


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Check a ``padding_idx``, and count it from the start."""
    if padding_idx is not None and not -rows <= builtin_operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return None if padding_idx is None else padding_idx % rows


def _held_rows(index: Array, table: DTensorSpec) -> tuple[Array, Array]:
    """Return where an index names rows of this rank's block, and their offsets in it."""
    start, stop = table.box[0]
    held = (index >= start) & (index < stop)
    return held, index[held] - start


@operator("embedding")
def LOOK_UP(table: DTensorSpec, index: DTensorSpec) -> Plan:
    """Each rank gives the rows that it holds and zeros for the rest, so the result is Partial.

    The table and the index are split over different mesh axes.
    """
    rows, columns = table.splits
    result = table.replace(splits=(*index.splits, columns), partial=rows.axes)
    askers, xp = AxisGroup(table.mesh, sorted(index.tiling.axes)), table.mesh.backend.xp

    def kernel(block: Array, ids: Array) -> Array:
        with askers.agreement():
            if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < rows.extent:
                raise IndexError
        found, (held, offsets) = xp.zeros(result.local_shape, table.dtype), _held_rows(ids, table)
        found[held] = block[offsets]
        return found

    return Plan(with_steps(kernel, askers), result)


@operator("embedding")
def ADD_ROWS(g: DTensorSpec, index: DTensorSpec, *, table: DTensorSpec) -> Plan:
    """The adjoint of LOOK_UP: each rank adds up the gradients of its own rows."""
    xp = g.mesh.backend.xp

    def kernel(block: Array, ids: Array) -> Array:
        total, (held, offsets) = xp.zeros(table.local_shape, g.dtype), _held_rows(ids, table)
        xp.add.at(total, offsets, block[held])
        return total

    result = table.replace(dtype=g.dtype, partial=index.tiling.axes)
    return Plan(kernel, result, [g.replace(splits=(*index.splits, table.splits[1])), index])


LOOK_UP.differentiate(
    table=lambda g, index, table_spec: apply(ADD_ROWS, g, index, table=table_spec)
)
LOOK_UP.linear_in("table")
ADD_ROWS.differentiate(g=lambda outer, index: embedding(index, outer))
ADD_ROWS.linear_in("g")


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> DTensor:
    """Look up rows of a table. If its rows are sharded, only those that are named travel.

    If the ranks that share the rows have the same indices, nothing does, and the result is Partial.
    An index that is negative or too large raises IndexError on every rank. The row ``padding_idx``
    gets no gradient.
    """
    weight, index = as_tensors(weight, input)
    if weight.ndim != 2:
        raise ValueError(f"embedding: a table has two dims, not shape {weight.shape}")
    if index.dtype.kind not in "iu":
        raise TypeError(f"embedding: the indices must be integers, not {index.dtype}")
    padding = padding_row(padding_idx, len(weight))
    index = index.astype(np.intp, copy=False)
    rows: DTensor
    try:
        if weight.spec.splits[0].axes and set(weight.spec.tiling.axes).isdisjoint(
            index.spec.tiling.axes
        ):
            rows = apply(LOOK_UP, weight, index)
        else:  # Indexing would count a negative index from the end, so it is moved out of range.
            rows = take(weight, where(index < 0, len(weight), index), axis=0)
    except IndexError:
        raise IndexError(f"embedding: an index lies outside [0, {len(weight)})") from None
    if padding is not None and rows.requires_grad:
        rows = where((index == padding)[..., None], rows.detach(), rows)
    return rows
