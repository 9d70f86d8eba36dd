"""Chains of views stay short, and a tied copy never undoes a write to its base's raw memory."""

import gc

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.autograd.graph import owner_of
from tests.support.calls import python_calls
from tests.support.oracle import assert_matches

pytestmark = pytest.mark.mpi

#: Each takes a view of a 5 x 7 array, writes through it, and returns another 5 x 7 view.
TURNS = {
    "there and back": lambda u: u.reshape(7, 5).__iadd__(1).reshape(5, 7),
    "three shapes": lambda u: u.reshape(7, 5).reshape(-1).__iadd__(1).reshape(5, 7),
    "in place": lambda u: u.reshape(5, 1, 7).__iadd__(1).reshape(5, 7),
    "flipped": lambda u: u.reshape(-1)[::-1].__iadd__(1).reshape(5, 7),
    "sliced whole": lambda u: u[:].reshape(7, 5).T.T.__iadd__(1).reshape(5, 7)[...],
    "as bits": lambda u: u.view(np.int64).__iadd__(1).view(float),
    "detached": lambda u: getattr(v := u.reshape(7, 5).__iadd__(1), "detach", v.view)().reshape(
        5, 7
    ),
}


def tensors_alive():
    gc.collect()
    return sum(isinstance(x, ht.DTensor) for x in gc.get_objects())


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("name", TURNS)
def test_a_loop_of_views_takes_flat_memory_and_time(line, name, dim):
    turn, a = TURNS[name], np.arange(35.0).reshape(5, 7)
    x = ht.asarray(a, placements=[ht.Shard(dim)])
    u, v, calls = x, a, []
    for step in range(41):
        if step in (20, 40):
            calls.append(python_calls(turn, u))
            turn(v), turn(v), turn(v)
        u, v = turn(u), turn(v)
    assert calls[1] <= calls[0]
    assert_matches((u, x), (v, a), exact=True)
    x[1], a[1] = -1, -1
    assert_matches(u, v, exact=True)
    assert u.strides == v.strides and (name == "detached" or u.base is x)


@pytest.mark.few_ranks
def test_old_copies_are_freed(line):
    u, counts = ht.zeros((5, 7)), []
    for _ in range(2):
        for _ in range(12):
            for turn in TURNS.values():
                u = turn(u)
        counts.append(tensors_alive())
    assert counts[1] <= counts[0]


@pytest.mark.parametrize("step", [1, -1])
def test_a_loop_that_drops_elements_builds_no_chain(line, step):
    a = np.arange(300.0).reshape(20, 15).T.copy().T
    x = ht.asarray(a.T).T
    u, v = x.T.reshape(-1), a.T.reshape(-1)
    for _ in range(40):
        u, v = (w[::step][3:].reshape(3, -1).__iadd__(1).reshape(-1) for w in (u, v))
    assert len(owner_of(u)[1]) < 12
    assert_matches((u, x), (v, a), exact=True)
    assert u.strides == v.strides


def test_gradients_pass_through_a_shortened_chain(line):
    a = np.arange(35.0).reshape(5, 7)
    x = ht.asarray(a).requires_grad_()
    u = x * 1
    for _ in range(5):
        v = u.reshape(-1)[::-1].reshape(7, 5)
        v *= 2
        u = v.reshape(5, 7)
    (u * a).sum().backward()
    assert_matches(x.grad, 32 * a[::-1, ::-1])


def test_a_read_only_view_stays_so(line):
    v = ht.zeros((5, 7)).reshape(7, 5)
    v.flags.writeable = False
    assert not v.reshape(5, 7).flags.writeable


@pytest.mark.parametrize("jit", [lambda f: f, ht.jit], ids=["eager", "jit"])
def test_a_tied_copy_follows_the_hosts_array(line, jit):
    host = ht.zeros((4, 5), placements=[ht.Shard(1)]).local.copy()
    flat = ht.from_local(host, line, [ht.Shard(1)]).reshape(-1)
    again = flat[1:].reshape(1, 19)
    add = jit(lambda x: x.__iadd__(1))
    for turn in range(3):
        host[:] = 1
        add(flat)
        assert (host == 2).all()
        if line.rank == turn % line.size:  # The others can't know.
            host[1] = 7
        assert float(again.max()) == 7


def test_a_write_through_a_tied_copy_keeps_one_through_local(line):
    x = ht.zeros((4, 5), placements=[ht.Shard(1)])
    flat = x.reshape(-1)
    for value in (1, 5):
        x.local[...] = value
        flat += 1
        assert_matches(x, np.full((4, 5), value + 1.0))


def test_a_view_finds_its_base_through_a_long_chain(line):
    x = rest = ht.zeros(1201, placements=[ht.Replicate()])
    for _ in range(600):  # Each has fewer elements, so none can stand for an earlier one.
        rest = rest[1:].reshape(-1)
    assert rest.base is x and not rest.flags.owndata
