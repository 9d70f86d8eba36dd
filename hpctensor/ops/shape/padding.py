"""Reading a tensor beyond its ends: rolled, tiled, repeated to fill a new size, or padded.

Every mode of padding extends the end of one dim; the start is the end of a flipped view.
"""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hpctensor.comm.halo import Halo
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, Pointwise, operator
from hpctensor.core.operands import as_tensor
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.geometry import result_order
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import empty, empty_like, zeros
from hpctensor.ops.elementwise.operators import floor, rint, where
from hpctensor.ops.shape.axes import flip
from hpctensor.ops.shape.joining import allocate, along
from hpctensor_kernels.dtypes import is_float

__all__ = ["pad", "resize", "roll", "tile"]


@operator("roll")
def ROLL(x: DTensorSpec, *, shifts: tuple[int, ...]) -> Plan:
    """Shift each dim by less than its extent, wrapping around. The spec stays."""
    splits = [split.shifted(-by) for split, by in zip(x.splits, shifts, strict=True)]
    halo = Halo(x, splits, [dim for dim, by in enumerate(shifts) if by])
    pointwise = Pointwise((x.dtype,), lambda value: value, shifts)
    return Plan(halo, x, scalar=False, trusted=True, order=result_order, pointwise=pointwise)


ROLL.differentiate(
    x=lambda g, shifts: apply(
        ROLL, g, shifts=tuple(by and n - by for by, n in zip(shifts, g.shape, strict=True))
    )
)
ROLL.linear_in("x")


def roll(a: Any, shift: Any, axis: Any = None) -> DTensor:
    """Shift elements along dims, wrapping around. Only those that change rank are sent, in one transfer.

    The result has the operand's layout, and under ``jit`` it is a shifted load in the kernel that
    uses it. Without an ``axis``, more dims than one are flattened and restored: see :func:`reshape`.
    """
    x = as_tensor(a)
    if type(shift) is int and type(axis) is int:
        shifts, dim = [0] * x._spec.ndim, normalize_axis_index(axis, x._spec.ndim)
        shifts[dim] = shift % (x._spec.shape[dim] or 1)
        return apply(ROLL, x, shifts=tuple(shifts))  # type: ignore[no-any-return]
    if axis is None and x.ndim != 1:
        result = empty_like(x, order="C")
        assign(result, roll(x.reshape(-1), shift, 0).reshape(x.shape))
        return result
    dims = normalize_axis_tuple(0 if axis is None else axis, x.ndim, allow_duplicate=True)
    pairs: Any = np.broadcast(shift.numpy() if isinstance(shift, DTensor) else shift, dims)
    if pairs.ndim > 1:
        raise ValueError("roll: 'shift' and 'axis' should be scalars or 1D sequences")
    shifts = [0] * x.ndim
    for by, dim in pairs:
        shifts[dim] = (shifts[dim] + int(by)) % (x.shape[dim] or 1)
    rolled: DTensor = apply(ROLL, x, shifts=tuple(shifts))
    return rolled


def continue_period(x: DTensor, dim: int, period: int) -> None:
    """Repeat the first ``period`` indices of a dim over the rest of it, in place.

    The filled part doubles each time, so a short period takes few transfers.
    """
    extent = x.shape[dim]
    while 0 < period < extent:
        count = min(period, extent - period)
        assign(along(x, dim, period, period + count), along(x, dim, 0, count))
        period += count


def tile(A: Any, reps: Any) -> DTensor:
    """Repeat a whole tensor along each dim. Along a sharded one, that takes log2(reps) + 1 transfers."""
    x, counts = as_tensor(A), as_shape(reps)
    lead, counts = max(len(counts) - x.ndim, 0), (1,) * (x.ndim - len(counts)) + counts
    model = x.spec.replace(splits=(Split.whole(1),) * lead + x.spec.splits)
    result = allocate(model, [n * k for n, k in zip(model.shape, counts, strict=True)], x.dtype)
    if result.size:
        corner = tuple(map(slice, model.shape))
        assign(result[(*corner, ...)], x[(*[None] * lead, ...)])
        for dim in reversed(range(result.ndim)):
            continue_period(result[corner[:dim]], dim, model.shape[dim])
    return result


def resize(a: Any, new_shape: Any) -> DTensor:
    """Repeat or cut the flattened elements to fill a shape. It communicates as tile and reshape do."""
    flat, shape = as_tensor(a).reshape(-1), as_shape(new_shape)
    size, mesh = math.prod(shape), flat.mesh
    placements = None if flat.spec.tiling.axes else DTensorSpec.replicated(mesh, shape, flat.dtype)
    if not flat.size:
        return zeros(shape, flat.dtype, mesh=mesh, placements=placements)
    line = allocate(flat.spec, [size], flat.dtype)
    assign(line[: flat.size], flat[:size])
    continue_period(line, 0, flat.size)
    if len(shape) == 1:
        return line
    result = empty(shape, flat.dtype, mesh=mesh, placements=placements)
    assign(result, line.reshape(shape))
    return result


_STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}
#: The keyword that each mode takes, and its default.
_OPTIONS: dict[str, tuple[str | None, Any]] = {
    "constant": ("constant_values", 0),
    "linear_ramp": ("end_values", 0),
    **dict.fromkeys(["edge", "wrap", "empty"], (None, None)),
    **dict.fromkeys(["reflect", "symmetric"], ("reflect_type", "even")),
    **dict.fromkeys(_STATISTICS, ("stat_length", None)),
}


