"""SciPy's older interface to the transforms of ``scipy.fft``, and its spectral derivative.

The inverse cosine and sine transforms here are not scaled, unless ``norm`` says so. The real
transforms, which pack a spectrum into real numbers, are not supported: use ``scipy.fft.rfft``.
"""

import operator
from typing import Any

import numpy as np
from scipy.fftpack import next_fast_len

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.fft import fftfreq, fftshift, ifftshift
from hpctensor.ops.create.creation import arange
from hpctensor.ops.elementwise.operators import where
from hpctensor.scipy import fft as modern
from hpctensor.scipy.unsupported import missing, refuse

__all__ = [
    "dct", "dctn", "diff", "dst", "dstn", "fft", "fft2", "fftfreq", "fftn", "fftshift", "idct",
    "idctn", "idst", "idstn", "ifft", "ifft2", "ifftn", "ifftshift", "next_fast_len",
]  # fmt: skip
__getattr__ = missing(__name__)

#: For each type of cosine or sine transform, the one that undoes it but for a factor.
_INVERSE_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}


def _transform(name: str, x: Any, size: Any, axes: Any, **options: Any) -> DTensor:
    x = as_tensor(x)
    if name.endswith("n") and axes is None:  # A shape is then for all dims, and not for the last.
        axes = range(x.ndim)
    if "type" not in options:
        return as_tensor(getattr(modern, name)(x, size, axes))
    type = _INVERSE_TYPE[options["type"]] if name.startswith("i") else options["type"]
    return as_tensor(getattr(modern, name.removeprefix("i"))(x, type, size, axes, options["norm"]))


def _fourier(name: str) -> tuple[modern.Transform, ...]:
    """Return a Fourier transform's forms for one axis, two axes and any number."""

    def one(x: Any, n: Any = None, axis: int = -1, overwrite_x: bool = False) -> DTensor:
        return _transform(name, x, n, axis)

    def two(x: Any, shape: Any = None, axes: Any = (-2, -1), overwrite_x: bool = False) -> DTensor:
        return many(x, shape, axes)

    def many(x: Any, shape: Any = None, axes: Any = None, overwrite_x: bool = False) -> DTensor:
        return _transform(f"{name}n", x, shape, axes)

    return _like(one, name), _like(two, f"{name}2"), _like(many, f"{name}n")


def _cosine(name: str) -> tuple[modern.Transform, ...]:
    """Return a cosine or sine transform's forms for one axis and for any number."""

    def one(
        x: Any,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
    ) -> DTensor:
        return _transform(name, x, n, axis, type=type, norm=norm)

    def many(
        x: Any,
        type: int = 2,
        shape: Any = None,
        axes: Any = None,
        norm: str | None = None,
        overwrite_x: bool = False,
    ) -> DTensor:
        return _transform(f"{name}n", x, shape, axes, type=type, norm=norm)

    return _like(one, name), _like(many, f"{name}n")


def _like(function: modern.Transform, name: str) -> modern.Transform:
    """Give a function the name and the docstring of one in ``scipy.fft``."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = getattr(modern, name).__doc__
    return function


fft, fft2, fftn = _fourier("fft")
ifft, ifft2, ifftn = _fourier("ifft")
dct, dctn = _cosine("dct")
idct, idctn = _cosine("idct")
dst, dstn = _cosine("dst")
idst, idstn = _cosine("idst")


def diff(x: Any, order: int = 1, period: Any = None) -> Any:
    """Differentiate a periodic vector, or for a negative order integrate it. It takes two FFTs.

    The mean and the Nyquist mode of the result are zero. By default the period is 2 pi.
    """
    x, order = as_tensor(x), operator.index(order)
    if not order:
        return x
    if x.ndim != 1:
        refuse("diff", f"an x of shape {x.shape}", "pass a vector, or use fft along an axis")
    is_real, n = x.dtype.kind != "c", x.size
    if is_real:
        modes = arange(n // 2 + 1, mesh=x.mesh)
        spectrum = modern.rfft(x.astype(float, copy=False))
    else:
        modes = (arange(n, mesh=x.mesh) + n // 2) % n - n // 2
        spectrum = modern.fft(x.astype(complex, copy=False))
    kept = (modes != 0) & (2 * abs(modes) < n)
    k = where(kept, modes, 1) * (1.0 if period is None else 2 * np.pi / period)
    scaled = spectrum * where(kept, k**order * 1j ** (order % 4), 0)
    return modern.irfft(scaled, n) if is_real else modern.ifft(scaled)
