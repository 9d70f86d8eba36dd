"""Cutting a tensor into views. Each rank keeps the elements that it has, so nothing communicates."""

from itertools import accumulate, pairwise
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.axes import moveaxis, ndim
from hpctensor.ops.joining import along

__all__ = ["array_split", "dsplit", "hsplit", "split", "unstack", "vsplit"]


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
