"""grad, jvp, vjp and hvp: their arguments, how they nest, what they keep, and wrong uses."""

import gc
import itertools
import warnings
import weakref

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.autograd import functional
from hpctensor.layout.geometry import Geometry
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

X = np.linspace(0.2, 1.4, 7)
WRAPS = pytest.mark.parametrize("wrap", [lambda f: f, ht.jit], ids=["eager", "jit"])


def forward(f):
    return lambda x: ht.jvp(f, (x,), (ht.ones_like(x),))[1]


def reverse(f):
    return ht.grad(lambda x: f(x).sum())


@WRAPS
def test_modes_nest_in_any_order(line, wrap):
    def f(x):
        y = x.copy()
        y[1:] *= x[1:]
        y[:1] *= x[:1]
        return y * ht.sin(x)

    expected = 6 * np.cos(X) - 6 * X * np.sin(X) - X**2 * np.cos(X)
    orders = list(itertools.product([forward, reverse], repeat=3))
    for a, b, c in orders if wrap is not ht.jit else orders[line.size :: 4]:
        assert_matches(a(wrap(b(c(f))))(ht.asarray(X)), expected)


def test_nested_calls_keep_their_perturbations_apart(line):
    for outer, inner in itertools.product([forward, reverse], repeat=2):
        slope = outer(lambda x: x * inner(lambda y: x * y + y)(x))  # noqa: B023
        assert_matches(slope(ht.asarray(X)), 2 * X + 1)
    assert float(ht.grad(ht.grad(ht.grad(lambda x: x * x)))(2.0)) == 0


def test_create_graph_in_backward_and_grad(line):
    x = ht.asarray(X).requires_grad_()
    for _ in range(2):
        (x**3).backward(create_graph=True)
    first, x.grad = x.grad, None
    (first**2).backward()
    assert_matches(x.grad, 144 * X**3)
    weights = ht.ones(7).requires_grad_()
    (slope,) = ht.grad(x * x, x, [weights], create_graph=True)
    assert_matches(ht.grad(slope, [x, weights]), [np.full(7, 2.0), 2 * X])
    (constant,) = ht.grad(3 * x, x, create_graph=True)
    assert_matches(ht.grad(constant, x)[0], np.zeros(7))


@WRAPS
def test_results_carry_gradients_to_what_the_function_captures(line, wrap):
    for mode in (forward, reverse):
        w = ht.asarray(X).requires_grad_()
        (wrap(mode(lambda x: ht.sin(w * x)))(ht.ones(7)) ** 2).backward()  # noqa: B023
        assert_matches(w.grad, 2 * X * np.cos(X) * (np.cos(X) - X * np.sin(X)))
        with ht.no_grad():
            slope = mode(lambda x: ht.sin(w * x))(ht.ones(7))  # noqa: B023
        assert not slope.requires_grad
        assert_matches(slope, X * np.cos(X))


def test_containers_aux_and_constants(line):
    def f(parts, scale, n):
        return {"y": parts["u"] ** n * scale, "n": ht.argmax(parts["u"]), "c": 2.0}, parts["u"] + 1

    u = ht.asarray(X)
    value, slope, aux = ht.jvp(f, ({"u": u}, 3.0, 2), ({"u": X}, 1, None), has_aux=True)
    assert_matches([value["y"], slope["y"], aux], [3 * X**2, 7 * X**2, X + 1])
    assert (int(slope["n"]), float(slope["c"])) == (0, 0)
    assert not any(x.requires_grad for x in (value["y"], slope["y"], aux, u))

    value, pullback, aux = ht.vjp(lambda *args: f(*args, 2), {"u": u}, 3.0, has_aux=True)
    for weight in (1, 2):
        parts, scale = pullback({"c": None, "n": None, "y": np.full(7, weight)})
        assert_matches([parts["u"], scale], [6 * weight * X, weight * (X**2).sum()])
    assert not (value["y"].requires_grad or aux.requires_grad)

    value, (product, none) = ht.hvp(lambda x, n: (x**n).sum(), (u, 3), (X, None))
    assert_matches([value, product], [(X**3).sum(), 6 * X**2])
    assert none is None
    assert_matches(ht.hvp(lambda x: (x**3).sum(), u, X)[1], 6 * X**2)


