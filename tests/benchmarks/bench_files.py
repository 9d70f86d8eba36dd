"""Files: 1 GiB as .npy against NumPy on one core, and many small tensors. No side calls fsync.

Preparing a row also checks the peak of resident memory, and notes it under the table.
"""

import gc
import time
from functools import partial

import numpy as np
import safetensors.numpy

import hpctensor as ht
from hpctensor_kernels.cpu.pool import POOL
from tests.benchmarks.harness import COMM, note, ours, peer, row
from tests.benchmarks.scratch import folder, forget_peak, resident

SHAPE = (16384, 8192)
SHARE = 8 * SHAPE[0] * SHAPE[1] // 2
MEMORY_TARGET = 1.3
SMALL, SMALL_SECONDS = 1000, 0.3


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
    forget_peak()
    start = resident("VmRSS")
    ht.save(path, field(dim))
    t = ht.load(path, placements=[ht.Shard(dim)])
    peak = max(COMM.allgather(resident("VmHWM") - start))
    assert all(map(np.array_equal, t.local, expected_rows(t.local_slices)))
    assert np.array_equal(np.load(path, mmap_mode="r")[t.local_slices][::97], t.local[::97])
    note(f"Saving and loading Shard({dim}) peaks at {peak / SHARE:.2f} times a rank's share.")
    assert peak < MEMORY_TARGET * SHARE
    return t


def sample(path):
    """Some rows of a file, which rank 0 alone reports."""
    return np.load(path, mmap_mode="r")[::97] if COMM.rank == 0 else np.empty(0)


def saving(dim):
    path = folder() / "field.npy"
    t = check_memory(dim, path)
    return lambda: ht.save(path, t), sample(path)


def loading(dim):
    path = folder() / "field.npy"
    ht.save(path, field(dim))

    def load():
        return ht.load(path, placements=[ht.Shard(dim)])

    t = load()
    assert all(map(np.array_equal, t.local, expected_rows(t.local_slices)))
    return load, sample(path)


def with_numpy(verb):
    path, values = (
        folder() / "field.npy",
        np.arange(SHAPE[0] * SHAPE[1], dtype=float).reshape(SHAPE),
    )
    np.save(path, values)
    return partial(np.save, path, values) if verb == "save" else partial(np.load, path), sample(
        path
    )


for dim, split in enumerate(["rows", "columns"]):
    for verb, work, prepare in [("save", "as", saving), ("load", "of", loading)]:
        row(
            f"{verb} 1 GiB {work} .npy, by {split}",
            ours(prepare, dim),
            peer(f"serial np.{verb}", with_numpy, verb, ranks=1, target=1.5),
        )


def small_tensors(mine):
    """Load each of many tensors by its name, as a model's weights are loaded."""
    path, values = folder() / "small.safetensors", np.arange(16 * SMALL, dtype="f4").reshape(-1, 16)
    named = {f"layers.{i}.bias": row for i, row in enumerate(values)}
    if COMM.rank == 0:
        safetensors.numpy.save_file(named, path)

    def load():
        if mine:
            return [ht.load(path, name=name) for name in named]
        with safetensors.safe_open(path, "numpy") as file:
            return [file.get_tensor(name) for name in named]

    COMM.Barrier()
    start, loaded = time.perf_counter(), load()
    if mine:
        seconds = COMM.allreduce(time.perf_counter() - start, max)
        verdict = " (**missed**)" * (seconds > SMALL_SECONDS)
        note(
            f"The first load of {SMALL:,} small tensors takes {seconds:.2f} s; "
            f"the target is {SMALL_SECONDS} s{verdict}."
        )
        loaded = [t.numpy() for t in loaded]
    return load, np.array(loaded) if COMM.rank == 0 else np.empty(0)


row(
    f"load each of {SMALL:,} small tensors from safetensors",
    ours(small_tensors, True),
    peer("serial safe_open", small_tensors, False, ranks=1),
)
