"""The largest or smallest few of each line. Ranks choose their own, and exchange only those."""

import math
from operator import index as as_index
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.comm.moves import mover
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array

__all__ = ["topk"]


class TopkResult(NamedTuple):
    """The chosen elements, and where they are along the dim."""

    values: DTensor
    indices: DTensor


def _keys(xp: Any, lines: Array, largest: bool) -> Array:
    """Return integers that ascend from the best value to the worst. NaN is larger than any number."""
    if lines.dtype.kind in "biu":
        keys = lines.astype(np.uint8) if lines.dtype.kind == "b" else lines
    else:
        width = max(lines.dtype.itemsize, 4)
        values, top = lines.astype(f"f{width}", copy=False), np.iinfo(f"i{width}").max
        bits = values.view(f"i{width}")
        keys, signs = bits & top, bits >> (8 * width - 1)
        keys ^= signs  # This negates where the sign is set, with no branch to mispredict.
        keys -= signs
        xp.copyto(keys, top, where=values != values)
    return ~keys if largest else keys


def _best(xp: Any, keys: Array, k: int) -> Array:
    """Return, in ascending order, where each row has its ``k`` smallest keys. Earlier ones win ties."""
    rows, length = keys.shape
    if not rows or k in (0, length):
        return xp.zeros((rows, 1), np.int64) + xp.arange(k)
    last = xp.partition(keys, k - 1, 1)[:, k - 1 : k]
    chosen = keys <= last
    if int(xp.count_nonzero(chosen)) > rows * k:
        tied = keys == last
        surplus = chosen.sum(1, keepdims=True) - k
        chosen &= ~tied | (tied.cumsum(1) <= tied.sum(1, keepdims=True) - surplus)
    return xp.flatnonzero(chosen).reshape(rows, k) % length


def _as_rows(block: Array, dim: int) -> Array:
    lines = np.moveaxis(block, dim, -1)
    return lines.reshape(math.prod(lines.shape[:-1]), lines.shape[-1])


def _as_block(rows: Array, spec: DTensorSpec, dim: int) -> Array:
    shape = spec.local_shape
    return np.moveaxis(rows.reshape(*shape[:dim], *shape[dim + 1 :], shape[dim]), -1, dim)


def _with_dim(x: DTensorSpec, dim: int, split: Split, dtype: Any = None) -> DTensorSpec:
    return x.replace(splits=x.tiling.replace(dim, split).splits, dtype=dtype, partial=())


@operator("topk")
def TOPK(x: DTensorSpec, *, k: int, dim: int, largest: bool) -> Plan:
    """Return the best ``k`` of each line in order, and their indices. Their dim is whole."""
    xp, split, dtypes = x.mesh.backend.xp, x.splits[dim], (x.dtype, np.dtype(np.int64))
    # The candidates lie in the order of their indices, so a tie is decided as on one rank.
    counts, stops = np.minimum(split.lengths, k), np.zeros(len(split.table), np.int64)
    stops[split.ascending] = counts[split.ascending].cumsum()
    offered = Split(split.axes, np.stack([stops - counts, stops], 1))
    offers = [_with_dim(x, dim, offered, dtype) for dtype in dtypes]
    gathers = [mover(spec, _with_dim(spec, dim, Split.whole(offered.extent))) for spec in offers]
    results = tuple(_with_dim(x, dim, Split.whole(k), dtype) for dtype in dtypes)

    def kernel(block: Array) -> list[Array]:
        lines = _as_rows(block, dim)
        places = _best(xp, _keys(xp, lines, largest), offers[0].local_shape[dim])
        mine = xp.take_along_axis(lines, places, 1), places + x.box[dim][0]
        found = [
            _as_rows(gather(_as_block(rows, spec, dim)), dim)
            for rows, spec, gather in zip(mine, offers, gathers, strict=True)
        ]
        order = _keys(xp, found[0], largest).argsort(1, "stable")[:, :k]
        return [_as_block(xp.take_along_axis(rows, order, 1), results[0], dim) for rows in found]

    return Plan(with_steps(kernel, LAUNCH, *gathers), results)


def _held(xp: Any, named: Array, line: DTensorSpec, dim: int) -> tuple[Any, Any]:
    """Return where indices name elements of this rank's block, and those elements."""
    start, stop = line.box[dim]
    held = xp.nonzero((named >= start) & (named < stop))
    return held, (*held[:dim], named[held] - start, *held[dim + 1 :])


@operator("pick backward")
def _PLACE(g: DTensorSpec, indices: DTensorSpec, *, dim: int, like: DTensorSpec) -> Plan:
    """Put values where their indices say, among zeros. Each rank takes those of its own block."""
    xp, result = g.mesh.backend.xp, like.replace(dtype=g.dtype, partial=())

    def kernel(block: Array, named: Array) -> Array:
        held, places = _held(xp, named, like, dim)
        made = like.mesh.backend.empty(like.local_shape, g.dtype)
        made.fill(0)
        made[places] = block[held]
        return made

    whole = Split.whole(g.shape[dim])
    return Plan(kernel, result, [_with_dim(like, dim, whole, spec.dtype) for spec in (g, indices)])


@operator("pick")
def PICK(x: DTensorSpec, indices: DTensorSpec, *, dim: int) -> Plan:
    """Take the elements that a line's distinct indices name, or 0 for -1. The result is Partial."""
    xp, wanted = x.mesh.backend.xp, _with_dim(x, dim, Split.whole(indices.shape[dim]), np.int64)

    def kernel(block: Array, named: Array) -> Array:
        held, places = _held(xp, named, x, dim)
        made = xp.zeros(named.shape, x.dtype)
        made[held] = block[places]
        return made

    result = wanted.replace(dtype=x.dtype, partial=x.splits[dim].axes)
    return Plan(kernel, result, [x.replace(partial=()), wanted])


TOPK.differentiate(
    x=lambda g, extras, x_spec, dim: apply(_PLACE, g[0], *extras, dim=dim, like=x_spec)
)
_PLACE.differentiate(g=lambda outer, indices, dim: apply(PICK, outer, indices, dim=dim))
PICK.differentiate(
    x=lambda g, indices, x_spec, dim: apply(_PLACE, g, indices, dim=dim, like=x_spec)
)
_PLACE.linear_in("g")
PICK.linear_in("x")


def topk(
    input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> TopkResult:
    """Return the ``k`` largest of each line, with indices. Ranks that share one exchange ``k`` each.

    The arguments are PyTorch's. NaN is larger than any number, and of equal values the earlier
    comes first, in any layout. The result is in order, which ``sorted=False`` also allows, and
    its ``dim`` is not sharded.
    """
    x, k = as_tensor(input), as_index(k)
    if x.dtype.kind == "c" or x.dtype.itemsize > 8:
        raise TypeError(f"topk: {x.dtype} is not supported")
    lines = x if x.ndim else x[None]
    dim = normalize_axis_index(as_index(dim), lines.ndim)
    if not 0 <= k <= lines.shape[dim]:
        raise ValueError(f"topk: k, {k}, is out of range for dim {dim} of shape {x.shape}")
    made = apply(TOPK, lines, k=k, dim=dim, largest=bool(largest))
    return TopkResult(*(made if x.ndim or not k else (part[0] for part in made)))
