"""Interpolation on a rectilinear grid, whose spacing may be uneven."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from itertools import product
from operator import mul
from typing import Any

import numpy as np
import scipy.interpolate

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors, first_tensor, mesh_of, replicated
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Box
from hpctensor.ops.shape.axes import broadcast_arrays, moveaxis
from hpctensor.ops.shape.joining import stack
from hpctensor.scipy.interpolate.tables import LOOK_UP
from hpctensor.scipy.parameters import host_value
from hpctensor.scipy.sampling import SAMPLE, Node, Sampler
from hpctensor_kernels import Array, cuda, on_gpu
from hpctensor_kernels.dtypes import is_inexact

#: The methods that read only the corners of a point's cell. The others fit a spline to all values.
_LOCAL_METHODS = ("linear", "nearest")


@dataclass(frozen=True, eq=False)
class _Cells(Sampler):
    """One of the local methods, on a grid whose coordinates ascend."""

    grid: tuple[Any, ...]
    method: str
    #: The value of points outside the grid, or None to extrapolate.
    fill_value: Any

    def evaluate(self, window: Array, box: Box, points: Array) -> Array:
        grid = [line[start:stop] for line, (start, stop) in zip(self.grid, box, strict=False)]
        if on_gpu(window):
            return self._evaluate_on_gpu(window, grid, points)
        interpolant = scipy.interpolate.RegularGridInterpolator(
            grid, window, self.method, False, self.fill_value
        )
        with np.errstate(all="ignore"):  # The values of points in other cells are thrown away.
            return interpolant(points.T)

    def _evaluate_on_gpu(self, window: Array, grid: list[Any], points: Array) -> Array:
        """CuPy's interpolator fails on values with components, and rounds unlike SciPy's."""
        nodes, inside = self._nodes(grid, cuda.bring, points)
        spread = (..., *[None] * (window.ndim - len(grid)))
        total: Any = sum(
            window[tuple(node.position for node in corner)]
            * reduce(mul, [node.weight for node in corner])[spread]
            for corner in product(*nodes)
        )
        if self.fill_value is not None:
            total = np.where(inside[spread], total, cuda.xp.asarray(self.fill_value))
        return np.where(np.isnan(points).any(0)[spread], np.nan, total)

    def check(self, points: Array) -> None:
        for dim, (line, x) in enumerate(zip(self.grid, points, strict=True)):
            if x.size and not line[0] <= float(x.min()) <= float(x.max()) <= line[-1]:
                raise ValueError(f"One of the requested xi is out of bounds in dimension {dim}")

    def coordinates(self, dim: int, nodes: Any) -> Any:
        return self.grid[dim][nodes]

    def stencil(self, points: DTensor) -> tuple[list[list[Node]], Any]:
        return self._nodes(self.grid, lambda line: replicated(line, points.mesh), points)

    def _nodes(
        self, grid: Sequence[Any], bring: Callable[[Any], Any], points: Any
    ) -> tuple[list[list[Node]], Any]:
        """Find the stencil for points in a tensor or a block. ``bring`` makes the like of an array."""
        depends: Any = ~np.isnan(points).any(0)
        nodes = []
        for dim, line in enumerate(grid):
            x, table = points[dim], bring(line)
            if self.fill_value is not None:
                depends = depends & (x >= line[0]) & (x <= line[-1])
            below = np.clip(np.searchsorted(table, x, "right") - 1, 0, max(len(line) - 2, 0))
            if len(line) == 1:
                nodes.append([Node(below, np.ones_like(x), 0.0)])
                continue
            width = table[below + 1] - table[below]
            part = (x - table[below]) / width
            if self.method == "nearest":
                nodes.append([Node(below + (part > 0.5), np.ones_like(x), 0.0)])
            else:
                nodes.append([Node(below, 1 - part, -1 / width), Node(below + 1, part, 1 / width)])
        return nodes, depends


def _read_points(xi: Any, ndim: int, mesh: Any) -> DTensor:
    """Return points with their coordinates along dim 0."""
    if isinstance(xi, tuple) and len(xi) == 1:
        (xi,) = xi
    if isinstance(xi, tuple):
        points = stack(broadcast_arrays(*(as_tensor(x, mesh) for x in xi)))
    else:
        rows = as_tensor(xi, mesh)
        if rows.ndim < 2:
            rows = rows.reshape(-1, ndim)
        points = moveaxis(rows, -1, 0)
    if points.shape[0] != ndim:
        raise ValueError(
            f"The requested sample points xi have dimension {points.shape[0]}, but the grid has "
            f"dimension {ndim}"
        )
    return points.astype(float, copy=False)


class RegularGridInterpolator:
    """Interpolate on a grid, in the points' layout. Sharded values send a halo, and points in other
    ranks' cells go there and back. With ``bounds_error``, a call exchanges a status.

    That is for "linear" and "nearest". The other methods fit one spline to all the values, so every
    rank gets those, with a GatherWarning if they are large. Every rank gets the grid's coordinates.
    """

    def __init__(
        self,
        points: Any,
        values: Any,
        method: str = "linear",
        bounds_error: bool = True,
        fill_value: Any = np.nan,
        *,
        solver: Any = None,
        solver_args: Any = None,
    ) -> None:
        read = partial(host_value, "RegularGridInterpolator")
        lines = [np.asarray(line, float) for line in read("the grid", points)]
        self.method, self.bounds_error = method, bounds_error
        self.fill_value = read("fill_value", fill_value)
        # Values that are no tensor stay an array, and go to the mesh of each call's points.
        values = (
            np.asarray(values) if first_tensor(values) is None and not on_gpu(values) else values
        )
        values = as_tensors(values)[0] if isinstance(values, list | tuple) else values
        values = values if is_inexact(values.dtype) else values.astype(float)
        # SciPy checks the arguments, on a stand-in for the values that takes no memory.
        local, solving = method in _LOCAL_METHODS, {"solver": solver, "solver_args": solver_args}
        blank = np.broadcast_to(np.zeros((), values.dtype), values.shape)
        self.grid = scipy.interpolate.RegularGridInterpolator(
            lines, blank, "linear", bounds_error, self.fill_value, **(solving if local else {})
        ).grid
        descending = tuple(d for d, x in enumerate(lines) if len(x) > 1 and x[0] > x[1])
        self.values = np.flip(values, descending) if descending else values
        self._spline = None if local else self._fit(method, **solving)

    def _fit(self, method: str, **solving: Any) -> Any:
        values = host_value("RegularGridInterpolator", f"the values, for {method!r}", self.values)
        return scipy.interpolate.RegularGridInterpolator(self.grid, values, method, **solving)

    def __call__(self, xi: Any, method: str | None = None, *, nu: Any = None) -> DTensor:
        """Interpolate at points of shape ``(..., ndim)``, or at a tuple of coordinate arrays."""
        method, ndim = self.method if method is None else method, len(self.grid)
        mesh = mesh_of(self.values, xi)
        points = _read_points(xi, ndim, mesh)
        if method not in _LOCAL_METHODS:
            fitted = self._spline is not None and self._spline.method == method
            spline = self._spline if fitted else self._fit(method)
            assert spline is not None
            spline.bounds_error, spline.fill_value = self.bounds_error, self.fill_value
            return _looked_up(partial(spline, nu=nu), self.grid, points, self.bounds_error)
        if nu is not None:
            raise ValueError(f"RegularGridInterpolator: the method {method!r} has no derivatives")
        field, fill = as_tensor(self.values, mesh), None if self.bounds_error else self.fill_value
        if 0 in field.shape[:ndim]:
            raise ValueError(f"RegularGridInterpolator: there are no values in shape {field.shape}")
        if fill is not None:
            np.broadcast_to(fill, field.shape[ndim:])  # Raises on ranks without points too.
        made: DTensor = apply(
            SAMPLE,
            _Cells(self.grid, method, fill),
            field,
            points,
            dtype=field.dtype if method == "nearest" else np.result_type(field.dtype, float),
            reach=1,
            periodic=False,
            checked=bool(self.bounds_error),
        )
        return made


def _looked_up(function: Any, grid: Any, points: DTensor, checked: bool) -> DTensor:
    """Evaluate a function of rows of coordinates, which is tried first on the grid's corner."""
    corner = function(np.array([[line[0] for line in grid]]))
    made: DTensor = apply(
        LOOK_UP,
        function,
        moveaxis(points, 0, -1),
        vectors=True,
        before=(),
        after=corner.shape[1:],
        dtype=corner.dtype,
        checked=bool(checked),
    )
    return made


