"""Small Python values that ranks send each other without waiting, as pipeline stages do."""

import os
import threading
import time
from collections.abc import Iterable
from typing import Any

from hpctensor.comm.debug.counters import LISTENERS, report
from hpctensor.comm.debug.waits import polls
from hpctensor.comm.job.runtime import mpi, threads_allowed
from hpctensor.comm.mesh import ProcessMesh

_TAG = 1
#: The thread that keeps sends moving takes the core from the work. So it calls MPI often only while
#: its calls take long enough to be copying something.
_SHORT_PAUSE, _LONG_PAUSE, _COPYING_SECONDS = 1e-4, 5e-3, 5e-5


class MessageQueue:
    """The messages among the ranks along some axes, in order for each pair. Making this is local.

    Unless the receiver can read the sender's memory, a large message moves only while its sender is
    inside MPI. So until ``close``, a thread calls MPI whenever sends are unfinished.
    """

    def __init__(self, mesh: ProcessMesh, axes: Iterable[int]) -> None:
        self.ids = mesh.group(sorted(axes))
        self._comm = mesh.context.group(self.ids).private
        #: The other members' world ranks, for the watchdog to name.
        self.awaited = frozenset(mesh.context.world_ranks[i] for i in self.ids if i != mesh.me)
        self._unfinished: list[Any] = []
        self._lock, self._busy = threading.Lock(), threading.Event()
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def send(self, member: int, value: Any, beside: Iterable[Any] = ()) -> None:
        """Send a value to a member, and see to the requests of the sends that go ``beside`` it."""
        request = self._comm.isend(value, member, _TAG)
        if LISTENERS:
            report("metadata", 1, 0, 0)
        with self._lock:
            self._unfinished += [request, *beside]
            if self._test() and threads_allowed():
                self._busy.set()
                if self._thread is None:
                    self._thread = threading.Thread(target=self._push, name="sends", daemon=True)
                    self._thread.start()

    @polls("a message from another stage")
    def receive(self, seconds: float = 0.0) -> tuple[int, Any] | None:
        """Return a member and its next value, or None if none arrives within some time."""
        deadline, status = time.monotonic() + seconds, mpi().Status()
        while not (message := self._comm.improbe(tag=_TAG, status=status)):
            if time.monotonic() >= deadline:
                return None
            os.sched_yield()
        return status.source, message.recv()

    @polls("a message to another stage")
    def close(self, *, wait: bool = True) -> None:
        """Stop the thread, and wait until all sends have finished."""
        with self._lock:
            self._closing.set()
            self._busy.set()
        if self._thread is not None:
            self._thread.join()
        while wait and self._test():
            os.sched_yield()

    def _test(self) -> bool:
        """Let go of the sends that have finished, and of their buffers. Tell whether any are left."""
        self._unfinished = [request for request in self._unfinished if not request.Test()]
        return bool(self._unfinished)

    def _push(self) -> None:
        while self._busy.wait():
            with self._lock:
                if self._closing.is_set():
                    return
                start = time.thread_time()
                if not self._test():
                    self._busy.clear()
                    continue
            copying = time.thread_time() - start > _COPYING_SECONDS
            self._closing.wait(_SHORT_PAUSE if copying else _LONG_PAUSE)
