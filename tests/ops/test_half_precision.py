"""bfloat16 is a dtype like any other, and both half types add in float32, whatever the layout."""

import subprocess
import sys

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.elementwise import half_precision
from hpctensor.sharding import cost
from hpctensor_kernels.formula import Formula
from tests.support.layouts import place, specs_for
from tests.support.recording import kernels

BF16 = np.dtype(ht.bfloat16)
halves = pytest.mark.parametrize("half", [np.dtype("f2"), BF16], ids=str)
rng = np.random.default_rng(0)
# Sums of their products are exact in float32, and far from that in either half type.
A, B = rng.integers(-100, 100, (2, 5, 90)) / 8
ROWS = rng.integers(0, 3, 90)


def assert_rounded(found, exact, half, note=""):
    """Check that a result is the exact one, rounded once."""
    expected = np.asarray(exact).astype(half)
    assert found.dtype == half, note
    np.testing.assert_array_equal(found.numpy().astype("f8"), expected.astype("f8"), note)


def added_at(xp, a, b):
    xp.add.at(total := a.T[:3].copy(), ROWS, b.T)
    return total


SUMS = [
    "a @ b.T", "xp.vdot(a, b)", "xp.einsum('ik,jk', a, b)", "xp.einsum('ik,jl->ij', a[:, :9], b[:, :9])",
    "a.sum(1)", "a.sum()", "a[:, :64].mean(1)", "a.cumsum(1)", "added_at(xp, a, b)",
    "xp.add.reduceat(a, [0, 40], 1)", "xp.convolve(a[0], b[0, :30])",
]  # fmt: skip


@pytest.mark.mpi
@halves
def test_sums_are_rounded_once_in_every_layout(mesh, half):
    specs = specs_for(mesh, A.astype(half))
    for text in SUMS:
        function = eval(f"lambda xp, a, b: {text}")
        for spec in specs[-4:]:
            a, b = place(A.astype(half), spec), place(B.astype(half), spec)
            assert_rounded(function(ht, a, b), function(np, A, B), half, f"{text} on {spec}")


@pytest.mark.mpi
def test_a_float16_total_is_whole_on_every_rank(mesh):
    a = ht.shard_tensor((A / 4).astype("f2"), mesh, [ht.Shard(1)] * mesh.ndim)
    assert a.sum(1).spec.is_replicated and (a @ a.T).sum(0).spec.is_replicated


@pytest.mark.mpi
@halves
def test_a_step_of_half_a_period_keeps_unwraps_gradient(mesh, half):
    gradient = ht.grad(lambda x: ht.unwrap(x, period=4).sum())(ht.asarray([0, 6, 7, 13], half))
    assert_rounded(gradient, np.ones(4), half)


@pytest.mark.mpi
@pytest.mark.one_rank
def test_large_bfloat16_functions_run_in_float32(mesh, monkeypatch):
    cast, sizes = half_precision.cast_block, []
    monkeypatch.setattr(
        half_precision, "cast_block", lambda x, to: sizes.append(x.size) or cast(x, to)
    )
    a = rng.normal(size=(131, 129)).astype(BF16)
    found = ht.tanh(ht.asarray(a, mesh=mesh.alone()).T)
    np.testing.assert_allclose(found.numpy().astype("f4"), np.tanh(a.T.astype("f4")), rtol=2**-8)
    assert found.dtype == BF16 and a.size in sizes


@pytest.mark.mpi
@pytest.mark.one_rank
@halves
def test_large_updates_in_place_go_by_compiled_strips(mesh, half, monkeypatch):
    def update(a, b):
        a += b
        a *= 0.3
        a -= b[0]
        a += a[::-1]
        return a

    run, strips = Formula.__call__, []
    monkeypatch.setattr(Formula, "__call__", lambda *given: strips.append(1) or run(*given))
    monkeypatch.setattr(half_precision, "_STRIP_SIZE", 10000)
    a, b = rng.normal(size=(2, 131, 129)).astype(half)
    found = update(*(ht.array(x, mesh=mesh.alone()) for x in (a, b)))
    assert_rounded(found, update(a, b), half)
    assert len(strips) >= 4 or mesh.device != "cpu"


@pytest.mark.mpi
@halves
def test_pending_sums_keep_float32_addends(mesh, half, monkeypatch):
    by = [[ht.Shard(dim)] * mesh.ndim for dim in (0, 1)]
    a, b = (ht.shard_tensor(x.astype(half), mesh, by[1]) for x in (A, B))
    pending = (a @ b.T).reshape(25, copy=True) - (-(b @ a.T)).reshape(25, copy=True)
    assert all(isinstance(placement, ht.Partial) for placement in pending.placements)
    assert_rounded(pending.reshard(by[0]), (A @ B.T + B @ A.T).ravel(), half)
    bias = ht.shard_tensor(A[0, :5].astype(half), mesh, [ht.Replicate()] * mesh.ndim)
    assert_rounded(ht.nn.functional.linear(a, b, bias), A @ B.T + A[0, :5], half)
    own = ht.from_local(np.full(3, 7, half), mesh.on("cpu"), [ht.Partial()] * mesh.ndim)
    assert_rounded(own + own, [14 * mesh.size] * 3, half)
    monkeypatch.setattr(cost, "GATHER_BYTES", 64)  # So that an operand is streamed in panels.
    assert_rounded(a[:4].reshard(by[0]) @ b.T.reshard(by[1]), A[:4] @ B.T, half)


