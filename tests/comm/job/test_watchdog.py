"""However a rank fails or leaves, the job ends and says why. Long waits are reported, and no more."""

import re
import sys
import textwrap
from _thread import start_new_thread
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from queue import SimpleQueue

import pytest

from hpctensor.comm.debug import handlers
from tests.support.jobs import MPIRUN, run_script, succeeds

HASTY = {"HPCTENSOR_ABORT_TIMEOUT": "0.6", "PYTHONUNBUFFERED": None}
PRELUDE = """
import contextlib, threading, time
from mpi4py import MPI
world = MPI.COMM_WORLD
odd = world.rank == 1
def fail(when=True):
    if when:
        raise KeyError("lost key")
def linger():
    threading.Thread(target=threading.Event().wait).start()
"""
MESH = "x = ht.ones((4, 4))\n"
QUIET_HOOK = "sys.excepthook = lambda *error: None\n"
TRACEBACK = r"(?s)in <module>.*in fail\n.*KeyError: 'lost key'.*"

#: By kind: a program that can't finish, and what it must print as it ends.
FAILURES = {
    "replaced hook, live thread": (
        QUIET_HOOK + MESH + "linger(); fail(odd); x.sum()",
        TRACEBACK + "rank 1 is ending the job after an uncaught KeyError",
    ),
    "replaced hook, no mesh yet": (
        QUIET_HOOK + "fail(odd)\n" + MESH,
        TRACEBACK + "rank 1 is ending the job",
    ),
    "hook that communicates": (
        "sys.excepthook = lambda *error: world.Barrier()\n" + MESH + "fail(odd); x.sum()",
        TRACEBACK + "rank 1 is ending the job",
    ),
    "checkpoint in finally": (
        MESH + "try:\n fail(odd); x.max(0)\nfinally:\n ht.checkpoint.save('never', x)",
        TRACEBACK + r"on its way up, rank 1 .* ranks 0, 2 in save \(MPI_Barrier\).*ending the job",
    ),
    "barrier in __exit__, others busy": (
        MESH + "with contextlib.ExitStack() as stack:\n stack.callback(lambda: world.Barrier())\n"
        " fail(odd); time.sleep(600)",
        TRACEBACK + "on its way up.*MPI_Barrier.*ending the job",
    ),
    "collective in except": (
        MESH + "try:\n fail(odd); x.sum()\nexcept KeyError:\n world.Barrier()",
        TRACEBACK + "no rank can go on",
    ),
    "finally that never ends": (
        MESH + "try:\n fail(odd); x.sum()\nfinally:\n time.sleep(600)",
        TRACEBACK + "rank 1 is ending the job",
    ),
    "finalising in finally": (
        MESH + "try:\n fail(odd); x.sum()\nfinally:\n MPI.Finalize()",
        TRACEBACK + "rank 1 is ending the job",
    ),
    "all fail, live thread": (MESH + "linger(); fail()", TRACEBACK + "its threads still run"),
    "clean exit, part of the world": (
        "ht.init_mesh(comm=world.Split(world.rank // 2))\n" + MESH + "odd and sys.exit(0)\n"
        "x.sum(); time.sleep(600)",
        r"(?s)(?=.*exited here.*line 16).*rank 1 has exited, and rank 0 has waited .* for rank 1",
    ),
    "end of the program, live thread": (
        MESH + "linger() if odd else x.numpy()",
        r"rank 1 has exited, and rank 0 has waited .* rank 1 in .*numpy \(MPI_\w+\)",
    ),
    "clean exit, no mesh yet": ("odd and sys.exit()\n" + MESH, "rank 1 has exited without building"),
}  # fmt: skip
if (
    "openmpi" in MPIRUN[0]
):  # Its mpirun 4.1 may hang if a job is aborted with a rank in MPI_Finalize.
    del FAILURES["clean exit, no mesh yet"]