def _pairs(value: Any, ndim: int) -> list[Any]:
    """Return a value for the start and one for the end of each dim. They may be tensors."""

    def nested(item: Any) -> Any:
        if isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0:
            return [nested(inner) for inner in item]
        leaves.append(item)
        return len(leaves) - 1

    leaves: list[Any] = []
    table = np.broadcast_to(np.array(nested(value), int), (ndim, 2))
    return [(leaves[before], leaves[after]) for before, after in table]


def _widths(pad_width: Any, ndim: int) -> list[list[int]]:
    if isinstance(pad_width, dict):
        given, pad_width = pad_width, [(0, 0)] * ndim
        for axis, width in given.items():
            pad_width[axis] = _pairs(width, 1)[0]
    widths = pad_width.numpy() if isinstance(pad_width, DTensor) else np.asarray(pad_width)
    if widths.dtype.kind not in "iu":
        raise TypeError("pad: pad_width must be of integral type")
    if (widths < 0).any():
        raise ValueError(f"pad: pad_width can't contain negative values: {pad_width}")
    table: list[list[int]] = np.broadcast_to(widths, (ndim, 2)).tolist()
    return table


def _reflect(line: DTensor, dim: int, filled: int, skip: int, odd: bool) -> None:
    """Mirror all that is filled about its end, leaving out ``skip`` slices, until the dim is full."""
    while count := min(filled - skip, line.shape[dim] - filled):
        image = flip(along(line, dim, filled - skip - count, filled - skip), dim)
        if odd:
            image = 2 * along(line, dim, filled - 1, filled) - image
        assign(along(line, dim, filled, filled + count), image)
        filled += count


def _ramp(edge: DTensor, end: Any, dim: int, width: int) -> Any:
    """Return the values from next to ``edge`` to ``end``, rounded as NumPy's linspace does."""
    counts = np.arange(width - 1.0, -1, -1).reshape(-1, *[1] * (edge.ndim - 1 - dim))
    rise = edge.astype(np.result_type(edge.dtype, float)) - end
    ramp = rise / width * counts + end
    if edge.dtype.kind not in "iu":
        return ramp
    # Where any ramp is level, linspace divides first, which can change what the floor gives.
    return floor(where((rise == 0).any(), rise * (counts / width) + end, ramp))


def _statistic(mode: str, line: DTensor, dim: int, filled: int, length: Any) -> Any:
    length = filled if length is None else min(round(length), filled)
    value = FUNCTIONS[_STATISTICS[mode]](
        along(line, dim, filled - length, filled), dim, keepdims=True
    )
    return rint(value) if line.dtype.kind in "iu" and is_float(value.dtype) else value


def _extend(mode: str, line: DTensor, dim: int, filled: int, option: Any) -> None:
    """Fill a dim from index ``filled`` on."""
    rest = along(line, dim, filled)
    if mode == "constant":
        assign(rest, option)
    elif mode == "wrap":
        continue_period(line, dim, filled)
    elif mode in ("reflect", "symmetric") and filled > 1:
        _reflect(line, dim, filled, int(mode == "reflect"), option == "odd")
    elif mode == "linear_ramp":
        assign(rest, _ramp(along(line, dim, filled - 1, filled), option, dim, rest.shape[dim]))
    elif mode in _STATISTICS:
        assign(rest, _statistic(mode, line, dim, filled, option))
    else:  # A broadcast would send the edge to every rank, and not just to those that need it.
        continue_period(along(line, dim, filled - 1), dim, 1)


def pad(array: Any, pad_width: Any, mode: str = "constant", **kwargs: Any) -> DTensor:
    """Return a copy with margins. It sends the slices that margins copy, and those that even it out.

    It has all of NumPy's named modes, with their keywords. The statistics of a sharded dim
    communicate as the reduction does. A function as ``mode`` is not supported.
    """
    x = as_tensor(array)
    if callable(mode):
        raise TypeError("pad: a function as mode is not supported: pad, then assign to the margins")
    widths = _widths(pad_width, x.ndim)
    if mode not in _OPTIONS:
        raise ValueError(f"pad: mode {mode!r} is not supported: use one of {list(_OPTIONS)}")
    keyword, default = _OPTIONS[mode]
    if unknown := sorted(kwargs.keys() - {keyword}):
        raise ValueError(f"pad: unsupported keyword arguments for mode {mode!r}: {unknown}")
    options = _pairs(kwargs.get(keyword or "", default), x.ndim)
    if mode in _STATISTICS and any(n is not None and n < 0 for pair in options for n in pair):
        raise ValueError("pad: stat_length can't contain negative values")
    if mode == "constant":  # NumPy reads the values as one array, so a negative one wraps around.
        options = [
            [v if isinstance(v, DTensor) else np.asarray(v)[()] for v in pair] for pair in options
        ]
    elif mode != "empty" and any(not n and any(w) for n, w in zip(x.shape, widths, strict=True)):
        raise ValueError(f"pad: mode {mode!r} can't extend an empty axis of shape {x.shape}")

    shape = [n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)]
    result = allocate(x.spec, shape, x.dtype)
    inside = [slice(before, before + n) for n, (before, _) in zip(x.shape, widths, strict=True)]
    assign(result[(*inside, ...)], x)
    for dim in range(x.ndim if mode != "empty" and result.size else 0):
        # Earlier dims are taken with their margins, which fills the corners.
        region = result[(..., *inside[dim + 1 :])]
        sides = (
            flip(along(region, dim, 0, inside[dim].stop), dim),
            along(region, dim, inside[dim].start),
        )
        for line, width, option in zip(sides, widths[dim], options[dim], strict=True):
            if width:
                _extend(mode, line, dim, x.shape[dim], option)
    if not x.size:  # A margin that is the whole result has replaced its history.
        assign(result[(*inside, ...)], x)
    return result
