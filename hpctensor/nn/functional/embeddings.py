"""Look-ups of rows in a table, whose gradient is dense or lists only those rows."""

import math
import operator as builtin_operator
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import with_gradient
from hpctensor.autograd.row_sparse import Gradient, RowSparse, write_rows
from hpctensor.autograd.table_rows import Rows, addressed
from hpctensor.comm.collectives import AxisGroup
from hpctensor.core.dispatch import apply, readable, writable
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.operands import as_tensors
from hpctensor.core.state import STATE, need_values
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.takes import take
from hpctensor.ops.reduce.histograms import bincount
from hpctensor_kernels import Array


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Check a ``padding_idx``, and count it from the start."""
    if padding_idx is not None and not -rows <= builtin_operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return None if padding_idx is None else builtin_operator.index(padding_idx) % rows


def _askers(index: DTensorSpec, table: DTensorSpec) -> DTensorSpec:
    """Return an index's layout in which all ranks that share a row's columns ask for that row."""
    shared = set(table.splits[1].axes)
    return index.replace(splits=[
        split if shared.isdisjoint(split.axes)
        else Split.balanced(index.mesh, [a for a in split.axes if a not in shared], split.extent)
        for split in index.splits
    ])  # fmt: skip


def _check_range(ids: Array, rows: int, askers: AxisGroup) -> None:
    with askers.agreement():
        if ids.size and not 0 <= int(ids.min()) <= int(ids.max()) < rows:
            raise IndexError


@operator("embedding")
def LOOK_UP(
    table: DTensorSpec, index: DTensorSpec, *, sparse: bool = False, padding: int | None = None
) -> Plan:
    """Look up rows without moving the table. A ``sparse`` gradient leaves out the row ``padding``.

    Along mesh axes that cut both the rows and the index, ranks fetch each distinct row from its owner.
    Along the rows' other axes each gives the rows that it has and zeros, so the result is Partial.
    """
    (rows, columns), index, mesh = table.splits, _askers(index, table), table.mesh
    asking, xp, (start, stop) = index.tiling.axes, mesh.backend.xp, table.box[0]
    pending = [axis for axis in rows.axes if axis not in asking]
    result = table.replace(splits=(*index.splits, columns), partial=pending)
    askers = AxisGroup(mesh, sorted(asking))
    owners = AxisGroup(mesh, sorted(set(rows.axes) & set(asking)))

    def kernel(block: Array, ids: Array) -> Array:
        _check_range(ids, rows.extent, askers)
        if owners.size > 1:
            distinct, places = np.unique(ids.ravel(), return_inverse=True)
            chosen, counts = addressed(distinct, rows, owners)
            asked, asked_counts = owners.all_to_all(distinct[chosen], counts)
            found = xp.zeros((len(distinct), block.shape[1]), table.dtype)
            found[chosen] = owners.all_to_all(block[asked - start], asked_counts, counts)[0]
            return found[places].reshape(result.local_shape)
        if stop - start == rows.extent:
            return block[ids.ravel()].reshape(result.local_shape)
        found, held = xp.zeros(result.local_shape, table.dtype), (ids >= start) & (ids < stop)
        found[held] = block[ids[held] - start]
        return found

    return Plan(with_steps(kernel, askers, owners), result, [table, index])


def _addends(table: DTensorSpec, index: DTensorSpec) -> tuple[DTensorSpec, DTensorSpec]:
    """Return the layouts of the rows that an index names, and of the ranks' sums of them by id."""
    columns = table.splits[1]
    sums = table.replace(
        splits=(Split.whole(table.shape[0]), columns), partial=(*table.partial, *index.tiling.axes)
    )
    return table.replace(splits=(*index.splits, columns)), sums


def _summed(spec: DTensorSpec, ids: Array, block: Array) -> Rows:
    return Rows.summed(spec, ids.ravel(), block.reshape(ids.size, block.shape[-1]))


@operator("embedding", takes_partial=True)
def ADD_ROWS(g: DTensorSpec, index: DTensorSpec, *, table: DTensorSpec) -> Plan:
    """The adjoint of LOOK_UP: add up rows by their ids. ``g`` stays Partial where ``table`` is."""
    index, table = _askers(index, table).replace(partial=()), table.replace(dtype=g.dtype)
    given, sums = _addends(table, index)
    result = table.replace(partial=tuple(set(sums.partial) - set(table.tiling.axes)))
    owners = AxisGroup(g.mesh, sorted(set(sums.partial) & set(table.tiling.axes)))

    def kernel(block: Array, ids: Array) -> Array:
        return _summed(sums, ids, block).moved(result).block()

    return Plan(with_steps(kernel, owners), result, [given, index])


def _in_layout(tensor: DTensor, spec: DTensorSpec) -> Array:
    fits = tensor._spec.tiling == spec.tiling
    return readable(tensor if fits else tensor.reshard(spec), "embedding")


def _to_table(
    g: DTensor,
    index: DTensor,
    table_spec: DTensorSpec,
    sparse: bool = False,
    padding: int | None = None,
) -> Gradient:
    if not sparse or STATE.recording:  # Only a tensor can have derivatives in turn.
        dense: DTensor = apply(ADD_ROWS, g, index, table=table_spec)
        return dense
    need_values("a sparse gradient")
    askers = _askers(index._spec, table_spec)
    given, sums = _addends(table_spec, askers)
    ids, block = _in_layout(index, askers), _in_layout(g, given)
    if g.mesh.rank is None:
        return RowSparse(table_spec, [Rows.none(sums)])
    g.mesh.backend.activate()
    rows = _summed(sums, ids, block)
    if padding is not None:
        kept = rows.ids != padding
        rows = Rows(sums, rows.ids[kept], rows.values[kept])
    return RowSparse(table_spec, [rows])


