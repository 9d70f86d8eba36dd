"""The tape and the backward pass: views, writes, jit, recomputation, reductions and wrong uses."""

import gc
import types
import weakref

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.examples.heat import step
from tests.support.layouts import place, random_spec, specs_for
from tests.support.oracle import assert_matches
from tests.support.programs import draw_program
from tests.test_random_programs import FIRST, SCALE, advance

pytestmark = pytest.mark.mpi

S0, S1, R = ht.Shard(0), ht.Shard(1), ht.Replicate()
FIELD = np.random.default_rng(5).random((7, 6))


def leaf(array, placements=None):
    return ht.shard_tensor(array, None, placements, requires_grad=True)


def check_program(mesh, seed, wrapper, higher=False):
    """Compare a random program's gradients with NumPy's finite differences in a random direction."""
    inputs, steps = draw_program(seed, 10, dtypes=["f8"] if seed % 4 else ["c16"])
    steps = [s._replace(run=lambda xp, v: np.float64(0)) if not s.exact else s for s in steps]
    # Single precision is too coarse for finite differences, and the order of complex numbers jumps.
    unfit = ["f4"] if seed % 4 else ["f4", "clip", "maximum"]
    if any(word in s.text for s in steps for word in unfit):
        return
    rng = np.random.default_rng(seed)

    def noise(a):
        return rng.normal(size=a.shape) + (
            1j * rng.normal(size=a.shape) if a.dtype.kind == "c" else 0
        )

    inputs, directions = ([noise(a) for a in inputs] for _ in range(2))

    def loss(xp, values):
        values = [v for v in advance(xp, values, steps) if v.dtype.kind in "fc"]
        weights = [np.cos(np.arange(v.size)).reshape(v.shape) * (1 + 2j) for v in values]
        return sum(
            (v * (w if v.dtype.kind == "c" else w.real)).sum().real
            for v, w in zip(values, weights, strict=True)
        )

    ahead, behind = (
        loss(np, [a + h * d for a, d in zip(inputs, directions, strict=True)])
        for h in (1e-6, -1e-6)
    )
    expected = pytest.approx((ahead - behind) / 2e-6, rel=1e-5, abs=1e-5 + 1e-8 * abs(ahead))
    specs = [random_spec(rng, mesh, a.shape, a.dtype, partial=True) for a in inputs]
    leaves = [place(a, spec).requires_grad_() for a, spec in zip(inputs, specs, strict=True)]
    note = "\n".join([f"seed {seed}", *map(repr, specs), *(s.text for s in steps)])
    try:
        function = wrapper(lambda values: loss(ht, values))
        function(leaves).backward()
        if higher:
            check_higher_orders(function, inputs, specs, directions, expected)
    except Exception as error:
        error.add_note(note)
        raise
    slope = 0
    for x, spec, d in zip(leaves, specs, directions, strict=True):
        assert x.grad is None or x.grad.spec is spec.replace(partial=()), note
        slope += 0 if x.grad is None else np.vdot(x.grad.numpy(), d).real
    assert slope == expected, note


def check_higher_orders(loss, inputs, specs, directions, slope):
    """Forward mode gives the slope, and all ways to the second derivative that of differences."""

    def at(h):
        given = zip(inputs, directions, specs, strict=True)
        return [place(np.asarray(a + h * d), spec) for a, d, spec in given]

    def square(values):
        return loss([x.copy("K") for x in values]) ** 2

    def forward(f):
        return lambda values: ht.jvp(f, [values], [directions])[1]

    def reverse(f):
        return lambda values: sum(map(ht.vdot, directions, ht.grad(f)(values))).real

    assert float(forward(loss)(at(0))) == slope
    ahead, behind = (float(reverse(square)(at(h))) for h in (1e-6, -1e-6))
    found = [float(a(b(square))(at(0))) for a in (forward, reverse) for b in (forward, reverse)]
    assert found == pytest.approx([found[0]] * 4, rel=1e-8, abs=1e-8)
    assert found[0] == pytest.approx(
        (ahead - behind) / 2e-6, rel=1e-4, abs=1e-4 + 1e-7 * abs(ahead)
    )


