"""Fourier, cosine and sine transforms with SciPy's arguments and dtypes, on the pencils of ``ht.fft``.

A transform along a sharded dim moves the sharding to another dim, and the inverse brings it back.
``overwrite_x`` and ``workers`` change no result: ``x`` is kept, and a rank uses its share of the cores.
"""

import operator
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.array_utils import normalize_axis_index
from scipy.fft import get_workers, next_fast_len, prev_fast_len, set_workers

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.fft import fftshift, frequencies, ifftshift
from hpctensor.fft.passes import CosinePass, Kind, Pass
from hpctensor.fft.pencils import TRANSFORM
from hpctensor.scipy.unsupported import missing, refuse
from hpctensor_kernels.cosines import CosineTransform
from hpctensor_kernels.dtypes import is_half

__all__ = [
    "dct", "dctn", "dst", "dstn", "fft", "fft2", "fftfreq", "fftn", "fftshift", "get_workers",
    "hfft", "hfft2", "hfftn", "idct", "idctn", "idst", "idstn", "ifft", "ifft2", "ifftn",
    "ifftshift", "ihfft", "ihfft2", "ihfftn", "irfft", "irfft2", "irfftn", "next_fast_len",
    "prev_fast_len", "rfft", "rfft2", "rfftfreq", "rfftn", "set_workers",
]  # fmt: skip
__getattr__ = missing(__name__)

Transform = Callable[..., DTensor]
#: The number of points for each dim that is transformed, or None for the default.
Points = dict[int, int | None]

_ONE = "If the axis is sharded, one all-to-all, or more as in ``ht.fft.fft``."
_MANY = "One all-to-all for each sharded axis."


def _integers(name: str, what: str, values: Any) -> list[int]:
    try:
        return [operator.index(v) for v in (values if np.iterable(values) else [values])]
    except TypeError:
        raise ValueError(f"{name}: {what} must be a scalar or iterable of integers") from None


def _one_axis(name: str, x: DTensor, n: Any, axis: Any) -> Points:
    return {normalize_axis_index(axis, x.ndim, name): None if n is None else operator.index(n)}


def _many_axes(name: str, x: DTensor, s: Any, axes: Any) -> Points:
    sizes = None if s is None else _integers(name, "s", s)
    if axes is None:
        axes = range(-(x.ndim if sizes is None else len(sizes)), 0)
    dims = [normalize_axis_index(axis, x.ndim, name) for axis in _integers(name, "axes", axes)]
    if len(set(dims)) < len(dims):
        raise ValueError(f"{name}: all axes must be unique, not {axes}")
    if sizes is None or not dims:
        return dict.fromkeys(dims)
    if len(sizes) != len(dims):
        raise ValueError(f"{name}: s {s} and axes {axes} have to be of the same length")
    return {dim: x.shape[dim] if n == -1 else n for dim, n in zip(dims, sizes, strict=True)}


def _count(name: str, n: int | None, default: int) -> int:
    if (n := default if n is None else n) < 1:
        raise ValueError(f"{name}: invalid number of data points ({n}) specified")
    return n


def _checked_norm(name: str, norm: str | None, workers: int | None) -> str:
    if workers is not None:
        with scipy.fft.set_workers(workers):  # This raises SciPy's error for a bad number.
            pass
    if norm not in (None, "backward", "ortho", "forward"):
        raise ValueError(f'{name}: norm must be "backward", "ortho" or "forward", not {norm!r}')
    return norm or "backward"


def _fourier(name: str, x: DTensor, points: Points, norm: Any, workers: Any, plan: Any) -> DTensor:
    if plan is not None:
        refuse(name, "plan", "leave it out, since plans are cached")
    norm, passes = _checked_norm(name, norm, workers), list[Pass]()
    kinds: dict[str, Kind] = {"rf": "r2c", "ih": "r2c", "ir": "c2r", "hf": "c2r"}
    last = kinds.get(name[:2], "c2c")
    if last == "r2c" and x.dtype.kind == "c":
        raise TypeError(f"{name}: x must be a real sequence, not {x.dtype}")
    if last != "c2c" and not points:
        raise ValueError(f"{name}: at least 1 axis must be transformed")
    for dim, n in points.items():
        kind = last if len(passes) == len(points) - 1 else "c2c"
        n = _count(name, n, 2 * (x.shape[dim] - 1) if kind == "c2r" else x.shape[dim])
        passes.append(Pass(dim, n, kind, not name.startswith("i"), norm))
    x = x.astype(np.float32) if is_half(x.dtype) and passes else x
    ordered = passes if last == "c2r" else passes[::-1]
    return as_tensor(apply(TRANSFORM, x, passes=tuple(ordered))) if passes else x