LOOK_UP.differentiate(table=_to_table)
LOOK_UP.linear_in("table")
ADD_ROWS.differentiate(g=lambda outer, index: apply(LOOK_UP, outer, index))
ADD_ROWS.linear_in("g")

_OVER_COUNTS = with_gradient("embedding", lambda g, rows, counts: [g / counts, None])


def _renormalize(weight: DTensor, index: DTensor, max_norm: float, power: float) -> None:
    """Shorten, in place, the named rows whose norm is above ``max_norm``."""
    need_values("embedding with max_norm")
    spec, mesh = weight._spec.replace(partial=()), weight.mesh
    askers = _askers(index._spec, spec)
    ids, block = _in_layout(index, askers), writable(weight, "embedding", recorded=True)
    rows = Rows.none(spec)
    if mesh.rank is not None:
        mesh.backend.activate()
        _check_range(ids, len(weight), AxisGroup(mesh, sorted(askers.tiling.axes)))
        # Every holder of a row learns that it is named, from a table that has no columns.
        bare = spec.replace(splits=(spec.splits[0], Split.whole(0)))
        named = _summed(
            _addends(bare, askers)[1], ids, mesh.backend.empty((ids.size, 0), spec.dtype)
        )
        named = named.moved(bare)
        values, sharers = block[named.offsets], AxisGroup(mesh, spec.splits[1].axes)
        sizes = abs(values.astype(np.result_type(spec.dtype, np.float64)))
        if power == math.inf:
            largest = sizes.max(1) if sizes.size else sizes.sum(1)
            norms = sharers.all_reduce(largest, np.maximum)
        else:
            norms = sharers.all_reduce((sizes**power).sum(1)) ** (1 / power)
        long = norms > max_norm
        shortened = values[long] * (max_norm / (norms[long, None] + 1e-7))
        rows = Rows(spec, named.ids[long], shortened.astype(spec.dtype))
    write_rows(weight, rows, recorded=True)


def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> DTensor:
    """Look up rows of a table. If its rows are sharded, only those that are named travel.

    If the ranks that share the rows have the same indices, nothing does, and the result is Partial.

    Parameters
    ----------
    input : array_like of int
        One that is negative or too large raises IndexError on every rank.
    weight : array_like
    padding_idx : int, optional
        This row gets no gradient.
    max_norm, norm_type : float, optional
        Named rows with a greater norm, of that order, are first scaled down to it, in place.
    scale_grad_by_freq : bool, optional
        Divide a row's gradient by how often the whole batch names it.
    sparse : bool, optional
        The table's gradient lists only the named rows, and backward sends only those.
    """
    weight, index = as_tensors(weight, input)
    if weight.ndim != 2:
        raise ValueError(f"embedding: a table has two dims, not shape {weight.shape}")
    if index.dtype.kind not in "iu":
        raise TypeError(f"embedding: the indices must be integers, not {index.dtype}")
    if sparse and scale_grad_by_freq:
        raise ValueError("embedding: scale_grad_by_freq is not supported with sparse=True")
    if max_norm is not None and not (max_norm >= 0 and norm_type > 0):
        raise ValueError(
            f"embedding needs max_norm >= 0 and norm_type > 0, not {max_norm} and {norm_type}"
        )
    padding = padding_row(padding_idx, len(weight))
    index, table = index.astype(np.intp, copy=False), weight.spec
    rows: DTensor
    try:
        if max_norm is not None:
            _renormalize(weight, index, float(max_norm), float(norm_type))
        if sparse:
            rows = apply(LOOK_UP, weight, index, sparse=True, padding=padding)
            if rows.spec.splits[:-1] != index.spec.splits:  # Give the batch its layout back.
                rows = rows.reshard(_batched(rows.spec, index.spec))
        elif table.splits[0].axes and set(table.tiling.axes).isdisjoint(index.spec.tiling.axes):
            rows = apply(LOOK_UP, weight, index)
        else:  # Indexing would count a negative index from the end, so it is moved out of range.
            rows = take(weight, where(index < 0, len(weight), index), axis=0)
    except IndexError:
        raise IndexError(f"embedding: an index lies outside [0, {len(weight)})") from None
    if padding is not None and rows.requires_grad:
        rows = where((index == padding)[..., None], rows.detach(), rows)
    if scale_grad_by_freq and rows.requires_grad and index.size:
        counts = take(bincount(index.ravel()), index)[..., None]
        rows = _OVER_COUNTS(rows.detach(), rows, counts.astype(np.result_type(rows.dtype, "f4")))
    return rows


def _batched(rows: DTensorSpec, index: DTensorSpec) -> DTensorSpec:
    """Return the layout of rows that lie as their index does."""
    columns = rows.splits[-1]
    axes = [axis for axis in columns.axes if axis not in index.tiling.axes]
    return rows.replace(splits=(*index.splits, Split.balanced(rows.mesh, axes, columns.extent)))
