"""An operator from custom_op gives what its function gives on whole arrays, in any layout."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.sharding import cost
from hpctensor_kernels.portable import portable
from tests.support.layouts import place, random_spec
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi


def smallest(x, k=2):
    return np.sort(x, axis=-1)[..., :k]


def moments(x, scale):
    return x * scale, x.sum(axis=0), (x * x).sum()


OPERATORS = {
    "matmul": (ht.custom_op("...mk,...kn->...mn", np.matmul), [(3, 1, 2, 5), (2, 5, 3)]),
    "no terms": (ht.custom_op("mk,kn->mn", np.matmul), [(3, 0), (0, 2)]),
    "whole": (ht.custom_op("...n->...k", smallest, whole="n"), [(3, 2, 5)]),
    "diagonal": (ht.custom_op("bii->b", lambda x: np.trace(x, 0, 1, 2)), [(3, 4, 4)]),
    "several": (ht.custom_op("ij,->ij,j,", moments), [(3, 5), ()]),
    "middle": (ht.custom_op("i...j->...", lambda x: x.sum((0, -1))), [(2, 3, 2, 3)]),
    "dtype": (ht.custom_op("i,i->", lambda a, b: (a > b).sum(), dtype=int), [(3,), (3,)]),
    "dtype rule": (ht.custom_op("...->...", lambda x: x * 1j, dtype=lambda d: np.result_type(d, 1j)), [(5,)]),
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
def test_matches_its_function_on_whole_arrays(mesh, name):
    (operator, shapes), rng = OPERATORS[name], np.random.default_rng(0)
    arrays = [np.asarray(rng.integers(-9, 9, shape), np.float32) for shape in shapes]
    for turn in range(12):
        specs = [random_spec(rng, mesh, a.shape, a.dtype, partial=a.ndim > 0) for a in arrays]
        call = ht.jit(operator) if turn < 2 else operator
        result = call(*map(place, arrays, specs))
        assert_matches(result, operator.function(*arrays), note=str(specs))


def test_a_sharded_reduced_factor_stays_partial(line):
    a, b = ht.ones((3, 8), placements=[ht.Shard(1)]), ht.ones((8, 2))
    with ht.profile() as p:
        product = OPERATORS["matmul"][0](a, b)
    assert product.placements == (ht.Partial(),)
    assert set(p.collectives) <= {"status"}


def test_keywords_are_static_and_scalar_operands_are_not(line):
    @ht.custom_op("bn,->bk", whole="n")
    def columns(x, scale, *, k, order):
        return scale * x[:, order[:k]]

    array, order = np.arange(12.0).reshape(4, 3), [2, 0, 1]
    x, before = ht.asarray(array), ht.cache_info().misses
    results = [columns(x, scale, k=k, order=order) for k in (1, 2) for scale in (2.0, 3.0)]
    assert ht.cache_info().misses == before + 2
    assert_matches(results, [s * array[:, order[:k]] for k in (1, 2) for s in (2.0, 3.0)])
    order.reverse()
    assert_matches(columns(x, 1.0, k=1, order=[2, 0, 1]), array[:, [2]])
    jitted = ht.jit(lambda x, scale: columns(x, scale, k=1, order=order))
    assert_matches([jitted(x, 2.0), jitted(x, 4.0)], [2 * array[:, [1]], 4 * array[:, [1]]])
    with pytest.raises(TypeError, match="pass its extent as k="):
        columns(x, 1.0, order=order)
    with pytest.raises(TypeError, match="static"):
        columns(x, 1.0, k=x.sum(), order=order)


@pytest.mark.mpi(min_size=2)
def test_a_large_gather_warns(line, monkeypatch):
    monkeypatch.setattr(cost, "GATHER_BYTES", 64)
    with pytest.warns(ht.GatherWarning, match="sort"):
        ht.custom_op("n->n", np.sort, whole="n")(ht.ones(64))


def test_a_fault_on_one_rank_is_raised_on_all(mesh):
    stack = np.tile(np.eye(2), (4, 1, 1))
    stack[3] = 0
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        ht.custom_op("bij->bij", portable(np.linalg.inv, mesh.backend), whole="ij")(
            ht.asarray(stack)
        )
    with pytest.raises(ValueError, match="returned a block of shape"):
        ht.custom_op("i->i", lambda x: x[x < 7])(ht.arange(8))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ht.custom_op("ij", abs), ValueError, "a rule looks like"),
        (lambda x: ht.custom_op("i..j->i", abs), ValueError, "a rule looks like"),
        (lambda x: ht.custom_op(abs, "i->i"), TypeError, "the rule first"),
        (lambda x: ht.custom_op("i->i", 3), TypeError, "takes a function"),
        (lambda x: ht.custom_op("i->i", abs, whole="j"), ValueError, "whole names"),
        (lambda x: ht.custom_op("i->i", abs)(x), ValueError, "does not fit 'i'"),
        (lambda x: ht.custom_op("ij->ij", abs)(x, x), TypeError, "2 were given"),
        (lambda x: ht.custom_op("mk,kn->mn", np.dot)(x, x), ValueError, "do not line up"),
        (lambda x: ht.custom_op("ij->ij", abs, dtype=(int, int))(x), ValueError, "2 entries"),
        (lambda x: ht.custom_op("ij->ij", abs, dtype=int)(x), TypeError, "returned dtype"),
    ],
)
def test_bad_declarations_and_calls(line, call, error, text):
    with pytest.raises(error, match=text):
        call(ht.ones((4, 3)))