def test_random_programs(mesh):
    for seed in range(FIRST, FIRST + 60 * SCALE):
        check_program(mesh, seed, lambda f: f if seed % 3 else lambda v: ht.recompute(f, v))  # noqa: B023


def test_random_programs_in_forward_mode_and_to_second_order(mesh):
    for seed in range(FIRST + 8 * mesh.size, FIRST + 8 * mesh.size + 8 * SCALE):
        check_program(mesh, seed, lambda f: f, higher=True)


@pytest.mark.parametrize("seed", range(FIRST + 1, FIRST + 1 + 3 * SCALE))
def test_random_programs_under_jit(line, seed):
    check_program(line, seed, ht.jit, higher=seed % 3 == 1)


def diffuse(stepper, u, k):
    v = u.copy()
    for _ in range(3):
        stepper(u, v, k)
        u, v = v, u
    return (u * u).sum()


@pytest.mark.parametrize("stepper", [step, step.__wrapped__], ids=["jit", "eager"])
def test_the_heat_loop_differentiates_as_written(mesh, stepper):
    def slope(du, dk):
        ends = [diffuse(step.__wrapped__, FIELD + h * du, 0.2 + h * dk) for h in (1e-6, -1e-6)]
        return (ends[0] - ends[1]) / 2e-6

    for spec in specs_for(mesh, FIELD)[-3:]:
        u, k = place(FIELD, spec).requires_grad_(), leaf(0.2)
        diffuse(stepper, u, k).backward()
        assert (np.vdot(u.grad.numpy(), FIELD**2), float(k.grad)) == pytest.approx(
            (slope(FIELD**2, 0), slope(0, 1))
        )


def test_assigning_a_detached_view_cuts_the_gradient(line):
    x = leaf(FIELD)
    y = x * 2
    y[1:] = y.detach()[1:]
    y.backward()
    assert x.grad.sum(1).tolist() == [12, 0, 0, 0, 0, 0, 0]


def test_the_backward_of_a_jit_function_is_fused(line):
    x, fused = leaf(FIELD), ht.jit(lambda x: ht.tanh(2 * x) * x + 1)
    y = fused(x)
    with ht.profile() as p:
        y.backward()
    assert [use.calls for name, use in p.operators.items() if name.startswith("jit")] == [1]
    assert "multiply" not in p.operators
    assert_matches(x.grad, np.tanh(2 * FIELD) + 2 * FIELD / np.cosh(2 * FIELD) ** 2)


def test_gradient_through_partial(line):
    x = leaf([1.0, 2.0, 3.0, 4.0], [S0])
    (x.sum() ** 2).backward()
    assert x.grad.tolist() == [20] * 4


def test_gradients_accumulate_and_never_alias(line):
    a, b, seed = leaf(FIELD), leaf(FIELD), ht.ones(FIELD.shape)
    for _ in range(2):
        (a + b).backward(seed)
    assert_matches([a.grad, b.grad, seed], [np.full(FIELD.shape, v) for v in (2.0, 2.0, 1.0)])


def test_replicated_leaves_share_one_all_reduce(line):
    x, weights = ht.asarray(FIELD), [leaf(FIELD[:6], [R]), leaf(FIELD[0], [R])]
    hidden = x @ weights[0].T + weights[1]
    loss = (hidden @ weights[0] * weights[1]).sum()
    with ht.profile() as p:
        loss.backward()
    assert p.collectives == ({"all_reduce": 1} if line.size > 1 else {})
    assert all(w.grad.placements == (R,) for w in weights)


def test_gradients_cross_meshes(line):
    x, first = leaf(FIELD), ht.ProcessMesh([0])
    (x.reshard(mesh=first) ** 2).sum().backward()
    assert_matches(x.grad, 2 * FIELD)


