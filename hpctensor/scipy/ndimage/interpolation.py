"""Spline interpolation at coordinates that count a tensor's elements."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.ndimage

from hpctensor.comm.halo import MODES
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors, mesh_of
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_shape
from hpctensor.layout.split import Box, Shape, Split
from hpctensor.ops.create.creation import arange
from hpctensor.ops.shape.joining import allocate, on_dim
from hpctensor.ops.shape.padding import pad
from hpctensor.scipy.ndimage.arguments import PAD_MODES, Output, filter_mode, per_axis, read_cval
from hpctensor.scipy.ndimage.blocks import run
from hpctensor.scipy.ndimage.splines import read_order, spline_filter
from hpctensor.scipy.sampling import SAMPLE, Node, Sampler
from hpctensor.scipy.unsupported import refuse
from hpctensor_kernels import Array, backend_of

#: The spline filter has no boundary condition for these modes, so SciPy pads by this much first.
_PADDED_MODES, _PADDING = ("nearest", "grid-constant"), 12


@dataclass(frozen=True)
class _Spline(Sampler):
    """The B-spline whose coefficients are a field of this shape."""

    shape: Shape
    order: int
    mode: str
    fill: complex
    dtype: "np.dtype[Any]"

    def evaluate(self, window: Array, box: Box, points: Array) -> Array:
        if any(starts := [start for start, _ in box]):
            points = points - backend_of(points).bring(np.array(starts, float)[:, None])
        options = {"order": self.order, "mode": self.mode, "cval": self.fill, "prefilter": False}
        shape = points.shape[1:]
        return run("map_coordinates", window, self.dtype, shape, coordinates=points, **options)

    def folded(self, dim: int, x: Any) -> Any:
        """Where two images are equally good, this takes SciPy's, since order 0 tells them apart."""
        n, mode = self.shape[dim], self.mode
        if mode == "nearest":  # SciPy reads the first element for a coordinate that is not finite.
            return np.where(np.isfinite(x), x, -np.inf)
        if mode in ("constant", "grid-constant") or n == 1:
            return x
        with np.errstate(invalid="ignore"):
            if mode == "mirror":
                rest = abs(x) % (2 * n - 2)
                image = np.where(rest >= n - (x < 0), 2 * n - 2 - rest, rest)
            elif mode == "reflect":
                rest = x % (2 * n)
                image = np.where(rest >= n, 2 * n - 1 - rest, rest)
            elif mode == "wrap":  # The first and the last element are at the same place.
                image = np.where(x < 0, n - 1 - (-x) % (n - 1), x % (n - 1))
            else:
                image = x % n % n  # A tiny negative number rounds to n the first time.
        return np.where((x < 0) | (x > n - 1), image, x)

    def stencil(self, points: DTensor) -> tuple[list[list[Node]], Any]:
        if self.order > 1:
            refuse("map_coordinates", f"the gradient of order {self.order}", "use order=1")
        depends: Any = np.isfinite(points).all(0)
        nodes = []
        for dim, n in enumerate(self.shape):
            x = self.folded(dim, points[dim]) if self.mode == "wrap" else points[dim]
            if self.mode == "constant":
                depends = depends & (x >= 0) & (x <= n - 1)
            x = np.where(np.isfinite(x), x, 0.0)
            if not self.order:
                nearest = np.floor(self.folded(dim, x) + 0.5)
                nodes.append([self._node(n, nearest, np.ones_like(x), 0.0)])
                continue
            below = np.floor(x)
            if self.mode in ("constant", "wrap"):  # The last node belongs to the last cell.
                below = np.minimum(below, n - 2)
            ends = (below, 1 - (x - below), -1.0), (below + 1, x - below, 1.0)
            nodes.append([self._node(n, *end) for end in ends])
        return nodes, depends

    def _node(self, n: int, place: Any, weight: Any, slope: float) -> Node:
        """Return the node at a whole coordinate, which may lie outside the ``n`` that there are."""
        if self.mode == "grid-wrap":
            position = place % n
        else:
            mirrors = self.mode in ("mirror", "reflect")
            position = MODES[PAD_MODES[self.mode] if mirrors else "edge"](place, n)
        exists = position == place if self.mode == "grid-constant" else True
        return Node(position.astype(np.intp), weight, slope, exists, self.fill)


@lru_cache(maxsize=64, typed=True)
def _check_types(field: "np.dtype[Any]", result: "np.dtype[Any]", cval: complex) -> None:
    """Have SciPy raise for types that it doesn't take, also on ranks that have no points."""
    scipy.ndimage.map_coordinates(np.ones(1, field), [[0.0]], result, order=1, cval=cval)