class RectBivariateSpline(scipy.interpolate.RectBivariateSpline):  # type: ignore[misc]
    """A spline of two variables, through a table that every rank gets. A call sends nothing, but to
    align the two coordinates.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        read = partial(host_value, "RectBivariateSpline", "the table")
        super().__init__(*map(read, args), **{key: read(value) for key, value in kwargs.items()})

    def __call__(self, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True) -> Any:
        """Evaluate on a grid, or at pairs of coordinates. Without a tensor, the result is SciPy's."""
        inherited = super().__call__
        if first_tensor((x, y)) is None:
            return inherited(x, y, dx, dy, grid)
        x, y = as_tensors(x, y)
        points = _read_points((x.reshape(-1, 1), y.reshape(1, -1)) if grid else (x, y), 2, x.mesh)

        def at(rows: Any) -> Any:
            return inherited(rows[..., 0], rows[..., 1], dx, dy, False)

        return _looked_up(at, self.get_knots(), points, False)


def interpn(
    points: Any,
    values: Any,
    xi: Any,
    method: str = "linear",
    bounds_error: bool = True,
    fill_value: Any = np.nan,
) -> DTensor:
    """Interpolate on a grid. It communicates as :class:`RegularGridInterpolator` does."""
    if method != "splinef2d":
        return RegularGridInterpolator(points, values, method, bounds_error, fill_value)(xi)
    mesh = mesh_of(values, xi)
    grid, table, fill = (
        host_value("interpn", "the table", x) for x in (points, values, fill_value)
    )

    def fitted(rows: Any) -> Any:
        return scipy.interpolate.interpn(grid, table, rows, method, bounds_error, fill)

    return _looked_up(fitted, grid, _read_points(xi, len(grid), mesh), True)