def test_a_tangent_is_not_changed_or_shared(line):
    def f(x):
        y = x + 1
        x *= 3
        y[2:] = 0
        return x, y, y

    direction = ht.ones(7)
    _, (a, b, c) = ht.jvp(f, (ht.asarray(X),), (direction,))
    c += 1
    assert_matches([direction, a, b], [np.ones(7), np.full(7, 3.0), (np.arange(7) < 2) * 1.0])


def test_detach_and_no_grad_stop_tangents_and_state_loses_them(line):
    state = ht.zeros(7)

    def f(x):
        state[...] = x
        with ht.no_grad():
            constant = x * x
        return state * x.detach() * constant

    assert_matches(forward(f)(ht.asarray(X)), X**3)
    assert not state.requires_grad
    assert_matches(forward(lambda x: x + state)(ht.asarray(X)), np.ones(7))


def test_a_missing_rule_raises_only_if_the_result_needs_it(line):
    def f(x):
        return x * x, ht.vectorize(np.sin)(x)

    assert_matches(forward(lambda x: f(x)[0])(ht.asarray(X)), 2 * X)
    with pytest.raises(NotImplementedError, match="vectorize"):
        forward(lambda x: 2 * f(x)[1])(ht.asarray(X))


@pytest.mark.one_rank
def test_forward_mode_keeps_nothing(line):
    blocks = []

    def f(x):
        for _ in range(5):
            x = ht.tanh(x * x)
            blocks.append(weakref.ref(x.local))
        assert [block() is not None for block in blocks] == [False] * 4 + [True]
        return x

    gc.disable()
    try:
        forward(f)(ht.ones(3))
        assert blocks[-1]() is None
        blocks.clear()
        ht.hvp(lambda x: blocks.append(weakref.ref((y := ht.exp(x)).local)) or y.sum(), X, X)
        assert blocks[0]() is None
    finally:
        gc.enable()


def test_a_descent_with_a_captured_parameter_keeps_only_the_latest_graphs(line, monkeypatch):
    monkeypatch.setattr(functional, "_UNASKED_BYTES", 0)
    w, blocks = ht.ones(7).requires_grad_(), []

    def energy(x):
        blocks.append(weakref.ref((y := ht.exp(w * x)).local))
        return y.sum()

    def descend(steps, **options):
        x = ht.asarray(X)
        for _ in range(steps):
            x = x - 0.1 * ht.grad(energy, **options)(x)
        return x

    x = descend(10)
    assert sum(block() is not None for block in blocks) == 4
    with pytest.raises(RuntimeError, match="create_graph=True"):
        x.backward()
    assert_matches(ht.grad(descend(4), w), [ht.grad(descend(4, create_graph=True), w)[0].numpy()])
    assert ht.grad(descend(10, create_graph=True), w)[0].all()
    assert not descend(2, create_graph=False).requires_grad
    for asked in (None, True):
        _, aux = ht.grad(lambda x: (energy(x), w * x), has_aux=True, create_graph=asked)(X)
        assert aux.requires_grad == bool(asked)


@WRAPS
def test_a_gradient_without_its_graph_warns_in_a_loss(line, wrap):
    x, w = ht.asarray(X).requires_grad_(), ht.ones(7).requires_grad_()

    def by_grad():
        return ht.grad(ht.sin(w * x).sum(), x)[0]

    def by_backward():
        x.grad = None
        ht.sin(w * x).backward(retain_graph=True)
        return x.grad

    def written(slope):
        residual = ht.zeros(7)
        residual[1:] = slope[1:]
        return residual

    for slope, use in itertools.product([by_grad, by_backward], [lambda g: g**2, written]):
        found = slope()
        assert not found.requires_grad and found.is_leaf
        with pytest.warns(RuntimeWarning, match="create_graph=True"):
            wrap(lambda g: use(g).sum() + (w * w).sum())(found).backward()  # noqa: B023
    with warnings.catch_warnings(action="error"):
        (by_grad().detach() * w).backward()
        with ht.no_grad():
            w -= 0.1 * found
        ((w.detach() - 0.1 * found).requires_grad_() ** 2).backward()
        (w * w).backward()


@pytest.mark.one_rank
@pytest.mark.parametrize(
    "turn", [lambda u: u, lambda u: u.T.copy().T, lambda u: u.reshape(-1, 2, 2)]
)
def test_a_loop_over_rows_is_linear(line, monkeypatch, turn):
    checks, overlaps = [], Geometry.overlaps
    monkeypatch.setattr(Geometry, "overlaps", lambda *both: checks.append(0) or overlaps(*both))
    k, u = ht.full((), 1.01).requires_grad_(), turn(ht.ones((200, 4)))
    for t in range(1, 200):
        u[t] = u[t - 1] * k
    u[150:] = 0  # Rows that are saved are still found.
    assert len(checks) < 15 * 200
    with ht.profile() as p:
        u[149].sum().backward()
    assert float(k.grad) == pytest.approx(4 * 149 * 1.01**148)
    assert p.operators["empty"].calls < 10


