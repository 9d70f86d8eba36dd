"""Bringing ranks' reports, and the offsets of their clocks, to the first rank of a mesh."""

import time
from collections.abc import Iterator
from typing import TypeVar

from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.mesh import ProcessMesh

T = TypeVar("T")

_PINGS = 8


def poll(mesh: ProcessMesh, value: T) -> Iterator[tuple[T, float]]:
    """On the first rank, yield each rank's value and how far its ``perf_counter`` is ahead.

    Collective: every rank must exhaust this. One value travels at a time, which bounds memory.
    """
    if DEBUG:
        mesh.context.divergence.check(mesh.ids, "collecting a profile")
    comm = mesh.context.group(mesh.ids).private
    if mesh.rank:
        for _ in range(_PINGS):
            comm.recv(source=0)
            comm.send(time.perf_counter(), 0)
        comm.send(value, 0)
        return
    yield value, 0.0
    for rank in range(1, mesh.size):
        trials = []
        for _ in range(_PINGS):
            sent = time.perf_counter()
            comm.send(None, rank)
            theirs = comm.recv(source=rank)
            back = time.perf_counter()
            trials.append((back - sent, theirs - (sent + back) / 2))
        trip, ahead = min(trials)
        # An offset within the error of measuring it means one clock, as on one node.
        yield comm.recv(source=rank), ahead if abs(ahead) > trip / 2 else 0.0
