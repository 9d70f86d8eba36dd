"""The linear and rank filters of ndimage."""

import numpy as np

from tests.support.cases import case, floats, ints

FIELD, LINE, IMAGE = floats(7, 5), floats(6), ints(7, 5, dtype="u1", low=0, high=256)
MODES = "('reflect', 'constant', 'nearest', 'mirror', 'wrap')"
HOLED = floats(9)
HOLED[-1] = np.nan

CASES = [
    case(f"[sp.ndimage.correlate(a, np.arange(12).reshape(4, 3), mode=m, cval=1.5, origin=(1, -1)) for m in {MODES}]", FIELD),
    # The halo is wider than the whole vector.
    case(f"[sp.ndimage.convolve1d(a, np.arange(16.0), mode=m, origin=-5) for m in {MODES}]", LINE),
    case("sp.ndimage.convolve(a, b, mode='grid-constant', cval=1j, axes=0)", floats(5, 3, dtype="c8"), floats(4, dtype="c16")),
    case("sp.ndimage.correlate1d(a, [1j, 2, 3], 0, mode='grid-wrap')", FIELD),
    case("sp.ndimage.correlate1d(a, [0.3, 0.3, 0.4], 0, 'i2', 'constant', -20.5)", IMAGE),
    case("sp.ndimage.correlate(a, np.ones((3, 3)))", floats(0, 4)),
    case("sp.ndimage.gaussian_filter(a, (1.5, 0.6), mode=('wrap', 'grid-mirror'))", IMAGE),
    case("sp.ndimage.gaussian_filter(a, 1, (1, 2), a, radius=2, axes=(1, 0)) is a", FIELD),
    case("sp.ndimage.gaussian_filter(a, 0, output=np.float32)", LINE),
    case("sp.ndimage.gaussian_filter1d(a, 3, order=3, mode='mirror', truncate=2.5)", LINE),
    case("sp.ndimage.gaussian_laplace(a, 0.8, mode=['wrap', 'nearest'], truncate=3)", FIELD),
    case("sp.ndimage.gaussian_gradient_magnitude(a, 0.8)", floats(5, 4, dtype="f4")),
    case("sp.ndimage.laplace(a, mode='wrap'), sp.ndimage.sobel(a, 0), sp.ndimage.prewitt(a, output=float)", IMAGE),
    case("sp.ndimage.uniform_filter(a, (4, 3), origin=(-2, 0), mode=('mirror', 'wrap'))", IMAGE),
    case("sp.ndimage.uniform_filter1d(a, 3, output=b) is b", HOLED, floats(9, dtype="f4")),
    case("sp.ndimage.minimum_filter(a, (5, 2), mode=('wrap', 'constant'), cval=-1, origin=(2, 0))", FIELD),
    case("sp.ndimage.maximum_filter(a, footprint=sp.ndimage.generate_binary_structure(2, 1), output=a) is a", IMAGE),
    case("sp.ndimage.minimum_filter1d(a, 4, origin=1), sp.ndimage.maximum_filter1d(a, 9, mode='wrap')", LINE),
    case("sp.ndimage.median_filter(a, (5, 2), mode='mirror', axes=(1, 0))", FIELD),
    case("sp.ndimage.median_filter(a, 7, origin=-3)", floats(16)),
    case("sp.ndimage.rank_filter(a, -2, footprint=[1, 0, 1, 1], axes=0), sp.ndimage.percentile_filter(a, 30, 3, mode='wrap')", IMAGE),
    case("sp.ndimage.grey_erosion(a, (3, 2)), sp.ndimage.grey_dilation(a, structure=np.arange(8).reshape(4, 2), origin=(1, 0))", FIELD),
    case("sp.ndimage.correlate1d(a, [1, 2], origin=1)", LINE, raises=ValueError),
    case("sp.ndimage.correlate(a, np.ones((2, 2)))", LINE, raises=RuntimeError),
    case("sp.ndimage.convolve(a, [1, 2], mode='periodic')", LINE, raises=RuntimeError),
    case("sp.ndimage.gaussian_filter(a, (1, 2))", LINE, raises=RuntimeError),
    case("sp.ndimage.gaussian_filter(a, 1, axes=(0, -1))", LINE, raises=ValueError),
    case("sp.ndimage.laplace(a, a[1:])", LINE, raises=RuntimeError),
    # SciPy finds these, and some ranks have no block to call it on.
    case("sp.ndimage.sobel(a)", floats(1, dtype="f2"), raises=RuntimeError),
    case("sp.ndimage.uniform_filter1d(a, 3, origin=2)", floats(1), raises=ValueError),
    case("sp.ndimage.rank_filter(a, 3, 3)", floats(1), raises=RuntimeError),
    case("sp.ndimage.median_filter(a, 3)", floats(3, dtype="c16"), raises=TypeError),
    case("sp.ndimage.binary_erosion(a > 60, np.ones((2, 3)), border_value=1), sp.ndimage.binary_dilation(a > 230, iterations=2)", IMAGE),
    case("sp.ndimage.binary_dilation(a > 230, [[1, 1]], -1, mask=a > 60)", IMAGE),
    case("sp.ndimage.binary_erosion(a, mask=a[1:])", IMAGE, raises=RuntimeError),
]  # fmt: skip
