"""Joining tensors, and cutting them into views.

To join, a balanced result is allocated, and each part is assigned to its slice, unless nothing has to
move or to fuse. Cutting leaves each
rank the elements that it has, so nothing communicates.
"""

import operator as builtin_operator
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor, as_tensors, mesh_of
from hpctensor.core.state import eager
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import asarray, empty, zeros_like
from hpctensor.ops.elementwise.ufunc import output
from hpctensor.ops.shape.axes import expand_dims, moveaxis, ndim
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import parse_dtype

__all__ = [
    "append", "array_split", "atleast_1d", "atleast_2d", "atleast_3d", "block", "column_stack",
    "concat", "concatenate", "dsplit", "dstack", "hsplit", "hstack", "split", "stack", "unstack",
    "vsplit", "vstack",
]  # fmt: skip


def along(x: DTensor, dim: int, start: int | None, stop: int | None = None) -> DTensor:
    """Return the view of a range of one dim."""
    view: DTensor = x[(*[slice(None)] * dim, slice(start, stop))]
    return view


def on_dim(line: DTensor, dim: int, ndim: int) -> DTensor:
    """Return a vector as a view that lies along one of ``ndim`` dims."""
    view: DTensor = line[tuple(slice(None) if d == dim else None for d in range(ndim))]
    return view


def resized_spec(model: DTensorSpec, shape: Sequence[int], dtype: Any) -> DTensorSpec:
    """Return a spec of another shape with a model's placements, and about even ranges.

    Ranges that still fit, and are even enough, are kept: nothing then moves along that dim.
    """

    def fitted(split: Split, extent: int) -> Split:
        even = Split.balanced(model.mesh, split.axes, extent)
        return split if split.extent == extent and 2 * split.longest < 3 * even.longest else even

    return DTensorSpec.of(model.mesh, map(fitted, model.splits, shape), dtype)


def allocate(model: DTensorSpec, shape: Sequence[int], dtype: Any) -> DTensor:
    """Return an unset tensor in the layout that :func:`resized_spec` gives."""
    return empty(shape, dtype, placements=resized_spec(model, shape, dtype))


def _listed(name: str, arrays: Any) -> list[Any]:
    if not hasattr(arrays, "__getitem__"):
        raise TypeError(f"{name}: the arrays must be passed as a sequence, such as a list or tuple")
    if not (items := list(arrays)):
        raise ValueError(f"{name}: need at least one array")
    return items


def _joined(
    name: str,
    parts: list[DTensor],
    dim: int,
    model: DTensorSpec,
    out: Any,
    dtype: Any,
    casting: Any,
) -> DTensor:
    """Join tensors along a dim, in the placements of ``model``."""
    first = parts[0].shape
    for position, part in enumerate(parts):
        rest = part.shape[:dim] + part.shape[dim + 1 :]
        if part.ndim != len(first) or rest != first[:dim] + first[dim + 1 :]:
            raise ValueError(
                f"{name}: the shapes must match in all dims but {dim}, but the array at index 0 "
                f"has shape {first}, and that at index {position} has shape {part.shape}"
            )
    shape = (*first[:dim], sum(part.shape[dim] for part in parts), *first[dim + 1 :])
    if out is not None:
        if dtype is not None:
            raise TypeError(f"{name} takes either out or dtype, but both were given")
        out = output(out, name)
        if out.shape != shape:
            raise ValueError(f"{name}: out has shape {out.shape}, but the result has shape {shape}")
        dtype = out.dtype
    dtypes = dict.fromkeys(part.dtype for part in parts)
    dtype = np.result_type(*dtypes) if dtype is None else parse_dtype(dtype)
    for given in dtypes:
        if not np.can_cast(given, dtype, casting):
            raise TypeError(f"{name}: cannot cast from {given} to {dtype} by the rule {casting!r}")
    result, start = allocate(model, shape, dtype) if out is None else out, 0
    for part in parts:
        assign(along(result, dim, start, start := start + part.shape[dim]), part)
    return result


def _leader(parts: Sequence[DTensor]) -> DTensorSpec:
    """Return the spec of the largest sharded tensor, which it would cost most to move."""
    return max((part.spec for part in parts), key=lambda spec: (bool(spec.tiling.axes), spec.size))


@lru_cache(maxsize=256)
def _in_line(dim: int, *specs: DTensorSpec) -> DTensorSpec | None:
    """Return the spec of a concatenation, if each rank can make its block from its own."""
    first, others = specs[0], {(*spec.splits[:dim], *spec.splits[dim + 1 :]) for spec in specs}
    alike = all(
        x.mesh is first.mesh and (x.dtype, x.ndim) == (first.dtype, first.ndim) for x in specs
    )
    if not alike or len(others) > 1 or any(spec.splits[dim].axes or spec.partial for spec in specs):
        return None
    joined = first.tiling.replace(dim, Split.whole(sum(spec.shape[dim] for spec in specs)))
    result = first.replace(splits=joined.splits)
    return result if resized_spec(first, result.shape, first.dtype) is result else None


