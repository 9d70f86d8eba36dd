"""Interpolation at sharded points: in a field on a grid, which may be sharded, or in a small table."""

from hpctensor.scipy.interpolate.curves import (
    Akima1DInterpolator,
    CubicHermiteSpline,
    CubicSpline,
    PchipInterpolator,
    interp1d,
)
from hpctensor.scipy.interpolate.grids import RectBivariateSpline, RegularGridInterpolator, interpn
from hpctensor.scipy.unsupported import missing

__all__ = [
    "Akima1DInterpolator", "CubicHermiteSpline", "CubicSpline", "PchipInterpolator",
    "RectBivariateSpline", "RegularGridInterpolator", "interp1d", "interpn",
]  # fmt: skip

__getattr__ = missing(__name__)
