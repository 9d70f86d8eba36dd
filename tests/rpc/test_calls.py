"""Calls: what travels, what fails, and what must neither hang nor mix. Every rank calls at once."""

import operator
import sys
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hpctensor as ht
from hpctensor import nn, rpc
from hpctensor.comm import transfer
from tests.support.oracle import assert_matches
from tests.support.remote import after, assert_nothing_is_kept, eventually, meet, running  # noqa: F401

pytestmark = [pytest.mark.mpi, pytest.mark.usefixtures("running")]

GRID = np.arange(6000.0).reshape(60, 100)
ARRAYS = [
    GRID, GRID.T, GRID[::2, ::-3], GRID[:2, :2], GRID[:0], np.array(3), GRID.astype("f2"),
    GRID.astype(">i4"), GRID.astype("M8[s]"), np.broadcast_to(GRID[0], (9, 100)),
    np.array([{"a": 1}, None]), np.zeros(900, "i2, f8"), GRID.astype(ht.bfloat16),
]  # fmt: skip


def echo(value=None, delay=0):
    time.sleep(delay)
    return value


def whoami():
    return rpc.info().rank


def test_values_come_back_as_they_went(monkeypatch):
    monkeypatch.setattr(transfer, "MESSAGE_BYTES", 10_007)  # As parts over 2^31 bytes are cut.
    assert rpc.rpc_sync(after(), whoami) == after()
    assert rpc.rpc_sync(np.int64(after(0)), divmod, [7, 2]) == (3, 1)
    for value in (None, "é\0", b"x" * 70_000, list(range(30_000)), {"k": (1.5, [2j])}):
        assert rpc.rpc_sync(after(), echo, kwargs={"value": value}) == value
    back = rpc.rpc_sync(after(), echo, (ARRAYS,))
    for got, sent in zip(back, ARRAYS, strict=True):
        np.testing.assert_array_equal(got, sent, strict=True)
        assert got.flags.writeable and not np.shares_memory(got, sent)
    meet(ht.init_mesh())


def test_arguments_are_copied_at_the_call():
    array = np.ones(1 << 17)
    future = rpc.rpc_async(after(), np.sum, (array,))
    array[:] = 0
    assert future.wait() == 1 << 17


def describe(tensor):
    return tensor.mesh is rpc.local_mesh() is ht.zeros(1).mesh, tensor * 2


def test_tensors_travel_on_the_local_mesh(running):  # noqa: F811
    t = ht.asarray(GRID)
    for tensor in (t, t.T, t[3], t[:0], t.sum(), t > 9, t.reshard([ht.Replicate()]), t.T @ t):
        local, doubled = rpc.rpc_sync(after(), describe, (tensor,))
        assert local
        assert_matches(doubled, tensor.numpy() * 2)
        back = rpc.rpc_sync(after(), echo, (tensor,))
        assert (type(back), back.placements) == (type(tensor), tensor.placements)
    with pytest.raises(ValueError, match=r"can't send a tensor on .*rpc\.local_mesh"):
        rpc.rpc_sync(after(), echo, ([ht.ones(4, mesh=running)],))
    with pytest.raises(ValueError, match="the only mesh that travels"):
        rpc.rpc_sync(after(), echo, (running,))
    assert rpc.rpc_sync(after(), echo, (rpc.local_mesh(),)) is rpc.local_mesh()


def test_our_own_functions_are_those_of_the_callee():
    assert_matches(rpc.rpc_sync(after(), ht.add, (ht.ones(2), 1)), [2.0, 2.0])
    assert float(rpc.rpc_sync(after(), ht.DTensor.sum, (ht.ones(2),))) == 2
    first, second = (rpc.rpc_sync(after(), ht.random.normal, (0, 1, 4)) for _ in range(2))
    assert not ht.array_equal(first, second)


def test_a_module_keeps_its_ties_and_frozen_weights():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight, model[0].bias.requires_grad = model[0].weight, False
    back = rpc.rpc_sync(after(), echo, (model,))
    assert back[0].weight is back[1].weight
    assert [p.requires_grad for p in back.parameters()] == [True, False, True]
    assert_matches(back(ht.ones((2, 3))), model(ht.ones((2, 3))).numpy())


