"""``ht.recompute_loop`` against the plain loop, and second calls that differ from the first."""

import gc
import itertools
import random
import tracemalloc
import types
from functools import cache, partial
from math import comb

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.autograd.captures import within_reach
from hpctensor_kernels.cpu.pool import POOL
from tests.support.device import DEVICE
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.few_ranks]

FIELD = np.random.default_rng(7).random((7, 3))
STEPS = 7
on_the_host = pytest.mark.skipif(DEVICE != "cpu", reason="it needs NumPy's memory")


def leaf(array=FIELD):
    return ht.asarray(array).copy().requires_grad_()


def plain(step, state, steps):
    for i in range(steps):
        state = step(state, i)
    return state


def each_recomputed(step, state, steps):
    return plain(partial(ht.recompute, step), state, steps)


checkpointed = partial(ht.recompute_loop, snapshots=2)


def captures(loop, w):
    """Through a view, an attribute and a history of their own, and only in some steps."""
    square, unused = w * w, w + 1
    model = types.SimpleNamespace(row=square[1], late=ht.cos(square))

    def step(u, i):
        return ht.sin(u * w) + model.row * square + (model.late if i == 4 else 0 * unused.detach())

    return loop(step, w * 0.5, STEPS).sum()


def swapped_buffers(loop, w):
    def step(state, i):
        old, now = state
        old[1:-1] = now[1:-1] * w[1:-1] + 0.1 * (now[2:] - now[:-2]) - 0.5 * old[1:-1] ** 2
        return now, old

    first, second = ht.zeros(w.shape), ht.sin(w)
    loop(step, (first, second), STEPS)
    return (first * second).sum()


def made_and_then_written(loop, w):
    v = w * 2

    def step(u, i):
        u[0] += w[i]
        v[i:i] = 1  # It changes no value, but the history.
        return ht.sin(u * v)

    return loop(step, ht.ones(w.shape), STEPS).sum()


def mixed_state(loop, w):
    """With a tensor that never changes, one that comes twice, views, integers and plain values."""

    def step(s, i):
        s["twice"][0][1] *= 0.9
        u = ht.sin(s["twice"][1] * s["fixed"] + s["t"]) + s["view"].sum() * 0.1 * s["array"][0]
        s["array"] *= 0.9
        s["count"] += 1
        misfit = s["misfit"] + (u**2).sum() * s["count"].sum()
        odd = (u * 1)[::2].detach() * 0 + s["odd"]
        s["odd"][...] = 2
        return s | {
            "twice": [u, u], "view": u.reshape(-1)[::2], "t": s["t"] + 0.1, "misfit": misfit,
            "odd": ht.concatenate([odd, odd])[::2].detach(),
        }  # fmt: skip

    u = w * 1
    state = {
        "twice": [u, u],
        "fixed": w,
        "view": u[0],
        "t": 0.0,
        "misfit": 0.0,
        "odd": ht.ones((4, 3)),
    }
    state = loop(step, state | {"count": ht.zeros(2, int), "array": np.ones(1)}, STEPS)
    return state["misfit"] + state["view"].sum()


def random_numbers(loop, w):
    ht.random.seed(3)
    rng = ht.random.default_rng(4)

    def step(u, i):
        u = ht.nn.functional.dropout(u * w, 0.3) + 1
        return u * rng.random(u.shape) if i % 3 else u

    return (loop(step, w, STEPS) * rng.random(w.shape)).sum()


def records(loop, w):
    record, delayed, receivers = ht.zeros((STEPS, 2)), ht.zeros((STEPS, 3)), np.array([1, 5])
    total = w.sum()

    def step(u, i):
        total[...] = total * u[0, 0]
        u = ht.sin(u * w) + (delayed[i - 5] if i >= 5 else 1)
        record[i], delayed[i] = u[receivers, 0], u[2]
        return u

    loop(step, ht.ones(w.shape), STEPS)
    return (record**2).sum() + total


