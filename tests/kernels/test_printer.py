"""The CPU's printed loops against NumPy: every way of walking a row, at every length."""

import numpy as np
import pytest

from hpctensor_kernels import cpu
from hpctensor_kernels.cpu import printer, variants
from hpctensor_kernels.expr import Expr, Kernel, Store, where
from hpctensor_kernels.formula import whole_nest
from hpctensor_kernels.loops import Nest, Place

LENGTHS = (1, 2, 3, 7, 8, 9, 31, 33, 64, 67, 300)
AXES = ((1, 0), (0, 1))


def values(rng, shape, dtype):
    parts = rng.integers(-3, 4, (2, *shape))
    return (parts[0] + 1j * parts[1] if np.dtype(dtype).kind == "c" else parts[0]).astype(dtype)


def launch(stores, arrays, params=(), **options):
    dtypes = tuple(array.dtype for array in arrays)
    kernel = Kernel(dtypes, tuple(x.dtype for x in params), dtypes, tuple(stores), **options)
    nest = whole_nest(arrays[0].shape, len(arrays))
    cpu.bind(kernel, [nest], [array.strides for array in arrays])(*arrays, *params)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("dtype", "step"),
    [*((d, 1) for d in "?bHilfdFD"), *((d, s) for d in "?fD" for s in (-1, 2, -3, 7))],
)
def test_each_point_is_done_once_and_no_other_is_touched(dtype, step, in_place):
    rng = np.random.default_rng(0)
    a, b, c = (Expr("load", dtype, value=k) for k in range(3))
    scalar, k = Expr("param", dtype, value=0), np.dtype(dtype).type(3)
    new = a * scalar + (c if in_place else b)
    for n in LENGTHS:
        whole = values(rng, (4, 3, abs(step) * n + 5), dtype)
        wanted = whole.copy()
        ours, theirs = ([x[:, 2:-3][:, ::step] for x in both] for both in (whole, wanted))
        ours[1], theirs[1] = (np.broadcast_to(x[1][:, :1], (3, n)) for x in (ours, theirs))
        launch([Store(2, new), Store(3, where(new.eq(b), a, new))], ours, [k])
        x, y, z, w = theirs
        z[...] = x * k + (z if in_place else y)
        w[...] = np.where(z == y, x, z)
        np.testing.assert_array_equal(whole, wanted)


