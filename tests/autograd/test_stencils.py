"""Adjoints of stencils under jit: their values, their sweeps, and what the tape keeps for them."""

import gc
import tracemalloc

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.autograd.graph import edge_of
from hpctensor.jit.record import rematerialization
from hpctensor_kernels.cpu.pool import POOL
from tests.autograd.test_autograd import check_program
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches
from tests.support.recording import on_cpu
from tests.test_random_programs import FIRST, SCALE

pytestmark = pytest.mark.mpi


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(rematerialization, "SMALLEST_BYTES", 0)


def inner(u, i=0, j=0):
    return u[2 + i : u.shape[0] - 2 + i, 2 + j : u.shape[1] - 2 + j]


def wave(u, old, k):
    near = inner(u, 1) + inner(u, -1) + inner(u, 0, 1) + inner(u, 0, -1)
    far = inner(u, 2) + inner(u, -2) + inner(u, 0, 2) + inner(u, 0, -2)
    inner(old)[...] = (
        2 * inner(u) - inner(old) + inner(k) * (near * 4 / 3 - far / 12 - 5 * inner(u))
    )
    old[[3, 5, 3], [4, 2, 4]] += k[[3, 5, 3], [4, 2, 4]]
    return old, u


def burgers(u, old, k):
    dx, dy = inner(u, 1) - inner(u, -1), inner(u, 0, 1) - inner(u, 0, -1)
    lap = inner(u, 1) + inner(u, -1) + inner(u, 0, 1) + inner(u, 0, -1) - 4 * inner(u)
    inner(u)[...] += 0.1 * (inner(k) * lap - (inner(u) + 1) * dx - inner(u) / 2 * dy + dx * dy)
    return u, old


def fluxes(u, old, k):
    fx, fy = (k[1:] + k[:-1]) * (u[1:] - u[:-1]), k[:, 1:] * (u[:, 1:] - u[:, :-1])
    new = u.copy()
    new[1:-1, 1:-1] += 0.1 * (fx[1:, 1:-1] - fx[:-1, 1:-1] + fy[1:-1, 1:] - fy[1:-1, :-1])
    new[0] = new[1]
    return new, old


def upwind(u, old, k):
    slope = ht.maximum(inner(u) - inner(u, -1), 0) * inner(k, 1) + inner(u, 0, 1) * inner(k, 0, -1)
    inner(old)[...] = ht.exp(-slope * slope) * (inner(u, 1) + 1) + ht.roll(inner(u), 1, 0) * slope
    return old, u


def components(u, old, k):
    f = ht.stack([u, old])
    f[0, 1:-1] += k[1:-1] * (f[1, 2:] - f[1, :-2] + 0.5 * f[1, 1:-1]) / 4
    return f[1], f[0][::-1]


def energy(step, steps=3):
    def function(u, k):
        u, old = u.copy(), u * 0.5
        for _ in range(steps):
            u, old = step(u, old, k)
        return (u * u).sum() + (old[[1, 4], [3, 3]] ** 2).sum()

    return function


@pytest.mark.parametrize("step", [wave, burgers, fluxes, upwind, components])
def test_fused_adjoints_are_the_eager_ones(mesh, step, small_blocks):
    u, k, v = np.random.default_rng(0).random((3, 11, 9))
    specs = specs_for(mesh, u)
    turn = len(step.__name__) + mesh.size + mesh.ndim
    for at, form in enumerate([energy(ht.jit(step)), ht.jit(energy(step))]):
        if at != turn % 2 and SCALE == 1:
            continue
        spec = specs[-1 - (len(step.__name__) + at) % len(specs)].replace(partial=())
        given = place(u, spec), place(k / 4, spec)
        expected = [g.numpy() for g in ht.grad(energy(step), (0, 1))(*given)]
        assert_matches(list(ht.grad(form, (0, 1))(*given)), expected)
        if turn % 4 == 0 or SCALE > 1:
            expected = [g.numpy() for g in ht.hvp(energy(step), given, (v, v))[1]]
            assert_matches(list(ht.hvp(form, given, (v, v))[1]), expected)


@pytest.mark.parametrize("seed", range(FIRST + 11, FIRST + 11 + 2 * SCALE))
def test_random_programs_that_compute_temporaries_again(line, seed, small_blocks):
    check_program(line, seed + line.size * 100, ht.jit)


