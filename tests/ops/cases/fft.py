from tests.support.cases import bools, case, floats, ints

R, C = floats(5, 6), floats(5, 4, dtype="c16")
CASES = [
    case("xp.fft.fft(a), xp.fft.ifft(a, 7, 0, 'ortho'), xp.fft.fft(a, 3, norm='forward'), xp.fft.irfft(a), xp.fft.hfft(a, 5, 0)", C),
    case("xp.fft.rfft(a), xp.fft.rfft(a, 9, 0), xp.fft.ihfft(a, norm='ortho'), xp.fft.irfft(a, 1), np.fft.fft(a[::-1])", R),
    case("xp.fft.fft2(a), xp.fft.ifft2(a, (3, 6)), xp.fft.rfft2(a.real), xp.fft.irfft2(a, (4, 7), norm='forward')", C),
    case("xp.fft.fftn(a), xp.fft.ifftn(a, axes=(2, 0)), xp.fft.rfftn(a), xp.fft.irfftn(a), xp.fft.rfftn(a, (2, -1), (1, 0))", floats(3, 5, 4)),
    case("xp.fft.fftn(a, (3, 7), (0, 0)), xp.fft.rfftn(a, axes=(1, 1)), xp.fft.irfftn(a, axes=(0, 1, 0)), xp.fft.fftn(a, axes=())", R),
    case("xp.fft.fft(a), xp.fft.rfft(a, 4), xp.fft.irfft(a, 9), xp.fft.fft(a[:1]), xp.fft.fft(a[:0], 3), xp.fft.fft([1, 2])", floats(7)),
    case("xp.fft.fft(a), xp.fft.irfft(a), xp.fft.rfft(b), xp.fft.hfft(b), xp.fft.fft(c).dtype, xp.fft.irfft(c), xp.fft.ifft(d)", ints(5, dtype="i1"), floats(6, dtype="f4"), floats(4, dtype="f2"), bools(3)),
    case("xp.fft.fft(a), xp.fft.rfft(a), xp.fft.fft(b.T).strides", floats(0, 3), R),
    # Too long to gather: lengths with factors, and primes.
    case("xp.fft.fft(a), xp.fft.ifft(a, 2053), xp.fft.irfft(a), xp.fft.hfft(a, 1013, norm='ortho'), xp.fft.irfft(a, 45)", floats(2100, dtype="c16")),
    case("xp.fft.rfft(a), xp.fft.ihfft(a, 2310), xp.fft.fft(a, 2, norm='forward')", floats(2063, dtype="f4")),
    case("xp.fft.rfftn(a), xp.fft.ifft(a, 2111, 1), xp.fft.fft(a.T, axis=0)", floats(1, 2070)),
    case("xp.fft.fft(a, out=a) is a, xp.fft.irfft(a, 6, out=b) is b", C, R),
    case("xp.fft.fftfreq(7), xp.fft.fftfreq(8, 0.3), xp.fft.fftfreq(1), xp.fft.rfftfreq(7, 2), xp.fft.rfftfreq(np.int8(8))", exact=True),
    case("xp.fft.fftshift(a), xp.fft.ifftshift(a), xp.fft.fftshift(a, 0), xp.fft.ifftshift(a, (-1,)), xp.fft.fftshift(a, ())", R, exact=True),
    case("xp.fft.fft(a, 0)", R, raises=ValueError),
    case("xp.fft.fft(a, 2.0)", R, raises=TypeError),
    case("xp.fft.fft(a, axis=2)", R, raises=IndexError),
    case("xp.fft.fft(a, norm='both')", R, raises=ValueError),
    case("xp.fft.fft(a, out=a)", R, raises=TypeError),
    case("xp.fft.fft(a, 3, out=a)", C, raises=ValueError),
    case("xp.fft.rfft(a)", C, raises=TypeError),
    case("xp.fft.irfft(a[:, :1])", C, raises=ValueError),
    case("xp.fft.fftn(a, (2,), (0, 1))", R, raises=ValueError),
    case("xp.fft.rfftn(a, axes=())", R, raises=IndexError),
    case("xp.fft.fft2(a[0])", R, raises=IndexError),
    case("xp.fft.fftfreq(2.0)", raises=ValueError),
    case("xp.fft.fftfreq(-2)", raises=ValueError),
    case("xp.fft.fftfreq(0)", raises=ZeroDivisionError),
]  # fmt: skip