def variables(loop, w):
    clock, model, misfit = {"t": 0}, types.SimpleNamespace(u=w, scale=1.0), 0.0

    def step(_, i):
        nonlocal misfit
        clock["t"] += 0.25
        model.u, model.scale = ht.sin(model.u * w * model.scale + clock["t"]), model.scale * 0.9
        misfit = misfit + (model.u**2).sum()

    loop(step, None, STEPS)
    return misfit * clock["t"]


def cached(loop, w):
    constant = cache(lambda: ht.arange(3.0) + 1)
    return loop(lambda u, i: ht.sin(u * constant()), w, STEPS).sum()


def cached_with_a_history(loop, w):
    square = cache(lambda: w * w)
    return loop(lambda u, i: ht.sin(u) * square(), w, STEPS).sum()


def forces(loop, w):
    force = ht.grad(lambda x: (ht.cos(x) * w).sum(), create_graph=True)
    return loop(lambda x, i: x - 0.3 * force(x), w, 4).sum()


def nested(loop, w):
    def step(u, i):
        return loop(lambda v, j: ht.recompute(lambda: ht.sin(v * w + j)), u, 3)

    return ht.recompute(lambda: loop(step, w, 4)).sum()


PROGRAMS = [
    captures, swapped_buffers, made_and_then_written, mixed_state, random_numbers, records,
    variables, cached, cached_with_a_history, forces, nested,
]  # fmt: skip


def assert_close(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-10, atol=1e-13)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_loop_has_the_plain_loops_gradient(program):
    found, expected = (
        ht.value_and_grad(partial(program, loop))(ht.asarray(FIELD))
        for loop in (checkpointed, plain)
    )
    assert_close(found, expected)


def jitted_steps(step, state, steps):
    return checkpointed(ht.jit(step), state, steps)


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("outside", [False, True])
def test_a_loop_under_jit(outside):
    loss = partial(swapped_buffers, checkpointed if outside else jitted_steps)
    w = ht.asarray(FIELD)
    found = ht.grad(ht.jit(loss) if outside else loss)(w)
    assert_close([found], [ht.grad(partial(swapped_buffers, plain))(w)])


DERIVATIVES = {
    "jvp": lambda f, w, v: ht.jvp(f, (w,), (v,)),
    "hvp": lambda f, w, v: ht.hvp(f, w, v),
    "grad of grad": lambda f, w, v: [ht.grad(lambda x: (ht.grad(f)(x) * v).sum())(w)],
    "grad of jvp": lambda f, w, v: [ht.grad(lambda x: ht.jvp(f, (x,), (v,))[1])(w)],
}


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("kind", DERIVATIVES)
def test_higher_derivatives(kind):
    def loss(loop, w):
        record = ht.zeros((4, 3))

        def step(state, i):
            old, now = state
            old[1:] = ht.sin(now[:-1] * w[1:]) - old[1:]
            record[i] = old[3]
            return now, old * 0.9

        return (loop(step, (ht.zeros(w.shape), w * 1), 4)[1] ** 2).sum() + (record**2).sum()

    w, v = ht.asarray(FIELD), ht.asarray(FIELD[::-1].copy())
    expected = DERIVATIVES[kind](partial(loss, plain), w, v)
    for loop in (checkpointed, each_recomputed):
        assert_close(DERIVATIVES[kind](partial(loss, loop), w, v), expected)


def test_backward_leaves_tensors_and_variables_and_can_be_repeated():
    w, first, clock = leaf(), ht.ones(FIELD.shape), [0.0]

    def step(u, i):
        clock[0] += 1
        u *= w
        return u

    assert checkpointed(step, first, 5) is first
    first.backward(retain_graph=True)
    first.backward()
    assert clock == [5]
    assert_matches(first, FIELD**5)
    assert_matches(w.grad, 10 * FIELD**4)
    with pytest.raises(RuntimeError, match="second time"):
        first.backward()


