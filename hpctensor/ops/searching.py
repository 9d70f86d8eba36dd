"""Searching sorted tables. A sharded table stays where it is, and the queries travel."""

from typing import Any

import numpy as np

from hpctensor.comm.collectives import Team
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, gathers, operator
from hpctensor.core.operands import as_tensors
from hpctensor.core.overrides import with_gradient
from hpctensor.core.state import GradMode
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.creation import zeros_like
from hpctensor.ops.elementwise import add, where
from hpctensor.ops.joining import concatenate
from hpctensor.ops.sorting import argsort
from hpctensor_kernels import Array
from hpctensor_kernels.portable import portable

__all__ = ["digitize", "interp", "searchsorted"]


@operator("searchsorted")
def SEARCHSORTED(a: DTensorSpec, v: DTensorSpec, *, side: Any) -> Plan:
    """Count the elements of a sorted line that come before each query."""
    np.searchsorted(np.zeros((0,) * a.ndim), 0, side)
    result, split = v.replace(dtype=np.intp), a.splits[0]
    whole = DTensorSpec.replicated(a.mesh, a.shape, a.dtype)
    if a.size <= v.largest_block and not gathers(a, whole):
        return Plan(lambda table, keys: table.searchsorted(keys, side), result, [whole, v])
    team = Team(a.mesh, split.axes)
    if team.size == 1 or not set(split.axes) & set(v.tiling.axes):
        return Plan(lambda table, keys: team.all_reduce(table.searchsorted(keys, side)), result)
    parts, xp = np.array(split.ascending), a.mesh.backend.xp
    bincount = portable(np.bincount, a.mesh.backend)

    def answers(table: Array, keys: Array, owners: Array) -> Array:
        order = owners.argsort(kind="stable")
        counts = bincount(owners, minlength=team.size).tolist()
        asked, arrivals = team.all_to_all(keys[order], counts)
        places = table.searchsorted(asked, side) + a.box[0][0]
        found = xp.empty(keys.size, np.intp)
        found[order] = team.all_to_all(places, arrivals, counts)[0]
        return found

    def kernel(table: Array, block: Array) -> Array:
        keys = block.reshape(-1)
        ends = team.all_gather(table[-1] if table.size else xp.zeros((), a.dtype))[parts[:-1]]
        owners = xp.asarray(parts, np.min_scalar_type(team.size))[ends.searchsorted(keys, side)]
        # Queries that crowd on one rank go in rounds, so that they can't exhaust its memory.
        crowd = team.all_reduce(bincount(owners, minlength=team.size)).max()
        rounds = max(1, round(int(crowd) / max(v.largest_block, 1)))
        found = xp.empty(keys.size, np.intp)
        for turn in range(rounds):
            found[turn::rounds] = answers(table, keys[turn::rounds], owners[turn::rounds])
        return found.reshape(block.shape)

    return Plan(kernel, result)


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> DTensor:
    """Find where values would be inserted into a sorted line. The result is laid out as ``v`` is.

    If ``a`` is sharded, replicated queries take one all-reduce, and sharded ones an all-to-all to
    their owners and one back. A table smaller than a block of ``v`` is all-gathered instead.
    """
    a, v = as_tensors(a, v)
    if sorter is not None:
        sorter = as_tensors(a, sorter)[1]
        if sorter.dtype.kind not in "iu":
            raise TypeError("searchsorted: sorter must only contain integers")
        if sorter.shape != a.shape:
            raise ValueError("searchsorted: sorter.size must equal a.size")
        try:
            a = a[where(sorter < 0, a.size, sorter.astype(np.intp))]
        except IndexError:
            raise ValueError("searchsorted: sorter index out of range") from None
    result: DTensor = apply(SEARCHSORTED, a, v, side=side)
    return result


