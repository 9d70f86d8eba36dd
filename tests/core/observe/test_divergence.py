"""HPCTENSOR_DEBUG=1 names ranks that diverge or never arrive, and lets correct programs run."""

import re
from pathlib import Path

from tests.support.jobs import launch, run_script, succeeds

DEBUG = {"HPCTENSOR_DEBUG": "1"}
IMPATIENT = {**DEBUG, "HPCTENSOR_DEBUG_TIMEOUT": "2"}


def test_divergences_are_named_and_legal_calls_pass():
    job = launch(4, Path(__file__).with_name("divergence_job.py"), env=DEBUG)
    assert succeeds(job) == "all noticed 120.0\n"


def test_a_rank_that_never_arrives_ends_the_job():
    source = """
        import time
        from mpi4py import MPI
        MPI.COMM_WORLD.Barrier()
        x = ht.zeros(9)
        if x.mesh.rank == 1:
            time.sleep(100)
        x.sum()
    """
    job = run_script(3, source, env=IMPATIENT)
    assert job.returncode
    rows = r"ranks 0, 2: waiting in sum at <string>:11.*\n  rank 1: busy at <string>:10"
    assert re.search(rows, job.stderr), job.stderr


def test_a_rank_that_has_exited_is_noticed_without_the_timeout():
    job = run_script(2, "x = ht.zeros(9)\nx.mesh.rank or x.sum()", env=DEBUG)
    assert job.returncode
    assert re.search(r"rank 0: waiting in sum at .*\n  rank 1: has exited", job.stderr), job.stderr


def test_a_rank_that_builds_no_mesh_ends_the_job():
    source = "from mpi4py import MPI\nMPI.COMM_WORLD.rank or ht.zeros(3)"
    job = run_script(2, source, env={**DEBUG, "HPCTENSOR_DEBUG_TIMEOUT": "0.2"})
    assert job.returncode and "to build their first mesh" in job.stderr


def test_an_example_passes_and_the_host_may_finalise():
    source = """
        import runpy
        from mpi4py import MPI
        sys.argv[1:] = ["--size", "10", "--steps", "7"]
        try:
            runpy.run_module("hpctensor.examples.embed", run_name="__main__")
        finally:
            MPI.COMM_WORLD.rank or MPI.Finalize()
    """
    assert "(limit " in succeeds(run_script(2, source, env=DEBUG))