#: By kind: a program for two ranks that looks stuck for a while, and ends well.
HEALTHY = {
    "long wait in except, and then the end": """
        try:
            fail()
        except KeyError:
            world.Barrier() if odd else time.sleep(2)
        odd or time.sleep(0.3) or world.Barrier()
    """,
    "barrier in finally, caught further up": """
        def attempt():
            try:
                fail(odd)
                time.sleep(2)
            finally:
                world.Barrier()
        try:
            attempt()
        except LookupError:
            pass
    """,
    "a thread works on after the main one": """
        threading.Thread(target=lambda: time.sleep(2) or x.sum()).start() if odd else x.sum()
    """,
    "a remote call works on": """
        ht.rpc.init()
        try:
            odd and ht.rpc.rpc_async(0, time.sleep, (2,))
            fail()
        except KeyError:
            ht.rpc.shutdown()
    """,
    "a child process fails": """
        import pickle, subprocess
        assert pickle.loads(pickle.dumps(sys.exit)) is sys.exit
        child = [sys.executable, "-c", "import sys, hpctensor; sys.exit(3)"]
        assert not odd or subprocess.call(child) == 3
    """,
}


def run(source, ranks=3, **env):
    return run_script(ranks, PRELUDE + textwrap.dedent(source), env={**HASTY, **env})


@pytest.fixture(scope="module")
def failed_jobs():
    """These jobs mostly wait, so they run side by side."""
    with ThreadPoolExecutor(6) as pool:
        ranks = {kind: 2 + ("part of" in kind or "checkpoint" in kind) for kind in FAILURES}
        yield {kind: pool.submit(run, FAILURES[kind][0], ranks[kind]) for kind in FAILURES}


@pytest.mark.parametrize("kind", FAILURES)
def test_the_job_ends_and_says_why(failed_jobs, kind):
    job = failed_jobs[kind].result()
    assert job.returncode and re.search(FAILURES[kind][1], job.stderr), job.stderr


@pytest.fixture(scope="module")
def healthy_jobs():
    with ThreadPoolExecutor(len(HEALTHY)) as pool:
        yield {kind: pool.submit(run, MESH + textwrap.dedent(HEALTHY[kind]), 2) for kind in HEALTHY}


@pytest.mark.parametrize("kind", HEALTHY)
def test_a_healthy_job_is_left_alone(healthy_jobs, kind):
    job = healthy_jobs[kind].result()
    assert (job.returncode, job.stderr) == (0, "")


def test_ranks_that_handle_errors_or_finish_early_are_left_alone():
    source = """
        import atexit
        if world.rank == 2:
            atexit.register(world.send, None, 0)  # Leaving comes after this.
        pair = ht.ProcessMesh([0, 1])
        if pair.rank is None:
            sys.exit(0)
        x = ht.ones(4, mesh=pair)
        try:
            fail(odd)
            time.sleep(2)
            total = x.sum()
        except KeyError:
            with ht.no_grad():
                total = x.sum()
        ht.print0(total)
        odd or world.recv()
    """
    job = run(source)
    assert (succeeds(job), job.stderr) == ("4.0\n", "")


def test_ranks_that_all_fail_may_take_long_over_a_checkpoint_in_finally(tmp_path):
    source = f"""
        import atexit
        atexit.register(print, "in order")
        x = ht.ones(4)
        try:
            fail()
        finally:
            time.sleep(1.5 * odd)
            ht.checkpoint.save({str(tmp_path)!r}, x)
    """
    job = run(source, 2)
    assert (job.returncode, job.stdout.count("in order")) == (1, 2), job.stderr
    assert (tmp_path / "manifest.json").is_file() and "ending the job" not in job.stderr


