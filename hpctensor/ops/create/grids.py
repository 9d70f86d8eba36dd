"""Coordinate grids, and tensors that are written as an index, as with ``mgrid`` and ``r_``.

A sparse grid is cut as the dense one would be, so broadcasting moves nothing.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.autograd.custom_gradients import without_gradient
from hpctensor.core.assign import assign
from hpctensor.core.operands import as_tensor, as_tensors, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import arange, asarray, empty, full, mesh_like, new_spec
from hpctensor.ops.shape.axes import broadcast_to, moveaxis
from hpctensor.ops.shape.joining import concatenate, on_dim
from hpctensor_kernels.dtypes import is_float

__all__ = ["c_", "fromfunction", "indices", "meshgrid", "mgrid", "ogrid", "r_"]


def _sparse(line: DTensor, dim: int, grid: DTensorSpec) -> DTensor:
    """Copy a vector into one dim of a grid's layout."""
    splits = [split if d == dim else Split.whole(1) for d, split in enumerate(grid.splits)]
    spec = DTensorSpec.of(grid.mesh, splits, line.dtype)
    return full(spec.shape, on_dim(line, dim, grid.ndim), placements=spec)


def _counts(grid: DTensorSpec) -> list[DTensor]:
    """Return the indices along each dim of a grid, cut as that dim is."""
    return [
        arange(split.extent, placements=DTensorSpec.of(grid.mesh, [split], int)).astype(grid.dtype)
        for split in grid.splits
    ]


def _spread(lines: Sequence[DTensor], grid: DTensorSpec, sparse: bool) -> Any:
    """Return a grid's coordinates: apart if sparse, and else stacked along a dim that is not sharded."""
    if sparse:
        return tuple(_sparse(line, dim, grid) for dim, line in enumerate(lines))
    spec = DTensorSpec.of(grid.mesh, (Split.whole(grid.ndim), *grid.splits), grid.dtype)
    result = empty(spec.shape, spec.dtype, placements=spec)
    for dim, line in enumerate(lines):
        assign(result[dim], on_dim(line, dim, grid.ndim))
    return result


def meshgrid(
    *xi: Any, copy: bool = True, sparse: bool = False, indexing: str = "xy", placements: Any = None
) -> tuple[DTensor, ...]:
    """Return coordinate grids that all have one layout. Each rank gets the parts of the vectors it needs.

    That layout shards the leading dims, unless ``placements`` is given. With ``copy=False``, the
    results are views instead, each sharded only as its own vector is, and read-only if dense.
    """
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: valid values for indexing are 'xy' and 'ij', not {indexing!r}")
    if not xi:
        return ()
    lines, dims = [x.reshape(-1) for x in as_tensors(*xi)], list(range(len(xi)))
    if indexing == "xy":
        dims[:2] = dims[:2][::-1]
    grid = new_spec([lines[dim].size for dim in dims], None, lines[0].mesh, placements)

    def one(line: DTensor, dim: int) -> DTensor:
        view = on_dim(line, dim, grid.ndim)
        if not copy:
            return view if sparse else broadcast_to(view, grid.shape)
        return _sparse(line, dim, grid) if sparse else full(grid.shape, view, placements=grid)

    return tuple(map(one, lines, dims))


def indices(
    dimensions: Any,
    dtype: Any = int,
    sparse: bool = False,
    *,
    mesh: Any = None,
    placements: Any = None,
) -> Any:
    """Return the indices of a grid, whose layout ``placements`` describes. Nothing communicates."""
    grid = new_spec(tuple(dimensions), dtype, mesh, placements)
    return _spread(_counts(grid), grid, sparse)


def fromfunction(
    function: Callable[..., Any],
    shape: Any,
    *,
    dtype: Any = float,
    like: Any = None,
    mesh: Any = None,
    placements: Any = None,
    **kwargs: Any,
) -> Any:
    """Call a function on the sharded :func:`indices` of a shape. Only that function may communicate."""
    mesh = mesh_like(like, mesh)
    return function(*indices(shape, dtype, mesh=mesh, placements=placements), **kwargs)


