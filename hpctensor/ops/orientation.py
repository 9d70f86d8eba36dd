"""Turning and mirroring, as views. None of them communicates."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.axes import flip, moveaxis, ndim, swapaxes

__all__ = ["fliplr", "flipud", "rollaxis", "rot90"]


def fliplr(m: Any) -> Any:
    """Return a view with the second dim reversed. Nothing communicates."""
    if ndim(m) < 2:
        raise ValueError("fliplr: the input must be >= 2-d")
    return flip(m, 1)


def flipud(m: Any) -> Any:
    """Return a view with the first dim reversed. Nothing communicates."""
    if ndim(m) < 1:
        raise ValueError("flipud: the input must be >= 1-d")
    return flip(m, 0)


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Any:
    """Return a view turned ``k`` times from the first of two dims to the second. Nothing communicates."""
    x, axes = as_tensor(m), tuple(axes)
    if (
        len(axes) != 2
        or not all(-x.ndim <= a < x.ndim for a in axes)
        or not (axes[0] - axes[1]) % x.ndim
    ):
        raise ValueError(f"rot90: axes {axes} must be two different dims out of {x.ndim}")
    turned = flip(x, [(), axes[1], axes, axes[0]][k % 4])
    return swapaxes(turned, *axes) if k % 2 else turned


def rollaxis(a: Any, axis: int, start: int = 0) -> DTensor:
    """Return a view with a dim moved to just before another. Nothing communicates."""
    x = as_tensor(a)
    dim = normalize_axis_index(axis, x.ndim)
    before = start if start == x.ndim else normalize_axis_index(start, x.ndim, "start")
    return moveaxis(x, dim, before - (dim < before))