def test_a_long_wait_is_reported_and_long_work_is_not():
    source = """
        @ht.jit
        def smooth(u, v):
            v[1:-1] = u[:-2] + u[2:]

        class Slow(ht.nn.Module):
            def forward(self, x):
                return late() or x

        def late():
            odd or time.sleep(pause)

        def in_thread():
            (thread := threading.Thread(target=lambda: x.max())).start()
            thread.join()

        def say(text):
            world.Barrier()
            odd and print(text, file=sys.stderr, flush=True)

        x, y, pause = ht.ones(8), ht.ones(8), 0
        pipe = ht.pipeline.Pipe([Slow(), Slow()], x.mesh, balance=[1, 1])
        smooth(x, y), pipe(x)
        pause = 0.8
        for call in (
            lambda: late() or x.sum(),
            lambda: late() or smooth(x, y),
            lambda: late() or x.mesh.comm.bcast(0),
            lambda: late() or in_thread(),
            lambda: pipe(x),
        ):
            say("next")
            call()
        say("work")
        time.sleep(pause)
        for _ in range(400):  # Each wait is short, though they are all at one place.
            odd or time.sleep(0.001)
            world.Barrier()
    """
    job = run(source, 2, HPCTENSOR_WAIT_NOTICE="0.2", HPCTENSOR_ABORT="0")
    succeeds(job)
    waited, _, worked = job.stderr.partition("work\n")
    expected = [
        r"rank 0 in sum \(MPI_Allreduce\), at <string>:39",
        r".*MPI_Waitall.*, at <string>:40",
        r"rank 0 in MPI_Bcast, at <string>:41",
        r"rank 0 in max \(MPI_Allgather\), at <string>:27",
        r"rank 0 in .*\(a message from another stage\), at <string>:43",
    ]
    for text, pattern in zip(waited.split("next\n")[1:], expected, strict=True):
        assert re.match(f"hpctensor: rank 1 has waited .* s for {pattern}", text), job.stderr
    assert not worked


def test_a_bad_setting_is_refused():
    job = run_script(None, "", env={"SLURM_STEP_NUM_TASKS": "2", "HPCTENSOR_WAIT_NOTICE": "soon"})
    assert job.returncode and "HPCTENSOR_WAIT_NOTICE must be a positive number" in job.stderr


@pytest.mark.parametrize(
    ("handler", "unwinds"),
    [
        ("finally:\n look()", True),
        ("finally:\n for _ in 'a':\n  try:\n   look()\n  except OSError:\n   pass", True),
        ("except OSError:\n pass\nfinally:\n look()", True),
        ("except KeyError:\n look()\n raise", True),
        ("except KeyError:\n look()", False),
        ("except:\n with nullcontext():\n  look()", False),
        ("except KeyError:\n look()\n if not look:\n  raise", False),
    ],
)
def test_finally_is_told_from_except(handler, unwinds):
    seen = []
    names = {"nullcontext": nullcontext}
    names["look"] = lambda: seen.append(handlers.is_unwinding(sys.exception()))
    with pytest.raises(KeyError) if unwinds else nullcontext():
        exec(f"try:\n raise KeyError\n{handler}", names)
    assert seen == [unwinds]


@pytest.mark.parametrize(
    ("handler", "caught"),
    [
        ("except KeyError:\n pass", True),
        ("except:\n pass", True),
        ("except re.error:\n pass\nexcept (OSError, LookupError) as error:\n pass", True),
        ("except OSError:\n pass\nexcept:\n pass\nfinally:\n pass", True),
        ("except (OSError, re.error):\n pass", False),
        ("except Exception as error:\n raise KeyError from error", False),
        ("except KeyError:\n raise\nexcept Exception:\n pass", False),
        ("finally:\n str()", False),
    ],
)
def test_a_clause_further_up_is_found(handler, caught):
    seen = SimpleQueue()

    @contextmanager
    def looking():
        try:
            yield
        finally:
            seen.put(handlers.will_be_caught(sys.exception()))

    def program():  # It has a thread of its own, since pytest catches everything.
        with suppress(KeyError):
            source = f"try:\n with looking():\n  raise KeyError\n{handler}"
            exec(source, {"looking": looking, "re": re})

    start_new_thread(program, ())
    assert seen.get(timeout=10) == caught
