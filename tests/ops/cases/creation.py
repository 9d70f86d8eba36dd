from tests.support.cases import case, floats, ints

A = floats(5, 3)
CASES = [
    case("xp.zeros((3, 5)), xp.ones(7, 'i2'), xp.zeros(()), xp.ones((0, 2), bool), xp.empty((2, 3)).shape"),
    case("xp.full((3, 2), 7), xp.full(3, 0.5, 'f4'), xp.full((2, 3), [1, 2, 3]), xp.full((2, 3), a)", floats(3)),
    case("xp.zeros_like(a), xp.ones_like(a, int), xp.full_like(a, 2, shape=(4, 2)), xp.empty_like(a).shape", A),
    case("xp.zeros((3, 4), order='F').strides, xp.ones_like(a.T).strides, (a.T + 1).strides, a.T.copy().strides", A),
    case("xp.arange(7), xp.arange(2, 20, 3, dtype='u1'), xp.arange(5, 0, -2), xp.arange(3, 1), xp.arange(4.0)", exact=True),
    case("xp.arange(0.1, 3, 0.07), xp.arange(1, 2, 0.1, dtype='f4'), xp.arange(-3, 3, 0.5, dtype=int)", exact=True),
    case("xp.arange(np.int32(3)), xp.arange(np.float32(3)), xp.arange(2**62, 2**62 + 5)", exact=True),
    case("xp.linspace(0, 1, 11), xp.linspace(-1, 2.3, 7, endpoint=False, retstep=True), xp.linspace(1, 2, 1)", exact=True),
    case("xp.linspace(0, 9, 4, dtype=int), xp.linspace(0, 1j, 3), xp.linspace(0, 1, 0), xp.linspace(a, 2, 4, axis=1)", floats(3)),
    case("xp.eye(5), xp.eye(3, 5, 1, int), xp.eye(4, 2, -1), xp.identity(3)"),
    case("xp.asarray([[1, 2], [3, 4]]), xp.array(2.5), xp.asarray(np.arange(5), 'f4'), xp.array([1], ndmin=3)"),
    case("xp.asarray(a) is a, xp.array(a) is a, xp.asarray(a, 'f4'), xp.array([a, 2 * a]), xp.array([a.sum(), 1])", A),
    case("xp.asarray(np.arange(4, dtype='>i4')) + 1"),
    case("a.astype('i1'), xp.astype(a, bool), xp.copy(a), a.astype('c8'), a.astype(a.dtype, copy=False) is a", A),
    case("xp.real(a), xp.imag(a), a.real.imag, put(a.imag, 1, 5), setattr(a, 'real', 2)", floats(4, 3, dtype="c16")),
    case("xp.copyto(a, b), xp.copyto(a, 0, where=a > 0), b.fill(3)", A, ints(3)),
    case("xp.zeros(-1)", raises=ValueError),
    case("xp.zeros(2.5)", raises=TypeError),
    case("xp.arange(0, 5, 0)", raises=ZeroDivisionError),
    case("xp.asarray([[1], [2, 3]])", raises=ValueError),
    case("a.astype(int, casting='safe')", A, raises=TypeError),
]  # fmt: skip
