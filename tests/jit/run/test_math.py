"""Every ufunc fuses, with NumPy's bits or within the bound that docs/jit.md states."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor_kernels.expr import QUICK_EXPONENTS
from tests.support import accuracy
from tests.support.accuracy import arguments, assert_accurate, assert_same_bits
from tests.support.device import DEVICE

pytestmark = [pytest.mark.mpi, pytest.mark.one_rank]
on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has its own library, and no subnormals")

COUNT = 150
INTEGERS = ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]


def fused(function, *arrays):
    """Return the results of a function of NumPy's functions, all of which must run in one kernel."""

    def step(*tensors):
        return function(*(+x for x in tensors))

    tensors = [ht.asarray(x) for x in arrays]
    with ht.profile() as p:
        results = ht.jit(step)(*tensors)
    assert {name: row.calls for name, row in p.operators.items()} == {"jit step": 1}
    return [result.numpy() for result in results]


def each_fused(names, dtype):
    """Yield each ufunc's name, its fused results and its operands."""
    for arity in (1, 2):
        chosen = [name for name in names if getattr(np, name).nin == arity]
        operands = arguments(arity, dtype, COUNT)
        found = fused(
            lambda *x, chosen=chosen: [getattr(np, name)(*x) for name in chosen], *operands
        )
        yield from ((name, one, operands) for name, one in zip(chosen, found, strict=True))


def assert_exact(function, *arrays):
    with np.errstate(all="ignore"):
        expected = function(*arrays)
    for k, pair in enumerate(zip(fused(function, *arrays), expected, strict=True)):
        assert_same_bits(*pair, f"result {k}")


def test_every_ufunc_has_a_scalar_form():
    rows = [row for row in vars(operators).values() if isinstance(row, Ufunc) and row._native]
    assert [row for row in rows if row._scalar is None] == []


@on_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16"])
def test_functions_are_within_the_bound(line, dtype):
    names = accuracy.COMPLEX if dtype[0] == "c" else accuracy.UNARY + accuracy.BINARY
    for name, found, operands in each_fused(names, dtype):
        assert_accurate(found, name, *operands)


@on_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8", *INTEGERS])
def test_division_and_functions_of_bits_are_exact(line, dtype):
    names = accuracy.EXACT if dtype[0] == "f" else accuracy.WHOLE
    for name, found, operands in each_fused(names, dtype):
        with np.errstate(all="ignore"):
            assert_same_bits(found, getattr(np, name)(*operands), name)


@on_cpu
@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_division_by_a_scalar_is_exact(line, dtype):
    (x,) = arguments(1, dtype, COUNT)
    for b in x[:40]:
        assert_exact(lambda x, b=b: (x // b, x % b, np.fmod(x, b)), x)


@on_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_floats_come_apart_and_together_exactly(line, dtype):
    (x,) = arguments(1, dtype, COUNT)
    n = np.random.default_rng(0).integers(-2200, 2200, len(x)) >> np.arange(len(x)) % 4
    n[::50] <<= 45

    def parts(x, n):
        return (
            *np.frexp(x),
            *np.modf(x),
            np.ldexp(x, n),
            np.ldexp(x, n.astype("i4")),
            np.ldexp(x, -9),
        )

    assert_exact(parts, x, n)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_casts_to_integers_are_exact_in_range(line, dtype):
    (x,) = arguments(1, dtype, COUNT)
    x = np.concatenate([x, np.array([-(2.0**63), -(2.0**31), 2.0**63, 1.5 * 2.0**63], dtype)])
    for to, found in zip(
        INTEGERS, fused(lambda x: [x.astype(t) for t in INTEGERS], x), strict=True
    ):
        fits = (np.trunc(x) >= np.iinfo(to).min) & (x < np.iinfo(to).max + 1.0)
        assert_same_bits(found[fits], x[fits].astype(to), to)


@on_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_scalar_exponents(line, dtype):
    (x,), exponents = arguments(1, dtype, COUNT), [*sorted(QUICK_EXPONENTS - {0.5}), 7, -0.3]
    *powers, root = fused(lambda x: [np.power(x, y) for y in [*exponents, 0.5]], x)
    for y, found in zip(exponents, powers, strict=True):
        assert_accurate(found, "power", x, np.full_like(x, y))
    with np.errstate(all="ignore"):
        assert_same_bits(root, np.power(x, 0.5), "root")


@on_cpu
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_results_that_are_whole_numbers_are_exact(line, dtype):
    k = np.arange(64) % 11

    def whole(k, ten, two, cube):
        return np.log10(ten), np.log2(two), np.exp2(k), 10**k, 3**k, np.cbrt(cube), np.cos(k - k)

    found = fused(whole, *(x.astype(dtype) for x in (k, 10**k, 2**k, k**3)))
    np.testing.assert_array_equal(found, [k, k, 2**k, 10**k, 3**k, k, k**0])


@on_cpu
def test_small_powers_of_complex_numbers(line):
    (z,) = arguments(1, "c16", COUNT)
    for y, found in enumerate(fused(lambda z: (z**2.0, z**3, z**4), z), 2):
        assert_accurate(found, "power", z, np.full_like(z, y))


def test_integers_to_constant_powers_wrap(line):
    def powers(a, b):
        return a**0, a**3, a**64, np.power(b, 2), b ** np.int64(5), (a > 0) ** 3

    assert_exact(powers, *(np.resize(accuracy.special(np.dtype(t)), 70) for t in ("i8", "u1")))


@pytest.mark.parametrize("exponent", [lambda x: -1, lambda x: 5 - x], ids=["scalar", "tensor"])
def test_a_negative_power_of_integers_raises_in_the_callers_try(line, exponent):
    @ht.jit
    def step(x):
        try:
            return (x + 1) ** exponent(x)
        except ValueError:
            return x * 2

    for _ in range(4):
        assert step(ht.arange(8)).tolist() == list(range(0, 16, 2))


RAISING = {
    "arcsin": lambda x: np.arcsin(x + 2),
    "power": lambda x: (x + 10) ** 400.0,
    "constant power": lambda x: (x * 0) ** -2,
    "floor_divide": lambda x: x // (x * 0),
    "integer remainder": lambda x: x.astype(int) % 0,
    "cast": lambda x: (x + np.nan).astype(int),
    "complex quotient": lambda x: (x + 1j) / 0,
}


@on_cpu
@pytest.mark.parametrize("name", RAISING)
def test_a_strict_errstate_still_raises(line, name):
    x = ht.arange(1.0, 2.0 * line.size)
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        ht.jit(RAISING[name])(x)
