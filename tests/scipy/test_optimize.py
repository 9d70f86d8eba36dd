"""``minimize`` against SciPy: iterates, bounds, each source of derivatives, messages and failures."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse

import hpctensor as ht
from hpctensor.scipy.optimize import Bounds, minimize, rosen, rosen_der
from hpctensor.scipy.sparse.linalg import LinearOperator
from tests.support.layouts import place, random_spec
from tests.support.memory import assert_scales

pytestmark = pytest.mark.mpi

RNG = np.random.default_rng(3)
SHAPE, N = (4, 3), 12
START, CENTRE = RNG.normal(size=(2, N))
COUPLING = RNG.normal(size=(N, N)) / 6
A = COUPLING @ COUPLING.T + 0.2 * np.eye(N)
LOWER = np.where(np.arange(N) % 5, RNG.uniform(-1.5, 0, N), -np.inf)
UPPER = np.where(np.arange(N) == 7, LOWER, RNG.uniform(0, 1, N))


def bowl(x):
    """Return a convex function's value and gradient, of an array or a tensor of any shape."""
    x = (x.numpy() if isinstance(x, ht.DTensor) else x).ravel() - CENTRE
    return x @ A @ x / 2 + (x**4).sum() / 100, A @ x + x**3 / 25


def curvature(x):
    return A + np.diag(0.12 * ((x.numpy() if isinstance(x, ht.DTensor) else x) - CENTRE) ** 2)


def smooth(x):
    """The value of ``bowl``, for autograd."""
    x -= CENTRE
    return x @ (A @ x) / 2 + (x**4).sum() / 100


def close(tensor, expected, atol=1e-9):
    np.testing.assert_allclose(tensor.numpy().reshape(np.shape(expected)), expected, 0, atol)


@pytest.mark.parametrize("bounded", [False, True])
def test_lbfgsb_takes_scipys_steps_on_a_field_in_any_layout(mesh, bounded):
    rng, ours, theirs = np.random.default_rng(bounded), [], []
    x0, upper = (
        place(a.reshape(SHAPE), random_spec(rng, mesh, SHAPE, float)) for a in (START, UPPER)
    )
    common = {"method": "L-BFGS-B", "jac": True, "options": {"maxcor": 3}}
    bounds = Bounds(LOWER.reshape(SHAPE), upper) if bounded else None
    found = minimize(bowl, x0, bounds=bounds, callback=ours.append, **common)
    bounds = Bounds(LOWER, UPPER) if bounded else None
    expected = scipy.optimize.minimize(bowl, START, bounds=bounds, callback=theirs.append, **common)
    close(ht.stack(ours), theirs)
    close(found.jac, expected.jac)
    assert found.keys() == expected.keys()
    assert found.x.spec is x0.spec is ours[0].spec
    for key in "nit", "nfev", "njev", "status", "success", "message":
        assert found[key] == expected[key]
    if bounded:
        x = found.x.numpy().ravel()
        assert ((x == LOWER) == (expected.x == LOWER)).all()
        assert ((x == UPPER) == (expected.x == UPPER)).all()


@pytest.mark.few_ranks
def test_hess_inv_is_scipys_operator(line):
    common = {"method": "L-BFGS-B", "jac": True, "options": {"maxiter": 4}}
    found = minimize(bowl, ht.asarray(START.reshape(SHAPE)), **common)
    expected = scipy.optimize.minimize(bowl, START, **common)
    assert (found.status, found.message) == (1, expected.message)
    close(found.hess_inv.todense(), expected.hess_inv.todense())
    close(found.hess_inv.T @ found.x, expected.hess_inv @ expected.x)


@pytest.mark.one_rank
def test_hard_line_searches_take_about_as_many_evaluations_as_scipys(line):
    def value(x):
        x = x.numpy() if isinstance(x, ht.DTensor) else x
        return scipy.optimize.rosen(x), scipy.optimize.rosen_der(x)

    for bounds in None, [(None, 0.8), (-1, None), (0.1, 2), (None, None), (-2, 2)]:
        arguments = value, [1.3, -0.7, 0.8, 1.9, 1.2], (), "L-BFGS-B", True
        found = minimize(*arguments, bounds=bounds, tol=1e-12)
        expected = scipy.optimize.minimize(*arguments, bounds=bounds, tol=1e-12)
        close(found.x, expected.x, 1e-5)
        assert found.success
        assert found.nfev <= 1.25 * expected.nfev


@pytest.mark.one_rank
def test_single_precision_converges_as_far_as_its_rounding_allows(line):
    def function(x):
        return ((x - CENTRE.astype("f4")) ** 2 + x**4 + 40).sum()

    found = minimize(function, ht.zeros(N, "f4"), tol=0)
    assert found.success
    close(found.x, scipy.optimize.minimize(function, np.zeros(N)).x, 1e-2)


@pytest.mark.few_ranks
@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
def test_gradients_come_from_autograd_or_differences(line, jac):
    bounds, options = list(zip(LOWER, UPPER, strict=True)), {"maxiter": 2}
    function = smooth if jac is None else lambda x: bowl(x)[0]
    oracle = (bowl, START, (), None, True) if jac is None else (function, START, (), None, jac)
    expected = scipy.optimize.minimize(*oracle, bounds=bounds, options=options)
    found = minimize(function, ht.asarray(START), jac=jac, bounds=bounds, options=options)
    close(found.x, expected.x, 1e-5)


def operator(x):
    return LinearOperator((N, N), lambda p, H=curvature(x): H @ p, dtype=float)  # noqa: B008


