"""Sums, means and maxima of the rows that bags of indices name."""

from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import spread
from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.nn.functional.embeddings import ADD_ROWS, embedding, padding_row
from hpctensor.ops.create.creation import arange
from hpctensor.ops.elementwise.operators import maximum, minimum, where
from hpctensor.ops.order.searching import searchsorted


def check_mode(mode: str) -> None:
    """Raise unless a ``mode`` is one of the three."""
    if mode not in ("sum", "mean", "max"):
        raise ValueError(f"embedding_bag: mode must be 'sum', 'mean' or 'max', not {mode!r}")


def embedding_bag(
    input: Any,
    weight: Any,
    offsets: Any = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> DTensor:
    """Combine the rows of each bag, which gives zeros for an empty one. Rows travel as in ``embedding``.

    Parameters
    ----------
    input : array_like of int
        A bag in each row, or with ``offsets`` all bags end to end. A bag may span ranks.
    weight : array_like
    offsets : array_like of int, optional
        Where in the whole ``input`` each bag starts. The first is 0.
    max_norm, norm_type, scale_grad_by_freq, sparse : optional
        See :func:`embedding`. The last two don't go with "max".
    mode : {"mean", "sum", "max"}, optional
    per_sample_weights : array_like, optional
        For "sum": a factor for each index.
    include_last_offset : bool, optional
        The last offset is where the last bag ends.
    padding_idx : int, optional
        This index belongs to no bag.
    """
    weight, index = as_tensors(weight, input)
    check_mode(mode)
    if mode == "max" and (sparse or scale_grad_by_freq):
        raise ValueError("embedding_bag: mode 'max' supports neither sparse nor scale_grad_by_freq")
    if index.ndim != (2 if offsets is None else 1):
        raise ValueError(
            f"embedding_bag: the input has two dims, or one dim and offsets, not shape {index.shape} "
            f"{'without' if offsets is None else 'with'} offsets"
        )
    factors = None if per_sample_weights is None else as_tensor(per_sample_weights, weight.mesh)
    if factors is not None and mode != "sum":
        raise NotImplementedError(f"embedding_bag: per_sample_weights need 'sum', not {mode!r}")
    if factors is not None and factors.shape != index.shape:
        raise ValueError(
            f"embedding_bag: per_sample_weights have shape {factors.shape}, but the input {index.shape}"
        )
    if offsets is None:
        starts, count = None, len(index)
    else:
        starts, end = _starts(as_tensor(offsets, weight.mesh), len(index), include_last_offset)
        count = len(starts)
        if end < len(index):
            index, factors = index[:end], None if factors is None else factors[:end]
    padding = padding_row(padding_idx, len(weight))
    rows = embedding(index, weight, padding, max_norm, norm_type, scale_grad_by_freq, sparse)
    bags = _bags(index, starts)
    table = _result_spec(rows.spec, count, None if starts is None else starts.spec)
    counted = None if padding is None else (index != padding)[..., None]
    if mode == "max":
        counted = _first_largest(rows.detach(), bags, counted, table)
    if factors is not None:
        rows = rows * factors.astype(rows.dtype, copy=False)[..., None]
    if counted is not None:
        rows = where(counted, rows, 0)
    # A sum over the ranks that share the table's rows is put off, as there are fewer bags than rows.
    total: DTensor = apply(ADD_ROWS, rows, bags, table=table.replace(partial=rows.spec.partial))
    if mode != "mean":
        return total
    column = table.replace(splits=(table.splits[0], Split.whole(1)), dtype=np.int64)
    ones = column.replace(splits=(*index.spec.splits, column.splits[1]))
    sizes = apply(ADD_ROWS, spread(1 if counted is None else counted, ones), bags, table=column)
    wide = np.promote_types(total.dtype, np.float32)
    means: DTensor = total / maximum(sizes, 1).astype(wide)
    return means.astype(total.dtype, copy=False)


def _starts(offsets: DTensor, length: int, include_last: bool) -> tuple[DTensor, int]:
    """Check the offsets. Return where the bags start, and where the last one ends."""
    if offsets.dtype.kind not in "iu" and offsets.size:
        raise TypeError(f"embedding_bag: the offsets must be integers, not {offsets.dtype}")
    if offsets.ndim != 1 or (include_last and not offsets.size):
        raise ValueError(
            "embedding_bag: the offsets have one dim, and with include_last_offset at least one "
            f"element, not shape {offsets.shape}"
        )
    offsets = offsets.astype(np.intp, copy=False)
    if not offsets.size:
        return offsets, 0
    first, last = int(offsets[0]), int(offsets[-1])
    if first or last > length or (offsets[1:] < offsets[:-1]).any():
        raise ValueError(
            f"embedding_bag: the offsets must start at 0, never fall, and end within the input's "
            f"{length} indices. They count in the whole input, also if that is sharded"
        )
    return (offsets[:-1], last) if include_last else (offsets, length)


def _positions(index: DTensor, dim: int) -> DTensor:
    """Return the numbers along one dim of an index, cut as that is."""
    line = DTensorSpec.of(index.mesh, [index.spec.splits[dim]], np.intp)
    return arange(index.shape[dim], dtype=np.intp, placements=line)


def _bags(index: DTensor, starts: DTensor | None) -> DTensor:
    """Return the number of each index's bag."""
    if starts is None:
        return spread(_positions(index, 0)[:, None], index.spec.replace(dtype=np.intp))
    return searchsorted(starts[1:], _positions(index, 0), "right")


def _result_spec(rows: DTensorSpec, count: int, starts: DTensorSpec | None) -> DTensorSpec:
    """Cut the bags as the batch is, and their columns as the rows' are."""
    first, columns = rows.splits[0], rows.splits[-1]
    if starts is not None:
        own = starts.splits[0]
        fits = own.axes and set(own.axes).isdisjoint([*columns.axes, *rows.partial])
        first = own if fits else Split.balanced(rows.mesh, first.axes, count)
    return rows.replace(splits=(first, columns), partial=())


def _first_largest(rows: DTensor, bags: DTensor, counted: Any, table: DTensorSpec) -> DTensor:
    """Mark, for each bag and column, the first row with the largest value or with NaN."""
    candidates = rows if counted is None else where(counted, rows, -np.inf)
    maximum.at(largest := spread(-np.inf, table), bags, candidates)
    wins = (rows == largest[bags]) | (rows != rows)
    place, none = _positions(bags, -1)[:, None], bags.shape[-1]
    entries = where(wins if counted is None else wins & counted, place, none)
    minimum.at(first := spread(none, table.replace(dtype=np.intp)), bags, entries)
    marks: DTensor = first[bags] == place
    return marks
