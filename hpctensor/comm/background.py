"""Collective work that goes on in a thread of its own, beside the program's."""

import pickle
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.runtime import FINISHING, mpi, threads_allowed
from hpctensor.comm.mesh import ProcessMesh
from hpctensor_kernels import Array

_LONGEST_NAP = 0.01


def possible() -> bool:
    """Tell whether this rank can start such work: MPI allows threads, and Python isn't exiting."""
    return threads_allowed() and threading.main_thread().is_alive()


class Task(threading.Thread):
    """Runs ``work(group)`` after the mesh's earlier tasks. Every rank of the mesh must make one.

    The group has a communicator of its own, but no transfers, and so no large all-reduce.
    """

    def __init__(self, mesh: ProcessMesh, work: Callable[[AxisGroup], None]) -> None:
        super().__init__(name="hpctensor background task", daemon=True)
        self.error: Exception | None = None
        self._group, self._works = _group_of(mesh), [work]
        self._before, self._group.last = self._group.last, self
        FINISHING.add(self)
        self.start()

    def run(self) -> None:
        try:
            if self._before is not None:
                self._before.join()
                self._before = None
            self._works.pop()(self._group)  # Popped, so that what it holds is freed as it ends.
        except Exception as error:
            self.error = error
        finally:
            FINISHING.discard(self)


class _Group(AxisGroup):
    def __init__(self, mesh: ProcessMesh) -> None:
        super().__init__(mesh)
        self.last: Task | None = None
        if self.size > 1:
            self._comm = _Napping(self._comm.Dup())

    def _check(self, kind: str, nbytes: int = 0) -> None:
        """Do nothing: HPCTENSOR_DEBUG would compare these calls with the program's."""


class _Napping:
    """A communicator that sleeps until all ranks have come to a call. MPI would spin on the core.

    It makes only nonblocking calls. For blocking ones, MPICH picks another algorithm on a rank
    whose main thread has entered MPI_Finalize, and that rank would never meet the others.
    """

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def Barrier(self) -> None:
        arrival, start = self._comm.Ibarrier(), time.monotonic()
        while not arrival.Test():
            time.sleep(min((time.monotonic() - start) / 4, _LONGEST_NAP))

    def __getattr__(self, collective: str) -> Any:
        self.Barrier()
        return lambda *buffers: getattr(self._comm, f"I{collective.lower()}")(*buffers).Wait()

    def allgather(self, value: Any) -> list[Any]:
        data, sizes = pickle.dumps(value), np.empty(self._comm.size, np.int64)
        self.Allgather(np.array([len(data)], np.int64), sizes)
        taken = np.empty(sizes.sum(), np.uint8)
        self._comm.Iallgatherv((data, mpi().BYTE), (taken, sizes, mpi().BYTE)).Wait()
        return _unpickled(taken, sizes)

    def alltoall(self, values: list[Any]) -> list[Any]:
        pickles = [pickle.dumps(value, pickle.HIGHEST_PROTOCOL) for value in values]
        given, sizes = np.array([*map(len, pickles)], np.int64), np.empty(len(values), np.int64)
        self.Alltoall(given, sizes)
        data, taken, byte = b"".join(pickles), np.empty(sizes.sum(), np.uint8), mpi().BYTE
        del pickles
        self._comm.Ialltoallv((data, given, byte), (taken, sizes, byte)).Wait()
        return _unpickled(taken, sizes)


def _unpickled(data: Array, sizes: Array) -> list[Any]:
    """Return the values whose pickles the job's own ranks have laid end to end."""
    return [pickle.loads(part.data) for part in np.split(data, sizes.cumsum()[:-1])]


_group_of = cache(_Group)
