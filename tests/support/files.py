"""A folder that all ranks share, and ways for a save to go wrong."""

import os
import resource
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

FILE_CALLS = {
    "open", "write", "pwrite", "fsync", "close", "mkdir", "replace", "rename", "unlink", "rmdir",
}  # fmt: skip


def shared_folder(tmp_path):
    """Return the first rank's temporary folder."""
    from mpi4py import MPI

    return Path(MPI.COMM_WORLD.bcast(tmp_path))


def once(step):
    """Run a step on the first rank, between barriers, and return its result on all."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    world.Barrier()
    return world.bcast(step() if world.rank == 0 else None)


def contents(folder):
    """Return all that is under a folder, as the first rank sees it once all have arrived."""
    return once(lambda: {p: p.is_file() and p.read_bytes() for p in folder.rglob("*")})


@contextmanager
def raises_everywhere(kind, match):
    """Expect an error, with the same text on every rank."""
    from mpi4py import MPI

    with pytest.raises(kind, match=match) as caught:
        yield
    assert len(set(MPI.COMM_WORLD.allgather(str(caught.value)))) == 1


@contextmanager
def no_room_past(nbytes, active=True):
    """Have the kernel refuse to write past a position of any file, as it does when a disk fills."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if active:
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextmanager
def before_file_call(number, action, names=FILE_CALLS):
    """Run an action just before the n-th file call, here or in a new thread. Yield the calls so far."""
    calls = []

    def watch(frame, event, function):
        if event == "c_call" and function.__name__ in names:
            owner = getattr(function.__self__, "__name__", type(function.__self__).__module__)
            if owner in (os.name, "io", "_io"):
                calls.append(function.__name__)
                if len(calls) == number:
                    action()

    threading.setprofile(watch)
    sys.setprofile(watch)
    try:
        yield calls
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
