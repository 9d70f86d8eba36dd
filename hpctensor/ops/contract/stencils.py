"""Convolution, finite differences and quadrature. Each rank needs only its range and a halo."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hpctensor.comm.halo import Halo
from hpctensor.comm.moves import mover
from hpctensor.core.assign import assign
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.core.operands import as_operands, as_tensor, as_tensors, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import empty_like
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.reduce.scans import cumsum
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.ops.shape.joining import along, concatenate, on_dim, resized_spec
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import accumulator
from hpctensor_kernels.portable import portable

__all__ = ["convolve", "correlate", "diff", "ediff1d", "gradient", "trapezoid", "unwrap"]


#: A sharded filter is applied in panels, which have at least this many taps.
_PANEL = 1024


def _reach(result: DTensorSpec, start: int, count: int) -> Split:
    """Return the ranges of the signal that a result's blocks read, which may lie outside it."""
    return result.splits[0].shifted(start).widened(count - 1, 0)


@operator("convolve")
def CONVOLVE(x: DTensorSpec, taps: DTensorSpec, *, start: int, spec: DTensorSpec) -> Plan:
    """Compute the full convolution from index ``start`` on, which may reach outside it, in ``spec``."""
    count, backend = taps.size, x.mesh.backend
    reach, convolve = _reach(spec, start, count), portable(np.convolve, backend)
    # Zeros in place of what lies outside would turn an infinite tap into NaN.
    halo = Halo(x, [reach.clipped(x.size)])
    share = mover(taps, DTensorSpec.replicated(x.mesh, taps.shape, taps.dtype))
    (low, high), (first, stop) = halo.box[0], reach.mine(x.mesh)

    def kernel(block: Array, panel: Array) -> Array:
        values, panel = halo(block), share(panel)
        if low < high and (low, high) == (first, stop):
            return convolve(values, panel, "valid")
        result = backend.xp.zeros(spec.local_shape, spec.dtype)
        if low < high:
            offset = first + count - 1 - low  # Of the result's start, in the window's convolution.
            skipped = max(-offset, 0)
            part = convolve(values, panel)[offset + skipped : offset + len(result)]
            result[skipped : skipped + len(part)] = part
        return result

    return Plan(with_steps(kernel, halo, share, LAUNCH), spec)


@operator("convolve")
def _TO_TAPS(g: DTensorSpec, x: DTensorSpec, *, start: int, count: int) -> Plan:
    """Correlate the result's gradient with the signal, at a few lags. Each rank gives an addend."""
    halo = Halo(x, [_reach(g, start, count)])
    ((first, stop),) = halo.box
    zeros, correlate = x.mesh.backend.xp.zeros, portable(np.correlate, x.mesh.backend)

    def kernel(gradient: Array, block: Array) -> Array:
        values = halo.complete(halo(block), 0)
        if max(first, 0) >= min(stop, x.size):
            return zeros(count, x.dtype)
        return correlate(values, gradient, "valid")[::-1].conj()

    with_steps(kernel, halo, LAUNCH)
    return Plan(kernel, DTensorSpec.of(x.mesh, [Split.whole(count)], x.dtype, g.tiling.axes))


def _to_signal(g: DTensor, taps: DTensor, x_spec: DTensorSpec, start: int) -> Any:
    return apply(CONVOLVE, g, taps[::-1].conj(), start=taps.size - 1 - start, spec=x_spec)


CONVOLVE.differentiate(
    x=_to_signal,
    taps=lambda g, x, taps_spec, start: apply(_TO_TAPS, g, x, start=start, count=taps_spec.size),
)
_TO_TAPS.differentiate(
    g=lambda taps, x, g_spec, start: apply(CONVOLVE, x, taps, start=start, spec=g_spec),
    x=lambda taps, g, x_spec, start: _to_signal(g, taps, x_spec, start),
)
CONVOLVE.linear_in("x")
CONVOLVE.linear_in("taps")


