"""Convolution of vectors: each rank filters its own range of the longer one, plus a halo."""

from typing import Any

import numpy as np

from hpctensor.comm.moves import mover, transfer
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.joining import resized_spec
from hpctensor_kernels import Array
from hpctensor_kernels.portable import portable

__all__ = ["convolve", "correlate"]

#: A sharded filter is applied in panels, which have at least this many taps.
_PANEL = 1024


def _reach(result: DTensorSpec, start: int, count: int, length: int) -> tuple[Split, Split]:
    """Return the ranges of the signal that a result's blocks read, and the parts of them that exist."""
    reach = result.splits[0].shifted(start).widened(count - 1, 0)
    return reach, Split(reach.axes, [(max(a, 0), min(b, length)) for a, b in reach.ranges])


@operator("convolve")
def CONVOLVE(x: DTensorSpec, taps: DTensorSpec, *, start: int, spec: DTensorSpec) -> Plan:
    """Compute the full convolution from index ``start`` on, which may reach outside it, in ``spec``."""
    count, backend = taps.size, x.mesh.backend
    empty, convolve = backend.empty, portable(np.convolve, backend)
    # Zeros in place of what lies outside would turn an infinite tap into NaN.
    reach, window = _reach(spec, start, count, x.size)
    fetch = transfer(x.tiling, x.tiling.replace(0, window))
    share = mover(taps, DTensorSpec.replicated(x.mesh, taps.shape, taps.dtype))
    (low, high), (first, stop) = window.mine(x.mesh), reach.mine(x.mesh)

    def kernel(block: Array, panel: Array) -> Array:
        values, panel = fetch(block, empty((high - low,), x.dtype)), share(panel)
        if low < high and (low, high) == (first, stop):
            return convolve(values, panel, "valid")
        result = backend.xp.zeros(spec.local_shape, spec.dtype)
        if low < high:
            offset = first + count - 1 - low  # Of the result's start, in the window's convolution.
            skipped = max(-offset, 0)
            part = convolve(values, panel)[offset + skipped : offset + len(result)]
            result[skipped : skipped + len(part)] = part
        return result

    return Plan(kernel, spec)


@operator("convolve")
def _TO_TAPS(g: DTensorSpec, x: DTensorSpec, *, start: int, count: int) -> Plan:
    """Correlate the result's gradient with the signal, at a few lags. Each rank gives an addend."""
    reach, window = _reach(g, start, count, x.size)
    fetch = transfer(x.tiling, x.tiling.replace(0, window))
    (low, high), (first, stop) = window.mine(x.mesh), reach.mine(x.mesh)

    zeros, correlate = x.mesh.backend.xp.zeros, portable(np.correlate, x.mesh.backend)

    def kernel(gradient: Array, block: Array) -> Array:
        values = zeros(stop - first, x.dtype)
        fetch(block, values[low - first : high - first])
        if low == high:
            return zeros(count, x.dtype)
        return correlate(values, gradient, "valid")[::-1].conj()

    return Plan(kernel, DTensorSpec.of(x.mesh, [Split.whole(count)], x.dtype, g.tiling.axes))


CONVOLVE.differentiate(
    x=lambda g, taps, x_spec, start: apply(
        CONVOLVE, g, taps[::-1].conj(), start=taps.size - 1 - start, spec=x_spec
    ),
    taps=lambda g, x, taps_spec, start: apply(_TO_TAPS, g, x, start=start, count=taps_spec.size),
)


def _convolved(name: str, a: DTensor, v: DTensor, mode: Any, centre: int) -> DTensor:
    """Convolve vectors. In mode "same", the result starts ``(shorter - centre) // 2`` into the full one."""
    if a.ndim != 1 or v.ndim != 1 or not a.size or not v.size:
        raise ValueError(
            f"{name} takes vectors that are not empty, not shapes {a.shape} and {v.shape}"
        )
    dtype = np.result_type(a.dtype, v.dtype)
    x, taps = (t.astype(dtype, copy=False) for t in ((a, v) if a.size >= v.size else (v, a)))
    n, m = x.size, taps.size
    ranges = {"valid": (m - 1, n - m + 1), "same": ((m - centre) // 2, n), "full": (0, n + m - 1)}
    mode = dict(enumerate(ranges)).get(mode, mode)  # NumPy also takes their numbers.
    if mode not in ranges:
        raise ValueError(f"{name}: mode must be one of 'valid', 'same', or 'full', not {mode!r}")
    start, size = ranges[mode]
    spec = resized_spec(x.spec if x.spec.tiling.axes else taps.spec, [size], dtype)
    width = max(-(-n // x.mesh.parts(spec.tiling.axes)), _PANEL)
    result: DTensor = apply(CONVOLVE, x, taps[:width], start=start, spec=spec)
    for at in range(width, m, width):
        result += apply(CONVOLVE, x, taps[at : at + width], start=start - at, spec=spec)
    return result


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
