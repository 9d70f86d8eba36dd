"""Higher derivatives and tangents that the table can't check: users' own, draws, jit, and their cost."""

import numpy as np
import pytest
from mpi4py import MPI

import hpctensor as ht
from hpctensor.core import dispatch
from hpctensor.nn import functional
from tests.support.cases import case
from tests.support.derivatives import check_row
from tests.support.device import DEVICE
from tests.support.memory import usage
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

X, V = np.random.default_rng(9).random((2, 6, 4)) + 0.5


def second_derivatives(function):
    """Return three ways to multiply a direction by the Hessian of a sum."""

    def total(x):
        return function(x).sum()

    return [
        ht.grad(lambda x: (ht.grad(total)(x) * V).sum()),
        ht.grad(lambda x: ht.jvp(total, x, V)[1]),
        lambda x: ht.hvp(total, x, V)[1],
    ]


def through_blocks(function, x):
    return ht.from_local(function(x.local), spec=x.spec)


def test_own_gradients_in_operators_have_derivatives(line):
    sine = ht.local_map(np.sin, gradient=lambda g, out, x: g * cosine(x))
    cosine = ht.custom_op("ij->ij", np.cos, gradient=lambda g, out, x: -g * sine(x))
    assert_matches(ht.jvp(sine, ht.asarray(X), V)[1], np.cos(X) * V)
    for way in second_derivatives(sine):
        assert_matches(way(ht.asarray(X)), -np.sin(X) * V)


def on_one_rank(g, out, x):
    if x.mesh.rank == 0:
        x.local  # noqa: B018
    return g * ht.cos(x)


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        (lambda g, out, x: g * through_blocks(np.cos, x + 0), "plain numbers"),
        (lambda g, out, x: g * np.cos(x.numpy()), "plain numbers"),
        (on_one_rank, "plain numbers"),
        (lambda g, out, x: (g + through_blocks(np.positive, g)) * ht.cos(x) / 2, "plain numbers"),
        (lambda g, out, x: g * ht.local_map(np.cos, x), "cos.* has no gradient"),
        (lambda g, out, x: ht.local_map(lambda g, x: g * np.cos(x), g, x), "declare one"),
    ],
)
def test_own_gradients_on_blocks_give_tangents_and_no_more(line, gradient, message):
    sine, x = ht.local_map(np.sin, gradient=gradient), ht.shard_tensor(X, line, [ht.Shard(0)])
    assert_matches(ht.jvp(sine, x, V)[1], np.cos(X) * V)
    for way in second_derivatives(lambda x: sine(x) ** 2):
        with pytest.raises(NotImplementedError, match=message):
            way(x)


@pytest.mark.parametrize("periodic", [False, True])
def test_a_stencils_tangent_comes_from_calls_of_its_gradient(line, periodic):
    def back(g, u):
        return u[2:] * g[2:] + u[:-2] * g[1:-1] - g[:-2]

    def step(u):
        return u[1:-1] * u[:-2] - u[2:]

    options = {"halo": [1, 0], "periodic": periodic}
    mapped = ht.local_map(
        step, gradient=lambda g, _, u: ht.local_map(back, g, u, **options), **options
    )
    u, v = X.reshape(8, 3), V.reshape(8, 3)
    padded = np.pad(u + 1e-30j * v, [(1, 1), (0, 0)], "wrap" if periodic else "constant")
    for jvp in (ht.jvp, ht.jit(ht.jvp))[: 1 + (line.size == 1 and periodic)]:
        assert_matches(jvp(mapped, ht.shard_tensor(u), v)[1], step(padded).imag / 1e-30)


def test_a_tangent_that_calls_of_the_gradient_do_not_give_raises(line):
    later = ht.custom_op("ij->ij", lambda g: g[:, ::-1].cumsum(1)[:, ::-1], whole="j")
    sums = ht.custom_op("ij->ij", lambda x: x.cumsum(1), whole="j", gradient=lambda g, *_: later(g))
    with pytest.raises(NotImplementedError, match=r"no forward derivative.*declare one"):
        ht.jvp(sums, ht.asarray(X), V)