def test_the_adjoint_of_a_stencil_takes_two_kernels(line):
    def step(u, k):
        far = sum(inner(u, i) + inner(u, 0, i) for i in (-2, 2))
        return inner(k) * (sum(inner(u, i) + inner(u, 0, i) for i in (-1, 1)) - far / 16)

    u, k = ht.ones((400, 60)).requires_grad_(), ht.ones((400, 60))
    stages = ht.explain(lambda u, seed: ht.grad(ht.jit(step)(u, k), u, seed), u, inner(k)).stages
    fields = [s for s in stages if s.results[0].size > k.size / 2 and s.operators != ["empty"]]
    assert len(fields) == 1 + 2


def kept_fields(step, steps=6, then=lambda k: None):
    """Return the memory that the tape takes for each step, in fields."""
    u, k = ht.ones((600, 200)).requires_grad_(), ht.full((600, 200), 0.1).requires_grad_()
    step, sizes = ht.jit(step), []
    POOL.clear()
    tracemalloc.start()
    try:
        state = u.copy(), u.copy()
        for _ in range(2):
            for _ in range(steps):
                state = step(*state, k)
            then(k)
            gc.collect()
            POOL.clear()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return (sizes[1] - sizes[0]) / steps / u.local.nbytes


@on_cpu
@pytest.mark.parametrize("step", [wave, burgers, fluxes])
def test_the_tape_keeps_one_field_a_step(line, step):
    assert 0.9 < kept_fields(step) < 1.4


@on_cpu
def test_a_constant_whose_block_the_user_has_is_not_copied_for_each_step(line):
    assert kept_fields(fluxes, 2, lambda k: k.local) < 1.4


def test_a_retained_tape_does_not_keep_what_backward_made_again(line, small_blocks):
    x, a = ht.ones((8, 3)).requires_grad_(), ht.ones((8, 3))
    y = ht.jit(lambda x, a: x * (a + 1) * (a + 2))(x, a)
    (factor,) = edge_of(y).node.saved
    for _ in range(2):
        assert_matches(ht.grad(y, x, retain_graph=True)[0], np.full((8, 3), 6.0))
        assert factor.tensor is None


@on_cpu
def test_what_is_kept_in_place_of_temporaries_survives_any_write(line, small_blocks):
    def gradient(wrap, refill):
        x, forcing = ht.ones((8, 3)).requires_grad_(), ht.ones((8, 3))
        early = forcing.local if refill is None and line.rank == 0 else None
        y = x
        for turn in range(3):
            y = wrap(lambda y: (y * (forcing + 1) + 1) * (forcing + 2) * (forcing - 5))(y)
            if refill is not None:
                refill(forcing, turn + 2)
            elif early is not None:
                early[...] = turn + 2
        return ht.grad(y.sum(), x)[0].numpy()

    unseen = ht.no_grad()(lambda f, value: f.fill(value))
    for refill in (
        None,
        unseen,
        lambda f, value: f.local.fill(value),
        ht.jit(lambda f, v: f.fill(v)),
    ):
        np.testing.assert_array_equal(gradient(ht.jit, refill), gradient(lambda f: f, refill))


def test_a_temporary_that_changes_after_others_were_made_of_it(line, small_blocks):
    def function(x, a):
        t = a + 1
        y = (t * 2) * x + (t * 4) * x
        t += ht.sin(a)
        return (y + t * x + (t * 3) * x).sum()

    found = ht.grad(ht.jit(function))(ht.ones((8, 3)), ht.ones((8, 3)))
    assert_matches(found, np.full((8, 3), 6 * 2 + 4 * (2 + np.sin(1))))


def test_a_replay_does_not_raise_what_the_first_run_ignored(line, small_blocks):
    x, a = ht.ones((8, 3)).requires_grad_(), ht.zeros((8, 3))
    with np.errstate(divide="ignore"):
        y = ht.jit(lambda x, a: x * ht.where(a > 0, 1 / a, 2) * (a + 3))(x, a)
    with np.errstate(divide="raise"):
        assert_matches(ht.grad(y, x)[0], np.full((8, 3), 6.0))


def test_scaling_by_a_power_of_two(line):
    found = ht.grad(ht.jit(lambda x: ht.ldexp(x, 3).sum()))(ht.ones(5))
    assert_matches(found, np.full(5, 8.0))