def _progression(span: Any) -> tuple[Any, Any, int, "np.dtype[Any]"]:
    """Return the start, step, length and dtype of a slice, in which an imaginary step is a count."""
    if not isinstance(span, slice):
        raise TypeError(f"a grid is indexed with slices, not with {span!r}")
    given = (
        0 if span.start is None else span.start,
        span.stop,
        1 if span.step is None else span.step,
    )
    start, stop, step = (x.numpy()[()] if isinstance(x, DTensor) else x for x in given)
    if not np.iscomplexobj(step):
        return start, step, math.ceil((stop - start) / step), np.result_type(0, start, stop, step)
    count = int(abs(step))
    dtype = np.result_type(start, stop, abs(step))
    return start, (stop - start) / (count - 1) if count != 1 else 1, count, dtype


def _of_bounds(values: DTensor, span: slice) -> DTensor:
    message = "a slice's grid has no gradient, although linspace has"
    return without_gradient(message, values, span.start, span.stop, span.step)


def spaced(span: slice, mesh: Any = None) -> Any:
    """Return the vector that a slice stands for in ``mgrid`` and ``r_``."""
    start, step, count, dtype = _progression(span)
    if np.iscomplexobj(span.step):
        return _of_bounds(arange(count, mesh=mesh).astype(dtype) * step + start, span)
    return _of_bounds(arange(start, span.stop, step, mesh=mesh), span)


class _SlicedGrid:
    """Index it with slices to get a grid on the default mesh. Nothing communicates.

    ``mgrid`` is dense and ``ogrid`` sparse. An imaginary step is a count, and includes the stop.
    """

    def __init__(self, sparse: bool) -> None:
        self._sparse = sparse

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple | list):
            return spaced(key)
        starts, steps, shape, dtypes = zip(*map(_progression, key), strict=True)
        bounds = [x for s in key for x in (s.start, s.stop, s.step) if isinstance(x, np.generic)]
        # Python's numbers are weak: they give the kind, but a NumPy scalar gives the precision.
        weak = [0.0 if is_float(dtype) else 0 for dtype in dtypes]
        grid = new_spec(shape, np.result_type(*weak, *(x.real for x in bounds)), None, None)
        lines = [
            _of_bounds((counts * step + start).astype(grid.dtype, copy=False), span)
            for counts, start, step, span in zip(_counts(grid), starts, steps, key, strict=True)
        ]
        return _spread(lines, grid, self._sparse)


mgrid, ogrid = _SlicedGrid(sparse=False), _SlicedGrid(sparse=True)


class _Concatenator:
    """Index it with tensors, numbers and slices to join them. It communicates as concatenate does.

    ``r_`` joins along the first dim, and ``c_`` along the last, with vectors as columns. A leading
    string "axis,ndmin,position" changes that, as in NumPy; "r" and "c", for matrices, are refused.
    """

    def __init__(self, *defaults: int) -> None:
        self._defaults = defaults

    def __getitem__(self, key: Any) -> DTensor:
        items, given = list(key) if isinstance(key, tuple) else [key], []
        if items and isinstance(items[0], str):
            directive = items.pop(0)
            try:
                given = [int(word) for word in directive.split(",")[:3]]
            except ValueError:
                raise ValueError(
                    f"unknown or unsupported special directive {directive!r}"
                ) from None
        if any(isinstance(item, str) for item in items):
            raise ValueError("special directives must be the first entry")
        axis, ndmin, position = *given, *self._defaults[len(given) :]
        mesh = mesh_of(items)
        items = [spaced(item, mesh) if isinstance(item, slice) else item for item in items]
        dtype = np.result_type(
            *(x if np.isscalar(x) else as_tensor(x, mesh).dtype for x in items or [0.0])
        )

        def raised(item: Any) -> DTensor:
            x = asarray(item, dtype, mesh=mesh) if np.isscalar(item) else as_tensor(item, mesh)
            if (new := max(ndmin - x.ndim, 0)) and x.ndim:
                first = position + new + 1 if position < 0 else min(position, new)
                old = range(new, ndmin)
                return moveaxis(x[(None,) * new], old, range(first, first + x.ndim))
            view: DTensor = x[(*[None] * new, ...)]
            return view

        return concatenate([raised(item) for item in items], axis, dtype=dtype)


r_, c_ = _Concatenator(0, 1, -1), _Concatenator(-1, 2, 0)