@pytest.mark.mpi
@pytest.mark.one_rank
@halves
def test_large_products_of_any_shape_and_order(mesh, half):
    weight = rng.integers(-9, 9, (300, 601)).astype(half)
    w, turned = ht.asarray(weight), ht.asarray(weight.T.copy())
    for rows in 1, 3, 9:
        x = ht.asarray(given := rng.integers(-9, 9, (rows, 300)).astype(half))
        exact = given.astype("f8") @ weight.astype("f8")
        for found in x @ w, x @ turned.T, (w.T @ x.T).T, (turned @ x.T).T:
            assert_rounded(found, exact, half)


@pytest.mark.mpi
@halves
def test_statistics_neither_overflow_nor_stall(mesh, half):
    values = np.tile([-384.0, 640.0], 400)
    x = ht.asarray(values.astype(half))
    for name in "mean", "std", "nanstd", "linalg.norm":
        assert_rounded(eval(f"ht.{name}")(x), eval(f"np.{name}")(values), half, name)
    assert_rounded(ht.average(x, weights=abs(x)), np.average(values, weights=abs(values)), half)


@pytest.mark.mpi
@halves
def test_the_addends_of_a_gradient_are_rounded_once(mesh, half):
    x = ht.zeros((4, 2), half).requires_grad_()
    large, small = ht.asarray(4096, half), ht.asarray(1, half)
    for pick in (lambda: x), (lambda: x[:3]), (lambda: x[np.array([0, 1, 2])]):
        x.grad = None
        sum((pick() * factor).sum() for factor in [small] * 32 + [large]).backward()
        assert_rounded(x.grad[:3], np.full((3, 2), 4128), half)
    x.grad = None
    x[ht.asarray(np.ones(3000, int))].sum().backward()
    assert_rounded(x.grad[1], [3000, 3000], half)


@pytest.mark.mpi
@halves
def test_fused_and_compiled_operators_give_numpys_bits(mesh, half):
    def step(xp, a, b):
        c = xp.where(a > b, a * 0.1 + b, -abs(b) / 3)
        c[1:] -= a[:-1]
        return c, (c.astype("f8") * 1.1).astype(half), c + a.astype("f4")

    arrays = rng.normal(size=(2, 8, 8200)).astype(half)
    tensors, expected = [ht.asarray(x) for x in arrays], step(np, *arrays)
    with ht.profile() as p:
        fused = ht.jit(step)(ht, *tensors)
    assert 0 < kernels(p) <= 4
    for found, eager, wanted in zip(fused, step(ht, *tensors), expected, strict=True):
        assert_rounded(found, wanted, wanted.dtype)
        assert_rounded(eager, wanted, wanted.dtype)


@pytest.mark.mpi
def test_bfloat16_is_a_float(mesh):
    x = ht.asarray([1.5, -np.inf, np.nan, 3], "bfloat16", placements=[ht.Shard(0)] * mesh.ndim)
    weak = (
        x * 2.5,
        1 - x,
        x * ht.bfloat16(2),
        x[3:].clip(0, 0.5),
        ht.where(x == 3, x, 0.5),
        x.round(1),
    )
    assert {y.dtype for y in weak} == {BF16} and "dtype=bfloat16" in repr(x)
    for other in "?", "i1", "i4", "f2", "f4", "c8":
        assert (x + ht.ones(4, other)).dtype == np.result_type(BF16, other)
    assert ht.nan_to_num(x).tolist() == [1.5, float(ht.finfo(x).min), 0, 3]
    assert ht.sort(x)[:3].tolist() == [-np.inf, 1.5, 3] and float(ht.nansum(x[2:])) == 3
    assert ht.isdtype(x.dtype, ("bool", "real floating")) and not ht.isdtype(x.dtype, np.float16)
    assert ht.issubdtype(ht.bfloat16, np.floating) and not ht.issubdtype(BF16, np.integer)
    assert ht.fft.fft(x[3:]).dtype == "c8"
    uniform = ht.random.default_rng(0).random(5000, ht.bfloat16)
    assert uniform.dtype == BF16 and float(uniform.max()) == 1 - 2**-8
    ht.testing.assert_array_max_ulp(x[3:], x[3:] + 2**-6)
    with pytest.raises(AssertionError, match=r"difference among violations: 0\.25"):
        ht.testing.assert_allclose(x[3:], x[3:] + 0.25)
    with pytest.raises(TypeError, match="bfloat16 is unsupported in linalg"):
        ht.linalg.inv(ht.eye(2, dtype=BF16))


def test_ml_dtypes_loads_only_when_bfloat16_is_named():
    program = """
import sys, hpctensor as ht
assert "ml_dtypes" not in sys.modules
assert ht.result_type("bfloat16", 1.0) == ht.bfloat16
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