class Worded(ValueError):
    def __init__(self, what):
        super().__init__(f"bad {what}")
        self.what = what


class Fussy(KeyError):
    def __init__(self, a, *, b):
        super().__init__(a, b)


def fail(case):
    class Local(OSError):
        pass

    raise {
        "plain": ZeroDivisionError("by zero"),
        "errno": FileNotFoundError(2, "no such file", "x"),
        "worded": Worded("luck"),
        "fussy": Fussy(1, b=2),
        "locked": IndexError(threading.Lock()),
        "local": Local("made here"),
        "exit": SystemExit(3),
    }[case]


def test_an_exception_arrives_as_its_own_class_with_rank_and_traceback():
    for case, kind, text in [
        ("plain", ZeroDivisionError, "by zero"),
        ("errno", FileNotFoundError, "[Errno 2] no such file: 'x'"),
        ("worded", Worded, "bad luck"),
        ("fussy", Fussy, "(1, 2)"),
        ("locked", IndexError, "<unlocked _thread.lock"),
        ("local", OSError, "fail.<locals>.Local: made here"),
        ("exit", RuntimeError, "SystemExit: 3"),
    ]:
        made = rpc.remote(after(), fail, (case,))
        for use in (rpc.rpc_async(after(), fail, (case,)).wait, made.to_here, made.rpc_sync().copy):
            with pytest.raises(kind) as caught:
                use()
            assert type(caught.value) is kind and str(caught.value).startswith(text)
            note = caught.value.__notes__[0]
            assert note.startswith(f"On rank {after()}:") and "in fail" in note
    with pytest.raises(ZeroDivisionError, match="Another call failed too, with Worded"):
        rpc.wait_all([rpc.rpc_async(after(), fail, (case,)) for case in ("plain", "worded")])


class Unreadable:
    def __reduce__(self):
        return fail, ("plain",)


def unsendable(kept):
    return rpc.RRef(kept), kept, threading.Lock()


def unreadable(kept):
    return Unreadable(), rpc.RRef(kept), kept


def test_what_cannot_travel_is_an_error_and_leaks_nothing(running):  # noqa: F811
    def attempts(ref):
        with pytest.raises(Exception, match="was not sent"):
            rpc.rpc_sync(after(), lambda x: x, (ref,))
        with pytest.raises(TypeError, match="was not sent"):
            rpc.rpc_sync(after(), echo, ([ref, threading.Lock()],))
        with pytest.raises(TypeError, match="result can't be sent"):
            rpc.rpc_sync(after(), unsendable, (ref,))
        with pytest.raises(ZeroDivisionError):
            rpc.rpc_sync(after(), unreadable, (ref,))
        with pytest.raises(ZeroDivisionError):
            rpc.remote(after(), echo, (Unreadable(), ref)).to_here()
        with pytest.raises(TypeError, match="a Future can't be sent"):
            rpc.rpc_sync(after(), echo, (rpc.rpc_async(after(), echo),))

    attempts(rpc.RRef([1]))
    assert_nothing_is_kept(running)


@pytest.mark.mpi(min_size=2)
def test_a_function_that_the_callee_lacks(monkeypatch):
    module = types.ModuleType(f"only_on_rank_{after(0)}")
    exec("def f(): return 1", vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for call in (rpc.rpc_async(after(), module.f).wait, rpc.remote(after(), module.f).to_here):
        with pytest.raises(ModuleNotFoundError, match=f"rank {after()} must be able to import"):
            call()
    assert rpc.rpc_sync(after(0), module.f) == 1


@pytest.mark.one_rank
@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda: rpc.rpc_sync(1, echo), ValueError, "there is no rank 1"),
        (lambda: rpc.remote(-1, echo), ValueError, "there is no rank -1"),
        (lambda: rpc.rpc_async("worker0", echo), TypeError, "an integer rank"),
        (lambda: rpc.rpc_sync(0, "echo"), TypeError, "needs a function"),
        (lambda: rpc.rpc_sync(0, echo, np.ones(2)), TypeError, "args as a tuple"),
        (lambda: rpc.rpc_sync(0, echo, timeout=-1), ValueError, "a positive number of seconds"),
        (lambda: rpc.rpc_sync(0, echo, timeout=np.nan), ValueError, "a positive number of seconds"),
        (lambda: rpc.RRef(1).to_here("1"), ValueError, "a positive number of seconds"),
        (rpc.init, RuntimeError, "already running"),
        (lambda: rpc.rpc_sync(0, rpc.shutdown), RuntimeError, "inside a remote call"),
    ],
)
def test_misuse_is_explained(call, kind, text):
    with pytest.raises(kind, match=text):
        call()