def digitize(x: Any, bins: Any, right: bool = False) -> DTensor:
    """Return the bin of each value. It checks the bins' order, then calls :func:`searchsorted`."""
    side = "left" if right else "right"
    if isinstance(bins, DTensor) and bins.ndim == 1 and bins.dtype.kind != "c":
        edges = bins
        rising = not bool((edges[1:] < edges[:-1]).any())
        if not rising and (edges[1:] > edges[:-1]).any():
            raise ValueError("bins must be monotonically increasing or decreasing")
    else:  # Checking these on the host also works under jit.
        edges = bins.numpy() if isinstance(bins, DTensor) else np.asarray(bins)  # type: ignore[assignment]
        np.digitize(0, edges)
        rising = not (edges[1:] < edges[:-1]).any()
    x, edges = as_tensors(x, edges)
    if x.dtype.kind == "c":
        raise TypeError("digitize: x may not be complex")
    return (
        searchsorted(edges, x, side) if rising else edges.size - searchsorted(edges[::-1], x, side)
    )


@operator("interp")
def INTERP(x: DTensorSpec, xp: DTensorSpec, fp: DTensorSpec) -> Plan:
    """Interpolate in a table that every rank holds whole."""
    tables = [DTensorSpec.replicated(x.mesh, table.shape, table.dtype) for table in (xp, fp)]
    return Plan(np.interp, x.replace(dtype=fp.dtype), [x, *tables])


def _cells(x: DTensor, xp: DTensor, fp: DTensor) -> tuple[Any, ...]:
    """Return the cell of each query, and the points at its two ends."""
    cell = (searchsorted(xp, x, "right") - 1).clip(0, xp.size - 2)
    return cell, xp[cell], xp[cell + 1], fp[cell], fp[cell + 1]


def _from_interp(g: DTensor, x: DTensor, xp: DTensor, fp: DTensor) -> list[Any]:
    """A query that lies on a point has the slope to its right."""
    if xp.size == 1:
        return [None, None, g.sum()]
    cell, x0, x1, y0, y1 = _cells(x, xp, fp)
    inside = (x0 <= x) & (x < x1)
    width = where(inside, x1 - x0, 1)
    part = where(inside, (x - x0) / width, x >= x1)
    gx = (g * where(inside, y1 - y0, 0).conj()).real / width

    def at_ends(values: Any, table: DTensor) -> DTensor:
        total = zeros_like(table)
        add.at(total, cell, values * (1 - part))
        add.at(total, cell + 1, values * part)
        return total

    return [gx, at_ends(-gx, xp), at_ends(g, fp)]


_interpolated = with_gradient("interp", _from_interp)


def _interp_sharded(x: DTensor, xp: DTensor, fp: DTensor) -> DTensor:
    _, x0, x1, y0, y1 = _cells(x, xp, fp)
    with np.errstate(all="ignore"):
        slope = (y1 - y0) / (x1 - x0)
        y = slope * (x - x0) + y0
        # Beside an infinite value, the other end may still give an answer.
        y = where(y == y, y, slope * (x - x1) + y1)
    y = where(((y != y) & (y0 == y1) & (x == x)) | (x <= x0), y0, y)
    result: DTensor = where(x >= x1, y1, y)
    return result


def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> DTensor:
    """Interpolate linearly. A table that is replicated takes no communication.

    A sharded one takes a :func:`searchsorted`, and fetches the points on both sides of each query.
    """
    x, xp, fp = as_tensors(x, xp, fp)
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError(
            f"interp: xp and fp must be 1-D, of one length and not empty, not {xp.shape} and {fp.shape}"
        )
    x, xp = (t.astype(float, casting="safe", copy=False) for t in (x, xp))
    fp = fp.astype(complex if fp.dtype.kind == "c" else float, copy=False)
    if period is not None:
        if period == 0:
            raise ValueError("interp: period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, xp = x % period, xp % period
        order = argsort(xp)
        xp, fp = xp[order], fp[order]
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = concatenate([fp[-1:], fp, fp[:1]])
    whole = xp.size == 1 or (xp.spec.is_replicated and fp.spec.is_replicated)
    with GradMode(False):
        y: DTensor = apply(INTERP, x, xp, fp) if whole else _interp_sharded(x, xp, fp)
    y = _interpolated(y, x, xp, fp)
    y = y if left is None else where(x < xp[0], left, y)
    y = y if right is None else where(x > xp[-1], right, y)
    return y if y.ndim else y[()]
