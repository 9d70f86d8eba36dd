"""Padding. Every mode extends the end of one dim; the start is the end of a flipped view."""

from typing import Any

import numpy as np

from hpctensor.core.assign import assign
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import Symbol
from hpctensor.core.table import FUNCTIONS
from hpctensor.core.tensor import DTensor
from hpctensor.ops.axes import flip
from hpctensor.ops.elementwise import floor, rint, where
from hpctensor.ops.joining import allocate, along
from hpctensor.ops.periodic import continue_period

__all__ = ["pad"]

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
    """Return a value for the start and one for the end of each dim. They may be traced or tensors."""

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
    return rint(value) if line.dtype.kind in "iu" and value.dtype.kind == "f" else value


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
            [v if isinstance(v, DTensor | Symbol) else np.asarray(v)[()] for v in pair]
            for pair in options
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
    return result
