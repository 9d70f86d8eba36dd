"""Special functions: their gradients, and those that fuse."""

import numpy as np
import pytest
import scipy.special

import hpctensor as ht
from hpctensor.ops.user.special_gradients import GRADIENTS, SLOPES
from hpctensor.scipy import special
from hpctensor_kernels import cuda
from hpctensor_kernels.special import EXPRESSIONS

pytestmark = pytest.mark.mpi
X = np.array([0.15, 0.4, 0.85])
EDGES = np.array([0, np.inf, -np.inf, np.nan, 1, -1, 0.5, 0.5001, 1e-9, -0.3, 0.99, 3, -7, 25])


def check_gradient(name, operands, place, **options):
    """Compare with central differences of SciPy's function."""

    def loss(module, x):
        made = getattr(module, name)(*operands[:place], x, *operands[place + 1 :], **options)
        parts = made if isinstance(made, tuple) else [made]
        return sum((part * (i + 2j + 1) * X).real.sum() for i, part in enumerate(parts))

    at = operands[place]
    x = ht.asarray(at).requires_grad_()
    loss(special, x).backward()
    for step in [1e-6, 1e-6j][: 1 + (at.dtype.kind == "c")]:
        for unit, found in zip(np.eye(len(at)) * step, x.grad.numpy(), strict=True):
            rise = loss(scipy.special, at + unit) - loss(scipy.special, at - unit)
            assert (found.conjugate() * step).real == pytest.approx(rise / 2, 1e-6, 1e-13), name


@pytest.mark.one_rank
def test_every_gradient_of_a_ufunc(line):
    for name, rules in {**GRADIENTS, **{name: [True] for name in SLOPES}}.items():
        for place, rule in enumerate(rules):
            if not name.startswith("_") and rule not in (None, NotImplemented):
                operands = [3, 0.6, 0.3][: getattr(scipy.special, name).nin]
                operands[place] = X
                check_gradient(name, operands, place)


@pytest.mark.few_ranks
def test_gradients_at_special_points_and_of_other_functions(line):
    whole, plane = np.array([0.0, -2, 5]), X - 1 + 0.5j
    for name, *operands in [
        ("j1", whole), ("i1", whole), ("rgamma", whole), ("exprel", whole), ("ellipk", -X * [0, 1, 9]),
        ("ellipkinc", 7.0, X), ("hankel1", 1, -X), ("kv", 0.5, plane), ("wofz", plane),
        ("eval_legendre", np.array([0, -3, 4]), X), ("eval_hermite", np.arange(3, dtype="u1"), X),
        ("polygamma", 1, X), ("zeta", 2, X), ("factorial", X - 0.3), ("lambertw", plane),
        ("spherical_jn", 2, X), ("h1vp", 1, plane), ("logsumexp", X), ("softmax", X), ("log_softmax", X),
    ]:  # fmt: skip
        check_gradient(name, operands, len(operands) - 1)
    check_gradient("logsumexp", [X, None, np.array([1.0, 0, 2])], 2)


@pytest.mark.one_rank
def test_a_gradient_that_is_not_known_raises(line):
    x = ht.asarray(X).requires_grad_()
    for made in (special.jv(x, 1.0), special.ellipj(1.0, x)[0], special.hyp2f1(1, 2, 3, x)):
        with pytest.raises(NotImplementedError, match="no gradient"):
            made.sum().backward()
    with pytest.raises(NotImplementedError, match="exact=True"):
        special.factorial(ht.arange(3), exact=True)


@pytest.mark.one_rank
def test_short_functions_fuse(line):
    def every(module, a, b):
        functions = [getattr(module, name) for name in EXPRESSIONS]
        return [f(*(a, b)[: f.nin]) for f in functions]

    a, b = EDGES.repeat(len(EDGES)), np.tile(EDGES, len(EDGES))
    x, y = ht.asarray(a), ht.asarray(b)
    with ht.profile() as p:
        made = ht.jit(every)(special, x, y)
    assert set(p.operators) == {"jit every"}
    for name, ours, theirs in zip(EXPRESSIONS, made, every(scipy.special, a, b), strict=True):
        np.testing.assert_allclose(
            ours.numpy(), theirs, 1e-13, 1e-16 * (name == "kl_div"), err_msg=name
        )


def test_logsumexp_keeps_small_terms(line):
    assert float(special.logsumexp(ht.asarray([0, -40.0]))) == pytest.approx(np.exp(-40), 1e-14, 0)


@pytest.mark.few_ranks
@pytest.mark.standin
def test_only_what_cupy_lacks_goes_through_the_host(line, monkeypatch):
    x, fetched = ht.asarray(X, mesh=line.on("cuda")), []
    monkeypatch.setattr(cuda, "to_host", lambda block: fetched.append(block) or block.get())
    special.erf(x), special.betainc(2, 3, x)
    assert not fetched
    special.erf(x * 1j), special.struve(1, x)
    assert len(fetched) == 2