def _appends(parts: Sequence[DTensor]) -> bool:
    """Tell whether an array that exists is being extended, as a cache of keys or a history is.

    It has a new length each time, so jit would have to schedule the copies again and again.
    """
    first = parts[0]
    # Ranks may differ in whether a replicated tensor is pending.
    pending = first._buffer.log is not None and not first._spec.is_replicated
    if len(parts) != 2 or first._view is not None or pending:
        return False
    return parts[1]._base is not first and parts[1] is not first and first.size > parts[1].size


@operator("concatenate")
def JOIN(*parts: DTensorSpec, dim: int) -> Plan:
    """Concatenate along a dim that isn't sharded, as one copy."""
    result = _in_line(dim, *parts)
    assert result is not None
    backend, shape, dtype = result.mesh.backend, result.local_shape, result.dtype

    def kernel(*blocks: Array) -> Array:
        return backend.xp.concatenate(blocks, dim, out=backend.empty(shape, dtype))

    return Plan(kernel, result, trusted=True)


def _to_parts(g: DTensor, parts_spec: Sequence[DTensorSpec], dim: int) -> list[DTensor]:
    cuts = [0, *accumulate(spec.shape[dim] for spec in parts_spec)]
    return [along(g, dim, *bounds) for bounds in pairwise(cuts)]


JOIN.differentiate_jointly(_to_parts)
JOIN.tangents = lambda given, _, *parts, dim: [
    concatenate([zeros_like(x) if t is None else t for t, x in zip(given, parts, strict=True)], dim)
]


