"""Collective work that goes on in a thread of its own, beside the program's."""

import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.job.runtime import FINISHING, threads_allowed
from hpctensor.comm.mesh import ProcessMesh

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
    """A communicator that sleeps until all ranks have come to a call. MPI would spin on the core."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm

    def __getattr__(self, collective: str) -> Any:
        arrival, start = self._comm.Ibarrier(), time.monotonic()
        while not arrival.Test():
            time.sleep(min((time.monotonic() - start) / 4, _LONGEST_NAP))
        return getattr(self._comm, collective)


_group_of = cache(_Group)