def relay(hops):
    return [after(0), *(rpc.rpc_sync(after(), relay, (hops - 1,)) if hops else ())]


def test_circular_calls_nest_deeper_than_any_pool_of_threads(running):  # noqa: F811
    if running.rank == 0:
        assert relay(40 * running.size) == [
            at % running.size for at in range(40 * running.size + 1)
        ]


def test_calls_that_block_on_each_other_all_start(running):  # noqa: F811
    if running.rank == 0:
        barrier = rpc.remote(after(), threading.Barrier, (35,))
        arrivals = rpc.wait_all([barrier.rpc_async().wait() for _ in range(35)])
        assert sorted(arrivals) == list(range(35))


def test_threads_get_their_own_replies_beside_collectives(running):  # noqa: F811
    def caller(seed):
        sent = [np.full(7 ** (i % 6), 1000 * seed + i) for i in range(30)]
        futures = [rpc.rpc_async(after(i), echo, (x,)) for i, x in enumerate(sent)]
        return all(np.array_equal(f.wait(), x) for f, x in zip(futures, sent, strict=True))

    with ThreadPoolExecutor(4) as pool:
        results = pool.map(caller, range(4 * running.rank, 4 * running.rank + 4))
        x = ht.arange(40.0, mesh=running)
        for step in range(10):
            x = ht.roll(x, 1)
            assert float(x.sum()) == 780 and float(x[step + 1]) == 0
        assert all(results)


def test_futures_chain_and_pass_errors_on():
    gate = rpc.remote(after(), threading.Event)
    first = gate.rpc_async().wait()
    second = first.then(lambda f: rpc.rpc_sync(after(), operator.add, (f.wait(), 1)))
    failed = second.then(lambda f: f.wait() / 0).then(lambda f: f.wait())
    assert not (first.done() or second.done())
    gate.rpc_sync().set()
    eventually(second.done)
    assert second.wait() == second.then(rpc.Future.wait).wait() == 2
    with pytest.raises(ZeroDivisionError):
        failed.wait()


def held(gate):
    gate.local_value().wait()
    return rpc.RRef("late")


def test_a_late_reply_is_dropped_with_its_references(running):  # noqa: F811
    def attempts(gate):
        late = rpc.rpc_async(after(), held, (gate,), timeout=0.02)
        made = rpc.remote(after(), held, (gate,), timeout=0.02)
        slow = rpc.remote(after(), held, (gate,), timeout=None)
        for use in (
            late.wait,
            made.to_here,
            lambda: slow.to_here(0.02),
            late.then(rpc.Future.wait).wait,
        ):
            with pytest.raises(
                TimeoutError, match=f"on rank {after()} did not finish within 0.02 s"
            ):
                use()
        gate.rpc_sync().set()
        assert [rpc.rpc_sync(after(), echo, (i,)) for i in range(20)] == list(range(20))
        assert slow.to_here().to_here() == "late"
        for use in (late.wait, made.to_here):
            with pytest.raises(TimeoutError):
                use()

    attempts(rpc.remote(after(), threading.Event))
    assert_nothing_is_kept(running)


@pytest.mark.mpi(min_size=2)
def test_a_profile_counts_this_threads_calls():
    with ht.profile() as p:
        rpc.rpc_sync(after(), np.sum, (GRID,))
        rpc.rpc_async(after(), np.zeros, (1000,)).wait()
        rpc.rpc_sync(after(0), echo, (GRID,))
    assert (p.messages, p.collectives["rpc"], p.operators["rpc_sync"].calls) == (2, 3, 2)
    assert 0 < p.bytes_sent - GRID.nbytes < 600 and 0 < p.bytes_received - 8000 < 600
    assert rpc.info().bytes_sent >= p.bytes_sent
