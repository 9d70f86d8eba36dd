"""Starting and ending: shutdown drains all work, and a job without one still ends."""

import threading
import time

import pytest

import hpctensor as ht
from hpctensor import rpc
from tests.support.jobs import run_script
from tests.support.remote import after, eventually

ARRIVED = []
GATE = threading.Event()


def wander(hops):
    time.sleep(0.002)
    ARRIVED.append(hops)
    if hops:
        rpc.rpc_async(after(), abs, (hops - 1,)).then(
            lambda f: rpc.remote(after(), wander, (f.wait(),))
        )


@pytest.mark.mpi
def test_shutdown_waits_for_calls_that_nobody_waits_for(line):
    ARRIVED.clear()
    rpc.init()
    future = rpc.rpc_async(after(), wander, (12,))
    rpc.shutdown()
    assert sorted(ARRIVED) == list(range(13)) and future.done()
    assert future.then(lambda _: 7).wait() == 7


def stuck():
    GATE.wait()
    try:
        rpc.rpc_sync(0, abs, (1,))
    except RuntimeError as error:
        ARRIVED.append(str(error))
    return "late"


@pytest.mark.mpi
def test_nothing_of_one_session_reaches_the_next(line):
    ARRIVED.clear()
    GATE.clear()
    rpc.init()
    mesh, old, mine = rpc.local_mesh(), rpc.remote(after(), list), rpc.RRef(1)
    with pytest.raises(TimeoutError):
        rpc.rpc_sync(after(), stuck, timeout=0.02)
    rpc.shutdown()
    for call in (rpc.shutdown, rpc.local_mesh, lambda: rpc.rpc_sync(0, abs, (1,))):
        with pytest.raises(RuntimeError, match="rpc is not running"):
            call()
    rpc.init()
    GATE.set()
    assert [rpc.rpc_sync(after(), abs, (-i,)) for i in range(30)] == list(range(30))
    for use in (old.to_here, old.rpc_sync().copy, mine.local_value):
        with pytest.raises(RuntimeError, match=r"freed by rpc\.shutdown"):
            use()
    assert rpc.local_mesh() is mesh
    rpc.shutdown()
    eventually(lambda: ARRIVED == ["rpc has been shut down"])
    eventually(lambda: not any(thread.name == "rpc" for thread in threading.enumerate()))


@pytest.mark.mpi(min_size=3)
def test_ranks_are_those_of_the_communicator(line):
    half = line.comm.Split(line.rank % 2, -line.rank)
    rpc.init(half)
    assert rpc.info()[:2] == (half.rank, half.size)
    assert rpc.rpc_sync(after(), rpc.info).rank == (half.rank + 1) % half.size
    assert float(rpc.rpc_sync(after(), ht.ones, (3,)).sum()) == 3
    rpc.shutdown()
    half.Free()


PRELUDE = """
        import time
        from mpi4py import MPI
        from hpctensor import rpc
        from hpctensor.rpc import session
        session._EXIT_SECONDS = {patience}
        rpc.init()
        me = rpc.info().rank
        assert rpc.rpc_sync(1 - me, abs, (-1,)) == 1
        MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.parametrize(
    ("ending", "shown"),
    [
        ("pass", None),
        ("me or rpc.shutdown()", None),
        ("MPI.Finalize()", None),
        ("me or time.sleep(600)", "rank 1 is ending the job, because it exited without"),
        ("rpc.rpc_sync(1, time.sleep, (600,)) if me == 0 else 1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_job_ends_without_a_shutdown(ending, shown):
    job = run_script(2, PRELUDE.format(patience=0.2 if shown else 30) + f"        {ending}\n")
    assert (job.returncode != 0 and shown in job.stderr) if shown else not job.returncode, (
        job.stderr
    )


def test_too_low_a_thread_level_is_explained():
    job = run_script(1, "ht.rpc.init()", env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert "needs MPI_THREAD_MULTIPLE, but MPI was started with MPI_THREAD_FUNNELED" in job.stderr