@pytest.mark.one_rank
def test_the_count_of_steps_is_the_least():
    @cache
    def least(steps, room):
        """The fewest advances, by trying every place for the next snapshot."""
        if steps == 1 or room == 1:
            return steps * (steps - 1) // 2
        return min(m + least(m, room) + least(steps - m, room - 1) for m in range(1, steps))

    w = leaf(FIELD[0])
    for steps, room in [
        (1, 1),
        (6, 1),
        (2, 5),
        (10, 2),
        (11, 3),
        (20, 3),
        (21, 3),
        (40, 4),
        (9, 9),
    ]:
        calls = [0]

        def step(u, i, calls=calls):
            calls[0] += 1
            return u + w

        ht.recompute_loop(step, w, steps, room).backward()
        r = next(r for r in itertools.count() if comb(room + r, room) >= steps)
        assert calls[0] - steps == least(steps, room) == r * steps - comb(room + r, room + 1)


def peak(work):
    work()
    gc.collect()
    POOL.clear()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.one_rank
@on_the_host
@pytest.mark.parametrize("derivative", ["grad", "hvp"])
def test_memory_does_not_grow_with_the_steps(derivative):
    w = ht.full(4096, 0.9)

    def loss(steps, w):
        return ht.recompute_loop(lambda u, i: u * w, w, steps, 3).sum()

    def work(steps):
        f = partial(loss, steps)
        return ht.grad(f)(w) if derivative == "grad" else ht.hvp(f, w, w)

    assert peak(partial(work, 16)) < peak(partial(work, 7)) + 3 * w.nbytes


@pytest.mark.one_rank
def test_the_tape_and_the_log_of_draws_do_not_grow():
    def objects(steps):
        gc.collect(0)
        gc.disable()
        try:
            u = checkpointed(lambda u, i: u * ht.random.random(3), w, steps)
            return len(gc.get_objects(0)) + u.ndim
        finally:
            gc.enable()

    w = leaf(FIELD[0])
    objects(5)
    assert objects(100) < objects(10) + 40


@pytest.mark.one_rank
@on_the_host
def test_recompute_inside_jit_lowers_the_peak():
    def block(x):
        for _ in range(4):
            x = ht.sin(x)
        return x

    def work(call):
        x = ht.ones(1 << 14).requires_grad_()
        ht.jit(lambda: plain(lambda x, i: call(block, x), x, 8).sum().backward())()

    size = 8 << 14
    assert (
        peak(partial(work, ht.recompute))
        < 20 * size
        < 30 * size
        < peak(partial(work, lambda f, x: f(x)))
    )


def test_without_a_tape_it_is_the_plain_loop():
    w, calls = leaf(), []

    def step(u, i):
        calls.append(i)
        return u * w

    assert ht.recompute_loop(step, w, 0) is w
    with ht.no_grad():
        assert not ht.recompute_loop(step, w, 3).requires_grad
    assert calls == [0, 1, 2]
    ours, theirs = (ht.explain(loop, step, w, 3, show=False) for loop in (checkpointed, plain))
    assert len(ours.stages) == len(theirs.stages) == 3


@pytest.mark.one_rank
@pytest.mark.parametrize(
    ("steps", "snapshots", "error"), [(-1, 2, ValueError), (3, 0, ValueError), (2.0, 2, TypeError)]
)
def test_bad_counts_raise(steps, snapshots, error):
    with pytest.raises(error, match="recompute_loop"):
        ht.recompute_loop(lambda u, i: u, None, steps, snapshots)


@pytest.mark.parametrize("which", [1, -1])
def test_a_tensor_that_a_step_hands_out_has_no_gradient(which):
    w, frames = leaf(), []

    def step(u, i):
        frames.append(u * 2)
        return frames[-1] * w

    loss = checkpointed(step, w, 4).sum() + frames[which].sum()
    with pytest.raises(RuntimeError, match="handed out"):
        ht.grad(loss, w)


def test_a_leaf_that_outlives_its_step_raises():
    w, made = leaf(), []
    assert checkpointed(lambda u, i: u * leaf(), w, 3).requires_grad
    with pytest.raises(RuntimeError, match="before the loop"):
        checkpointed(lambda u, i: made.append(leaf()) or u * made[-1], w, 3)


