"""Linear filters that are passes along one dim at a time. As in SciPy, each pass rounds to the output."""

import numbers
import operator as operators
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.ndimage
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise.operators import sqrt
from hpctensor.scipy.ndimage.arguments import Output, filter_mode, per_axis, read_axes, read_cval
from hpctensor.scipy.ndimage.blocks import on_halos, run
from hpctensor.scipy.ndimage.correlation import along_axis, input_gradient
from hpctensor.scipy.parameters import host_value
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import is_inexact

#: SciPy leaves a dim alone if its sigma is no larger.
_LEAST_SIGMA = 1e-15


def _read(name: str, input: Any, output: Any) -> tuple[DTensor, Output]:
    x = as_tensor(input, mesh_of(input, output))
    return x, Output.read(name, output, x)


@lru_cache(maxsize=64, typed=True)
def _gaussian_weights(sigma: float, order: int, truncate: float, radius: int | None) -> Any:
    """Return SciPy's weights to the last bit, as its response to an impulse."""
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    if not isinstance(radius, numbers.Integral) or radius < 0:
        raise ValueError(f"a Gaussian's radius must be a nonnegative integer, not {radius}")
    impulse = (np.arange(-radius, radius + 1) == 0).astype(float)
    response = scipy.ndimage.gaussian_filter1d(
        impulse, sigma, order=order, mode="constant", radius=radius
    )
    return response[::-1].copy()


