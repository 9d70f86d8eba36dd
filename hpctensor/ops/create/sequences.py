"""Linear and logarithmic sequences and window functions. All take ``mesh=`` and ``placements=``."""

import operator
from typing import Any

import numpy as np

from hpctensor.core.operands import as_operands, as_tensors, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.ops.create.creation import arange, asarray, mesh_or_device, ones
from hpctensor.ops.elementwise.composites import i0
from hpctensor.ops.elementwise.operators import cos, log10, power, sign, sqrt
from hpctensor.ops.shape.axes import broadcast_arrays, expand_dims, moveaxis
from hpctensor_kernels.dtypes import parse_dtype

__all__ = [
    "bartlett",
    "blackman",
    "geomspace",
    "hamming",
    "hanning",
    "kaiser",
    "linspace",
    "logspace",
]


def _mesh(mesh: Any, placements: Any, *values: Any) -> Any:
    return mesh or getattr(placements, "mesh", None) or mesh_of(*values)


def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
    *,
    device: Any = None,
    mesh: Any = None,
    placements: Any = None,
) -> Any:
    """Return ``num`` evenly spaced values from ``start`` to ``stop``, which may be arrays."""
    if (num := operator.index(num)) < 0:
        raise ValueError(f"Number of samples, {num}, must be non-negative.")
    mesh = _mesh(mesh_or_device(mesh, device), placements, start, stop)
    with mesh:
        start, stop = as_operands(start, stop)
    samples = (x.dtype if isinstance(x, DTensor) else x for x in (start, stop))
    work = np.result_type(*samples, 1.0)
    start, stop = (
        x.astype(work) if isinstance(x, DTensor) else np.add(x, 0, dtype=work)
        for x in (start, stop)
    )
    delta, intervals = stop - start, num - 1 if endpoint else num
    step = delta / intervals if intervals > 0 else np.nan
    ndim = getattr(delta, "ndim", 0)
    counts = arange(num, mesh=mesh, placements=None if ndim else placements).astype(work)
    values = counts[(..., *[None] * ndim)] * (step if intervals > 0 else delta) + start
    if endpoint and num > 1:
        values[-1] = stop
    values = np.moveaxis(values, 0, axis) if axis else values
    if dtype is not None:
        values = (np.floor(values) if parse_dtype(dtype).kind in "iu" else values).astype(
            dtype, copy=False
        )
    values = asarray(values, placements=placements)
    return (values, step) if retstep else values


def logspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
    *,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return ``base`` to evenly spaced powers. It communicates only to align bounds that are sharded."""
    with _mesh(mesh, placements, start, stop, base):
        if getattr(as_operands(base)[0], "ndim", 0):
            start, stop, base = broadcast_arrays(start, stop, base)
            base = expand_dims(base, axis)
        values = power(base, linspace(start, stop, num, endpoint, axis=axis))
    return asarray(values, dtype, placements=placements)


def geomspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    axis: int = 0,
    *,
    mesh: Any = None,
    placements: Any = None,
) -> DTensor:
    """Return a geometric progression. It communicates only to check and align bounds that are sharded."""
    with _mesh(mesh, placements, start, stop):
        bounds = as_tensors(start, stop)
    for given, bound in zip((start, stop), bounds, strict=True):
        zero = ((bound if isinstance(given, DTensor) else np.asarray(given)) == 0).any()
        if bound.mesh.rank is not None and zero:
            raise ValueError("geomspace: a geometric sequence cannot include zero")
    work = np.result_type(*(x.dtype for x in bounds), parse_dtype(dtype), 1.0)
    first, last = (x.astype(work) for x in bounds)
    turn = sign(first)  # Dividing by it keeps the logarithms off their branch cut.
    first, last = first / turn, last / turn
    values = logspace(log10(first), log10(last), num, endpoint, dtype=work)
    if num > 0:
        values[0] = first
    if num > 1 and endpoint:
        values[-1] = last
    return asarray(moveaxis(values * turn, 0, axis), dtype, placements=placements)


def _window(M: Any, shape: Any, **layout: Any) -> DTensor:
    """Return ``shape(n, M - 1)`` for ``n`` from ``1 - M`` to ``M - 1`` in steps of 2."""
    if M <= 1:
        return ones(int(M == 1), **layout)
    values: DTensor = shape(arange(1.0 - M, M, 2, **layout), float(M) - 1)
    return values


def hanning(M: int, *, mesh: Any = None, placements: Any = None) -> DTensor:
    """Return the Hann window. Nothing communicates."""
    return _window(M, lambda n, m: 0.5 + 0.5 * cos(np.pi * n / m), mesh=mesh, placements=placements)


def hamming(M: int, *, mesh: Any = None, placements: Any = None) -> DTensor:
    """Return the Hamming window. Nothing communicates."""
    return _window(
        M, lambda n, m: 0.54 + 0.46 * cos(np.pi * n / m), mesh=mesh, placements=placements
    )


def blackman(M: int, *, mesh: Any = None, placements: Any = None) -> DTensor:
    """Return the Blackman window. Nothing communicates."""

    def shape(n: DTensor, m: float) -> Any:
        return 0.42 + 0.5 * cos(np.pi * n / m) + 0.08 * cos(2.0 * np.pi * n / m)

    return _window(M, shape, mesh=mesh, placements=placements)


def bartlett(M: int, *, mesh: Any = None, placements: Any = None) -> DTensor:
    """Return the triangular window. Nothing communicates."""
    return _window(M, lambda n, m: 1 - abs(n) / m, mesh=mesh, placements=placements)


def kaiser(M: int, beta: Any, *, mesh: Any = None, placements: Any = None) -> DTensor:
    """Return the Kaiser window. Nothing communicates."""

    def shape(n: DTensor, m: float) -> Any:
        return i0(beta * sqrt(1 - (n / m) ** 2)) / i0(beta * np.float64(1))

    return _window(M, shape, mesh=mesh, placements=placements)