@pytest.mark.parametrize("dtype", "fd")
def test_nontemporal_stores_take_any_alignment(dtype, monkeypatch):
    zen, used, address = variants.host()._replace(gains_by_nontemporal=True), [], printer.address
    monkeypatch.setattr(variants, "host", lambda: zen)
    monkeypatch.setattr(variants, "UNCACHED_BYTES", 0)
    monkeypatch.setattr(printer, "address", lambda k, v: used.append(v) or address(k, v))
    rng, a = np.random.default_rng(0), Expr("load", dtype, value=0)
    for n in (64, 67, 128, 300):
        for skew in (0, 1, 5):  # Odd rows go through every alignment, and a skew parts the results.
            whole = values(rng, (3, 16, 321), dtype)
            wanted = whole.copy()
            (x, y, z), (p, q, r) = (
                (w[0, :, :n], w[1, :, 2 : 2 + n], w[2, :, 2 + skew : 2 + skew + n])
                for w in (whole, wanted)
            )
            launch([Store(1, a + a), Store(2, a * a)], [x, y, z])
            q[...], r[...] = p + p, p * p
            np.testing.assert_array_equal(whole, wanted)
    assert used and all(variant.nontemporal for variant in used)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("how", "dtype"),
    [(how, d) for how in ("add", "multiply", "maximum", "minimum") for d in "?if"] + [("add", "D")],
)
def test_reductions_count_each_point_once(how, dtype, axis):
    rng = np.random.default_rng(1)
    for n in LENGTHS:
        x = values(rng, (3, n), dtype)
        if dtype == "f":
            x = np.sign(x + 0.5) if how == "multiply" else x
            x[0, n // 2] = np.nan
        total = values(rng, (1, n) if axis == 0 else (3, 1), dtype)
        fold = getattr(np, how)
        wanted = fold(total, fold.reduce(x, axis, x.dtype, keepdims=True))
        spread = np.lib.stride_tricks.as_strided(
            total, x.shape, [by * (dim != axis) for dim, by in enumerate(total.strides)]
        )
        launch([Store(1, Expr("load", dtype, value=0), how)], [x, spread])
        np.testing.assert_array_equal(total, wanted)


def test_a_product_keeps_its_order():
    x, total = np.tile([1e200, 1e-200], (1, 100)), np.ones(1)
    spread = np.lib.stride_tricks.as_strided(total, x.shape, (0, 0))
    launch([Store(1, Expr("load", float, value=0), "multiply")], [x, spread])
    assert total[0] == x.prod()


@pytest.mark.parametrize("dtype", "fd")
def test_the_library_is_called_in_just_the_rare_lanes(dtype):
    x = Expr("load", dtype, value=0)
    value = Expr("library", dtype, (x > 2, -x, x, x.like(2)), "fmod")
    for n in LENGTHS:
        given = values(np.random.default_rng(n), (n,), dtype)
        launch([Store(1, value)], [given, out := np.empty_like(given)])
        np.testing.assert_array_equal(out, np.where(given > 2, 1, -given))


def test_flushing_subnormals_ends_with_the_kernel():
    x, out = np.full(40, 1e-30, "f"), np.empty(40, "f")
    stores = [Store(1, Expr("load", "f", value=0) * 1e-10)]
    launch(stores, [x, out], flush_subnormals=True)
    assert not out.any() and (x * 1e-10).all()
    launch(stores, [x, out])
    assert out.all()


def test_a_kernel_refuses_other_arguments():
    kernel = Kernel(*[(np.dtype(float),)] * 3, (Store(0, Expr("param", float, value=0)),))
    run, x = cpu.bind(kernel, [whole_nest((3,), 1)], [(8,)]), np.zeros(3)
    for args in [(x,), (x, 1.0, 1.0), ([0.0] * 3, 1.0), (x, "one")]:
        with pytest.raises(TypeError):
            run(*args)
    assert not x.any()


@pytest.mark.parametrize("in_place", [False, True])
def test_many_accesses_share_addresses_and_are_prefetched(in_place):
    """A stencil over 25 rows and 5 columns of one array, beside a second with other strides."""
    rng, shifts = np.random.default_rng(2), [(i, j) for i in range(25) for j in (0, 1, 4, 9, 20)]
    loads = [Expr("load", float, value=k) for k in range(len(shifts) + 1)]
    total = sum((x * k for k, x in enumerate(loads[: len(shifts) + in_place])), loads[0])
    dtypes = (np.dtype(float),) * (len(loads) + 1)
    kernel = Kernel(dtypes[:2], (), dtypes, (Store(len(loads), total),))
    for n in (5, 64, 131):
        u, out = values(rng, (27, n + 20), float), values(rng, (3, n), float)
        terms = [u[i : i + 3, j : j + n] for i, j in shifts] + [out.copy()] * in_place
        places = [Place(0, shift, AXES) for shift in shifts] + [Place(1, (0, 0), AXES)] * 2
        cpu.bind(kernel, [Nest((3, n), tuple(places))], [u.strides, out.strides])(u, out)
        np.testing.assert_array_equal(out, sum((x * k for k, x in enumerate(terms)), terms[0]))


@pytest.mark.parametrize("shape", [(256, 2), (1000, 3), (2, 513, 4)])
def test_very_short_rows_are_done_as_columns(shape):
    rng, spread = np.random.default_rng(3), np.lib.stride_tricks.as_strided
    x, row, totals = values(rng, shape, float), values(rng, shape[-1:], float), np.zeros(shape[-1])
    a, b = (Expr("load", float, value=k) for k in range(2))
    wanted = x * row + 1
    wide = [spread(y, shape, (*[0] * (len(shape) - 1), 8)) for y in (row, totals)]
    launch([Store(0, a * b + 1), Store(2, a * b + 1, "add")], [x, *wide])
    np.testing.assert_array_equal(x, wanted)
    np.testing.assert_array_equal(totals, wanted.reshape(-1, shape[-1]).sum(0))
