"""Generated kernels give NumPy's bits."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops.elementwise import operators
from hpctensor.ops.elementwise.ufunc import Ufunc
from hpctensor_kernels.cpu import launch, threads
from tests.support import accuracy
from tests.support.device import DEVICE
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.one_rank]

APPROXIMATE = (*accuracy.UNARY, *accuracy.BINARY, "float_power")
FUSING = {
    row.__name__: row
    for row in vars(operators).values()
    if isinstance(row, Ufunc) and row._scalar and row._native and row.__name__ not in APPROXIMATE
}


def awkward(dtype):
    if dtype.kind in "biu":
        ends = [0, 1] if dtype.kind == "b" else [np.iinfo(dtype).min, np.iinfo(dtype).max]
        return np.array([*ends, 0, 1, 3, 100], dtype)
    values = np.array([0.0, 0.1, -2.5, 3.5, 1e30, 1e-40, np.inf, -np.inf, np.nan], dtype)
    if DEVICE != "cpu":  # CuPy's kernels take subnormal float32 values for zero.
        values[5] = 0.5
    return values * (1 - 2j) if dtype.kind == "c" else values


@pytest.mark.parametrize(
    "dtype", list(map(np.dtype, ["?", "i1", "u8", "f2", "f4", "f8", "c16"])), ids=str
)
def test_every_fusing_operator_equals_numpy(line, dtype):
    def everything(xp, a, b, k):
        results = [
            xp.where(a, b, 1),
            a * 0.1,
            a.real.astype("f4") / k,
            (a + a).sum(),
            (a + b).max(0),
        ]
        for name, row in FUSING.items():
            try:
                results.append(getattr(xp, name)(*(a, b)[: row.nin]))
            except TypeError:
                results.append(None)
        return results

    with np.errstate(all="ignore"):
        a, b = np.meshgrid(awkward(dtype), awkward(dtype))
        found = ht.jit(everything)(ht, ht.asarray(a), ht.asarray(b), 0.3)
        expected = everything(np, a, b, 0.3)
    for name, ours, theirs in zip([*range(5), *FUSING], found, expected, strict=True):
        if dtype.kind != "c" or name not in accuracy.COMPLEX:
            assert_matches(ours, theirs, exact=name != 3, note=str(name))


@pytest.mark.skipif(DEVICE != "cpu", reason="these are the CPU's threads")
def test_large_kernels_share_their_work_among_threads(line, monkeypatch):
    monkeypatch.setattr(threads, "count", 3)
    monkeypatch.setattr(launch, "THREAD_POINTS", 10)
    calls, run = [], threads.run_all
    monkeypatch.setattr(threads, "run_all", lambda f, c: (calls.append(len(c)), run(f, c)))

    def work(x):
        y = x[1:] * 2 - x[:-1]
        return y, y.sum(), y.max(0), y.prod(1)

    array = np.random.default_rng(1).random((50, 7))
    assert_matches(ht.jit(work)(ht.asarray(array)), work(array))
    assert calls == [3]


@pytest.mark.skipif(DEVICE != "cpu", reason="this is for the CPU's caches")
def test_wide_planes_are_swept_in_strips(line, monkeypatch):
    monkeypatch.setattr(launch, "STRIP_BYTES", 0)

    def work(v):
        return v[1:, 1:, 1:] - v[:-1, 1:, 1:] * v[1:, :-1, 1:] + v[1:, 1:, :-1]

    array = np.random.default_rng(2).random((4, 21, 70))
    assert_matches(ht.jit(work)(ht.asarray(array)), work(array), exact=True)


@pytest.mark.parametrize("lone", [True, False])
def test_subnormals_are_flushed_only_where_that_is_asked_for(line, lone):
    def decay(x):
        return x * 1e-300 if lone else ht.roll(x, 1) * 1e-300 + 0.0

    x = ht.full(50, 1e-10)
    plain, flushing = ht.jit(decay), ht.jit(flush_subnormals=True)(decay)
    for _ in range(4):
        assert flushing(x).tolist() == [0 if line.backend.name == "cpu" else 1e-10 * 1e-300] * 50
        assert plain(x).tolist() == [1e-10 * 1e-300] * 50 and np.float64(1e-10) * 1e-300 > 0