def _convolved(name: str, a: DTensor, v: DTensor, mode: Any, centre: int) -> DTensor:
    """Convolve vectors. In mode "same", the result starts ``(shorter - centre) // 2`` into the full one."""
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(
            f"{name} takes vectors that are not empty, not shapes {a.shape} and {v.shape}"
        )
    dtype = np.result_type(a.dtype, v.dtype)
    work = accumulator(dtype)
    x, taps = (t.astype(work, copy=False) for t in ((a, v) if a.size >= v.size else (v, a)))
    n, m = x.size, taps.size
    ranges = {"valid": (m - 1, n - m + 1), "same": ((m - centre) // 2, n), "full": (0, n + m - 1)}
    mode = dict(enumerate(ranges)).get(mode, mode)  # NumPy also takes their numbers.
    if mode not in ranges:
        raise ValueError(f"{name}: mode must be one of 'valid', 'same', or 'full', not {mode!r}")
    start, size = ranges[mode]
    spec = resized_spec(x.spec if x.spec.tiling.axes else taps.spec, [size], work)
    width = max(-(-n // x.mesh.parts(spec.tiling.axes)), _PANEL)
    result: DTensor = apply(CONVOLVE, x, taps[:width], start=start, spec=spec)
    for at in range(width, m, width):
        result += apply(CONVOLVE, x, taps[at : at + width], start=start - at, spec=spec)
    return result.astype(dtype, copy=False)


def convolve(a: Any, v: Any, mode: str = "full") -> DTensor:
    """Convolve two vectors. The longer one sends a halo as wide as the shorter, which all ranks get.

    If that is longer than a shard, it is shared and applied one panel at a time.
    """
    a, v = (x if x.ndim else x[None] for x in as_tensors(a, v))
    return _convolved("convolve", a, v, mode, 1)


def correlate(a: Any, v: Any, mode: str = "valid") -> DTensor:
    """Cross-correlate two vectors, conjugating the second. It communicates as :func:`convolve` does."""
    a, v = as_tensors(a, v)
    mirrored = v[::-1] if v.ndim else v
    mirrored = mirrored.conj() if v.dtype.kind == "c" else mirrored
    return _convolved("correlate", a, mirrored, mode, int(a.size >= v.size))


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> DTensor:
    """Return the ``n``-th differences. Along a sharded dim, each order sends a halo of one slice."""
    if n < 0:
        raise ValueError(f"diff: order must be non-negative but got {n!r}")
    x = as_tensor(a, mesh_of(a, prepend, append))
    if not n:
        return x
    if not x.ndim:
        raise ValueError("diff requires input that is at least one dimensional")
    dim = normalize_axis_index(axis, x.ndim)
    if prepend is not None or append is not None:
        edge = (*x.shape[:dim], 1, *x.shape[dim + 1 :])
        parts = as_tensors(*(part for part in (prepend, x, append) if part is not None))
        x = concatenate([part if part.ndim else broadcast_to(part, edge) for part in parts], dim)
    for _ in range(n):
        after, before = along(x, dim, 1), along(x, dim, None, -1)
        x = after != before if x.dtype.kind == "b" else after - before
    return x


def ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> DTensor:
    """Return the differences of the flattened elements. It sends what ravel and :func:`diff` do."""
    x = as_tensor(ary).reshape(-1)
    steps: DTensor = x[1:] - x[:-1]
    if to_begin is None and to_end is None:
        return steps
    parts = as_tensors(*(part for part in (to_begin, steps, to_end) if part is not None))
    return concatenate(parts, None, dtype=x.dtype)


def _spacing(given: Any, f: DTensor, dim: int) -> Any:
    """Return a scalar step as it is, and coordinates as the vector of their steps."""
    step = as_operands(f, given)[1]
    if not getattr(step, "ndim", 0):
        return step
    if step.shape != (f.shape[dim],):
        raise ValueError(
            f"gradient: distances must be scalars, or 1d with the length {f.shape[dim]} of dim "
            f"{dim}, not of shape {step.shape}"
        )
    return diff(step.astype(float) if step.dtype.kind in "iu" else step)


Slices = Callable[..., Any]


def _even_slopes(f: Slices, h: Any, edge_order: int) -> tuple[Any, Any, Any]:
    """Return the first, the inner and the last derivatives for one step size."""
    inner = (f(2) - f(None, -2)) / (2.0 * h)
    if edge_order == 1:
        return (f(1, 2) - f(0, 1)) / h, inner, (f(-1) - f(-2, -1)) / h
    first = -1.5 / h * f(0, 1) + 2.0 / h * f(1, 2) + -0.5 / h * f(2, 3)
    return first, inner, 0.5 / h * f(-3, -2) + -2.0 / h * f(-2, -1) + 1.5 / h * f(-1)


def _uneven_slopes(f: Slices, h: Slices, edge_order: int) -> tuple[Any, Any, Any]:
    """Return the same from the parabola through three points, whose steps are ``p`` and ``q``."""
    p, q = h(None, -1), h(1)
    # With equal steps throughout NumPy never reads the centre, so a NaN there must not spread.
    centre = where((p == q).all(), 0, f(1, -1))
    inner = -q / (p * (p + q)) * f(None, -2) + (q - p) / (p * q) * centre + p / (q * (p + q)) * f(2)
    if edge_order == 1:
        return (f(1, 2) - f(0, 1)) / h(0, 1), inner, (f(-1) - f(-2, -1)) / h(-1)

    def one_sided(p: Any, q: Any, end: Any, near: Any, far: Any) -> Any:
        return (
            (2.0 * p + q) / (p * (p + q)) * end - (p + q) / (p * q) * near + p / (q * (p + q)) * far
        )

    first = -one_sided(h(0, 1), h(1, 2), f(0, 1), f(1, 2), f(2, 3))
    return first, inner, one_sided(h(-1), h(-2, -1), f(-1), f(-2, -1), f(-3, -2))


def _derivative(x: DTensor, dim: int, step: Any, edge_order: int) -> DTensor:
    def values(start: int | None, stop: int | None = None) -> DTensor:
        return along(x, dim, start, stop)

    def steps(start: int | None, stop: int | None = None) -> DTensor:
        return on_dim(step[start:stop], dim, x.ndim)

    result = empty_like(x, np.result_type(x.dtype, 1.0))
    first, inner, last = (
        _uneven_slopes(values, steps, edge_order)
        if getattr(step, "ndim", 0)
        else _even_slopes(values, step, edge_order)
    )
    assign(along(result, dim, 1, -1), inner)
    assign(along(result, dim, 0, 1), first)
    assign(along(result, dim, -1), last)
    return result


def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    """Return central differences, one-sided at the ends, in the operand's layout. Only halos are sent.

    ``varargs`` is one step for all dims, or a step or a vector of coordinates for each.
    """
    x = as_tensor(f, mesh_of(f, *varargs))
    dims = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if not varargs or (len(varargs) == 1 and not getattr(as_operands(x, *varargs)[1], "ndim", 0)):
        varargs = (varargs or (1.0,)) * len(dims)
    if len(varargs) != len(dims):
        raise TypeError(
            f"gradient: invalid number of spacings, {len(varargs)}, for {len(dims)} dims"
        )
    steps = [_spacing(given, x, dim) for given, dim in zip(varargs, dims, strict=True)]
    if edge_order > 2:
        raise ValueError("gradient: 'edge_order' greater than 2 not supported")
    if any(x.shape[dim] <= edge_order for dim in dims):
        raise ValueError(
            f"gradient: shape {x.shape} is too small: each dim needs edge_order + 1 elements"
        )
    x = x.astype(np.float64) if x.dtype.kind in "iu" else x
    slopes = [_derivative(x, dim, step, edge_order) for dim, step in zip(dims, steps, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    """Integrate by the trapezoidal rule. Along a sharded dim it sends a halo, and sums as sum does."""
    values = as_tensor(y, mesh_of(y, x, dx))
    dim = normalize_axis_index(axis, values.ndim)
    if x is not None:
        points = as_tensor(x, values.mesh)
        dx = on_dim(diff(points), dim, values.ndim) if points.ndim == 1 else diff(points, axis=axis)
    return ((along(values, dim, 1) + along(values, dim, None, -1)) * dx / 2.0).sum(axis)


def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> DTensor:
    """Remove jumps of a period from a phase. It communicates as :func:`diff` and cumsum do."""
    x = as_tensor(p)
    steps = diff(x, axis=axis)
    dtype = np.result_type(steps.dtype, period)
    whole = dtype.kind in "iu"
    half = period // 2 if whole else period / 2
    folded = (steps + half) % period - half
    if not whole or not period % 2:  # A step of exactly half a period keeps its direction.
        folded = where((folded == -half) & (steps > 0), folded + period, folded)
    jumps = where(abs(steps) < (period / 2 if discont is None else discont), 0, folded - steps)
    result, dim = x.astype(dtype), normalize_axis_index(axis, x.ndim)
    assign(along(result, dim, 1), along(x, dim, 1) + cumsum(jumps, dim))
    return result
