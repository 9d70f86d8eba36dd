"""Arguments of all magnitudes for the math functions, and their errors against extended precision."""

import itertools
import math

import numpy as np

UNARY = [
    "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt", "sin", "cos", "tan",
    "arcsin", "arccos", "arctan", "sinh", "cosh", "tanh", "arcsinh", "arccosh", "arctanh",
]  # fmt: skip
BINARY = ["power", "hypot", "arctan2", "logaddexp", "logaddexp2"]
COMPLEX = [
    "multiply", "divide", "square", "reciprocal", "absolute", "sqrt",
    "exp", "log", "sin", "cos", "sinh", "cosh",
]  # fmt: skip
#: The functions of floats, and of integers, that are expanded and keep NumPy's bits.
EXACT = ["floor_divide", "remainder", "fmod", "nextafter", "spacing", "deg2rad", "rad2deg"]
WHOLE = [
    "floor_divide", "remainder", "fmod", "left_shift", "right_shift", "bitwise_count", "gcd", "lcm",
]  # fmt: skip


def special(dtype):
    """Return the values at which functions have cases of their own."""
    if dtype.kind in "iu":
        low, high, bits = np.iinfo(dtype).min, np.iinfo(dtype).max, 8 * dtype.itemsize
        near = np.array([0, 1, -1, 2, -2, 7, -7, bits - 1, bits, bits + 1]).astype(dtype)
        return np.concatenate([near, np.array([low, low + 1, high - 1, high], dtype)])
    info = np.finfo(dtype)
    edges = [info.smallest_subnormal, info.tiny, 1 - info.epsneg, 1 + info.eps, info.max]
    whole = [0, 1, 2, 3, 2 / info.eps - 1, 2 / info.eps]
    sizes = np.array([*edges, *whole, 0.5, 2.5, np.log(info.max) + 0.5, np.inf], info.dtype)
    values = np.concatenate([sizes, -sizes, [np.nan]]).astype(info.dtype)
    return (
        _paired(*(x.ravel() for x in np.meshgrid(values, values))) if dtype.kind == "c" else values
    )


def _paired(real, imag):
    return np.stack([real, imag], 1).view(f"c{2 * real.itemsize}").ravel()


def _families(dtype, count, rng):
    """Yield arrays of random values, each from a range where some function is delicate."""
    if dtype.kind in "iu":
        for _ in range(3):
            bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
            yield bits >> rng.integers(0, 8 * dtype.itemsize, count).astype(dtype)
        return
    if dtype.kind == "c":
        parts = (_families(np.finfo(dtype).dtype, count, rng) for _ in range(2))
        yield from itertools.starmap(_paired, zip(*parts, strict=True))
        yield np.exp(1j * rng.uniform(-4, 4, count) ** 9).astype(dtype)
        return
    info, sign = np.finfo(dtype), rng.choice([-1, 1], count)

    def sizes(low, high):
        return np.exp2(rng.uniform(low, high, count))

    reach = float(np.log(info.max))
    for values in (
        sign * sizes(info.minexp - info.nmant, info.maxexp - 0.01),
        sign * sizes(-30, 40),
        sign * (1 + rng.choice([-1, 1], count) * sizes(-info.nmant, 0)),
        sign * np.rint(sizes(0, 37)) * np.longdouble("1.57079632679489661923"),
        np.rint(rng.uniform(-40, 40, count)),
        *(rng.uniform(-r, r, count) for r in (1, 4, 25, 1.1 * reach, 1.6 * reach)),
    ):
        yield values.astype(dtype)


def arguments(arity, dtype, count):
    """Return seeded operands: special values in all pairs, and ``count`` from each pair of ranges."""
    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    if arity == 1:
        return [np.concatenate([special(dtype), *_families(dtype, 10 * count, rng)])]
    edges = special(dtype)[:: 7 if dtype.kind == "c" else 1]
    pairs = [[x.ravel() for x in np.meshgrid(edges, edges)]]
    pairs += itertools.product(*(_families(dtype, count, rng) for _ in range(2)))
    if dtype.kind == "f":  # Powers from underflow to overflow, and quotients that are almost whole.
        reach = 1.05 * math.log(np.finfo(dtype).max)
        with np.errstate(all="ignore"):
            for x in _families(dtype, count, rng):
                pairs.append((abs(x), rng.uniform(-reach, reach, count) / np.log(abs(x))))
                pairs.append((x * np.rint(np.exp2(rng.uniform(0, 54, count))), x))
            return [np.concatenate(column).astype(dtype) for column in zip(*pairs, strict=True)]
    return [np.concatenate(column) for column in zip(*pairs, strict=True)]


def bound(name, dtype):
    """Return the most units in the last place by which docs/jit.md lets a fused function miss."""
    return 8 if dtype.kind == "c" or name.startswith("logaddexp") else 4


def errors(found, name, *operands):
    """Return the error of each result in ulps. It is infinite for a wrong NaN, infinity or zero.

    The unit is that of the larger part of a complex result, and for a sum of exponentials that of
    the larger operand if that is more. A result that overflows inside NumPy may do so here too.
    """
    function, info = getattr(np, name), np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        own = function(*operands)
        exact = function(*(x.astype(np.result_type(x, np.longdouble)) for x in operands))
        assert own.dtype == found.dtype, name
        ours, theirs, true = (np.stack([z.real, z.imag]) for z in (found, own, exact))
        rounded = true.astype(info.dtype)
        size = np.where(np.isfinite(rounded), abs(rounded), 0).max(0)
        if name.startswith("logaddexp"):
            size = np.fmax(size, abs(np.maximum(*operands)))
        error = abs(ours - true) / np.spacing(np.minimum(size, info.max * (1 - info.eps)))
    error[~np.isfinite(error)] = np.inf
    error[(ours == rounded) & np.isinf(ours) | np.isnan(ours) & np.isnan(true)] = 0
    if name in ("multiply", "divide", "square", "reciprocal", "power") and found.dtype.kind == "c":
        error[(ours == theirs) & (error > bound(name, found.dtype))] = 0
        error[:, ~np.isfinite(own) & ~np.isfinite(found)] = 0
    else:  # C leaves the sign of a zero open beside an infinity or a NaN.
        plain = np.isfinite(operands[0]) | (operands[0].dtype.kind == "f")
        error[plain & (true == 0) & (ours == 0) & (np.signbit(ours) != np.signbit(true))] = np.inf
    return error.max(0).astype(float)


def assert_accurate(found, name, *operands):
    """Check a function's results against the bound."""
    error = errors(found, name, *operands)
    at = error.argmax()
    given = tuple(x[at] for x in operands)
    note = f"{name}{given} = {found[at]!r} misses by {error[at]:.1f} ulps"
    assert error[at] <= bound(name, found.dtype), note


def assert_same_bits(found, expected, note):
    """Compare values and the signs of zeros. Processors differ in the sign and payload of a NaN."""
    np.testing.assert_array_equal(found, expected, note, strict=True)
    if found.dtype.kind in "fc":
        ours, theirs = (x.view(x.real.dtype) for x in (found, expected))
        assert (np.isnan(ours) | (np.signbit(ours) == np.signbit(theirs))).all(), note
