"""Series: 100 steps of 2 MiB in one file, against as many first steps, each in a file of its own.

A first step also makes its file, so a note compares the last steps with the earliest that don't.
"""

import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import COMM, note, ours, row

STEPS, TARGET = 100, 1.3


def appending(kind, files):
    folder = Path(COMM.bcast(tempfile.mkdtemp() if COMM.rank == 0 else None))
    u = ht.random.default_rng(0).random((512, 512))

    def write():
        if COMM.rank == 0:
            shutil.rmtree(folder)
            folder.mkdir()
        COMM.Barrier()
        seconds = []
        for number in range(files):
            with ht.io.Series(folder / f"{number}.{kind}", dims=("y", "x")) as out:
                for step in range(STEPS // files):
                    start = time.perf_counter()
                    out.append(step, u=u)
                    seconds.append(time.perf_counter() - start)
        return seconds

    seconds = np.median([write() for _ in range(3)], axis=0)
    if files == 1:
        first, early, late = (
            1e3 * np.median(s) for s in (seconds[0], seconds[1:11], seconds[-10:])
        )
        verdict = " (**missed**)" * bool(late > TARGET * early)
        note(
            f"In .{kind}, step 1 takes {first:.1f} ms, steps 2 to 11 take {early:.1f} ms each, and "
            f"the last ten {late:.1f} ms{verdict}."
        )
    yield write, ht.load(folder / f"0.{kind}", name="u", region=-1).local
    COMM.Barrier()
    shutil.rmtree(folder, ignore_errors=True)


for kind in ("nc", "zarr", "h5", "vtkhdf"):
    row(
        f"append {STEPS} steps of 2 MiB to a .{kind} series",
        ours(appending, kind, 1),
        ours(appending, kind, STEPS, name=f"{STEPS} first steps", target=TARGET),
    )
