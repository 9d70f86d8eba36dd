"""One timed run of a whole program: a job with a deadline, which leaves a file of results."""

import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median_low
from typing import NamedTuple

import numpy as np

from tests.benchmarks.driver import launch
from tests.programs import assert_agree, gathered

RUN_SECONDS = 120
#: What stands in place of a run's times.
TIMED_OUT, FAILED, WRONG = f"timed out ({RUN_SECONDS} s)", "failed", "wrong result"


class Times(NamedTuple):
    """The seconds of the first call, and the median of the later half of the steps."""

    first: float
    step: float


def run(program, size, form, cache=None):
    """Return the times and results of one job, or else the reason that there are none, and None.

    ``form`` is "NumPy", "eager" or "jit". ``cache`` is a folder to replace the usual kernel cache.
    """
    options = {"ranks": 1, "tuned": True} if form == "NumPy" else {}
    variables = {"HPCTENSOR_CACHE_DIR": cache} if cache else {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "job")
        path.write_bytes(pickle.dumps((program.main, size, form)))
        # Under "-m mpi4py", an exception on one rank ends the others.
        args = "-m", "mpi4py", "-m", __name__, path
        job = launch(*args, stdout=sys.stderr, variables=variables, **options)
        try:
            if job.wait(RUN_SECONDS):
                return FAILED, None
        except subprocess.TimeoutExpired:
            job.terminate()  # The launcher then ends its ranks.
            job.wait()
            return TIMED_OUT, None
        times, results = pickle.loads(path.read_bytes())
    return Times(*times), results


def checked_run(program, size, form, expected, cache=None):
    """Return the times of a job whose results are the expected ones, or else the reason."""
    times, results = run(program, size, form, cache)
    try:
        if results:
            assert_agree(results, expected, program.tolerance)
    except AssertionError as error:
        print(f"{program.name}, n = {size.n}, {form}: {error}", file=sys.stderr)
        return WRONG
    return times


def work(path):
    """Run a program on this rank, noting when each step ends. The slowest rank's times count."""
    from mpi4py import MPI

    main, size, form = pickle.loads(path.read_bytes())
    comm, clock, module = MPI.COMM_WORLD, [], np
    if form != "NumPy":
        import hpctensor as module

    def timed(step):
        step = module.jit(step) if form == "jit" else step

        def call(*args):
            if not clock:
                comm.Barrier()
                clock.append(time.perf_counter())
            result = step(*args)
            clock.append(time.perf_counter())
            return result

        return call

    results = gathered(main(module, *size, timed))
    seconds = np.diff(clock).tolist()
    first, later = seconds[0], median_low(seconds[len(seconds) // 2 :])
    times = comm.allreduce(first, MPI.MAX), comm.allreduce(later, MPI.MAX)
    if comm.rank == 0:
        path.write_bytes(pickle.dumps((times, results)))


if __name__ == "__main__":
    work(Path(sys.argv[1]))
