"""Series: a step of 2 MiB after 100 others, against the first step of a new file.

A first step also makes its file, so a note compares the last steps with the earliest that don't.
"""

import itertools
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, note, ours, row

STEPS, TARGET = 100, 1.3


def appending(kind, later):
    folder = Path(COMM.bcast(tempfile.mkdtemp() if COMM.rank == 0 else None))
    u, numbers = ht.random.default_rng(0).random((512, 512)), itertools.count()
    out = ht.io.Series(path := folder / f"long.{kind}", dims=("y", "x"))

    def first_step():
        with ht.io.Series(folder / f"{next(numbers)}.{kind}", dims=("y", "x")) as new:
            new.append(0, u=u)

    def next_step():
        start = time.perf_counter()
        out.append(next(numbers), u=u)
        return 1e3 * (time.perf_counter() - start)

    first_step()  # Imports and plans.
    ms = [next_step() for _ in range(STEPS if later else 1)]
    if later:
        early, late = np.median(ms[1:21]), np.median(ms[-20:])
        verdict = " (**missed**)" * bool(np.mean(ms) > TARGET * ms[0] or late > TARGET * early)
        note(
            f"In .{kind}, the first step takes {ms[0]:.1f} ms, and all {STEPS} average "
            f"{np.mean(ms):.1f} ms; the median is {early:.1f} ms in steps 2 to 21, and {late:.1f} "
            f"ms in the last 20{verdict}."
        )
    yield next_step if later else first_step, ht.load(path, name="u", region=-1).local
    out.close()
    COMM.Barrier()
    shutil.rmtree(folder, ignore_errors=True)


for kind in ("nc", "zarr", "h5", "vtkhdf"):
    row(
        f"append 2 MiB to a .{kind} series of {STEPS} steps or more",
        ours(appending, kind, True),
        ours(appending, kind, False, name="the first step", target=TARGET),
    )