def test_wrong_uses_are_clear_errors(line):
    x = ht.asarray(X)
    for wrong, error, text in [
        (lambda: ht.jvp(ht.sin, (x,), (x, x)), TypeError, "nested as"),
        (lambda: ht.jvp(ht.sin, (x,), x), TypeError, "nested as"),
        (lambda: ht.jvp(ht.sin, (x,), (X[1:],)), ValueError, r"shape \(6,\)"),
        (lambda: ht.jvp(ht.sin, (x,), (1j * x,)), TypeError, "complex tangent"),
        (lambda: ht.jvp(ht.sin, (ht.arange(7),), (x,)), TypeError, "int64"),
        (lambda: ht.jvp(ht.sin, (x,), (x,), has_aux=True), TypeError, "pair"),
        (lambda: ht.vjp(ht.sin, x)[1](X[1:]), ValueError, r"shape \(6,\)"),
        (lambda: ht.hvp(ht.sin, (x,), (x,)), TypeError, "scalar"),
        (lambda: ht.hvp(ht.sum, (x,), x), TypeError, "nested as"),
    ]:
        with pytest.raises(error, match=text):
            wrong()
    assert_matches(forward(ht.sin)(x), np.cos(X))


def test_a_result_that_is_only_a_gradient_without_its_graph(line):
    def slope(x):
        return ht.grad(x**3, x)[0].sum()

    x = ht.asarray(X).requires_grad_()
    for transform in (lambda: ht.grad(slope)(x), lambda: ht.vjp(slope, x)):
        with pytest.warns(RuntimeWarning, match="create_graph=True"):
            transform()
    for again in (lambda: ht.grad(slope(x), x), lambda: slope(x).backward()):
        with pytest.raises(RuntimeError, match="create_graph=True"):
            again()
    with warnings.catch_warnings(action="error"):  # As in adversarial training.
        (x + ht.sign(slope(x))).backward()
    assert_matches(x.grad, np.ones(7))


def test_a_view_as_an_input_objects_to_other_uses_of_its_elements(line):
    points = ht.stack([ht.asarray(X)] * 2, 1).requires_grad_()
    x, y = points[:, :1], points[:, 1:]
    with warnings.catch_warnings(action="error"):
        found = ht.grad((x * y).sum() + x[::-1, 0].sum(), x) + ht.grad(points**2, points[:, 0])
    assert_matches(found, [X[:, None] + 1, 2 * X])
    for other in (points, points[1:]):
        with pytest.warns(RuntimeWarning, match="overlapping view"):
            ht.grad(x.sum() + other.sum(), x)
    wide = ht.broadcast_to(x, (7, 3))
    with pytest.raises(ValueError, match="broadcast view"):
        ht.grad(wide * wide, wide)


def test_the_spellings_of_pytorch(line):
    x, y = (ht.asarray(X).requires_grad_() for _ in range(2))
    usual = {"retain_graph": None, "create_graph": True, "only_inputs": True}
    (slope,) = ht.grad(outputs=[x**3], inputs=x, grad_outputs=ht.ones_like(x), **usual)
    found = ht.grad(slope, {"x": x, "y": y}, allow_unused=True, **usual)
    assert found["y"] is None
    assert_matches(found["x"], 6 * X)
    for output, options in (ht.floor(y), {}), (slope, {"materialize_grads": True}):
        assert_matches(ht.grad(output, y, allow_unused=True, **options), [np.zeros(7)])
    (x * y).backward(inputs=[y])
    assert x.grad is None
    assert_matches(y.grad, X)
    for wrong, error, text in [
        (lambda: ht.grad(slope, y, allow_unused=False), RuntimeError, "input 0"),
        (lambda: ht.grad(slope, x, only_inputs=False), ValueError, "only_inputs"),
        (lambda: ht.grad([slope, x], x, x), ValueError, "2 outputs"),
        (lambda: ht.grad(slope, X), TypeError, "ndarray"),
        (lambda: slope.backward(inputs=slope), RuntimeError, "leaves"),
    ]:
        with pytest.raises(error, match=text):
            wrong()
