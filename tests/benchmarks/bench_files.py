"""Saving and loading 1 GiB as .npy, against NumPy on one core. Neither side calls fsync.

Preparing a row also checks the peak of resident memory, and prints it as a row of its own.
"""

import atexit
import gc
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

import hpctensor as ht
from hpctensor_kernels.cpu.pool import POOL
from tests.benchmarks.harness import COMM, alone, row

SHAPE = (16384, 8192)
SHARE = 8 * SHAPE[0] * SHAPE[1] // COMM.size
MEMORY_TARGET = 1.3
SERIAL = "serial np.{}, the other rank asleep"


@cache
def folder():
    path = COMM.bcast(tempfile.mkdtemp() if COMM.rank == 0 else None)
    atexit.register(shutil.rmtree, path, ignore_errors=True)
    return Path(path)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def expected_rows(slices):
    rows, columns = (np.arange(s.start, s.stop, dtype=float) for s in slices)
    return (i * SHAPE[1] + columns for i in rows)


def field(dim):
    t = ht.empty(SHAPE, placements=[ht.Shard(dim)])
    for target, values in zip(t.local, expected_rows(t.local_slices), strict=True):
        target[...] = values
    return t


def check_memory(dim, path):
    """Make the tensor, save it, drop it and load it. The peak counts the tensor itself."""
    gc.collect()
    POOL.clear()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    start = resident("VmRSS")
    ht.save(path, field(dim))
    t = ht.load(path, placements=[ht.Shard(dim)])
    peak = max(COMM.allgather(resident("VmHWM") - start))
    assert all(map(np.array_equal, t.local, expected_rows(t.local_slices)))
    assert np.array_equal(np.load(path, mmap_mode="r")[t.local_slices][::97], t.local[::97])
    ht.print0(
        f"| peak memory to save and load 1 GiB, Shard({dim}) | a rank's share | {peak >> 20} MiB "
        f"| {SHARE >> 20} MiB | {peak / SHARE:.2f} | {MEMORY_TARGET} |"
    )
    assert peak < MEMORY_TARGET * SHARE
    return t


def saving(dim):
    ours, theirs = folder() / "ours.npy", folder() / "theirs.npy"
    t = check_memory(dim, ours)
    values = np.load(ours) if COMM.rank == 0 else None
    return lambda: ht.save(ours, t), alone(lambda: np.save(theirs, values))


def loading(dim):
    path = folder() / "ours.npy"
    ht.save(path, field(dim))

    def load():
        POOL.clear()  # NumPy has to fault in fresh pages, so we do too.
        return ht.load(path, placements=[ht.Shard(dim)])

    t = load()
    assert all(map(np.array_equal, t.local, expected_rows(t.local_slices)))
    return load, alone(lambda: np.load(path))


row("save 1 GiB as .npy, by rows", SERIAL.format("save"), 1.5)(lambda: saving(0))
row("load 1 GiB of .npy, by rows", SERIAL.format("load"), 1.5)(lambda: loading(0))
row("save 1 GiB as .npy, by columns", SERIAL.format("save"), 1.5)(lambda: saving(1))
row("load 1 GiB of .npy, by columns", SERIAL.format("load"), 1.5)(lambda: loading(1))
