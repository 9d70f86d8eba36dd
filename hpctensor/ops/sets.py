"""Unique values and set operations, from sorts, masks and searches."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.ops.axes import moveaxis
from hpctensor.ops.creation import arange, empty_like, full_like
from hpctensor.ops.joining import concatenate
from hpctensor.ops.nonzero import nonzero
from hpctensor.ops.scans import cumsum
from hpctensor.ops.searching import searchsorted
from hpctensor.ops.sorting import argsort, flat, lexsort, sort

__all__ = [
    "intersect1d", "isin", "setdiff1d", "setxor1d", "union1d", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values",
]  # fmt: skip


class UniqueAllResult(NamedTuple):
    """What :func:`unique_all` returns."""

    values: DTensor
    indices: DTensor
    inverse_indices: DTensor
    counts: DTensor


class UniqueCountsResult(NamedTuple):
    """What :func:`unique_counts` returns."""

    values: DTensor
    counts: DTensor


class UniqueInverseResult(NamedTuple):
    """What :func:`unique_inverse` returns."""

    values: DTensor
    inverse_indices: DTensor


def _firsts(ordered: DTensor, like: DTensor, equal_nan: bool) -> DTensor:
    """Mark the sorted elements, or rows, that differ from the one before."""
    later, earlier = ordered[1:], ordered[:-1]
    differs = later != earlier
    if ordered.ndim > 1:
        differs = differs.any(tuple(range(1, ordered.ndim)))
    elif equal_nan and ordered.dtype.kind in "fc":
        differs &= earlier == earlier  # Only NaN follows NaN.
    first = full_like(like, True, bool)
    first[1:] = differs
    return first


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """Return the distinct values, always sorted. It takes a :func:`sort` and a mask.

    With ``axis``, it takes one sort for each element of a slice.
    """
    x = as_tensor(ar)
    x._require_values("unique")
    axis = None if axis is None else normalize_axis_index(axis, x.ndim)
    if axis is None or x.ndim == 1:
        items, shape = flat(x), x.shape
        order = argsort(items) if return_index or return_inverse else None
    else:
        items, shape = moveaxis(x, axis, 0), (x.shape[axis],)
        rows = items.reshape(len(items), math.prod(items.shape[1:]))
        order = lexsort(rows.T[::-1]) if rows.shape[1] else arange(len(rows), mesh=x.mesh)
    ordered = sort(items) if order is None else items[order]
    first = _firsts(ordered, ordered if order is None else order, equal_nan)
    results = [moveaxis(ordered[first], 0, axis or 0) if axis else ordered[first]]
    if order is not None and return_index:
        results.append(order[first])
    if order is not None and return_inverse:
        inverse = empty_like(order)
        inverse[order] = cumsum(first) - 1
        results.append(inverse if inverse.shape == shape else inverse.reshape(shape, copy=True))
    if return_counts:
        starts = nonzero(first)[0]
        ends = full_like(starts, len(first))
        ends[:-1] = starts[1:]
        results.append(ends - starts)
    return tuple(results) if len(results) > 1 else results[0]


def unique_all(x: Any) -> UniqueAllResult:
    """Return all results of :func:`unique`, with each NaN distinct. It communicates as that does."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Any) -> UniqueCountsResult:
    """Return the distinct values and their counts. It communicates as :func:`unique` does."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Any) -> UniqueInverseResult:
    """Return the distinct values and each element's index there. It communicates as :func:`unique` does."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Any) -> DTensor:
    """Return the distinct values, with each NaN distinct. It communicates as :func:`unique` does."""
    values: DTensor = unique(x, equal_nan=False)
    return values


def isin(
    element: Any,
    test_elements: Any,
    assume_unique: bool = False,
    invert: bool = False,
    *,
    kind: Any = None,
) -> DTensor:
    """Tell which elements are among others. It sorts those, searches them and fetches the matches."""
    x, table = as_tensors(element, test_elements)
    np.isin(np.zeros(1, x.dtype), np.zeros(1, table.dtype), kind=kind)
    if not table.size:
        return full_like(x, bool(invert), bool)
    keys, table = x, flat(table)
    if {x.dtype.kind, table.dtype.kind} == {"i", "u"}:
        # They might meet as floats, which round. A key that wraps here fails the last comparison.
        keys = x.astype(table.dtype)
    table = sort(table)
    nearest = table[searchsorted(table, keys).clip(0, table.size - 1)]
    found: DTensor = nearest != x if invert else nearest == x
    return found


def _joined(*lines: DTensor) -> DTensor:
    return concatenate([flat(line) for line in lines])


def union1d(ar1: Any, ar2: Any) -> DTensor:
    """Return the sorted values that are in either. It concatenates them, then calls :func:`unique`."""
    values: DTensor = unique(_joined(*as_tensors(ar1, ar2)))
    return values


def intersect1d(
    ar1: Any, ar2: Any, assume_unique: bool = False, return_indices: bool = False
) -> Any:
    """Return the sorted values that are in both. It takes a :func:`unique` of each, and a sort."""
    a, b = as_tensors(ar1, ar2)
    if not return_indices:
        both = sort(_joined(a, b) if assume_unique else _joined(unique(a), unique(b)))
        return both[:-1][both[1:] == both[:-1]]
    (a, in_a), (b, in_b) = unique(a, True), unique(b, True)
    both, places = _joined(a, b), _joined(in_a, in_b)
    order = argsort(both)
    both, places = both[order], places[order]
    twice = both[1:] == both[:-1]
    return both[:-1][twice], places[:-1][twice], places[1:][twice]


def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> DTensor:
    """Return the values of the first that the second lacks. It takes :func:`unique` and :func:`isin`."""
    a, b = as_tensors(ar1, ar2)
    a = flat(a) if assume_unique else unique(a)
    values: DTensor = a[isin(a, b, invert=True)]
    return values


def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> DTensor:
    """Return the sorted values that only one has. It takes a :func:`unique` of each, and a sort."""
    a, b = as_tensors(ar1, ar2)
    both = sort(_joined(a, b) if assume_unique else _joined(unique(a), unique(b)))
    alone = _firsts(both, both, False)
    alone[:-1] &= alone[1:]
    values: DTensor = both[alone]
    return values