@pytest.mark.parametrize("wrap", [lambda f: f, ht.jit], ids=["eager", "inside jit"])
def test_value_and_grad(line, wrap):
    def energy(parts, scale):
        return (parts["u"] ** 2).sum() * scale, parts["u"] * 2

    both = wrap(ht.value_and_grad(energy, (0, 1), has_aux=True))
    u = ht.asarray(FIELD)
    (value, aux), (parts, scale) = both({"u": u, "unused": ht.ones(2)}, 3.0)
    total = (FIELD**2).sum()
    assert_matches(
        [value, aux, parts["u"], parts["unused"], scale],
        [3 * total, 2 * FIELD, 6 * FIELD, np.zeros(2), total],
    )
    assert not (u.requires_grad or value.requires_grad or aux.requires_grad)


def test_grad_of_tensors_leaves_dot_grad_alone(line):
    x = leaf(FIELD)
    y = 3 * x
    assert_matches(ht.grad((y * y).sum(), [x, y[1]]), [18 * FIELD, 6 * FIELD[1]])
    assert x.grad is None and x.is_leaf and not y.is_leaf


def test_no_grad_and_detach(line):
    x = leaf(FIELD)
    with ht.no_grad():
        assert not (x * 2).requires_grad
        with ht.enable_grad():
            assert (x * 2).requires_grad
    assert not ht.no_grad()(lambda: x * 2)().requires_grad and not (x > 0).requires_grad
    (x * x.detach()).backward()
    assert_matches(x.grad, FIELD)
    x.detach()[0] = 7
    assert float(x[0, 0]) == 7


def test_recompute_keeps_nothing_and_repeats_no_side_effect(line):
    w, count, blocks = leaf(FIELD), ht.zeros(1), []

    def layer(x):
        count[0] += 1
        hidden = ht.exp(x * w)
        blocks.append(weakref.ref(hidden.local))
        return hidden * hidden

    y = ht.recompute(layer, ht.asarray(FIELD))
    assert blocks[0]() is None
    y.backward()
    assert (len(blocks), count.tolist()) == (2, [1])
    assert_matches(w.grad, 2 * FIELD * np.exp(2 * FIELD**2))


def test_recompute_sees_variables_as_they_were(line):
    def gradient(call):
        x = y = leaf(FIELD)
        clock = types.SimpleNamespace(t=0.0)
        for scale, wave in ((0.5, ht.sin), (2.0, ht.cos)):
            clock.t += 1
            y = call(lambda y: wave(scale * y * clock.t), y)  # noqa: B023
        y.backward()
        assert (scale, wave, clock.t) == (2.0, ht.cos, 2)
        return x.grad

    assert_matches(gradient(ht.recompute), gradient(lambda f, y: f(y)).numpy())


def test_a_graph_is_freed_without_the_collector(line):
    x = leaf(FIELD)
    gc.disable()
    try:
        y = ht.exp(x)
        y[1:] = y[1:] * y[:-1]
        block = weakref.ref(y.local)
        del y
        assert block() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "square", [lambda x: x * x + 1, ht.jit(lambda x: x * x + 1)], ids=["eager", "jit"]
)
def test_wrong_uses_are_clear_errors(line, square):
    x = leaf(FIELD)
    y = square(x)
    y.backward(retain_graph=True)
    y.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()
    assert_matches(x.grad, 4 * FIELD)
    for write in (lambda x: x.__imul__(2), ht.jit(lambda x: x.__imul__(x + 1))):
        y = square(x)
        with ht.no_grad():
            write(x)
        with pytest.raises(RuntimeError, match="overwritten"):
            y.backward()
    for wrong, error, text in [
        (lambda: ht.ones(2).backward(), RuntimeError, "does not require"),
        (lambda: square(x).backward(np.ones(2)), ValueError, "has shape"),
        (lambda: ht.arange(2).requires_grad_(), TypeError, "int64"),
        (lambda: square(x).requires_grad_(False), RuntimeError, "only a leaf"),
        (lambda: ht.grad(square)(x), TypeError, "scalar"),
    ]:
        with pytest.raises(error, match=text):
            wrong()


@pytest.mark.one_rank
def test_backward_frees_saved_values_without_the_collector(line):
    x = ht.ones(3).requires_grad_()
    gc.disable()
    try:
        y = 2 * x
        block, loss = weakref.ref(y.local), (y * y).sum()
        del y
        assert block() is not None
        loss.backward()
        assert block() is None
    finally:
        gc.enable()