def _cosine(
    name: str, x: DTensor, points: Points, type: Any, norm: Any, workers: Any, orthogonalize: Any
) -> DTensor:
    norm, inverse = _checked_norm(name, norm, workers), name.startswith("i")
    family, type, passes = name.removeprefix("i")[:3], operator.index(type), []
    if type not in (1, 2, 3, 4):
        raise ValueError(f"{name}: invalid {family.upper()} type {type}: the types are 1 to 4")
    orthogonal = norm == "ortho" if orthogonalize is None else bool(orthogonalize)
    if x.dtype.kind == "c" and orthogonal != (norm == "ortho"):
        message = (
            f"{name}: as in SciPy, orthogonalize has no effect on complex input. "
            "Transform .real and .imag apart."
        )
        warnings.warn(message, stacklevel=user_frame()[1])
        orthogonal = not orthogonal
    if inverse:
        norm = {"backward": "forward", "forward": "backward"}.get(norm, norm)
    for dim, n in points.items():
        work = CosineTransform(family, type, _count(name, n, x.shape[dim]), norm, orthogonal)
        if not work.period:
            raise RuntimeError(f"{name}: a DCT of type 1 needs at least two points")
        passes.append(CosinePass(dim, work.transposed if inverse else work))
    if not passes:
        return x
    dtype = np.promote_types(np.result_type(x.dtype, 1.0), np.float32)
    return as_tensor(apply(TRANSFORM, x.astype(dtype, copy=False), passes=tuple(passes[::-1])))


def _named(function: Transform, name: str, doc: str) -> Transform:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _fourier_family(stem: str, does: str) -> tuple[Transform, Transform, Transform]:
    """Return a Fourier transform's forms for one axis, two axes and any number."""

    def one(
        x: Any,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        *,
        plan: None = None,
    ) -> DTensor:
        x = as_tensor(x)
        return _fourier(stem, x, _one_axis(stem, x, n, axis), norm, workers, plan)

    def over(name: str, default: tuple[int, ...] | None, which: str) -> Transform:
        def many(
            x: Any,
            s: Any = None,
            axes: Any = default,
            norm: str | None = None,
            overwrite_x: bool = False,
            workers: int | None = None,
            *,
            plan: None = None,
        ) -> DTensor:
            x = as_tensor(x)
            return _fourier(name, x, _many_axes(name, x, s, axes), norm, workers, plan)

        return _named(many, name, f"{does} along {which} axes. {_MANY}")

    return (
        _named(one, stem, f"{does} along an axis. {_ONE}"),
        over(f"{stem}2", (-2, -1), "two"),
        over(f"{stem}n", None, "several"),
    )


def _cosine_family(stem: str, does: str) -> tuple[Transform, Transform]:
    """Return a cosine or sine transform's forms for one axis and for any number."""

    def one(
        x: Any,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> DTensor:
        x = as_tensor(x)
        return _cosine(stem, x, _one_axis(stem, x, n, axis), type, norm, workers, orthogonalize)

    def many(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
        orthogonalize: bool | None = None,
    ) -> DTensor:
        x, name = as_tensor(x), f"{stem}n"
        return _cosine(name, x, _many_axes(name, x, s, axes), type, norm, workers, orthogonalize)

    return (
        _named(one, stem, f"{does} along an axis. {_ONE}"),
        _named(many, f"{stem}n", f"{does} along several axes. {_MANY}"),
    )


fft, fft2, fftn = _fourier_family("fft", "Return the discrete Fourier transform")
ifft, ifft2, ifftn = _fourier_family("ifft", "Invert the discrete Fourier transform")
rfft, rfft2, rfftn = _fourier_family("rfft", "Return half the spectrum of real values")
irfft, irfft2, irfftn = _fourier_family("irfft", "Return the real values of half a spectrum")
hfft, hfft2, hfftn = _fourier_family("hfft", "Return the real spectrum of half a Hermitian signal")
ihfft, ihfft2, ihfftn = _fourier_family("ihfft", "Return half the signal of a real spectrum")
dct, dctn = _cosine_family("dct", "Return the discrete cosine transform of type 1 to 4")
idct, idctn = _cosine_family("idct", "Invert the discrete cosine transform")
dst, dstn = _cosine_family("dst", "Return the discrete sine transform of type 1 to 4")
idst, idstn = _cosine_family("idst", "Invert the discrete sine transform")


def _frequencies(name: str, n: int, d: Any, xp: Any, device: Any) -> Any:
    if xp is None or xp.__name__ == "hpctensor":
        return getattr(frequencies, name)(n, d, device)
    return getattr(scipy.fft, name)(n, d, xp=xp, device=device)


def fftfreq(n: int, d: Any = 1.0, *, xp: Any = None, device: Any = None) -> Any:
    """Return the frequencies of ``fft``, as a tensor unless ``xp`` is given. Nothing communicates."""
    return _frequencies("fftfreq", n, d, xp, device)


def rfftfreq(n: int, d: Any = 1.0, *, xp: Any = None, device: Any = None) -> Any:
    """Return the frequencies of ``rfft``, as a tensor unless ``xp`` is given. Nothing communicates."""
    return _frequencies("rfftfreq", n, d, xp, device)
