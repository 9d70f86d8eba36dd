"""Filters and spline interpolation. A filter keeps its input's layout, and sends only halos."""

from scipy.ndimage import generate_binary_structure

from hpctensor.scipy.ndimage.correlation import convolve, convolve1d, correlate, correlate1d
from hpctensor.scipy.ndimage.interpolation import map_coordinates, shift, zoom
from hpctensor.scipy.ndimage.morphology import binary_dilation, binary_erosion
from hpctensor.scipy.ndimage.rank import (
    grey_dilation,
    grey_erosion,
    maximum_filter,
    maximum_filter1d,
    median_filter,
    minimum_filter,
    minimum_filter1d,
    percentile_filter,
    rank_filter,
)
from hpctensor.scipy.ndimage.separable import (
    gaussian_filter,
    gaussian_filter1d,
    gaussian_gradient_magnitude,
    gaussian_laplace,
    laplace,
    prewitt,
    sobel,
    uniform_filter,
    uniform_filter1d,
)
from hpctensor.scipy.ndimage.splines import spline_filter, spline_filter1d
from hpctensor.scipy.unsupported import missing

__all__ = [
    "binary_dilation", "binary_erosion", "convolve", "convolve1d", "correlate", "correlate1d",
    "gaussian_filter", "gaussian_filter1d",
    "gaussian_gradient_magnitude", "gaussian_laplace", "generate_binary_structure",
    "grey_dilation", "grey_erosion", "laplace", "map_coordinates", "maximum_filter",
    "maximum_filter1d", "median_filter", "minimum_filter", "minimum_filter1d", "percentile_filter",
    "prewitt", "rank_filter", "shift", "sobel", "spline_filter", "spline_filter1d",
    "uniform_filter", "uniform_filter1d", "zoom",
]  # fmt: skip

__getattr__ = missing(__name__)