@pytest.mark.one_rank
def test_draws_have_tangents_and_second_derivatives(line):
    def draw(x):
        return ht.random.default_rng(3).lognormal(x[0], x)

    x = ht.asarray(X)
    first = ht.grad(lambda x: draw(x).sum())
    slope, bend = (((f(x + 1e-6 * V) - f(x - 1e-6 * V)) / 2e-6).numpy() for f in (draw, first))
    np.testing.assert_allclose(ht.jvp(draw, x, V)[1].numpy(), slope, 1e-6, 1e-8)
    for way in second_derivatives(draw):
        np.testing.assert_allclose(way(x).numpy(), bend, 1e-6, 1e-8)


@pytest.mark.one_rank
def test_values_without_a_second_derivative_raise(line):
    def multiplied(x):
        y = ht.ones(4)
        ht.multiply.at(y, [0, 0, 1, 1], x[0] - X[0, 0])
        return y

    for message, function in {
        "factor is zero": multiplied,
        "full rank": lambda x: ht.linalg.pinv(x, 0.5),
        "values repeat": lambda x: ht.linalg.eigvalsh(x[:4] - X[:4] + np.eye(4)) ** 3,
        "complete a basis": lambda x: ht.linalg.qr(x, "complete").Q[:, :4] ** 2,
    }.items():
        for way in second_derivatives(function):
            with np.errstate(all="ignore"), pytest.raises(NotImplementedError, match=message):
                way(ht.asarray(X))


@pytest.mark.few_ranks
def test_jit_gives_the_same_derivatives(line):
    row = case("xp.fft.rfft(a).imag ** 2, xp.roll(a, 1, 0) @ a.T, a[[0, 0, 2]] * a[1:4]", X)
    check_row(line, row, line.size, wrap=ht.jit)


@pytest.mark.one_rank
@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.linear(functional.tanh(functional.linear(x, X, X[:, 0])), X.T),
        lambda x: ht.fft.irfft2(ht.fft.rfft2(x * x) * (1j * X[:, :3]) / 2),
        lambda x: (ht.roll(x, 1, 0) - 2 * x + x.cumsum(0)).T.reshape(-1).sum(),
        lambda x: ht.convolve((x @ X.T)[0], X[0]),
    ],
)
def test_a_tangent_takes_few_more_operators_than_its_value(line, monkeypatch, function):
    calls, run = [], dispatch.run_plan
    monkeypatch.setattr(
        dispatch, "run_plan", lambda op, *rest: calls.append(op.name) or run(op, *rest)
    )
    x, v = ht.asarray(X).requires_grad_(), ht.asarray(V)  # A history keeps it off the fast paths.
    calls.clear()
    function(x)
    plain = len(calls)
    calls.clear()
    ht.jvp(function, x.detach(), v)
    assert len(calls) <= 2.5 * plain + 3, calls


@pytest.mark.few_ranks
@pytest.mark.parametrize(
    "product",
    [
        ht.matmul,
        lambda a, b: b[None] @ a.mT,
        # CuPy's own solve copies a matrix for each system that shares it.
        *[lambda a, b: ht.linalg.solve(b, a.mT)] * (DEVICE == "cpu"),
    ],
)
def test_a_broadcast_operands_gradient_is_not_formed_for_the_whole_stack(product):
    def make():
        b = ht.shard_tensor(np.eye(40) + np.zeros((3, 1, 1)), None, [ht.Replicate()])
        return product(ht.ones((64, 3, 1, 40)), b.requires_grad_()), b

    peak, _ = usage(MPI.COMM_WORLD, make, lambda y, b: ht.grad(y, b, retain_graph=True))
    assert peak < 64 * 3 * 40 * 40 * 8 / 4 / MPI.COMM_WORLD.size