def differing(name):
    """Return a factor that is another at each call."""
    rng, ticks, seen, array = np.random.default_rng(0), itertools.count(), [], np.zeros(3)
    python, first = random.Random(0), leaf().mesh.rank == 0

    def refilled():
        array[:] = next(ticks)
        return array

    return {
        "NumPy's generator": lambda u: rng.random(3),
        "Python's generator": lambda u: python.random(),
        "a list that grows": lambda u: seen.append(0) or len(seen),
        "a refilled array": lambda u: refilled(),
        "an index array": lambda u: u[(np.arange(7) + next(ticks)) % 7],
        "a slice": lambda u: u.detach()[next(ticks) % 7].detach(),
        "a static argument": lambda u: ht.roll(u, next(ticks), 0),
        "a new tensor": lambda u: ht.arange(3.0) + ht.linspace(0, next(ticks), 3),
        "a user's kernel": lambda u: ht.local_map(lambda x: x + next(ticks), u.detach()),
        "on one rank": lambda u: 1.0 + next(ticks) * first,
    }[name]


@pytest.mark.parametrize("loop", [checkpointed, each_recomputed], ids=["loop", "recompute"])
@pytest.mark.parametrize("name", [
    "NumPy's generator", "Python's generator", "a list that grows", "a refilled array",
    "an index array", "a slice", "a static argument", "a new tensor", "a user's kernel", "on one rank",
])  # fmt: skip
def test_a_second_call_that_differs_raises(loop, name):
    factor, w = differing(name), leaf(0 * FIELD)  # So the results are equal.
    y = loop(lambda u, i: ht.sin(u * factor(u)), w, 2)
    with pytest.raises(RuntimeError, match="did not repeat"):
        y.backward()


@on_the_host
def test_the_host_codes_memory_is_watched():
    block = np.ones(2)
    factor = ht.from_local(block)
    y = ht.recompute(lambda u: ht.sin(u * factor), ht.ones(factor.shape).requires_grad_())
    block *= 1 + (factor.mesh.rank == 0)
    with pytest.raises(RuntimeError, match="did not repeat"):
        y.backward()


@pytest.mark.parametrize("program", [variables, cached, forces])
def test_recompute_restores_or_tolerates(program):
    found, expected = (
        ht.value_and_grad(partial(program, loop))(ht.asarray(FIELD))
        for loop in (each_recomputed, plain)
    )
    assert_close(found, expected)


def test_a_difference_that_backward_does_not_need_is_no_error():
    rng, w, settings, counts = np.random.default_rng(0), leaf(), {"power": 2}, {"calls": 0}

    def noisy(u):
        counts["calls"] += 1
        return ht.exp(u ** settings["power"]) + rng.random(3), ht.sin(u * rng.random())

    y, _ = ht.recompute(noisy, w)
    settings["power"] = 3
    y.backward()
    assert (settings, counts) == ({"power": 3}, {"calls": 2})
    assert_matches(w.grad, 2 * FIELD * np.exp(FIELD**2))


def test_a_recomputed_function_may_take_a_gradient_under_jit(line):
    w = ht.linspace(0, 1, 5).requires_grad_()

    def slope(x):
        return ht.grad(lambda x: ht.sin(w * x).sum())(x) ** 2

    ht.jit(lambda x: ht.recompute(slope, x))(ht.ones(5)).backward()
    v = np.linspace(0, 1, 5)
    assert_matches(w.grad, 2 * v * np.cos(v) * (np.cos(v) - v * np.sin(v)))


@pytest.mark.one_rank
@pytest.mark.parametrize(("name", "times"), [("settings", 1), ("torch", 0)])
def test_the_search_for_tensors_reads_a_module_once_and_a_large_library_never(name, times):
    module = types.ModuleType(name)
    module.rate, holder = 0.5, []
    for k in range(5):  # Each function brings a new name, and then leads to the module again.
        holder = [eval(f"lambda: module.rate + name{k}", {"module": module}), [holder]]
    assert [value for _, value in within_reach([holder]).bindings].count(0.5) == times
