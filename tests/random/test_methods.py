"""Every method has NumPy's shapes, dtypes and errors, the right distribution, and one answer."""

import inspect
import re

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.core.tensor import Scalar
from hpctensor.random import default_rng
from tests.support.layouts import place, specs_for
from tests.support.oracle import assert_matches

A = np.linspace(0.2, 30, 30).reshape(5, 6)
#: ``r`` is a generator, ``old`` the module, and ``a`` is ``A``.
CALLS = [
    "r.random((5, 6)), r.random(), r.random(0), r.random(out=a), r.standard_normal(7, 'f4')",
    "r.rayleigh(a), r.weibull(a), r.pareto(a), r.gumbel(a), r.logistic(0, a), r.standard_cauchy((5, 3))",
    "r.standard_t(a), r.standard_gamma(a), r.triangular(-a, 0, a + 1), r.geometric(1 / (1 + a))",
    "r.uniform(-a, a[0]), r.normal(a[:, :1], 2, (2, 5, 3)), r.lognormal(0, a / 30), r.laplace(a)",
    "r.exponential(a), r.standard_exponential((3, 2), 'f4'), r.normal([1, 2]), r.normal(a[0, 0])",
    "r.gamma(a, 2), r.beta(a, a[::-1]), r.chisquare(a), r.poisson(a), r.binomial(50, a / 30)",
    "r.integers(-2, a.astype('u1')), r.integers(256, size=5, dtype='u1'), r.integers(2, dtype=bool)",
    "r.integers(2**64, size=3, dtype='u8'), r.integers(0, size=0), r.integers(4, 4, 3, endpoint=True)",
    "r.permutation(9), r.permutation(a, 1), r.permutation(0), r.shuffle(a), a",
    "r.choice(9), r.choice(a, (2, 2), axis=1), r.choice(9, (2, 3), False), r.choice(999, 4, False)",
    "r.choice(5, 7, p=a[:, 0] / a[:, 0].sum()), r.choice(a[0], 3, False, a[0] / a[0].sum()), r.choice(0, 0)",
    "r.multivariate_normal(a[0, :2], np.diag([1, 4]), 5), r.spawn(1)[0].random(2), r.choice([1, 2])",
    "old.seed(1), old.rand(3, 2), old.randn(5), old.randint(5, size=4), old.random_sample(3)",
    "old.set_state(old.get_state()), old.RandomState(4).randn(2, 2), old.default_rng(4).random(2)",
    "old.default_rng(old.SeedSequence(4)).random(2)",
]  # fmt: skip
REFUSED = [
    "r.random(-1)", "r.random(2.5)", "r.random(2, int)", "r.random(3, out=a)", "r.normal(0, -1)",
    "r.random(dtype='f4', out=a)", "r.normal(0, 29.9 - a)", "r.normal(a, size=6)", "r.normal(1j)",
    "r.uniform(0, np.inf)", "r.uniform(1, 0)", "r.gamma(-1)", "r.beta(1, 0)", "r.chisquare(0)",
    "r.rayleigh(-1)", "r.weibull(-1)", "r.pareto(0)", "r.standard_t(0)", "r.geometric(a)",
    "r.triangular(0, a, 1)", "r.triangular(1, 1, 1)", "r.gumbel(0, -1)", "r.standard_gamma(-1)",
    "r.poisson(np.nan)", "r.poisson(1e19)", "r.binomial(-1, 0.5)", "r.binomial(3, a)",
    "r.binomial(a, 0.5)", "r.integers(0)", "r.integers(257, dtype='u1')", "r.integers(2**64)",
    "r.integers(-1, 3, dtype='u8')", "r.integers(3, dtype=float)", "r.integers(a.astype(int))",
    "r.choice(0)", "r.choice(2.5)", "r.choice(3, 4, False)", "r.choice(6, p=a[0])", "r.shuffle(3)",
    "r.choice(3, p=[0.5, 0.5])", "r.choice(2, p=[2, -1])", "r.choice(2, 2, False, [1, 0])",
    "r.permutation(a, 2)", "r.multivariate_normal([0], a)", "old.default_rng(-1)",
    "r.multivariate_normal([0], [[-1]], check_valid='raise')", "old.default_rng(0.5)",
]  # fmt: skip


def run(text, xp, a):
    xp.random.seed(0)
    return eval(text, {"r": xp.random.default_rng(5), "old": xp.random, "a": a, "np": np})


@pytest.mark.mpi
def test_layouts_give_what_one_rank_gives(mesh):
    from mpi4py import MPI

    for text in CALLS:
        with ht.ProcessMesh([0], comm=MPI.COMM_SELF):
            alone = [x if x is None else x.numpy() for x in run(text, ht, ht.asarray(A))]
        kinds = [(np.shape(x), np.asarray(x).dtype) for x in run(text, np, A.copy())]
        assert [(np.shape(x), np.asarray(x).dtype) for x in alone] == kinds, text
        for spec in specs_for(mesh, A)[:: -mesh.ndim]:
            assert_matches(run(text, ht, place(A, spec)), alone, True, f"{text} on {spec}")


@pytest.mark.mpi
def test_bad_input_raises_numpys_error_on_every_rank(line):
    for text in REFUSED:
        with pytest.raises(Exception) as theirs:
            run(text, np, A.copy())
        with pytest.raises(theirs.type):
            run(text, ht, ht.asarray(A))
            pytest.fail(text)


@pytest.mark.mpi
def test_scalars_placements_and_shuffling_in_place(line):
    rng = default_rng(0)
    assert type(rng.normal()) is type(rng.choice(3)) is Scalar is not type(rng.random(()))
    for placements in ([ht.Shard(1)], [ht.Replicate()], [ht.Partial()]):
        made = default_rng(0).random((5, 6), placements=placements)
        assert list(made.placements) == placements
        assert_matches(made.reshard(), default_rng(0).random((5, 6)).numpy(), exact=True)
    order = default_rng(1).permutation(20).tolist()
    assert order != sorted(order) == list(range(20))
    for items in (list(range(20)), np.arange(20), ht.arange(20)):
        default_rng(1).shuffle(items)
        assert (items if isinstance(items, list) else items.tolist()) == order


def test_every_public_name_is_called():
    called = set(re.findall(r"\.(\w+)\(", " ".join(CALLS)))
    methods = inspect.getmembers(ht.random.RandomState, inspect.isfunction)
    public = {*ht.random.__all__, *(name for name, _ in methods if name[0] != "_")}
    assert public - called == {"Generator"}
    assert all(hasattr(ht.random, name) for name in ht.random.__all__)
