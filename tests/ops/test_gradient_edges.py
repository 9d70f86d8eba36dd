"""Gradients that finite differences of NumPy can't check: refusals, kinks, draws, users' own, and jit."""

import numpy as np
import pytest

import hpctensor as ht
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

S0, R = ht.Shard(0), ht.Replicate()
FIELD = np.random.default_rng(8).random((6, 4)) + 0.5


def leaf(array, placements=None):
    return ht.shard_tensor(array, None, placements, requires_grad=True)


REFUSED = {
    "arange has": lambda x: ht.arange(x[0, 0], 5),
    "slice's grid": lambda x: ht.mgrid[x[0, 0] : 5 : 3j, 0:2],
    "respect to q": lambda x: ht.quantile(x, [x[0, 0] / 2]),
    "respect to the bins": lambda x: ht.histogramdd(x[:, :2], 2, density=True)[0],
    "respect to initial": lambda x: ht.subtract.reduce(x, initial=x[0, 0]),
    "respect to cov": lambda x: ht.random.default_rng(0).multivariate_normal(x[0], x.T @ x),
    "random has": lambda x: ht.random.default_rng(0).beta(x, 1.0),
    "accumulate has": lambda x: ht.power.accumulate(x),
    "scatter has": lambda x: (ht.sin.at(x, [0]), x)[1],
    "vectorize has": lambda x: ht.vectorize(lambda a, b: a * b, excluded=[1])(ht.ones(2), x.sum()),
    "apply_along_axis has": lambda x: ht.apply_along_axis(np.multiply, 0, ht.ones(2), x.sum()),
    "phases": lambda x: ht.linalg.svd(x + 1j * x**2, False).U.real,
    "complete a basis": lambda x: ht.linalg.svd(x).U,
    "declare one": lambda x: ht.local_map(np.sin, x) + ht.custom_op("ij->ij", np.sin)(x),
}


@pytest.mark.one_rank
def test_what_has_no_gradient_raises(line):
    for message, function in REFUSED.items():
        result = function(leaf(FIELD))
        with pytest.raises(NotImplementedError, match=message):
            result.backward()
        assert not function(leaf(FIELD).detach()).requires_grad
    with pytest.raises(RuntimeError, match="another dtype"):
        leaf(FIELD).view("u8")[0] = 0


@pytest.mark.one_rank
def test_norms_and_spreads_have_zero_gradients_at_zero(line):
    x = leaf(np.zeros((3, 2)))
    norms = [ht.linalg.vector_norm(x, ord=p, axis=0) for p in (0.5, 1, 2, 3, np.inf)]
    for y in (*norms, ht.linalg.norm(x), x.std(), ht.nanstd(x, 0)):
        assert_matches(ht.grad(y, x)[0], np.zeros((3, 2)))


@pytest.mark.mpi(min_size=2)
def test_a_replicated_table_is_summed_once(line):
    table, tokens = leaf(FIELD, [R]), ht.arange(24) % 5
    loss = (table[tokens] ** 2).sum() + table[tokens + 1].sum()
    with ht.profile() as profile:
        loss.backward()
    counts = np.bincount(np.arange(24) % 5, minlength=6)[:, None]
    assert_matches(table.grad, 2 * counts * FIELD + np.roll(counts, 1))
    assert {k: n for k, n in profile.collectives.items() if k != "status"} == {"all_reduce": 1}


@pytest.mark.parametrize(
    "name", ["normal", "uniform", "laplace", "lognormal", "exponential", "gamma"]
)
def test_draws_are_reparameterised(line, name):
    def draw(x):
        given = {"exponential": [x], "gamma": [2.5, x]}.get(name, [x[0], x + 2])
        return (getattr(ht.random.default_rng(3), name)(*given) * FIELD).sum()

    x, d = ht.asarray(FIELD), np.cos(np.arange(24)).reshape(6, 4)
    expected = float(draw(x + 1e-6 * d) - draw(x - 1e-6 * d)) / 2e-6
    assert float(ht.vdot(ht.grad(draw)(x), d)) == pytest.approx(expected, rel=1e-6)


def test_own_gradients(mesh):
    def back(g, out, a, b, scale):
        return scale * g[0] @ b.T + g[1][:, None] / b.shape[1] * b.sum(1), scale * a.T @ g[0]

    def forward(a, b, scale):
        return scale * a @ b, (a @ b).mean(1)

    op = ht.custom_op("mk,kn->mn,m", forward, whole="n", gradient=back)
    a, b = leaf(FIELD), leaf(FIELD.T)
    op(a, b, scale=2)[0].backward()
    assert_matches([a.grad, b.grad], [2 * np.ones((6, 6)) @ FIELD, 2 * FIELD.T @ np.ones((6, 6))])

    def step(u, c):
        return c * (u[1:] - u[:-1])

    def step_back(g, out, u, c):
        return c * (g - ht.roll(g, -1, 0)), (g * out).sum() / c

    mapped = ht.local_map(step, halo=[(1, 0), 0], periodic=True, gradient=step_back)
    ours, theirs = (
        ht.grad(lambda u, c, f=f: (f(u, c) ** 2).sum(), (0, 1))(a.detach(), 0.3)
        for f in (mapped, lambda u, c: c * (u - ht.roll(u, 1, 0)))
    )
    assert_matches(ours, [g.numpy() for g in theirs])


@pytest.mark.one_rank
def test_own_gradients_are_copied_and_checked(line):
    kept, x = ht.ones((6, 4)), leaf(FIELD)
    op = ht.custom_op("ij->ij", np.positive, gradient=lambda g, out, x: kept)
    for _ in range(2):
        op(x).backward()
    assert_matches([kept, x.grad], [np.ones((6, 4)), np.full((6, 4), 2.0)])
    for wrong, message in (((kept, kept), "2 values for 1"), (kept[0], r"shape \(4,\)")):
        with pytest.raises(ValueError, match=message):
            ht.local_map(np.positive, x, gradient=lambda *_, made=wrong: made).backward()
    with pytest.raises(TypeError, match="must be a function"):
        ht.custom_op("i->i", np.positive, gradient=kept)


def test_jit_gives_the_eager_gradients(line):
    sine = ht.local_map(np.sin, gradient=lambda g, out, x: g * np.cos(x))
    double = ht.custom_op("ij->ij", lambda x: 2 * x, gradient=lambda g, out, x: 2 * g)

    def parts(x):
        y = x.copy()
        y[[0, 0, 2]] = x[[1, 2, 2]]
        return [
            ht.sort(y, 0), ht.fft.irfft2(ht.fft.rfft2(x)[:, :2]), x.cumsum(0), ht.roll(x, 1, 0),
            ht.convolve(x[:, 0], x[0]), ht.random.default_rng(1).normal(0, x), double(sine(x)),
            ht.linalg.solve(x[:4], x[0]), ht.linalg.qr(x, "complete").R,
        ]  # fmt: skip

    gradients = []
    for function in (parts, ht.jit(parts)):
        x = leaf(FIELD)
        made = function(x)
        gradients += ht.grad(made, x, [np.cos(np.arange(y.size)).reshape(y.shape) for y in made])
    assert_matches(gradients[1], gradients[0].numpy())
