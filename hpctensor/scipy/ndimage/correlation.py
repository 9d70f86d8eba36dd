"""Correlation and convolution with given weights, and their gradients."""

import operator as operators
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.comm.halo import MODES
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.shape.axes import expand_dims, flip
from hpctensor.ops.shape.joining import along, on_dim, stack
from hpctensor.ops.shape.padding import pad
from hpctensor.scipy.ndimage.arguments import (
    PAD_MODES,
    Output,
    filter_mode,
    per_axis,
    read_axes,
    read_cval,
)
from hpctensor.scipy.ndimage.blocks import on_halos, run
from hpctensor_kernels import Array


def margins(shape: tuple[int, ...], origins: tuple[int, ...]) -> list[tuple[int, int]]:
    """Return how far a filter of this shape reads before and after an element, along each dim."""
    return [(n // 2 + by, (n - 1) // 2 - by) for n, by in zip(shape, origins, strict=True)]


@operator("correlate")
def CORRELATE(
    x: DTensorSpec,
    weights: DTensorSpec,
    *,
    axis: int | None,
    origins: tuple[int, ...],
    mode: str,
    cval: complex,
    dtype: "np.dtype[Any]",
) -> Plan:
    """Correlate with weights of as many dims. With an ``axis``, they are a line along that dim."""

    def correlated(window: Array, taps: Array) -> Array:
        common: dict[str, Any] = {"mode": mode, "cval": cval}
        if axis is None:
            return run("correlate", window, dtype, weights=taps, origin=origins, **common)
        common.update(axis=axis, origin=origins[axis])
        return run("correlate1d", window, dtype, weights=taps.ravel(), **common)

    reach = [max(pair) for pair in margins(weights.shape, origins)]
    periodic = range(x.ndim) if mode == "wrap" else ()
    whole = DTensorSpec.replicated(x.mesh, weights.shape, weights.dtype)
    kernel = on_halos(x, dtype, reach, periodic, correlated, whole)
    return Plan(kernel, x.replace(dtype=dtype), (x, whole), scalar=False)


def input_gradient(
    g: DTensor, weights: DTensor, axis: int | None, origins: tuple[int, ...], mode: str
) -> DTensor:
    """Convolve into the margins, and add each of those to the elements that it was a copy of."""
    widths, shape = margins(weights.shape, origins), g.shape
    folds = mode not in ("constant", "wrap") and g.size > 0
    total: DTensor = apply(
        CORRELATE,
        pad(g, widths) if folds else g,
        flip(weights).conj(),
        axis=axis,
        origins=tuple(after - n // 2 for n, (_, after) in zip(weights.shape, widths, strict=True)),
        mode="constant" if folds else mode,
        cval=0.0,
        dtype=g.dtype,
    )
    for dim, ((before, after), n) in enumerate(zip(widths, shape, strict=True) if folds else ()):
        if before or after:
            inner = along(total, dim, before, before + n).copy()
            for start, stop in (-before, 0), (n, n + after):
                sources = MODES[PAD_MODES[mode]](np.arange(start, stop), n)
                margin = along(total, dim, before + start, before + stop)
                index: Any = (*[slice(None)] * dim, sources)
                np.add.at(inner, index, margin)
            total = inner
    return total


def _weights_gradient(
    g: DTensor,
    x: DTensor,
    weights_spec: DTensorSpec,
    origins: tuple[int, ...],
    mode: str,
    cval: complex,
) -> Any:
    """Take, for each weight, the inner product of the gradient with what that weight multiplied."""
    if not x.size:
        return None
    options = {"constant_values": cval} if mode == "constant" else {}
    x, g = x.astype(np.result_type(x.dtype, g.dtype), copy=False), g.conj()
    extended = pad(x, margins(weights_spec.shape, origins), PAD_MODES[mode], **options)
    sums = [
        (g * extended[tuple(slice(k, k + n) for k, n in zip(tap, x.shape, strict=True))]).sum()
        for tap in np.ndindex(weights_spec.shape)
    ]
    return stack(sums).reshape(weights_spec.shape)


CORRELATE.differentiate(x=input_gradient, weights=_weights_gradient)
CORRELATE.linear_in("x", case={"cval": 0})


def _correlated(
    x: DTensor,
    weights: DTensor,
    axis: int | None,
    origins: list[Any],
    out: Output,
    mode: Any,
    cval: Any,
    convolution: bool = False,
) -> DTensor:
    shifts = tuple(map(operators.index, origins))
    if min(map(min, margins(weights.shape, shifts)), default=0) < 0:
        raise ValueError(
            f"{out.function}: invalid origin {origins} for weights of shape {weights.shape}: along "
            "a dim of n weights it must be from -(n // 2) to (n - 1) // 2"
        )
    if convolution:
        weights = flip(weights).conj() if weights.dtype.kind == "c" else flip(weights)
        shifts = tuple(n % 2 - 1 - by for n, by in zip(weights.shape, shifts, strict=True))
    mode, cval = filter_mode(out.function, mode), read_cval(out.function, cval)
    made: DTensor = apply(
        CORRELATE, x, weights, axis=axis, origins=shifts, mode=mode, cval=cval, dtype=out.dtype
    )
    return made


def along_axis(x: DTensor, weights: Any, dim: int, out: Output, mode: Any, cval: Any) -> DTensor:
    """Do one pass of a separable filter, whose centred weights are on the host."""
    line = np.reshape(weights, [-1 if d == dim else 1 for d in range(x.ndim)])
    return _correlated(x, as_tensor(line, x.mesh), dim, [0] * x.ndim, out, mode, cval)


def _in_one_dim(
    name: str, input: Any, weights: Any, axis: int, output: Any, mode: Any, cval: Any, origin: int
) -> Any:
    x, line = as_tensors(input, weights)
    out = Output.read(name, output, x, is_complex=line.dtype.kind == "c")
    if line.ndim != 1 or not line.size:
        raise RuntimeError(f"{name}: weights must be a vector of values, not of shape {line.shape}")
    dim = normalize_axis_index(axis, x.ndim)
    origins, taps = [origin if d == dim else 0 for d in range(x.ndim)], on_dim(line, dim, x.ndim)
    return out.give(_correlated(x, taps, dim, origins, out, mode, cval, name == "convolve1d"))


def _in_all_dims(
    name: str, input: Any, weights: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Any:
    x, taps = as_tensors(input, weights)
    out = Output.read(name, output, x, is_complex=taps.dtype.kind == "c")
    dims = read_axes(name, axes, x.ndim)
    if taps.ndim != len(dims) or not taps.size:
        raise RuntimeError(
            f"{name}: weights of shape {taps.shape} must have values along each of {len(dims)} axes"
        )
    origins = per_axis(name, "origin", origin, len(dims))
    if len(dims) < x.ndim:  # As in SciPy, the weights' dims are in the input's order, not in axes'.
        taps = expand_dims(taps, tuple(d for d in range(x.ndim) if d not in dims))
        origins = [origins[dims.index(d)] if d in dims else 0 for d in range(x.ndim)]
    return out.give(_correlated(x, taps, None, origins, out, mode, cval, name == "convolve"))


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Correlate with an array of weights, which every rank gets. One halo exchange."""
    return _in_all_dims("correlate", input, weights, output, mode, cval, origin, axes)


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Any:
    """Convolve with an array of weights, which every rank gets. One halo exchange."""
    return _in_all_dims("convolve", input, weights, output, mode, cval, origin, axes)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Correlate along one dim. One halo exchange if that is sharded."""
    return _in_one_dim("correlate1d", input, weights, axis, output, mode, cval, origin)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Any:
    """Convolve along one dim. One halo exchange if that is sharded."""
    return _in_one_dim("convolve1d", input, weights, axis, output, mode, cval, origin)
