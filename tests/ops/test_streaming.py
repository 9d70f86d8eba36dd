"""Large ufuncs read shifted operands in place, and overwrite temporaries that nobody else can see."""

import functools
import operator

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.ops import streaming, temporaries, ufunc
from hpctensor.sharding.cache import CACHE
from tests.ops.test_table import check
from tests.support.cases import case, floats, ints
from tests.support.oracle import assert_matches

pytestmark = [pytest.mark.mpi, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ROWS = [
    case(
        "a[1:-1, 1:-1] + 2 * (a[:-2, 1:-1] + a[2:, 1:-1] - a[1:-1, 2:] - 4 * a[1:-1, :-2])",
        floats(9, 7),
    ),
    case(
        "a[3:] / (b[:-3] + 20), b[:-1] < a[1:], a[2:] - a[:-2, :1], a.T[1:] * (b.T[:-1] + 1)",
        floats(9, 5),
        ints(9, 5),
    ),
    case(
        "(a + b) * (a - b) + 2.0 * a, 1 - (b + 1), (b * b) / 2, (a[0] * 2) + a",
        floats(6, 5),
        ints(6, 5),
    ),
]


@pytest.fixture(autouse=True)
def reused(monkeypatch):
    """Make most blocks large, but not the same on all ranks, and list those that are overwritten."""
    found, spare = [], temporaries.spare

    def counted(*args):
        if (block := spare(*args)) is not None:
            found.append(block.shape)
        return block

    monkeypatch.setattr(ufunc, "POOLED_BYTES", 48)
    monkeypatch.setattr(streaming, "_ROWS_A_MARGIN", 1)
    monkeypatch.setattr(temporaries, "spare", counted)
    CACHE.plans.clear()
    yield found
    CACHE.plans.clear()


def test_they_match_numpy(mesh):
    for seed, row in 2 * list(enumerate(ROWS)):  # The second time, plans are in the cache.
        check(mesh, row, seed)


FACTORS = np.array([2, 3], object)


def test_a_stencil_overwrites_its_running_sum(reused):
    def stencil(u):
        return u[:-2] + u[2:] + u[1:-1] - u[:-2] + u[2:]

    array = floats(48, 7)
    u = ht.asarray(array, mesh=ht.init_mesh(device="cpu"))
    stencil(u)
    reused.clear()
    assert_matches(stencil(u), stencil(array), exact=True)
    assert len(reused) >= 2


def boxed(*items):
    box = np.empty(len(items), object)
    for i, item in enumerate(items):
        box[i] = item
    return box


class Twice:
    __array_ufunc__ = None

    def __rmul__(self, other):
        return other * 2 + other * 3


def looped(x):
    for _ in range(3):
        x = (x + 1) * 2
    return x


#: A function, and how many blocks it overwrites. The others must survive being used.
PROGRAMS = [
    (lambda x: (x + 1) * (x - 2) / (3 - x * x * x), 4),
    (lambda x: (x + 1) * np.sqrt(x[::1] + 1), 1),
    (looped, 3),
    (lambda x: ((y := x + 1) * 2, y), 0),
    (lambda x: [(y * 2, y) for y in [x + 1]], 0),
    (lambda x: ((x + 1)[:] * 2, (x + 1).T * 2), 0),
    (lambda x: (x + 1) * Twice(), 1),
    (lambda x: [*map(functools.partial(operator.mul, x + 1), (2, 3))], 0),
    (lambda x: [*((held := boxed(x + 1)) * 2), *held], 0),
    (lambda x: [*((boxed(x, x) + 1) * FACTORS)], 2),
]


@pytest.mark.one_rank
@pytest.mark.parametrize(("program", "count"), PROGRAMS)
def test_only_temporaries_are_overwritten(reused, program, count):
    array = np.arange(40.0)
    x = ht.asarray(array, mesh=ht.init_mesh(device="cpu"))
    program(x)
    reused.clear()
    assert_matches((program(x), x), (program(array), np.arange(40.0)))
    assert len(reused) == count and not temporaries._ALIVE


@pytest.mark.one_rank
def test_a_temporary_that_backward_needs_is_kept():
    x = ht.arange(40.0, mesh=ht.init_mesh(device="cpu"))
    for _ in range(2):
        w = ht.ones(40).requires_grad_()
        ((x + 1) * w * 3).sum().backward()
        assert_matches(w.grad, 3 * np.arange(1.0, 41))


@pytest.mark.one_rank
def test_a_broadcast_temporary_object_raises_rather_than_answer_wrongly():
    x = ht.arange(40.0, mesh=ht.init_mesh(device="cpu"))
    (x + 1) * 2
    with pytest.raises(RuntimeError, match="give that array a name"):
        (boxed(x) + 1) * FACTORS
