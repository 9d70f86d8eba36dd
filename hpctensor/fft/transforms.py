"""The public transforms: NumPy's arguments, read into passes."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.fft.passes import Kind, Pass
from hpctensor.fft.pencils import TRANSFORM
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor_kernels.dtypes import FLOAT32, is_bfloat16


def _transform(
    name: str,
    x: DTensor,
    wanted: Sequence[tuple[Any, Any, Kind]],
    forward: bool,
    norm: str | None,
    out: Any,
) -> DTensor:
    """Run the passes that are given, in order, as their ``n``, axis and kind."""
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'{name}: norm must be "backward", "ortho" or "forward", not {norm!r}')
    shape, groups = list(x.shape), list[list[Pass]]()
    for n, axis, kind in wanted:
        dim = normalize_axis_index(axis, x.ndim, name)
        if n is None:
            n = 2 * (shape[dim] - 1) if kind == "c2r" else shape[dim]
        if n < 1:
            raise ValueError(f"{name}: invalid number of FFT data points ({n}) specified")
        if kind == "r2c" and x.dtype.kind == "c":
            raise TypeError(f"{name} takes real input, not {x.dtype}: pass its .real, or use fft")
        if not groups or any(work.dim == dim for work in groups[-1]):
            groups.append([])
        groups[-1].append(Pass(dim, operator.index(n), kind, forward, norm or "backward"))
        shape[dim] = groups[-1][-1].length
    # Only where nothing complex comes between does NumPy keep half precision.
    half = x.dtype == np.float16 and [kind for *_, kind in wanted] == ["c2r"]
    x = x.astype(FLOAT32) if is_bfloat16(x.dtype) and groups else x
    for passes in groups:
        x = apply(TRANSFORM, x, passes=tuple(passes))
    return deliver(x.astype(np.float16) if half else x, out, name)


def _one(
    name: str, kind: Kind, forward: bool, a: Any, n: Any, axis: int, norm: str | None, out: Any
) -> DTensor:
    return _transform(name, as_tensor(a, mesh_of(a, out)), [(n, axis, kind)], forward, norm, out)


def _many(
    name: str, kind: Kind, forward: bool, a: Any, s: Any, axes: Any, norm: str | None, out: Any
) -> DTensor:
    x = as_tensor(a, mesh_of(a, out))
    if s is not None and (axes is None or None in list(s)):
        message = f"{name}: as in NumPy 2, `s` without `axes`, or with None in it, is deprecated"
        warnings.warn(message, DeprecationWarning, stacklevel=user_frame()[1])
    axes = list(range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes)
    extents = [x.shape[normalize_axis_index(axis, x.ndim, name)] for axis in axes]
    if s is not None and len(s) != len(axes):
        raise ValueError(f"{name}: s {tuple(s)} and axes {tuple(axes)} have different lengths")
    if kind != "c2c" and not axes:
        raise IndexError(f"{name} needs at least one axis")
    if s is not None:
        extents = [extent if n == -1 else n for n, extent in zip(s, extents, strict=True)]
    elif kind == "c2r":
        extents[-1] = 2 * (extents[-1] - 1)
    wanted: list[tuple[Any, Any, Kind]] = [
        (n, axis, kind if i == len(axes) - 1 else "c2c")
        for i, (n, axis) in enumerate(zip(extents, axes, strict=True))
    ]
    return _transform(name, x, wanted if kind == "c2r" else wanted[::-1], forward, norm, out)


def fft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Return the discrete Fourier transform along an axis. If that is sharded, one all-to-all.

    The sharding moves to another dim. If no dim can take it evenly, as in a 1-D tensor, it stays, for
    three all-to-alls, or nine of twice the size if ``n`` has no two factors as large as the number of
    ranks. Up to 2,048 elements are gathered instead.
    """
    return _one("fft", "c2c", True, a, n, axis, norm, out)


def ifft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`fft`. If the axis is sharded, one all-to-all, or more as in ``fft``."""
    return _one("ifft", "c2c", False, a, n, axis, norm, out)


def rfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Return half the spectrum of real values. It communicates as :func:`fft` does."""
    return _one("rfft", "r2c", True, a, n, axis, norm, out)


def irfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`rfft`. It communicates as :func:`fft` does."""
    return _one("irfft", "c2r", False, a, n, axis, norm, out)


def hfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Return the real spectrum of half a Hermitian signal. It communicates as :func:`fft` does."""
    return _one("hfft", "c2r", True, a, n, axis, norm, out)


def ihfft(
    a: Any, n: int | None = None, axis: int = -1, norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`hfft`. It communicates as :func:`fft` does."""
    return _one("ihfft", "r2c", False, a, n, axis, norm, out)


def fftn(
    a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None
) -> DTensor:
    """Transform along several axes. One all-to-all for each sharded axis.

    The result stays transposed: slabs along dim 0 end along dim 1, and pencils along dims 0 and 1 end
    along dims 1 and 2. The inverse moves them back. With no whole axis to start on, it takes one more.
    """
    return _many("fftn", "c2c", True, a, s, axes, norm, out)


def ifftn(
    a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`fftn`. One all-to-all for each sharded axis."""
    return _many("ifftn", "c2c", False, a, s, axes, norm, out)


def rfftn(
    a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None
) -> DTensor:
    """Transform real values along several axes. One all-to-all for each sharded axis."""
    return _many("rfftn", "r2c", True, a, s, axes, norm, out)


def irfftn(
    a: Any, s: Any = None, axes: Any = None, norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`rfftn`. One all-to-all for each sharded axis."""
    return _many("irfftn", "c2r", False, a, s, axes, norm, out)


def fft2(
    a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None
) -> DTensor:
    """Transform along two axes. One all-to-all for each sharded axis."""
    return _many("fft2", "c2c", True, a, s, axes, norm, out)


def ifft2(
    a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`fft2`. One all-to-all for each sharded axis."""
    return _many("ifft2", "c2c", False, a, s, axes, norm, out)


def rfft2(
    a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None
) -> DTensor:
    """Transform real values along two axes. One all-to-all for each sharded axis."""
    return _many("rfft2", "r2c", True, a, s, axes, norm, out)


def irfft2(
    a: Any, s: Any = None, axes: Any = (-2, -1), norm: str | None = None, out: Any = None
) -> DTensor:
    """Invert :func:`rfft2`. One all-to-all for each sharded axis."""
    return _many("irfft2", "c2r", False, a, s, axes, norm, out)
