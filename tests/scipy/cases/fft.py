"""Fourier, cosine and sine transforms."""

from tests.support.cases import case, floats, ints

REAL, COMPLEX = floats(5, 6), floats(4, 3, 5, dtype="c16")

CASES = [
    case("sp.fft.fft(a, 7, 0, 'ortho', workers=-1), sp.fft.ifft(a, overwrite_x=False)", REAL),
    case("sp.fft.rfft(a, axis=0), sp.fft.irfft(a, 5, 0), sp.fft.hfft(a), sp.fft.ihfft(a)", REAL),
    case("sp.fft.irfft(a), sp.fft.dct(a)", floats(3, 4, dtype="f2")),
    case("sp.fft.fft2(a), sp.fft.ifft2(a), sp.fft.fftn(a, (2, -1)), sp.fft.ifftn(a, axes=0)", COMPLEX),
    case("sp.fft.rfft2(a), sp.fft.rfftn(a, (3, 8)), sp.fft.ihfft2(a), sp.fft.ihfftn(a, axes=(1, 0))", REAL),
    case("sp.fft.irfft2(a), sp.fft.irfftn(a), sp.fft.hfft2(a), sp.fft.hfftn(a, (3, 5), (2, 0), 'forward')", COMPLEX),
    case("sp.fft.fftshift(a), sp.fft.ifftshift(a, 0), sp.fft.fftfreq(5, 0.5), sp.fft.rfftfreq(6)", REAL),
    case("[sp.fft.dctn(a, type) for type in (1, 2, 3, 4)]", REAL),
    case("[sp.fft.idstn(a, type, norm='ortho') for type in (1, 2, 3, 4)]", REAL),
    case("sp.fft.dct(a, 3, 7, 0, orthogonalize=True), sp.fft.idct(a, 1, 3, 0, 'forward')", ints(5, 2, dtype="i2")),
    case("sp.fft.dst(a, 2, norm='ortho', orthogonalize=False), sp.fft.idst(a, 4, 9)", floats(3, dtype="f4")),
    case("sp.fft.dstn(a, 1, (3, 6), (0, 2)), sp.fft.idctn(a, axes=1), sp.fft.dctn(a, axes=())", COMPLEX),
    case("sp.fft.rfft(a)", COMPLEX, raises=TypeError),
    case("sp.fft.rfftn(a, axes=())", REAL, raises=ValueError),
    case("sp.fft.fftn(a, axes=(0, -2))", REAL, raises=ValueError),
    case("sp.fft.fft(a, plan=1)", REAL, raises=NotImplementedError),
    case("sp.fft.fft(a, workers=0)", REAL, raises=ValueError),
    case("sp.fft.dct(a, 5)", REAL, raises=ValueError),
    case("sp.fft.dct(a, 1, n=1)", REAL, raises=RuntimeError),
    case("sp.fft.dst(a, n=0)", REAL, raises=ValueError),
    case("sp.fft.dst(a, axis=2)", REAL, raises=IndexError),
    case("sp.fft.dctn(a, s=(2,), axes=(0, 1))", REAL, raises=ValueError),
    case("sp.fft.idct(a, norm='unitary')", REAL, raises=ValueError),
    case("sp.fftpack.fft(a, 7, 0), sp.fftpack.ifft(a), sp.fftpack.fft2(a, shape=(4, 7)), sp.fftpack.ifft2(a)", REAL),
    case("sp.fftpack.fftn(a, (2, 3)), sp.fftpack.ifftn(a, axes=0), sp.fftpack.dctn(a), sp.fftpack.dstn(a, 1)", REAL),
    case("sp.fftpack.dct(a), sp.fftpack.dst(a), sp.fftpack.idct(a, axis=0), sp.fftpack.idst(a, 3, norm='ortho')", REAL),
    case("sp.fftpack.idctn(a, 1), sp.fftpack.idstn(a, shape=(4, 7))", REAL),
    case("sp.fftpack.fftshift(a), sp.fftpack.ifftshift(a), sp.fftpack.fftfreq(5, 0.5)", REAL),
    case("[sp.fftpack.diff(x, k, 3.0) for x, k in ((a, 2), (a, -1), (a[1:] * 1j, 3))]", floats(6)),
    case("sp.fftpack.fftn(a, (3,))", REAL, raises=ValueError),
]  # fmt: skip
