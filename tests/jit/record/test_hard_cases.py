"""Programs with changing state, branches and masks, under ht.jit. The right value is the eager one."""

import gc
import math
import tracemalloc
import weakref
from argparse import Namespace

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record.trie import TRIE
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import DEVICE
from tests.support.oracle import assert_matches

pytestmark = [
    pytest.mark.mpi,
    pytest.mark.few_ranks,
    pytest.mark.usefixtures("line", "checked_kernels"),
]


def changing_attribute(xp, jit):
    state, u = Namespace(dt=0.1), xp.ones(8)
    step = jit(lambda state, u: u * state.dt)
    before = [step(state, u) for _ in range(3)]
    state.dt = 0.5
    return *before, step(state, u)


def counter(xp, jit):
    state, field = Namespace(n=0), xp.zeros(8)

    @jit
    def step():
        field[4] += math.sin(0.4 * state.n)
        state.n += 1

    for _ in range(5):
        step()
    assert round(float(field[4]), 3) == 3.038
    return field


def refilled_array(xp, jit):
    u, forcing = xp.zeros(8), np.zeros(8)
    step = jit(lambda u: u.__iadd__(forcing))
    for n in range(4):
        forcing[:] = n
        step(u)
    return u


def noise(xp, jit):
    u, rng = xp.zeros(8), np.random.RandomState(0)
    step = jit(lambda u: u.__iadd__(rng.standard_normal(8)))
    for _ in range(4):
        step(u)
    return u


def changing_structure(xp, jit):
    state, layers = Namespace(source=None), [lambda x: x * 2]

    @jit
    def step(u):
        for layer in layers:
            u = layer(u)
        return u if state.source is None else u + state.source

    results = [step(xp.ones(8)) for _ in range(3)]
    state.source = xp.arange(8.0)
    results.append(step(xp.ones(8)))
    layers.append(lambda x: x - 5)
    return *results, step(xp.ones(8))


def type_test(xp, jit):
    step = jit(lambda u, k: u * k if isinstance(k, float) else u)
    return [step(xp.ones(8), k) for k in (2.0, 2, 3.0, np.float32(2))]


def branches(xp, jit):
    @jit
    def run(u, t_out):
        t = 0.0
        while t < t_out:
            dt = 0.3 / abs(u).max()
            if t + dt > t_out:
                dt = t_out - t
            u, t = u - dt * u * u, t + dt
        return u

    return run(xp.arange(8.0), 1.0), run(xp.arange(8.0), 0.2)


def constant_table(xp, jit):
    @jit
    def stream(f):
        for i, c in enumerate(xp.array([0, 1, -1])):
            f[..., i] = xp.roll(f[..., i], c, 1)

    f = xp.asarray(np.arange(60.0).reshape(5, 4, 3))
    stream(f), stream(f)
    return f


def masks(xp, jit):
    @jit
    def step(r, j):
        r = r - 2
        r[r > 0] = r[r > 0] ** -1.5
        return r, xp.bincount(j, r * 2, minlength=5), xp.unique(j + 1)

    return [step(xp.arange(8.0) * k, xp.arange(8) % 3) for k in (1, 0.5, 0)]


def long_formula(xp, jit):
    @jit
    def formula(x):
        t = [x * (1.0 + i) + i for i in range(120)]
        return sum(a * b for a, b in zip(t, t[::-1], strict=True))

    return formula(xp.arange(8.0))


def thomas_sweep(xp, jit):
    @jit
    def sweep(b, d):
        for k in range(1, b.shape[-1]):
            w = 1 / b[..., k - 1]
            b[..., k] -= w
            d[..., k] += w * d[..., k - 1]

    b, d = xp.full((4, 3, 128), 4.0), xp.ones((4, 3, 128))
    sweep(b, d)
    return b, d


@pytest.mark.parametrize(
    "program",
    [
        changing_attribute, counter, refilled_array, noise, changing_structure, type_test, branches,
        constant_table, masks, long_formula, thomas_sweep,
    ],
)  # fmt: skip
def test_equals_numpy(program):
    assert_matches(program(ht, ht.jit), program(np, lambda function: function))


@pytest.mark.one_rank
def test_a_recurrence_is_cut_into_small_kernels():
    @ht.jit
    def sweep(x):
        for i in range(1, len(x)):
            x[i] -= 0.5 * x[i - 1]

    stages = ht.explain(sweep, ht.ones((41, 3)), show=False).stages
    assert [len(stage.operators) for stage in stages] == [12] * 10


@pytest.mark.one_rank
def test_a_loop_over_new_arrays_takes_one_kernel():
    @ht.jit
    def walk(x):
        for _ in range(100):
            x += ht.random.standard_normal(8)

    stages = ht.explain(walk, ht.zeros(8), show=False).stages
    most = max(stage.operators.count("add") for stage in stages)
    assert most == 100 or (DEVICE == "cuda" and most > 40)


def test_a_list_that_grows_plans_nothing_new():
    probe, u = [], ht.zeros(16)

    @ht.jit
    def step():
        u[1:] += u[:-1] * 0.5 + 1
        probe.append(u[8:12].copy())

    step(), step()
    known = TRIE.size, ht.cache_info().misses
    for _ in range(5):
        step()
    assert (TRIE.size, ht.cache_info().misses) == known
    assert [float(seen[0]) for seen in probe[:3]] == [1, 2.5, 4.75]


@pytest.mark.one_rank
@pytest.mark.parametrize("step", [lambda state: state.u * 2 + 1, lambda u: u * 2 + 1])
def test_nothing_keeps_arguments_or_results_alive(step):
    jitted, references = ht.jit(step), []
    gc.disable()
    try:
        for _ in range(100):
            u = ht.ones(8)
            result = jitted(u if "u" in step.__code__.co_varnames else Namespace(u=u))
            references += map(weakref.ref, (u, result, u.local, result.local))
        del u, result
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.one_rank
@pytest.mark.skipif(DEVICE != "cpu", reason="it counts NumPy's memory")
def test_recompute_saves_memory():
    def block(x):
        for _ in range(8):
            x = x * x * 0.5 + 0.1
        return x

    def held(call):
        x = ht.ones(1 << 13).requires_grad_()
        forward = ht.jit(lambda x: call(block, call(block, x)))
        forward(x)
        POOL.clear()
        tracemalloc.start()
        y = forward(x)
        POOL.clear()
        size = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        y.backward()
        return size / x.nbytes, x.grad

    (plain, expected), (recomputed, gradient) = held(lambda f, x: f(x)), held(ht.recompute)
    assert recomputed < 4 and plain > 15
    assert_matches(gradient, expected.numpy(), exact=True)