def _gaussian(
    x: DTensor,
    out: Output,
    sigma: Any,
    order: Any,
    mode: Any,
    cval: Any,
    truncate: Any = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> DTensor:
    name, dims = out.function, read_axes(out.function, axes, x.ndim)
    given = {"sigma": sigma, "order": order, "mode": mode, "radius": radius}
    columns = [per_axis(name, key, value, len(dims)) for key, value in given.items()]
    truncate = float(host_value(name, "truncate", truncate))
    for dim, width, derivative, boundary, cutoff in zip(dims, *columns, strict=True):
        if width > _LEAST_SIGMA:
            weights = _gaussian_weights(width, derivative, truncate, cutoff)
            x = along_axis(x, weights, dim, out, boundary, cval)
    return x


def gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: int = -1,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Any:
    """Convolve along one dim with a Gaussian or its derivative. One halo exchange if that is sharded."""
    x, out = _read("gaussian_filter1d", input, output)
    (sigma,) = per_axis(out.function, "sigma", sigma, 1)
    weights = _gaussian_weights(sigma, order, float(truncate), radius)
    return out.give(along_axis(x, weights, normalize_axis_index(axis, x.ndim), out, mode, cval))


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Any:
    """Convolve with a Gaussian or its derivatives. One halo exchange for each sharded dim."""
    x, out = _read("gaussian_filter", input, output)
    return out.give(_gaussian(x, out, sigma, order, mode, cval, truncate, radius, axes), x)


def _sum_over_axes(
    x: DTensor, out: Output, mode: Any, axes: Any, term: Callable[[int, Any], DTensor]
) -> DTensor:
    """Add ``term(dim, mode)`` over the filtered dims. Without any, return the input."""
    dims, total = read_axes(out.function, axes, x.ndim), x
    modes = per_axis(out.function, "mode", mode, len(dims)) if dims else []
    for count, (dim, boundary) in enumerate(zip(dims, modes, strict=True)):
        total = total + term(dim, boundary) if count else term(dim, boundary)
    return total


def _gaussian_derivative(
    x: DTensor, out: Output, sigma: Any, dim: int, order: int, mode: Any, cval: Any, **options: Any
) -> DTensor:
    orders = [order if d == dim else 0 for d in range(x.ndim)]
    return _gaussian(x, out, sigma, orders, mode, cval, **options).astype(out.dtype, copy=False)


def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Any:
    """Sum the second differences. One halo exchange for each sharded dim."""
    x, out = _read("laplace", input, output)

    def term(dim: int, boundary: Any) -> DTensor:
        return along_axis(x, [1.0, -2.0, 1.0], dim, out, boundary, cval)

    return out.give(_sum_over_axes(x, out, mode, axes, term), x)


def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """Sum the second derivatives of a Gaussian. Each communicates as :func:`gaussian_filter` does."""
    x, out = _read("gaussian_laplace", input, output)
    dims = read_axes(out.function, axes, x.ndim)
    sigmas = per_axis(out.function, "sigma", sigma, len(dims))
    if len(dims) < x.ndim:
        sigmas = [sigmas[dims.index(d)] if d in dims else 0 for d in range(x.ndim)]

    def term(dim: int, boundary: Any) -> DTensor:
        return _gaussian_derivative(x, out, sigmas, dim, 2, boundary, cval, **kwargs)

    return out.give(_sum_over_axes(x, out, mode, dims, term), x)


def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Any:
    """Take the norm of the derivatives of a Gaussian. Each communicates as :func:`gaussian_filter` does."""
    x, out = _read("gaussian_gradient_magnitude", input, output)

    def term(dim: int, boundary: Any) -> Any:
        slope = _gaussian_derivative(x, out, sigma, dim, 1, boundary, cval, **kwargs)
        return slope * slope

    total = _sum_over_axes(x, out, mode, axes, term)
    return out.give(x if total is x else sqrt(total).astype(out.dtype, copy=False), x)


def _edges(
    name: str, input: Any, axis: int, output: Any, mode: Any, cval: Any, smoothing: list[float]
) -> Any:
    x, out = _read(name, input, output)
    dim, modes = normalize_axis_index(axis, x.ndim), per_axis(name, "mode", mode, x.ndim)
    x = along_axis(x, [-1.0, 0.0, 1.0], dim, out, modes[dim], cval)
    for other in range(x.ndim):
        if other != dim:
            x = along_axis(x, smoothing, other, out, modes[other], cval)
    return out.give(x)


def sobel(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    """Difference along one dim, and smooth by 1, 2, 1 along the others. A halo for each sharded dim."""
    return _edges("sobel", input, axis, output, mode, cval, [1.0, 2.0, 1.0])


def prewitt(
    input: Any, axis: int = -1, output: Any = None, mode: Any = "reflect", cval: Any = 0.0
) -> Any:
    """Difference along one dim, and smooth by 1, 1, 1 along the others. A halo for each sharded dim."""
    return _edges("prewitt", input, axis, output, mode, cval, [1.0, 1.0, 1.0])


@operator("uniform_filter")
def UNIFORM(
    x: DTensorSpec,
    *,
    axis: int,
    size: int,
    origin: int,
    mode: str,
    cval: complex,
    dtype: "np.dtype[Any]",
) -> Plan:
    """Take the mean of ``size`` neighbours along one dim."""
    common: dict[str, Any] = {"axis": axis, "origin": origin, "mode": mode, "cval": cval}

    def mean(window: Array) -> Array:
        made = run("uniform_filter1d", window, dtype, size=size, **common)
        # SciPy's running sum carries a NaN on to the end of the line, which here is the block's end.
        if is_inexact(dtype) and not np.isfinite(made[(*[slice(None)] * axis, -1)]).all():
            return run("correlate1d", window, dtype, weights=np.full(size, 1 / size), **common)
        return made

    reach = [size // 2 + abs(origin) if d == axis else 0 for d in range(x.ndim)]
    kernel = on_halos(x, dtype, reach, [axis] if mode == "wrap" else [], mean)
    return Plan(kernel, x.replace(dtype=dtype))


def _uniform_gradient(g: DTensor, axis: int, size: int, origin: int, mode: str) -> DTensor:
    weights = np.full([size if d == axis else 1 for d in range(g.ndim)], 1 / size)
    origins = tuple(origin if d == axis else 0 for d in range(g.ndim))
    return input_gradient(g, as_tensor(weights, g.mesh), axis, origins, mode)


UNIFORM.differentiate(x=_uniform_gradient)
UNIFORM.linear_in("x", case={"cval": 0})


def _mean(
    x: DTensor, out: Output, dim: int, size: int, origin: int, mode: Any, cval: Any
) -> DTensor:
    made: DTensor = apply(
        UNIFORM,
        x,
        axis=dim,
        size=operators.index(size),
        origin=operators.index(origin),
        mode=filter_mode(out.function, mode),
        cval=read_cval(out.function, cval),
        dtype=out.dtype,
    )
    return made


def uniform_filter1d(
    input: Any,
    size: int,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Take a moving mean along one dim. One halo exchange if that is sharded.

    A NaN or an infinity affects only the windows that hold it. SciPy carries it on along the line.
    """
    x, out = _read("uniform_filter1d", input, output)
    return out.give(_mean(x, out, normalize_axis_index(axis, x.ndim), size, origin, mode, cval))


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Take the mean of a box around each element. One halo exchange for each sharded dim.

    A NaN or an infinity affects only the boxes that hold it. SciPy carries it on along each line.
    """
    x, out = _read("uniform_filter", input, output)
    dims, made = read_axes(out.function, axes, x.ndim), x
    given = {"size": size, "origin": origin, "mode": mode}
    columns = [per_axis(out.function, key, value, len(dims)) for key, value in given.items()]
    for dim, length, by, boundary in zip(dims, *columns, strict=True):
        if length > 1:
            made = _mean(made, out, dim, int(length), by, boundary, cval)
    return out.give(made, x)
