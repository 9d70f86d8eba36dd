"""The second table: whole programs on two ranks, eager and under jit, against serial NumPy.

Each run is a job of its own with a deadline, which runs this module and leaves a file of results.
"""

import os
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
from tests.programs import PROGRAMS, assert_agree, gathered

#: The deadlines of one run, and of the whole table.
RUN_SECONDS, TABLE_SECONDS = 40, 360
FORMS = ("NumPy", "eager", "jit")
#: What a line has in place of a run's times.
TIMED_OUT, NOT_RUN = f"timed out ({RUN_SECONDS} s)", "no time left"
FAILED, WRONG = "failed", "wrong result"


class Times(NamedTuple):
    """The seconds of the first call, and the median of the later half of the steps."""

    first: float
    step: float


class Line(NamedTuple):
    program: str
    size: str
    numpy: Times | str
    eager: Times | str
    jit: Times | str

    @property
    def failed(self):
        return FAILED in self or WRONG in self


def selected(words):
    """Yield the programs and sizes whose title has all the words."""
    for program in PROGRAMS:
        for size in ("small", "large"):
            if getattr(program, size) and all(word in title(program, size) for word in words):
                yield program, size


def title(program, size):
    return f"programs: {program.name}, {size}"


def run(program, size, form, deadline):
    """Return the times and results of one job, or else the reason that there are none, and None."""
    seconds = min(RUN_SECONDS, deadline - time.monotonic())
    if seconds <= 0:
        return NOT_RUN, None
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "results")
        options = {
            "NumPy": {"ranks": 1, "tuned": True},
            "eager": {},
            "jit": {"variables": {"HPCTENSOR_CACHE_DIR": os.path.join(folder, "kernels")}},
        }[form]
        # Under "-m mpi4py", an exception on one rank ends the others.
        args = "-m", "mpi4py", "-m", __name__, program.name, size, form, path
        job = launch(*args, stdout=sys.stderr, **options)
        try:
            if job.wait(seconds):
                return FAILED, None
        except subprocess.TimeoutExpired:
            job.terminate()  # The launcher then ends its ranks.
            job.wait()
            return TIMED_OUT if seconds == RUN_SECONDS else NOT_RUN, None
        times, results = pickle.loads(path.read_bytes())
    return Times(*times), results


def measure(cases):
    """Yield a line for each program and size. Times count only if the results are NumPy's."""
    deadline = time.monotonic() + TABLE_SECONDS
    for program, size in cases:
        baseline, expected = run(program, size, "NumPy", deadline)
        cells = []
        for form in FORMS[1:]:
            times, results = run(program, size, form, deadline) if expected else ("", None)
            try:
                if results:
                    assert_agree(results, expected, program.tolerance)
            except AssertionError as error:
                print(f"{title(program, size)}, {form}: {error}", file=sys.stderr)
                times = WRONG
            cells.append(times)
        yield Line(program.name, f"{size}, n = {getattr(program, size).n:,}", baseline, *cells)


def work(name, size, form, path):
    """Run a program on this rank, noting when each step ends. The slowest rank's times count."""
    from mpi4py import MPI

    (program,) = (program for program in PROGRAMS if program.name == name)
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

    results = gathered(program.main(module, *getattr(program, size), timed))
    seconds = np.diff(clock).tolist()
    first, later = seconds[0], median_low(seconds[len(seconds) // 2 :])
    times = comm.allreduce(first, MPI.MAX), comm.allreduce(later, MPI.MAX)
    if comm.rank == 0:
        Path(path).write_bytes(pickle.dumps((times, results)))


if __name__ == "__main__":
    work(*sys.argv[1:])
