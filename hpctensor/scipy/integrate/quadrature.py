"""Integrals of samples, as weighted sums of slices."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.ops.shape.joining import along, on_dim
from hpctensor.ops.shape.padding import pad


def _samples(name: str, y: Any, x: Any, dx: Any, axis: int) -> tuple[DTensor, Any, int]:
    """Return the values, the widths of the intervals between them, and the dim that they lie along."""
    values = as_tensor(y, mesh_of(y, x, dx))
    dim = normalize_axis_index(axis, values.ndim, name)
    if x is None:
        return values, dx, dim
    points = as_tensor(x, values.mesh)
    if points.ndim == 1:
        points = on_dim(points, dim, values.ndim)
    elif name == "trapezoid":
        points = broadcast_to(points, values.shape)
    if points.ndim != values.ndim or points.shape[dim] != values.shape[dim]:
        raise ValueError(
            f"{name}: x must be 1-D or have the dims of y, and be as long along the axis, but y "
            f"has shape {values.shape} and x has shape {np.shape(x)}"
        )
    return values, along(points, dim, 1) - along(points, dim, None, -1), dim


def _trapezoids(values: DTensor, widths: Any, dim: int) -> Any:
    return (along(values, dim, 1) + along(values, dim, None, -1)) * widths / 2.0


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """Integrate by the trapezoidal rule. Along a sharded dim it sends a halo, and sums as sum does."""
    values, widths, dim = _samples("trapezoid", y, x, dx, axis)
    return _trapezoids(values, widths, dim).sum(dim, np.result_type(values.dtype, 1.0))


def cumulative_trapezoid(
    y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1, initial: Any = None
) -> Any:
    """Return the integrals up to each point. Along a sharded dim it sends a halo, and scans."""
    values, widths, dim = _samples("cumulative_trapezoid", y, x, dx, axis)
    if not values.shape[dim]:
        raise ValueError("cumulative_trapezoid: at least one point is required along the axis")
    if initial is not None and (np.ndim(initial) or initial != 0):
        raise ValueError("cumulative_trapezoid: initial must be None or 0")
    sums = _trapezoids(values, widths, dim).cumsum(dim)
    return sums if initial is None else pad(sums, [(int(d == dim), 0) for d in range(sums.ndim)])


def _quotient(a: Any, b: Any) -> Any:
    """Return ``a / b``, and zero where an interval of no width makes ``b`` zero."""
    return where(b == 0, 0, a / where(b == 0, 1, b))


def simpson(y: Any, x: Any = None, *, dx: Any = 1.0, axis: int = -1) -> Any:
    """Integrate by Simpson's rule. Along a sharded dim it sends halos, and sums as sum does."""
    values, widths, dim = _samples("simpson", y, x, dx, axis)
    if not (n := values.shape[dim]):
        raise IndexError("simpson: at least one point is required along the axis")
    if n == 2:
        return _trapezoids(values, widths, dim).sum(dim)

    def every_other(t: Any, start: int, count: int) -> Any:
        return t[(*[slice(None)] * dim, slice(start, start + 2 * count, 2))]

    # A parabola goes through the three points of each pair of intervals.
    pairs = (n - 1) // 2
    left, middle, right = (every_other(values, start, pairs) for start in range(3))
    if x is None:
        total = (left + 4.0 * middle + right).sum(dim)
        total = (total * (dx / 3.0)).astype(total.dtype, copy=False)[()]
    else:
        widths = widths.astype(float, copy=False)
        a, b = (every_other(widths, start, pairs) for start in range(2))
        sides = left * (2 - _quotient(b, a)) + right * (2 - _quotient(a, b))
        total = ((a + b) / 6 * (sides + middle * _quotient((a + b) ** 2, a * b))).sum(dim)
    if n % 2:
        return total
    # One interval is left over. It takes its part of the parabola through the last three points.
    left, middle, right = (every_other(values, n - back, 1) for back in (3, 2, 1))
    a, b = (dx, dx) if x is None else (every_other(widths, n - back, 1) for back in (3, 2))
    last = (
        right * _quotient(b * (2 * b + 3 * a), 6 * (a + b))
        + middle * _quotient(b * (b + 3 * a), 6 * a)
        - left * _quotient(b**3, 6 * a * (a + b))
    ).sum(dim)
    return total + (last.astype(total.dtype) if total.ndim else last)