SOURCES = {
    "hessp": {"jac": True, "hessp": lambda x, p: curvature(x) @ p},
    "dense": {"jac": True, "hess": curvature},
    "sparse": {"jac": True, "hess": lambda x: scipy.sparse.csr_array(curvature(x))},
    "operator": {"jac": True, "hess": operator},
    "differences": {"jac": True},
    "central differences": {"jac": True, "hess": "3-point"},
    "autograd": {},
}


@pytest.mark.few_ranks
@pytest.mark.parametrize("source", SOURCES)
def test_newton_cg_takes_scipys_steps(line, source):
    common = {"method": "Newton-CG", "options": {"return_all": True, "xtol": 1e-2}}
    like = "dense" if source in ("dense", "sparse") else "hessp"
    expected = scipy.optimize.minimize(bowl, START, **SOURCES[like], **common)
    function = smooth if source == "autograd" else bowl
    found = minimize(function, ht.asarray(START), **SOURCES[source], **common)
    close(found.x, expected.x, 1e-6)
    assert found.keys() == expected.keys()
    assert (found.nit, found.message) == (expected.nit, expected.message)
    assert found.nhev == (0 if "differences" in source else expected.nhev)
    close(found.allvecs[0], START)


@pytest.mark.few_ranks
@pytest.mark.parametrize("method", ["L-BFGS-B", "Newton-CG"])
def test_a_callback_on_one_rank_stops_all_and_failures_have_scipys_status(line, method):
    seen = []

    def callback(intermediate_result):
        seen.append(intermediate_result)
        if len(seen) == 2 and line.rank == 0:
            raise StopIteration

    x0 = ht.asarray(START, "f4")
    found = ht.jit(minimize)(rosen, x0, (), method, rosen_der, callback=callback)
    assert (found.status, found.success, found.nit, found.fun) == (99, False, 2, seen[-1].fun)
    assert found.x.dtype == ("f4" if method == "Newton-CG" else "f8")
    for wrong in (lambda x: (bowl(x)[0], -bowl(x)[1])), (lambda x: (np.nan, np.nan * bowl(x)[1])):
        found = minimize(wrong, ht.asarray(START), (), method, True)
        assert found.status == scipy.optimize.minimize(wrong, START, (), method, True).status > 0


@pytest.mark.few_ranks
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(("bounds", "each"), [(None, 2), (Bounds(-9, 9), 5)])
def test_the_all_reduces_of_an_iteration_are_few_whatever_the_history(line, bounds, each):
    x0 = ht.asarray(START)
    for maxcor in 1, 9:
        counts = []
        for maxiter in 2, 9:
            options = {"maxcor": maxcor, "maxiter": maxiter, "gtol": 0, "ftol": 0}
            with ht.profile() as profile:
                found = minimize(bowl, x0, jac=True, bounds=bounds, options=options)
            counts.append(profile.collectives["all_reduce"] - found.nfev)
        assert counts[1] - counts[0] == 7 * each


@pytest.mark.mpi(min_size=4)
def test_memory_shrinks_with_the_ranks_and_only_sums_travel(line):
    def work(w):
        options = {"maxiter": 4, "maxcor": 3}
        minimize(lambda x: (w * (x - w) ** 2).sum(), 0 * w, bounds=Bounds(0, 1.5), options=options)

    assert assert_scales(lambda: [ht.linspace(1, 2, 40_000)], work) < 20_000


@pytest.mark.few_ranks
def test_derivatives_are_never_dropped(line):
    x0, w = ht.asarray(START), ht.ones(N).requires_grad_()
    target = 2 * w

    def solve(target):
        return minimize(lambda x: ((x - target) ** 2).sum(), x0).x

    close(found := solve(target), np.full(N, 2.0), 1e-6)
    assert w.grad is None
    with pytest.raises(NotImplementedError, match="no gradient"):
        found.sum().backward()
    with pytest.raises(NotImplementedError, match="minimize"):
        ht.jvp(solve, (x0,), (x0,))
    for function in (lambda x: float(x @ x)), (lambda x: float(x @ x) * w.sum()):
        with pytest.raises(ValueError, match="no history that leads to x"):
            minimize(function, x0)


@pytest.mark.few_ranks
def test_what_is_not_supported_raises_or_warns(line):
    x0 = ht.asarray(START)
    cases = [
        (NotImplementedError, "the method", {"method": "Nelder-Mead"}),
        (NotImplementedError, "constraints", {"constraints": {"type": "eq", "fun": sum}}),
        (NotImplementedError, "hess=", {"method": "Newton-CG", "hess": scipy.optimize.BFGS()}),
        (ValueError, "cannot handle bounds", {"method": "Newton-CG", "bounds": Bounds(0, 1)}),
        (ValueError, "Hessian has shape", {"method": "Newton-CG", "hess": np.eye(3)}),
        (ValueError, "jac gave shape", {"jac": lambda x: x[1:]}),
        (ValueError, "pair for each", {"bounds": (0, 1)}),
        (TypeError, "value and its gradient", {"jac": True}),
    ]
    for kind, text, arguments in cases:
        with pytest.raises(kind, match=text):
            minimize(rosen, x0, **arguments)
    with pytest.warns(scipy.optimize.OptimizeWarning, match="Unknown solver options: speed"):
        fixed = minimize(rosen, x0, bounds=Bounds(1, 1), options={"speed": 2})
    assert (fixed.fun, fixed.nfev, fixed.success) == (0, 1, True)
