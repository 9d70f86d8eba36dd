"""The distributed sort, against NumPy's vectorised one on a single core."""

import time

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, row


@row("sort of 16M float64", "serial NumPy, the other rank asleep", 0.8)
def sort():
    values = np.random.default_rng(0).random(1 << 24)
    x = ht.asarray(values)
    ordered = ht.sort(x)
    assert np.array_equal(ordered.local, np.sort(values)[ordered.local_slices])

    def serial():
        if COMM.rank == 0:
            np.sort(values)
        # A rank that spins in MPI would slow the one that works.
        done = COMM.Ibarrier()
        while not done.Test():
            if COMM.rank:
                time.sleep(1e-3)

    return lambda: ht.sort(x), serial
