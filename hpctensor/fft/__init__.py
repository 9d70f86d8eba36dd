"""Discrete Fourier transforms of sharded tensors, with NumPy's names, dtypes and order of axes.

A transform along a sharded dim first moves the sharding to another dim, and leaves it there. So a
spectrum has another layout than its field, and the inverse transform brings the field's back.
"""

from hpctensor.core.table import register
from hpctensor.fft.frequencies import fftfreq, fftshift, ifftshift, rfftfreq
from hpctensor.fft.transforms import (
    fft,
    fft2,
    fftn,
    hfft,
    ifft,
    ifft2,
    ifftn,
    ihfft,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)  # fmt: skip

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

register(globals(), "fft.")
