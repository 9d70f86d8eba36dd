"""What ht.jit fuses, sends and compiles."""

import dataclasses
import math
import queue

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.examples.heat import step
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches
from tests.support.recording import kernels

pytestmark = pytest.mark.mpi

FIELD = np.random.default_rng(3).random((12, 12))


def nine_point(xp, u):
    u[1:-1, 1:-1] = sum(u[i : i + 10, j : j + 10] for i in range(3) for j in range(3)) / 9


def red_black(xp, u):
    u[1:-1:2] = 0.5 * (u[:-2:2] + u[2::2])
    u[2:-1:2] = 0.5 * (u[1:-2:2] + u[3::2])


def two_sweeps(xp, u):
    for _ in range(2):
        u[3:] += 0.25 * u[:-3]


def cube(xp, u):
    v = u.reshape(4, 6, 6)
    return v[1:, 1:, 1:] - v[:-1, 1:, 1:] * v[1:, :-1, 1:] + v[1:, 1:, :-1]


def reductions(xp, u):
    gap = u[1:] - u[:-1]
    return (gap * gap).sum(), abs(gap).max(axis=0), gap.min(axis=1), (gap > 0).any(axis=1), gap


def swap(xp, u):
    old = u[:6] * 1
    u[:6] = u[6:] + u.T[:6] * u[0]
    u[6:] = old


@pytest.mark.parametrize("function", [nine_point, red_black, two_sweeps, cube, reductions, swap])
def test_equals_numpy_in_every_layout(mesh, function):
    array = FIELD.copy()
    expected, fused = function(np, array), ht.jit(function)
    for spec in specs_for(mesh, FIELD):
        u = place(FIELD, spec)
        assert_matches([fused(ht, u), u], [expected, array], exact=function is not reductions)


def test_the_heat_step_is_one_kernel_and_sends_only_its_halo(mesh):
    u, v, expected = ht.asarray(FIELD), ht.asarray(FIELD), FIELD.copy()
    with ht.profile() as p:
        step(u, v, 0.2)
    step.__wrapped__(FIELD, expected, 0.2)
    assert_matches(v, expected, exact=True)
    neighbours = sum(
        (i > 0) + (i < n - 1) for i, n in zip(mesh.coordinate, mesh.shape, strict=True)
    )
    assert list(p.operators) == ["jit step"] and kernels(p) == 1
    assert (p.messages, p.bytes_sent) == (neighbours, neighbours * 80 // mesh.ndim)


def test_overlapping_halos_travel_once(line):
    with ht.profile() as p:
        ht.jit(nine_point)(ht, ht.asarray(FIELD))
    assert p.bytes_sent == 96 * p.messages == 96 * ((line.rank > 0) + (line.rank < line.size - 1))


def test_independent_work_does_not_end_a_run(line):
    u = ht.asarray(FIELD)
    with ht.profile() as p:
        result = ht.jit(lambda u, s: (u + 1) * (s * 2) + u)(u, u.max())
    assert kernels(p) == 1
    assert_matches(result, (FIELD + 1) * (FIELD.max() * 2) + FIELD, exact=True)


def test_floats_and_extents_compile_nothing(line):
    from hpctensor_kernels.cpu import compiler

    @ht.jit
    def decay(x, dt):
        return x - dt / 2 * np.sqrt(dt) * x

    decay(ht.ones(9), 0.5)
    known = len(compiler._loaded)
    for n, dt in [(9, 0.25), (9, 4.0), (23, 0.1)]:
        assert_matches(decay(ht.ones(n), dt), np.ones(n) - dt / 2 * np.sqrt(dt), exact=True)
    assert len(compiler._loaded) == known


def test_arguments_may_alias(line):
    @ht.jit
    def smooth(u, v):
        v[1:] = u[:-1] + u[1:]

    for pick in (
        lambda a, b: (a, b),
        lambda a, b: (a, a),
        lambda a, b: (a[::-1], a),
        lambda a, b: (b[::-1], a),
    ):
        arrays, tensors = [FIELD.copy(), -FIELD], [ht.asarray(FIELD), ht.asarray(-FIELD)]
        smooth(*pick(*tensors))
        smooth.__wrapped__(*pick(*arrays))
        assert_matches(tensors, arrays, exact=True)
    x = ht.asarray(FIELD)
    with pytest.raises(ValueError, match="wraps separately"):
        smooth(x, ht.from_local(x.local, spec=x.spec))


def test_captured_tensors_are_read_on_every_call(line):
    class Model:
        def __init__(self):
            self.layers = [{"w": ht.ones(5)}]

        @ht.jit
        def __call__(self, x):
            return x * self.layers[0]["w"] + bias

    model, x, bias = Model(), ht.arange(5.0), ht.zeros(5)
    assert model(x).tolist() == [0, 1, 2, 3, 4]
    bias += 1
    model.layers[0]["w"] = ht.full(5, 2.0)
    assert model(x).tolist() == [1, 3, 5, 7, 9]
    bias = ht.asarray([10])
    assert model(x).tolist() == [10, 12, 14, 16, 18]


def test_rebinding_inside_the_function_happens_on_every_call(line):
    @dataclasses.dataclass
    class State:
        u: object
        dt: float

    older, newer = ht.zeros(3), ht.ones(3)

    @ht.jit
    def advance(state, log):
        nonlocal older, newer
        older, newer = newer, older + newer
        state.u = state.u + state.dt
        log["last"] = state.u

    state, log = State(ht.zeros(3), 1.0), {"last": ht.zeros(3)}
    for dt in (1.0, 2.0, 4.0, 8.0, 16.0):
        state.dt = dt
        advance(state, log)
    assert (newer.tolist(), state.u.tolist()) == ([8] * 3, [31] * 3) and log["last"] is state.u


def test_results_are_new_on_every_call(line):
    make = ht.jit(lambda table: {"sum": ht.asarray([1.0, 2.0]), "both": (table * 2, "text")})
    make(np.ones(2))["sum"][0] = 9
    result = make(np.arange(2.0))
    assert (result["sum"].tolist(), result["both"][0].tolist(), result["both"][1]) == (
        [1, 2],
        [0, 2],
        "text",
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, dt: x if x.sum() > 0 else -x,
        lambda x, dt: x if dt > 0 else -x,
        lambda x, dt: x * math.sqrt(dt),
        lambda x, dt: x[: x.argmax()],
        lambda x, dt: x.numpy(),
    ],
)
def test_values_may_be_read(line, function):
    for sign in (1, -1, 1):
        x, dt = sign * ht.arange(3.0), 0.5 + sign / 4
        assert_matches(ht.asarray(ht.jit(function)(x, dt)), ht.asarray(function(x, dt)).numpy())


def test_static_arguments_may_be_branched_on(line):
    scale = ht.jit(lambda x, dt: x if dt > 0 else -x, static="dt")
    assert [float(scale(ht.ones(1), dt)[0]) for dt in (1.0, -1.0)] == [1, -1]
    with pytest.raises(ValueError, match="not an argument"):
        ht.jit(lambda x: x, static="dt")


def test_a_result_may_be_stored_anywhere(line):
    kept = queue.SimpleQueue()
    ht.jit(lambda x: kept.put(x + 1))(ht.ones(3))
    assert (kept.get() + 1).tolist() == [3] * 3


def test_jit_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("HPCTENSOR_JIT", "0")
    assert ht.jit(cube) is cube
