import numpy as np

from tests.support.cases import bools, case, floats, ints

A, CUBE, LINE, SHORT = floats(5, 3), ints(3, 3, 3, dtype="i2"), ints(5), floats(3, dtype="f4")
CASES = [
    case("xp.meshgrid(a, b), xp.meshgrid(a, b, [1, 2], indexing='ij'), xp.meshgrid(a, b, 3, sparse=True), xp.meshgrid(a, b, copy=False), xp.meshgrid(a), xp.meshgrid()", LINE, SHORT),
    case("xp.mgrid[:3, 1:8:2], xp.mgrid[-1:1:5j, 0:1:0.3, 2:3:1j], xp.mgrid[1:2:4j], xp.mgrid[2:7], xp.mgrid[: np.float32(2), 0:1:3j], xp.ogrid[:3, 0:1:4j], xp.ogrid[0:1:0.25]", exact=True),
    case("xp.indices((3, 5)), xp.indices((2, 0, 3), 'f4'), xp.indices((5, 2), sparse=True), xp.indices(()), xp.fromfunction(lambda i, j, k: i * k + j, (5, 3), dtype=int, k=3)"),
    case("xp.r_[a, 0, 1:4, 0:1:3j], xp.r_[b, 0.5], xp.r_['0,2', a, a], xp.r_['1,2,0', a, :5], xp.r_['0,3,1', b, b], xp.c_[a, a * 0.5], xp.c_[1, 2], xp.c_[b[None], 7], xp.r_[a]", LINE, SHORT),
    case("xp.logspace(0, 2, 5), xp.logspace(1, 3, 4, False, 2, 'f4'), xp.logspace(a, 2, 4, axis=1), xp.logspace(0, 1, 2, base=a * a)", floats(3)),
    case("xp.geomspace(1, 1000, 4), xp.geomspace(-2, -9, 5, False), xp.geomspace(1j, 50j, 3), xp.geomspace(a * a, 9, 4, axis=1), xp.geomspace(1, 2, 0), xp.geomspace(1, 9, 3, dtype='f4')", floats(3)),
    case("[f(n) for f in (xp.hanning, xp.hamming, xp.blackman, xp.bartlett) for n in (0, 1, 6, 7)], xp.tri(5), xp.tri(3, 5, -1, bool), xp.tri(5, 2, 1, 'i1')"),
    case("xp.tril(a), xp.triu(a, 1), xp.tril(a, -9), xp.triu(a[0]), xp.triu(a > 0, -1), [xp.diag(a, k) for k in (-6, -3, 0, 1)], xp.diagonal(a[::-1]), xp.trace(a), xp.diagflat(a[:2], 1)", A),
    case("xp.triu(a), xp.diagonal(a, 1, 2, 0), xp.diagonal(a).reshape(-1), xp.trace(a, -1, 1, 2), xp.trace(a, dtype='f4'), xp.diagonal(a), xp.fill_diagonal(a, [7, 8])", CUBE),
    case("xp.fill_diagonal(a, 2), a.copy(), xp.fill_diagonal(a[1:], b), a.copy(), xp.fill_diagonal(a[:, :1], b, True), xp.fill_diagonal(a, []), xp.diag(b), xp.diag(b, -2)", A, LINE),
    case("xp.outer(a, b), xp.outer(b, [1, 2]), xp.kron(a, b), xp.kron(b, a), xp.kron(a, a.T), xp.kron(b, b), xp.kron(2, a), xp.outer(a[:, 0], b, out=a)", A, SHORT),
    case("xp.cross(a, b), xp.cross(a.T, a[::-1], axisa=0, axisc=0), xp.cross(b, [1, 2, 3]), xp.cross(a.T, a.T[::-1], axis=0)", A, SHORT),
    case("xp.polyval(b, a), xp.polyval([1, 0, -2], a), xp.polyval(b, 2), xp.polyval([], a), xp.vander(a), xp.vander(b, 4, True), xp.vander(a, 1), xp.vander(a, 0)", LINE, SHORT),
    case("xp.vander(a, 3), xp.outer(a, a)", bools(3)),
    case("xp.meshgrid(a, indexing='yx')", LINE, raises=ValueError),
    case("xp.mgrid[3:0, :2]", raises=ValueError),
    case("xp.r_[a, '0']", LINE, raises=ValueError),
    case("xp.r_['x', a]", LINE, raises=ValueError),
    case("xp.geomspace(a * 0, 2)", LINE, raises=ValueError),
    case("put(xp.diagonal(a), 0, 1)", A, raises=ValueError),
    case("xp.diagonal(a, 0, 1, -1)", A, raises=ValueError),
    case("xp.diagonal(a, 0, 0, 2)", A, raises=np.exceptions.AxisError),
    case("xp.trace(a)", LINE, raises=ValueError),
    case("xp.diag(a[None])", A, raises=ValueError),
    case("xp.fill_diagonal(a[None], 0)", A, raises=ValueError),
    case("xp.fill_diagonal(xp.broadcast_to(a, (5, 5)), 0)", LINE, raises=ValueError),
    case("xp.cross(a, a)", LINE, raises=ValueError),
    case("xp.vander(a)", A, raises=ValueError),
    case("xp.vander(a, -1)", LINE, raises=ValueError),
]  # fmt: skip