def concatenate(
    arrays: Any,
    /,
    axis: int | None = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> DTensor:
    """Join tensors along an existing dim. Along a sharded one, elements move to even out the result.

    The result has the placements of the largest sharded operand.
    """
    items = _listed("concatenate", arrays)
    parts = as_tensors(*items)
    if axis is None:
        weak = [type(item) in (int, float, complex) for item in items]
        common = np.result_type(*(i if w else p.dtype for i, w, p in zip(items, weak, parts)))  # noqa: B905
        parts = [
            as_tensor(np.array([item], common), part.mesh) if is_weak else part.reshape(-1)
            for item, is_weak, part in zip(items, weak, parts, strict=True)
        ]
    if not parts[0].ndim:
        raise ValueError("concatenate: zero-dimensional arrays cannot be concatenated")
    dim = normalize_axis_index(0 if axis is None else builtin_operator.index(axis), parts[0].ndim)
    plain = out is None and dtype is None and casting == "same_kind"
    if plain and (eager() or _appends(parts)) and _in_line(dim, *[x._spec for x in parts]):
        return apply(JOIN, *parts, dim=dim)  # type: ignore[no-any-return]
    return _joined("concatenate", parts, dim, _leader(parts), out, dtype, casting)


concat = concatenate


def stack(
    arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None, casting: str = "same_kind"
) -> DTensor:
    """Join tensors along a new dim, which is not sharded. Communicates only to align and even them."""
    parts = as_tensors(*_listed("stack", arrays))
    if len(shapes := dict.fromkeys(part.shape for part in parts)) > 1:
        raise ValueError(f"stack: all input arrays must have the same shape, not {list(shapes)}")
    dim, model = normalize_axis_index(axis, parts[0].ndim + 1), _leader(parts)
    model = model.replace(splits=(*model.splits[:dim], Split.whole(1), *model.splits[dim:]))
    return _joined("stack", [expand_dims(x, dim) for x in parts], dim, model, out, dtype, casting)


#: The index that gives a tensor of each lower number of dims at least 1, 2 or 3.
_RAISED: dict[int, list[Any]] = {
    1: [None],
    2: [(None, None), None],
    3: [(None, None, None), (None, ..., None), (..., None)],
}


def _at_least(ndim: int, arrays: Sequence[Any]) -> list[DTensor]:
    return [x if x.ndim >= ndim else x[_RAISED[ndim][x.ndim]] for x in as_tensors(*arrays)]


def _each_at_least(ndim: int, arrays: Sequence[Any]) -> Any:
    # The results outlive the call, so they must not wrap the caller's NumPy arrays.
    owned = [x if isinstance(x, DTensor) else asarray(x, mesh=mesh_of(*arrays)) for x in arrays]
    raised = [_at_least(ndim, [x])[0] for x in owned]
    return raised[0] if len(raised) == 1 else tuple(raised)


def atleast_1d(*arys: Any) -> Any:
    """Return views with at least one dim. Nothing communicates."""
    return _each_at_least(1, arys)


def atleast_2d(*arys: Any) -> Any:
    """Return views with at least two dims. Nothing communicates."""
    return _each_at_least(2, arys)


def atleast_3d(*arys: Any) -> Any:
    """Return views with at least three dims. Nothing communicates."""
    return _each_at_least(3, arys)


def hstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> DTensor:
    """Join along the second dim, or the only one. It communicates as :func:`concatenate` does."""
    parts = _at_least(1, _listed("hstack", tup))
    return concatenate(parts, min(parts[0].ndim - 1, 1), dtype=dtype, casting=casting)


def vstack(tup: Any, *, dtype: Any = None, casting: str = "same_kind") -> DTensor:
    """Join along the first dim, with vectors as rows. It communicates as :func:`concatenate` does."""
    return concatenate(_at_least(2, _listed("vstack", tup)), dtype=dtype, casting=casting)


def dstack(tup: Any) -> DTensor:
    """Join along the third dim. It communicates as :func:`concatenate` does."""
    return concatenate(_at_least(3, _listed("dstack", tup)), 2)


def column_stack(tup: Any) -> DTensor:
    """Join vectors and matrices as columns. It communicates as :func:`concatenate` does."""
    parts = _at_least(1, _listed("column_stack", tup))
    return concatenate([x[:, None] if x.ndim == 1 else x for x in parts], 1)


def append(arr: Any, values: Any, axis: int | None = None) -> DTensor:
    """Return a copy with values added at the end. It communicates as :func:`concatenate` does."""
    return concatenate(as_tensors(arr, values), axis)


def block(arrays: Any) -> DTensor:
    """Assemble nested lists of blocks. Each level communicates as :func:`concatenate` does."""
    mesh = mesh_of(arrays)

    def measure(item: Any) -> tuple[int, int]:
        """Return the depth of the lists, and the most dims that a block in them has."""
        if isinstance(item, tuple):
            raise TypeError("block: only lists can arrange blocks, and a tuple is no block")
        if not isinstance(item, list):
            return 0, as_tensor(item, mesh).ndim
        if not item:
            raise ValueError("block: a list of blocks cannot be empty")
        depths, ndims = zip(*map(measure, item), strict=True)
        if len(set(depths)) > 1:
            raise ValueError(f"block: list depths are mismatched: {list(depths)}")
        return depths[0] + 1, max(ndims)

    depth, ndim = measure(arrays)

    def assemble(item: Any, level: int) -> DTensor:
        if level:
            return concatenate([assemble(inner, level - 1) for inner in item], -level)
        x = as_tensor(item, mesh)
        raised: DTensor = x[(*[None] * (max(depth, ndim) - x.ndim), ...)]
        return raised

    return assemble(arrays, depth) if depth else asarray(arrays, copy=True)


def _divided(name: str, ary: Any, cuts: Any, axis: int, *, equal: bool) -> list[DTensor]:
    x = as_tensor(ary)
    dim = normalize_axis_index(axis, x.ndim)
    extent = x.shape[dim]
    cuts = cuts.tolist() if isinstance(cuts, DTensor) else cuts
    if ndim(cuts):
        bounds = [0, *cuts, extent]
    else:
        if equal and extent % cuts:
            raise ValueError(
                f"{name}: {extent} elements do not result in an equal division into {cuts} "
                "sections: use array_split"
            )
        if (count := int(cuts)) <= 0:
            raise ValueError(f"{name}: the number of sections must be larger than 0, not {count}")
        bounds = [0, *accumulate(extent // count + (i < extent % count) for i in range(count))]
    return [along(x, dim, start, stop) for start, stop in pairwise(bounds)]


def array_split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[DTensor]:
    """Return views between indices, or a number of nearly equal ones. Nothing communicates."""
    return _divided("array_split", ary, indices_or_sections, axis, equal=False)


def split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[DTensor]:
    """Return views between indices, or a number of equal ones. Nothing communicates."""
    return _divided("split", ary, indices_or_sections, axis, equal=True)


def _fixed(name: str, ary: Any, cuts: Any, dim: int) -> list[DTensor]:
    if ndim(ary) <= dim:
        raise ValueError(f"{name} only works on arrays of {dim + 1} or more dimensions")
    return _divided(name, ary, cuts, dim, equal=True)


def hsplit(ary: Any, indices_or_sections: Any) -> list[DTensor]:
    """Split along the second dim, or the only one. Nothing communicates."""
    return _fixed("hsplit", ary, indices_or_sections, int(ndim(ary) > 1))


def vsplit(ary: Any, indices_or_sections: Any) -> list[DTensor]:
    """Split a matrix, or more dims, along the first. Nothing communicates."""
    if ndim(ary) < 2:
        raise ValueError("vsplit only works on arrays of 2 or more dimensions")
    return _fixed("vsplit", ary, indices_or_sections, 0)


def dsplit(ary: Any, indices_or_sections: Any) -> list[DTensor]:
    """Split along the third dim. Nothing communicates."""
    return _fixed("dsplit", ary, indices_or_sections, 2)


def unstack(x: Any, /, *, axis: int = 0) -> tuple[DTensor, ...]:
    """Return a view for each index of a dim. Only a vector's scalars communicate, one by one."""
    if not ndim(x):
        raise ValueError("unstack: the input array must be at least 1-d")
    return tuple(moveaxis(x, axis, 0))
