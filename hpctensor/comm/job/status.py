"""How ranks learn that others have failed, have left or are stuck, in rounds of an all-gather.

A rank joins a round only when it is in such a state. So a healthy job sends nothing, and a round
ends only if no rank is at work. The all-gather doesn't block, and has a communicator of its own.
"""

import contextlib
import os
from collections.abc import Sequence
from enum import IntFlag, auto
from typing import Any

from hpctensor.comm.job.runtime import BACKGROUND, mpi


class Status(IntFlag):
    """What a rank says of its main thread in a round."""

    #: An exception is on its way up, or is being handled.
    FAILING = auto()
    #: Nothing caught it, and the rank is about to end the job.
    FAILED = auto()
    #: The rank is finalising MPI.
    LEFT = auto()
    #: Its program is over, but Python still waits for other threads.
    ENDED = auto()
    #: It has been in one call that waits for others for long, and since before the last round.
    STUCK = auto()
    #: That call involves a rank that has left, or whose program is over.
    DESERTED = auto()


class Rounds:
    """The rounds among the ranks of a communicator. Making this is collective."""

    def __init__(self, comm: Any, ranks: Sequence[int]) -> None:
        self._comm, self.ranks = comm.Dup(), ranks
        self.whole_job: bool = len(ranks) == mpi().COMM_WORLD.size
        self._request: Any = None
        self._statuses = bytearray(len(ranks))
        #: How many rounds this rank has joined, and by world rank what the last to end has found.
        self.joined = 0
        self.latest: dict[int, Status] = {}

    def poll(self, status: Status) -> bool:
        """Join a round, unless this rank is still in one. Tell whether that has now ended."""
        with BACKGROUND:
            if self._request is None:
                self._statuses[self._comm.rank] = status
                self._request = self._comm.Iallgather(mpi().IN_PLACE, self._statuses)
                self.joined += 1
            if not self._request.Test():
                return False
            self._request = None
            self.latest = dict(zip(self.ranks, map(Status, self._statuses), strict=True))
            return True

    def having(self, status: Status) -> list[int]:
        """Return the world ranks that gave any of some flags in the last round."""
        return [rank for rank, theirs in self.latest.items() if theirs & status]

    def unanimous(self, status: Status) -> bool:
        """Tell whether every rank gave one of some flags in the last round."""
        return len(self.having(status)) == len(self.ranks)


ROUNDS: list[Rounds] = []


def cover(comm: Any, ranks: Sequence[int]) -> None:
    """Have rounds that span a private communicator, whose world ranks are given. Collective."""
    covered = any(set(ranks) <= set(rounds.ranks) for rounds in ROUNDS)
    if len(ranks) > 1 and not comm.allreduce(covered, mpi().LAND):
        ROUNDS.append(Rounds(comm, ranks))


def publish_exit() -> None:
    """Say that this rank leaves without having built a mesh, through the launcher's name service.

    It has no private communicator then, and a message on the world's could reach the host code.
    """
    with contextlib.suppress(mpi().Exception):
        if name := _service():
            mpi().Publish_name(name, str(mpi().COMM_WORLD.rank))


def published_exit() -> int | None:
    """Return a rank that has called ``publish_exit``, if there is one."""
    with BACKGROUND, contextlib.suppress(mpi().Exception):
        if name := _service():
            return int(mpi().Lookup_name(name))
    return None


def _service() -> str | None:
    """Return the name, unless a failed look-up would be fatal, or names might outlive the job."""
    module = mpi()
    handlers = [comm.Get_errhandler() for comm in (module.COMM_WORLD, module.COMM_SELF)]
    harmless = all(handler == module.ERRORS_RETURN for handler in handlers)
    for handler in handlers:
        handler.Free()
    # The launchers of MPICH and of Open MPI set these, and keep the names in their own memory.
    known = {"MPI_LOCALNRANKS", "OMPI_COMM_WORLD_SIZE"} & os.environ.keys()
    return "hpctensor-exit" if harmless and known else None
