"""Interpolation at points: ndimage's splines, and scipy.interpolate."""

import numpy as np

from tests.support.cases import case, floats, ints

FIELD, LINE, LONG = floats(7, 5), floats(6), floats(130)
POINTS = floats(2, 12, low=-9, high=14)
#: Order 0 shows which way a tie is rounded after the boundary has folded it.
HALVES = "np.arange(-13, 14, 0.5)[None]"
FOLDING = "('reflect', 'mirror', 'wrap', 'grid-wrap')"
ORDERS = "((1, 'grid-constant'), (2, 'constant'), (3, 'nearest'), (4, 'wrap'), (5, 'reflect'))"
SPOILT = floats(130, 2)
SPOILT[3, 0] = np.nan

#: The first is uneven, and the second descends.
GRID = "([0, 1, 3, 4, 4.5, 6, 8], [4, 3, 2, 1, 0])"
INSIDE, AROUND = floats(3, 4, 2, low=0, high=4), floats(14, 2, low=-1, high=9)
AROUND[:3] = (8, 0), (np.nan, 1), (3.5, 2.5)
KNOTS = "np.arange(6.0) ** 1.2"

CASES = [
    case(f"[sp.ndimage.map_coordinates(a, {HALVES}, order=0, mode=m) for m in {FOLDING}]", LINE),
    case(f"[sp.ndimage.map_coordinates(a, b, order=n, mode=m, cval=1.5) for n, m in {ORDERS}]", FIELD, POINTS),
    # The blocks are longer than the spline filter's halo, and most points stay at home.
    case("sp.ndimage.map_coordinates(a, [xp.arange(130) - b], mode='grid-wrap')", LONG, floats(130)),
    case("sp.ndimage.map_coordinates(a, b, order=1, mode='nearest')", ints(7, 5, dtype="u1", low=0, high=256), floats(2, 3, 4, dtype="f4", high=7)),
    case("sp.ndimage.map_coordinates(a, [[0.5, np.nan, 9]], cval=1j)", floats(6, dtype="c8")),
    case("sp.ndimage.map_coordinates(a, np.empty((1, 0)))", LINE),
    case("sp.ndimage.spline_filter(a, 5, mode='reflect')", LONG),
    case("sp.ndimage.spline_filter1d(a, axis=0)", SPOILT),
    case("sp.ndimage.shift(a, (-2.5, 0.3), a, mode='grid-wrap') is a", FIELD),
    case("sp.ndimage.zoom(a, 1.7, order=1), sp.ndimage.zoom(a, 0.5, mode='reflect', grid_mode=True)", LINE),
    case("sp.ndimage.map_coordinates(a, [[1.0], [2.0]])", LINE, raises=RuntimeError),
    case("sp.ndimage.map_coordinates(a, [[1.0]], order=6)", LINE, raises=RuntimeError),
    case("sp.ndimage.map_coordinates(a, [[1.0]], order=1)", floats(6, dtype="f2"), raises=RuntimeError),
    case(f"sp.interpolate.interpn({GRID}, a, b)", ints(7, 5), INSIDE),
    case(f"[sp.interpolate.interpn({GRID}, a, b, m, False, f) for m, f in (('linear', None), ('nearest', 7))]", floats(7, 5, 2, dtype="f4"), AROUND),
    case(f"[sp.interpolate.RegularGridInterpolator({GRID}, a)(xi) for xi in ((b[:, None], b), (1.5, 2), [1.5, 2])]", floats(7, 5, dtype="c16"), floats(3, low=0)),
    case(f"sp.interpolate.RegularGridInterpolator([{KNOTS}], a, 'cubic', False)(b, nu=(1,))", LINE, floats(7, high=9)),
    case(f"sp.interpolate.interpn([{KNOTS}] * 2, np.eye(6), a, 'splinef2d')", floats(5, 2, low=0)),
    case(f"sp.interpolate.interpn([{KNOTS}], a, b)", LINE, [1.0, 2, 3, 99], raises=ValueError),
    case(f"sp.interpolate.interpn([{KNOTS}], np.ones(6), a, 'pchip')", [1.0, 2, 3, 99], raises=ValueError),
    case("sp.interpolate.interpn([[0, 1, 1, 2, 3, 4]], a, [1.0])", LINE, raises=ValueError),
    case(f"sp.interpolate.interpn({GRID}, a, np.ones((2, 3)))", FIELD, raises=ValueError),
    case(f"sp.interpolate.interp1d({KNOTS}, a, bounds_error=False, fill_value=(a[0], a[-1]))(b)", LINE, floats(9, high=9)),
    case(f"sp.interpolate.CubicSpline({KNOTS}, np.eye(6)[:2], axis=1).derivative()(a, 1)", floats(3, 4)),
    case(f"sp.interpolate.PchipInterpolator({KNOTS}, a)(a), sp.interpolate.Akima1DInterpolator({KNOTS}, a)(a), sp.interpolate.CubicHermiteSpline({KNOTS}, a, a)(a)", LINE),
    case("sp.interpolate.interp1d([0, 5], [1, 2])(a)", [1.0, 2, 3, 99], raises=ValueError),
    case("(f := sp.interpolate.RectBivariateSpline(xp.arange(7), xp.arange(5), a)).ev(b[0], b[1], dy=1), f(xp.arange(3), 0.5)", FIELD, POINTS),
]  # fmt: skip
