"""Starting and ending: shutdown drains all work, and a job without one still ends."""

import threading
import time

import pytest

import hpctensor as ht
from hpctensor import rpc
from tests.support.jobs import run_script
from tests.support.remote import after, eventually

ARRIVED = []
STARTED, GATE = threading.Event(), threading.Event()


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


def served():
    eventually(lambda: ARRIVED)
    return ARRIVED[0].tolist()


@pytest.mark.mpi
def test_a_jitted_program_serves_its_pending_tensors(line):
    @ht.jit
    def main():
        rpc.init()
        with rpc.local_mesh():
            echoed = rpc.rpc_sync(after(), abs, (ht.ones(2) * -2,)).tolist()
            future = rpc.rpc_async(after(), served)
            ARRIVED.append(ht.ones(2) * 2)
        rpc.shutdown()
        return future.wait(), echoed

    ARRIVED.clear()
    assert main() == ([2, 2], [2, 2])


def stuck():
    STARTED.set()
    GATE.wait()
    try:
        rpc.rpc_sync(0, abs, (1,))
    except RuntimeError as error:
        ARRIVED.append(str(error))
    return "late"


@pytest.mark.mpi
def test_nothing_of_one_session_reaches_the_next(line):
    ARRIVED.clear()
    STARTED.clear()
    GATE.clear()
    rpc.init()
    mesh, old, mine = rpc.local_mesh(), rpc.remote(after(), list), rpc.RRef(1)
    with pytest.raises(TimeoutError):
        rpc.rpc_sync(after(), stuck, timeout=0.02)
    assert STARTED.wait(20)  # Shutdown would drop a call that timed out before it began.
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


@pytest.mark.mpi
def test_what_a_rank_draws_alone_leaves_the_others_stream_as_it_is(line):
    def run(busy):
        ht.random.seed(3)
        own = [float(ht.random.rand(mesh=rpc.local_mesh())) for _ in range(busy)]
        first = float(ht.random.rand())
        if busy:
            with rpc.local_mesh():
                ht.random.seed(5)
                state, drawn = ht.random.get_state(), float(ht.random.rand())
                ht.random.set_state(state)
                assert float(ht.random.rand()) == drawn == float(ht.random.default_rng(5).random())
        return [first, float(ht.random.rand())], own

    rpc.init()
    (quiet, _), (shared, own) = run(0), run(2 - line.rank % 3)
    assert shared == quiet and len({*shared, *own}) == 2 + len(own)
    assert run(2)[1][: len(own)] == own
    with rpc.local_mesh():
        (mine := ht.random.default_rng(0)).random()
    assert rpc.rpc_sync(after(), mine.random) == mine.random(mesh=rpc.local_mesh())
    if line.size > 1:
        with pytest.raises(ValueError, match="hold this generator's state"):
            mine.random()
    rpc.shutdown()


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


def test_the_threads_stop_before_mpi_finalize_begins():
    ending = """
        from hpctensor.comm.job.runtime import on_finalize
        on_finalize(lambda: me or print(session._agent))  # The latest callback is the first.
        MPI.Finalize()
    """
    job = run_script(2, PRELUDE.format(patience=30) + ending)
    assert (job.returncode, job.stdout) == (0, "None\n"), job.stderr


def test_calls_in_flight_are_answered_inside_finalize():
    """There MPICH has no locks, so threads that called it at once would crash or hang."""
    script = """
        futures = [rpc.rpc_async(1 - me, bytes, (k % 2 * 9000,)) for k in range(1500)]
        MPI.Finalize.__wrapped__()  # As compiled code calls it.
        assert sum(len(future.wait()) for future in futures) == 750 * 9000
    """
    job = run_script(2, PRELUDE.format(patience=30) + script)
    assert not job.returncode, job.stderr


def test_debugging_checks_lock_step_code_beside_calls_that_differ():
    script = """
        from hpctensor import nn
        from hpctensor.paramserver import GeoSgdPlan
        for _ in range(1 + me):
            with rpc.local_mesh(), rpc.context() as ctx:
                layer = rpc.remote(1 - me, nn.Linear, (2, 1))
                rpc.backward(ctx, [layer.rpc_sync()(ht.ones((1, 2), "f4")).sum()])
        with rpc.local_mesh():
            model = nn.Linear(2, 1)
            with GeoSgdPlan(model, ht.optim.SGD(model.parameters()), [0, 1], [0]).trainer():
                model.bias.data = model.bias.data + me
        float(ht.random.rand(4, placements=[ht.Replicate()]).sum())
        try:
            ht.ones(4 + me).sum()
        except RuntimeError as error:
            print(type(error).__name__)
        me or rpc.shutdown()
    """
    job = run_script(2, PRELUDE.format(patience=30) + script, env={"HPCTENSOR_DEBUG": "1"})
    assert not job.returncode and job.stdout.count("DivergenceError") == 2, job.stderr


def test_too_low_a_thread_level_is_explained():
    job = run_script(1, "ht.rpc.init()", env={"MPI4PY_RC_THREAD_LEVEL": "funneled"})
    assert "needs MPI_THREAD_MULTIPLE, but MPI was started with MPI_THREAD_FUNNELED" in job.stderr
