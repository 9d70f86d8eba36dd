"""Messages that their receiver doesn't expect, on a communicator of their own.

A message is a small pickled frame, which holds its short parts and the sizes of the others. Those
follow as raw bytes under a tag of their own, so that threads may post at the same time.
"""

import itertools
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm import transfer
from hpctensor.comm.context import context_of
from hpctensor.comm.job.runtime import BACKGROUND, mpi, running_mpi
from hpctensor_kernels import cpu

#: A frame up to this long leaves at once, without a word from its receiver. The parts in it take
#: up to the second size.
_FRAME_BYTES, INLINE_BYTES = 4000, 3000
_FRAME, _TAGS = 0, 32767  # Every MPI has that many more tags.
_MOST_UNTESTED = 64


#: A message that has arrived in full: its source, its header, its parts and its size in bytes.
Incoming = tuple[int, Any, list[Any], int]


def require_threads() -> None:
    """Raise unless any thread may call MPI at any time."""
    module = running_mpi()
    if (level := module.Query_thread()) != module.THREAD_MULTIPLE:
        name = next(
            name
            for name in ("SINGLE", "FUNNELED", "SERIALIZED")
            if level == getattr(module, f"THREAD_{name}")
        )
        raise RuntimeError(
            f"rpc needs MPI_THREAD_MULTIPLE, but MPI was started with MPI_THREAD_{name}: leave "
            "mpi4py.rc.thread_level and MPI4PY_RC_THREAD_LEVEL at 'multiple', have a host code "
            "ask MPI_Init_thread for it, or use an MPI library that was built with threads"
        )


class Transport:
    """Callers hold ``BACKGROUND`` to ``post`` or ``collect``. Making one is collective.

    The messages that one thread posts to one rank arrive in order.
    """

    def __init__(self, comm: Any) -> None:
        module = mpi()
        self._comm, self._byte = context_of(comm).comm.Dup(), module.BYTE
        self._test_all = module.Request.Testall
        # Each MPI call lets go of the GIL, which a busy rank is slow to give back. A standing
        # receive takes one call to find a frame, where probing takes three.
        self._slot = bytearray(_FRAME_BYTES)
        self._receive = self._comm.Recv_init((self._slot, self._byte), tag=_FRAME)
        self._status, self._armed = module.Status(), False
        self.rank: int = self._comm.rank
        self.size: int = self._comm.size
        self._serials = itertools.count()
        self._leaving: deque[list[Any]] = deque()
        #: By source: the messages whose parts, or whose predecessors' parts, are on their way.
        self._arriving: dict[int, deque[tuple[Incoming, list[Any]]]] = {}

    @property
    def flowing(self) -> bool:
        """Whether bytes are on their way, which move only while ``collect`` is called."""
        return bool(self._leaving or self._arriving)

    def post(self, rank: int, header: Any, parts: Sequence[Any] = ()) -> int:
        """Start sending plain values, and parts that must never change. Return the size in bytes."""
        listed: list[bytes | int] = []
        requests, room, tag, nbytes = [], INLINE_BYTES, _FRAME, 0
        for part in parts:
            if type(part) is bytes and len(part) <= room:
                listed.append(part)
                room -= len(part)
            else:
                tag = tag or 1 + next(self._serials) % _TAGS
                listed.append(len(part))
                nbytes += len(part)
                requests += self._in_pieces(self._comm.Isend, part, rank, tag)
        frame = pickle.dumps((header, listed, tag), 5)
        nbytes += len(frame)
        if len(frame) > _FRAME_BYTES:
            tag = 1 + next(self._serials) % _TAGS
            requests.append(self._comm.Isend((frame, self._byte), rank, tag))
            frame = pickle.dumps(tag)
        requests.append(self._comm.Isend((frame, self._byte), rank, _FRAME))
        self._leaving.append(requests)
        return nbytes

    def collect(self) -> Incoming | None:
        """Move messages along, and return one that has arrived, if there is any."""
        if not self._armed:
            self._receive.Start()
        status = self._status
        self._armed = not self._receive.Test(status)
        if self._armed or len(self._leaving) > _MOST_UNTESTED:
            while self._leaving and self._test_all(self._leaving[0]):
                self._leaving.popleft()
        if not self._armed:
            source, frame = status.source, pickle.loads(self._slot)
            if type(frame) is int:  # The tag of a frame that is too long for the slot.
                frame = self._comm.recv(source=source, tag=frame, status=status)
            (header, parts, tag), nbytes = frame, status.count
            if not tag and source not in self._arriving:
                return source, header, parts, nbytes
            requests = []
            for at, size in enumerate(parts):
                if type(size) is int:
                    parts[at] = cpu.empty((size,), np.uint8)
                    nbytes += size
                    requests += self._in_pieces(self._comm.Irecv, parts[at], source, tag)
            incoming = source, header, parts, nbytes
            self._arriving.setdefault(source, deque()).append((incoming, requests))
        for source, queue in self._arriving.items():
            if self._test_all(queue[0][1]):
                incoming = queue.popleft()[0]
                if not queue:
                    del self._arriving[source]
                return incoming
        return None

    def _in_pieces(self, start: Callable[..., Any], part: Any, rank: int, tag: int) -> list[Any]:
        raw, step = memoryview(part), transfer.MESSAGE_BYTES
        return [
            start((raw[at : at + step], self._byte), rank, tag) for at in range(0, len(raw), step)
        ]

    def start_sum(self, counts: Sequence[int]) -> Callable[[], list[int] | None]:
        """Start summing counts over all ranks. Return what gives the sums, or None while it waits."""
        sums = np.array(counts, np.int64)
        with BACKGROUND:
            request = self._comm.Iallreduce(mpi().IN_PLACE, sums)

        def result() -> list[int] | None:
            with BACKGROUND:
                return sums.tolist() if request.Test() else None

        return result

    def close(self) -> None:
        """Free the communicator, once every message has been collected. Collective."""
        while self._leaving:
            mpi().Request.Waitall(self._leaving.popleft())
        if self._armed:
            self._receive.Cancel()
            self._receive.Wait()
        self._receive.Free()
        self._comm.Free()
