import numpy as np

from tests.support.cases import bools, case, floats, ints

A, Z, CUBE, MASK = floats(5, 3), floats(4, 3, dtype="c16"), floats(3, 2, 4, dtype="f4"), bools(5, 3)
HOLES = np.where(np.arange(15).reshape(5, 3) % 4 == 0, np.nan, A)
BLANK = np.where(np.arange(3) == 1, np.nan, HOLES)
WILD = np.array([0.0, np.nan, np.inf, -np.inf, -1.5, 2.5, 1e-9])
COUNTS, POSITIVE = ints(5, 3, low=1), floats(5, low=0.5)

SKIPPING = "xp.nansum(a{0}), xp.nanprod(a{0}), xp.nanmax(a{0}), xp.nanmin(a{0}), xp.nanmean(a{0}), xp.nanvar(a{0}), xp.nanstd(a{0})"
CASES = [
    case(SKIPPING.format(""), HOLES.astype("f4")),
    case(SKIPPING.format(", 0"), BLANK),
    case(SKIPPING.format(", keepdims=True"), ints(5, dtype="i1")),
    case(SKIPPING.format(""), np.array([1j, np.nan, 2, 3 - 1j])),
    case("xp.nanvar(a, 1, ddof=2), xp.nanmean(a, 0, where=b), xp.nanmax(a, 1, initial=0, where=b)", HOLES, MASK),
    case("xp.nanargmax(a), xp.nanargmin(a, 0), xp.nanargmax(a, 1, keepdims=True)", HOLES),
    case("xp.nanargmin(a, 0)", BLANK, raises=ValueError),
    case("xp.nanmax(a)", floats(0), raises=ValueError),
    case("xp.nanmean(a, dtype=int)", WILD, raises=TypeError),

    case("xp.add.reduce(a), xp.multiply.reduce(a, 1), xp.maximum.reduce(a, None), xp.fmin.reduce(a, keepdims=True), np.fmax.reduce(a, 1)", HOLES),
    case("xp.logaddexp.reduce(a), xp.logaddexp2.reduce(a, None), xp.hypot.reduce(a, 1, where=b), xp.logical_xor.reduce(b)", A, MASK),
    case("xp.bitwise_and.reduce(a | 5), xp.bitwise_or.reduce(a, None), xp.bitwise_xor.reduce(a, 1), xp.gcd.reduce(a * 6), xp.lcm.reduce(a)", COUNTS.astype("u2")),
    case("xp.logical_and.reduce(a), xp.logical_or.reduce(a), xp.bitwise_and.reduce(a), xp.logaddexp.reduce(a[:0] * 1.0)", bools(3)),
    case("xp.subtract.reduce(a), xp.divide.reduce(a, 1, keepdims=True), xp.subtract.reduce(a, initial=2, where=b), xp.subtract.reduce(a[0])", A, MASK),
    case("np.add.reduce(a, out=b), np.subtract.reduce(a, 1, 'f4', c)", A, floats(3), floats(5, dtype="f4")),
    case("xp.subtract.reduce(a, None)", A, raises=ValueError),
    case("xp.power.reduce(a, 1)", [[2, 1], [2, 1], [2, -1]], raises=ValueError),
    case("xp.sin.reduce(a)", POSITIVE, raises=ValueError),
    case("xp.bitwise_or.reduce(a)", POSITIVE, raises=TypeError),
    case("xp.subtract.outer(a, b), np.less.outer(b, a), xp.multiply.outer(2, b), xp.add.outer(b, [1, 2], dtype='f4')", A, ints(4)),
    case("xp.sin.outer(a, a)", POSITIVE, raises=ValueError),

    case("xp.ptp(a), xp.ptp(a, 0, keepdims=True), xp.average(a), xp.average(a, 1, returned=True), xp.average(a, returned=True)", COUNTS),
    case("xp.average(a, 0, b, True), xp.average(a, weights=a * a, keepdims=True)", A, POSITIVE),
    case("xp.average(a, (2, 0), b)", CUBE, ints(4, 3, low=1, dtype="i1")),
    case("xp.average(a, weights=b)", A, POSITIVE, raises=TypeError),
    case("xp.average(a, 1, b)", A, POSITIVE, raises=ValueError),
    case("xp.average(a, weights=a * 0)", POSITIVE, raises=ZeroDivisionError),
    case("xp.cov(a), xp.cov(a, rowvar=False, bias=True), xp.cov(a[0]), xp.cov(a.real, dtype='f4')", Z),
    case("xp.cov(a.T, fweights=b, aweights=c), xp.cov(a.T, ddof=2, fweights=b)", A, COUNTS[:, 0], POSITIVE),
    case("xp.cov(a, b, False), xp.corrcoef(a, rowvar=False), xp.corrcoef(b, b * b), xp.corrcoef(b)", A, POSITIVE),
    case("xp.corrcoef(a)", Z),
    case("xp.cov(a)", CUBE, raises=ValueError),
    case("xp.cov(a, aweights=-a)", POSITIVE, raises=ValueError),
    case("xp.cov(a, fweights=a)", POSITIVE, raises=TypeError),

    case("xp.isclose(a, b), xp.isclose(a, b, 0, 0, True), xp.isclose(a, 0), xp.isclose(a, 2, atol=abs(b)), xp.isclose(1, 1.0)", WILD, WILD * (1 + 1e-7)),
    case("xp.allclose(a, b), xp.allclose(a, b, equal_nan=True), xp.array_equal(a, a), xp.array_equal(a, b, True), xp.array_equal(a, a[1:])", WILD, WILD),
    case("xp.array_equiv(a * 0, [0, 0, 0]), xp.array_equiv(a, a[0]), xp.array_equiv(a, a.T), xp.array_equal(a, a + 0.0)", COUNTS),
    case("xp.isclose(a, a.T)", A, raises=ValueError),

    case("xp.angle(a), xp.angle(a.real, True), xp.sinc(a), xp.iscomplex(a.round()), xp.isreal(a.round()), xp.real_if_close(a), xp.real_if_close(a.real + 1e-15j)", Z),
    case("xp.sinc(a), xp.i0(a), xp.fix(a), xp.isposinf(a), xp.isneginf(a), xp.iscomplex(a), xp.nan_to_num(a), xp.nan_to_num(a, False, 1, 2, 3)", WILD.astype("f4")),
    case("xp.sinc(a), xp.i0(a), xp.fix(a), xp.angle(a), xp.isposinf(a), xp.nan_to_num(a), xp.sinc(0.5), xp.angle(1j), xp.i0(a[0])", ints(5)),
    case("xp.isposinf(a)", Z, raises=TypeError),
    case("xp.i0(a)", Z, raises=TypeError),

    case("xp.piecewise(a, [a < -1, a > 0], [lambda v, k: k * v, 7, lambda v, k: xp.sin(v)], 3), xp.piecewise(a, [a > 9], [lambda v: 1 / 0])", A),
    case("xp.piecewise(a, [a < 0], [1, 2, 3])", POSITIVE, raises=ValueError),
    case("xp.vectorize(lambda p, q: p if p > q else xp.zeros(2).sum())(a, q=b), xp.vectorize(divmod)(b, 2), xp.vectorize(otypes='f', excluded=[1])(round)(a, 1)", A + 3, ints(3, high=2)),
    case("xp.vectorize(lambda p: 1 // p)(a)", [1, 2, 3, 0], raises=ZeroDivisionError),
    case("xp.vectorize(abs)(a)", floats(0), raises=ValueError),
    case("xp.apply_along_axis(lambda v: xp.asarray(v).max(), 0, a), xp.apply_along_axis(lambda v, k: v[:, None] * k, 1, a, np.arange(3))", CUBE),
    case("xp.apply_along_axis(lambda v: 1 // int(v[0]), 1, a)", [[1], [2], [0]], raises=ZeroDivisionError),

    case("xp.result_type(a, 1.0), xp.result_type(a, b, 'i1'), xp.can_cast(a, 'f8'), xp.can_cast(a, b.dtype), xp.finfo(a.dtype).eps, xp.iinfo(b.dtype).max", floats(3, dtype="f4"), ints(3)),
    case("xp.isdtype(a.dtype, ('bool', 'complex floating')), xp.isdtype(a.dtype, np.float32), xp.issubdtype(a.dtype, np.inexact), xp.issubdtype('f4', np.integer)", Z),
    case("xp.isscalar(a), xp.isscalar(a.sum()), xp.isscalar(1), xp.iscomplexobj(a), xp.iscomplexobj([a[0].real]), xp.isrealobj(a.real)", Z),
    case("xp.shares_memory(a, a.T), xp.shares_memory(a[::2], a[1::2]), xp.may_share_memory(a[::2], a[1::2]), xp.shares_memory(a, a + 0), xp.shares_memory(a.reshape(3, 5), a[4])", A),
    case("[(x.flags.c_contiguous, x.flags['F'], x.flags.writeable, x.flags['OWNDATA']) for x in (a, a.T, a[::2], xp.broadcast_to(a, (2, 5, 3)), xp.ascontiguousarray(a.T), xp.asfortranarray(a))]", A),
    case("a.view('i8') + 0, a.T.view(), a[0, 0].view('u8'), put(a.view('u8'), np.s_[1:], 0), xp.from_dlpack(a), xp.from_dlpack(np.arange(3)), a.to_device(a.device)", A, exact=True),

    case("xp.vectorize(xp.dot, signature='(n),(n)->()')(a, b), xp.vectorize(np.convolve, signature='(n), (m) -> (k)')(a[:, None], a[:2, :2])", A, floats(3)),
    case("xp.vectorize(lambda m, k, s: (m.T * k, m.sum() > s), signature='(i,j),()->(j,i),()', excluded=['s'])(a, b, s=0), xp.vectorize(sum, 'f', signature='(n)->()')(b)", CUBE, ints(3)),
    case("xp.vectorize(np.sort, 'd', signature='(n)->(n)')(a)", floats(0, 3)),
    case("xp.vectorize(np.unique, signature='(n)->(m)')(a)", [[1, 2, 3], [1, 2, 3], [3, 3, 4]], raises=ValueError),
    case("xp.vectorize(np.diff, signature='(n)->(n)')(a)", A, raises=ValueError),
    case("xp.vectorize(np.dot, signature='(n),(n)->()')(a, a.T)", A, raises=ValueError),
    case("xp.vectorize(np.dot, signature='(n),(n)->()')(a)", A, raises=TypeError),
    case("xp.vectorize(np.sum, signature='(m,n)->()')(a)", POSITIVE, raises=ValueError),
    case("xp.vectorize(np.sum, signature='n->')", raises=ValueError),

    case("xp.lib.scimath.sqrt(a), xp.lib.scimath.log(a), xp.lib.scimath.log2(b), xp.lib.scimath.log10(a), xp.lib.scimath.logn(2, a), np.emath.sqrt(b)", A.astype("f4"), POSITIVE),
    case("xp.lib.scimath.arccos(a), xp.lib.scimath.arcsin(a / 2), xp.lib.scimath.arctanh(a), xp.emath.sqrt(-4), xp.emath.sqrt([4, -1])", A),
    case("xp.lib.scimath.power(a, -2), xp.emath.power(a - 3, 0.5), xp.emath.power(a, 2), xp.emath.sqrt(-a.astype('i2')), xp.emath.power(-2, 2)", COUNTS),
    case("xp.packbits(a), xp.packbits(a, 0, 'little'), xp.packbits(a[:0], 1), xp.packbits(a[0, 0])", bools(11, 3)),
    case("xp.unpackbits(a), xp.unpackbits(a, 0, -3), xp.unpackbits(a, 1, 20, 'little')", ints(3, 2, dtype="u1")),
    case("xp.packbits(a)", POSITIVE, raises=TypeError),
    case("xp.unpackbits(a)", COUNTS, raises=TypeError),
    case("xp.common_type(a, b), xp.min_scalar_type(b.sum()), xp.min_scalar_type(a), xp.einsum_path('ij,jk,kl', a, a.T, a)[0]", A.astype("f4"), ints(3)),
    case("xp.array2string(a, precision=2), xp.array_repr(a), xp.array_str(a), list(xp.ndenumerate(a)), xp.broadcast(a, a[0]).shape, list(xp.broadcast(a, 1))", floats(2, 2)),
]  # fmt: skip