def _interpolated(
    x: DTensor, points: DTensor, out: Output, order: int, mode: str, cval: Any, prefilter: bool
) -> Any:
    name, cval = out.function, read_cval(out.function, cval)
    basic = filter_mode(name, mode)
    mode = basic if mode == "grid-mirror" else mode
    _check_types(x.dtype, out.dtype, type(cval)(0))
    if not x.size and points.size:
        raise ValueError(f"{name}: an input of shape {x.shape} has no values to interpolate")
    if prefilter and order > 1 and x.size:
        if mode in _PADDED_MODES:
            options = {"constant_values": cval} if basic == "constant" else {}
            x = pad(x, _PADDING, PAD_MODES[basic], **options)
            points = points.astype(float, copy=False) + _PADDING
        x = spline_filter(x, order, np.dtype(complex if x.dtype.kind == "c" else float), mode)
    made = apply(
        SAMPLE,
        _Spline(x.shape, order, mode, cval, out.dtype),
        x,
        points,
        dtype=out.dtype,
        reach=order // 2 + 1,
        periodic=mode == "grid-wrap",
        checked=False,
    )
    return out.give(made)


def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Interpolate at points, in their layout. A sharded input sends a halo, and points in other ranks'
    cells go there and back. Orders above 1 first communicate as :func:`spline_filter` does.
    """
    name, (x, points) = "map_coordinates", as_tensors(input, coordinates)
    order = read_order(name, order)
    if points.dtype.kind == "c":
        raise TypeError(f"{name}: coordinates can't be complex")
    if not x.ndim or points.ndim < 2 or points.shape[0] != x.ndim:
        raise RuntimeError(
            f"{name}: invalid shape for coordinate array: {points.shape} must have at least two "
            f"dims, the first with a coordinate for each dim of the input's shape {x.shape}"
        )
    out = Output.read(name, output, x, points.shape[1:])
    return _interpolated(x, points, out, order, mode, cval, prefilter)


def _grid(x: DTensor, shape: Shape, maps: list[tuple[float, float, float]]) -> DTensor:
    """Return a grid of points, in a layout like that of ``x``.

    For each dim, ``maps`` has ``(a, scale, b)``, and node ``i`` is at ``(i + a) * scale + b``.
    """
    model = x.spec.replace(splits=(Split.whole(x.ndim), *x.spec.splits), partial=())
    points = allocate(model, (x.ndim, *shape), float)
    for dim, (a, scale, b) in enumerate(maps):
        spec = DTensorSpec.of(x.mesh, [points.spec.splits[1 + dim]], points.dtype)
        nodes = arange(shape[dim], dtype=float, placements=spec)
        assign(points[dim], on_dim((nodes + a) * scale + b, dim, x.ndim))
    return points


def _read_input(name: str, input: Any, output: Any) -> DTensor:
    x = as_tensor(input, mesh_of(input, output))
    if not x.ndim:
        raise RuntimeError(f"{name}: input and output rank must be > 0")
    return x


def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Any:
    """Shift by any distance along each dim. It communicates as :func:`map_coordinates` does."""
    order, x = read_order("shift", order), _read_input("shift", input, output)
    out, shifts = Output.read("shift", output, x), per_axis("shift", "shift", shift, x.ndim)
    maps = [(0.0, 1.0, -float(by)) for by in shifts]
    return _interpolated(x, _grid(x, x.shape, maps), out, order, mode, cval, prefilter)


def zoom(
    input: Any,
    zoom: Any,
    output: Any = None,
    order: int = 3,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
    *,
    grid_mode: bool = False,
) -> Any:
    """Resample on a finer or coarser grid. It communicates as :func:`map_coordinates` does."""
    order, x = read_order("zoom", order), _read_input("zoom", input, output)
    factors = per_axis("zoom", "zoom", zoom, x.ndim)
    shape = as_shape([round(n * factor) for n, factor in zip(x.shape, factors, strict=True)])
    out = Output.read("zoom", output, x, shape)
    if prefilter and all(factor == 1 for factor in factors):
        return out.give(x, x)
    if grid_mode and mode in ("constant", "wrap"):
        message = f"It is recommended to use mode = grid-{mode} instead of {mode} with grid_mode"
        warnings.warn(message, stacklevel=user_frame()[1])
    # The two grids share their outer edges in grid mode, and otherwise their outer centres.
    maps = [
        (0.5, n / max(m, 1), -0.5) if grid_mode else (0.0, (n - 1) / max(m - 1, 1), 0.0)
        for n, m in zip(x.shape, shape, strict=True)
    ]
    return _interpolated(x, _grid(x, shape, maps), out, order, mode, cval, prefilter)
