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
    "old.default_rng(old.SeedSequence(4)).random(2), old.Generator(old.PCG64(4)).random(2)",
    "r.f(a, 3), r.noncentral_chisquare(2, a), r.noncentral_f(a, 2, a[0]), r.power(a), r.wald(a, 2)",
    "r.vonmises(1, a), r.zipf(1 + a), r.logseries(a / 31), r.negative_binomial(a, 0.3), r.zipf(2)",
    "r.hypergeometric(a.astype(int), 40, 9), r.permuted(a), r.permuted(a, axis=0)",
    "r.permuted(a, axis=1, out=a), a",
    "r.dirichlet(a[0], (3, 2)), r.dirichlet([1, 2]), r.dirichlet([], 2), r.dirichlet([0, 0], 0)",
    "r.multinomial(99, a / 200), r.multinomial(a.astype(int), [0.2, 0.3, 0.5]), r.multinomial(3, [1], 2)",
    "r.multivariate_hypergeometric(a[1].astype(int), 20, 3), r.multivariate_hypergeometric([], 0)",
    "old.ranf(2), old.sample(2), old.random_integers(3, size=4), old.RandomState(0).tomaxint(2)",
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
    "r.f(0, 1)", "r.f(1, 0)", "r.noncentral_chisquare(1, -1)", "r.noncentral_f(1, 1, 1 - a)", "r.power(0)",
    "r.vonmises(0, -1)", "r.wald(1, 0)", "r.zipf(a)", "r.zipf(np.nan)", "r.logseries(1)", "r.bytes(-9)",
    "r.negative_binomial(0, 0.5)", "r.negative_binomial(1, 0)", "r.negative_binomial(1e18, 1e-3)",
    "r.hypergeometric(1, 2, a.astype(int))", "r.hypergeometric(10**9, 1, 1)", "r.hypergeometric(a, 1, 1)",
    "r.dirichlet(a)", "r.dirichlet([1, -1])", "r.multinomial(-1, [1])", "r.multinomial(1, a / 40)",
    "r.multinomial(1, [])", "r.multinomial(1, 0.5)", "r.multinomial([1, 2], [1], 3)", "r.permuted(a, axis=2)",
    "r.multivariate_hypergeometric([1, 2], 4)", "r.multivariate_hypergeometric([1.5], 1)",
    "r.multivariate_hypergeometric([1, -1], 0)", "r.multivariate_hypergeometric([1], 1, method='')",
]  # fmt: skip


def run(text, xp, a):
    xp.random.seed(0)
    return eval(text, {"r": xp.random.default_rng(5), "old": xp.random, "a": a, "np": np})


@pytest.mark.mpi
@pytest.mark.filterwarnings("ignore:This function is deprecated")  # NumPy's random_integers.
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


@pytest.mark.mpi
def test_vectors_take_any_placements_and_bytes_are_the_same_everywhere(line):
    for name, *given in ("dirichlet", [1, 2, 3]), ("multinomial", 50, [0.2, 0.3, 0.5]):
        usual = getattr(default_rng(0), name)(*given, 5)
        assert usual.placements == (ht.Shard(0),)
        for placements in ([ht.Shard(1)], [ht.Replicate()], [ht.Partial()]):
            made = getattr(default_rng(0), name)(*given, 5, placements=placements)
            assert list(made.placements) == placements
            assert_matches(made.reshard(), usual.numpy(), exact=True)
    unseeded = ht.random.Generator(ht.random.SFC64())
    (data,) = set(line.comm.allgather(unseeded.bytes(21)))
    assert len(data) == 21 and len(set(data)) > 10
    assert unseeded.bit_generator.state["draw"] == 1


def test_every_public_name_is_called():
    called = set(re.findall(r"\.(\w+)\(", " ".join(CALLS)))
    methods = inspect.getmembers(ht.random.RandomState, inspect.isfunction)
    public = {*ht.random.__all__, *(name for name, _ in methods if name[0] != "_")}
    borrowed = {name for name in public if getattr(np.random, name, 0) is vars(ht.random).get(name)}
    assert public - called - borrowed == {"bytes"}
    assert all(hasattr(ht.random, name) for name in ht.random.__all__)
