"""The threads that listen for messages, and run the jobs that those bring.

Waking a thread costs more than a round trip, so a thread that waits for a reply polls for it, and
the one that listens runs the job that it finds. Meanwhile a standby thread checks every millisecond,
and takes over if none is listening. So a job may block for as long as it likes.
"""

import ctypes
import threading
from collections import deque
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, suppress
from threading import get_ident
from time import monotonic
from typing import Any

#: Polling goes on for this long after traffic, and then takes naps, which grow as nothing happens.
_SPIN_SECONDS, _NAP_SECONDS, _LONGEST_NAP = 2e-3, 1e-3, 3e-3
_CHORE_SECONDS, _DOZE_SECONDS, _RETIRE_SECONDS = 0.01, 0.1, 5.0
#: With this many jobs running, more start only slowly. A limit could deadlock jobs that wait for
#: each other.
_CROWD, _CROWDED_SECONDS = 32, 0.05

Job = Callable[[], None]

# Unlike os.sched_yield before Python 3.13, this lets go of the GIL too.
_yield = ctypes.CDLL(None).sched_yield


class _Bell:
    """Wakes one napping thread. A ring that nobody hears cuts the next nap short."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()

    def ring(self) -> None:
        try:  # noqa: SIM105
            self._lock.release()
        except RuntimeError:
            pass

    def nap(self, seconds: float = _NAP_SECONDS) -> None:
        self._lock.acquire(True, seconds)


class WorkerPool:
    """``poll`` handles a message, and returns None if it is idle, or False if bytes are moving.

    It and ``chores`` run one at a time, and never block. The threads live inside ``setting``.
    """

    def __init__(
        self,
        poll: Callable[[], bool | None],
        chores: Callable[[], None],
        setting: AbstractContextManager[Any],
    ) -> None:
        self._poll, self._chores, self._setting = poll, chores, setting
        #: Held while polling.
        self.polling = threading.Lock()
        #: The keys of the jobs, queued or running, that a shutdown must wait for.
        self.owed: set[Hashable] = set()
        self._jobs: deque[tuple[Hashable, Job]] = deque()
        self._lead, self._standby = threading.Lock(), threading.Lock()
        self._alarm, self._bell, self._reveille = _Bell(), _Bell(), _Bell()
        self._free: set[object] = set()
        self._running: set[int] = set()
        self._spinning: set[int] = set()
        self._sleepers: dict[int, Job] = {}
        self._leader = self._poller = 0
        self._dozing = self._stopped = False
        self._started = self._spin_until = self._next_chores = 0.0

    def start(self) -> None:
        """Start listening."""
        self._hire()
        self._hire()

    def stop(self) -> None:
        """End all polling and waiting. Threads leave as they finish their jobs."""
        with self.polling:
            self._stopped = True
        for bell in (self._alarm, self._bell, self._reveille):
            bell.ring()
        for abandon in self._sleepers.copy().values():
            abandon()
        self._run_leftovers()

    def submit(self, job: Job, key: Hashable = None) -> None:
        """Queue a job, which must not raise."""
        key = object() if key is None else key
        self.owed.add(key)
        self._jobs.append((key, job))
        if self._stopped:
            self._run_leftovers()
        elif self._leader != get_ident():
            self._rouse()

    def _run_leftovers(self) -> None:
        """A future's callbacks still run after the end, since somebody may wait for them."""
        with suppress(IndexError):
            while True:
                key, job = self._jobs.popleft()
                if key in self.owed:
                    threading.Thread(target=self._alone, args=(job,), daemon=True).start()

    def _alone(self, job: Job) -> None:
        with self._setting:
            job()

    def pump(self) -> bool | None:
        """Poll once, unless another thread is doing so."""
        if not self.polling.acquire(False):
            return None
        try:
            self._poller = get_ident()
            return None if self._stopped else self._poll()
        finally:
            self._poller = 0
            self.polling.release()

    def wait(self, gate: threading.Lock, abandon: Job) -> None:
        """Return when a lock has been released, which ``abandon`` does if the pool stops first."""
        me, until = get_ident(), monotonic() + _SPIN_SECONDS
        if me in (self._leader, self._poller):
            raise RuntimeError(
                "a finaliser can't wait for a remote call, since it may interrupt the thread that "
                "would take the reply: use rpc_async there, and don't wait"
            )
        running = me in self._running
        self._running.discard(me)
        self._spinning.add(me)
        try:
            while gate.locked() and not self._jobs:
                if (found := self.pump()) is not None:
                    until = monotonic() + _SPIN_SECONDS
                elif monotonic() > until:
                    break
                if not found:
                    _yield()
            if gate.locked():
                self._spinning.discard(me)
                self._spin_until = max(self._spin_until, until)
                self._sleepers[me] = abandon
                if self._stopped:
                    abandon()
                with gate:
                    pass
        finally:
            self._spinning.discard(me)
            self._sleepers.pop(me, None)
            if running:
                self._running.add(me)

    def _rouse(self) -> None:
        (self._alarm if self._lead.locked() else self._bell).ring()

    def _hire(self) -> None:
        self._free.add(badge := object())
        threading.Thread(target=self._work, args=(badge,), name="rpc", daemon=True).start()

    def _work(self, badge: object) -> None:
        me = get_ident()
        with self._setting:
            while self._lead.acquire(False) or self._stand_by(badge):
                self._leader = me
                key, job = self._listen()
                self._leader = 0
                self._lead.release()
                if job is None:
                    break
                self._free.discard(badge)
                if not self._free:
                    self._hire()
                if self._dozing:
                    self._reveille.ring()
                self._running.add(me)
                job()
                del job  # It may hold the last reference to a remote object.
                self._running.discard(me)
                self.owed.discard(key)
                self._free.add(badge)
                self._spin_until = monotonic() + _SPIN_SECONDS
                if self._lead.locked():
                    self._alarm.ring()
        self._free.discard(badge)

    def _stand_by(self, badge: object) -> bool:
        """Return True on having taken the lead, and False if this thread isn't needed."""
        while not self._standby.acquire(True, _RETIRE_SECONDS):
            self._free.discard(badge)  # First, or a thread that takes a job now might count on it.
            if len(self._free) > 1:
                return False
            self._free.add(badge)
        try:
            while not self._stopped:
                if monotonic() > self._started + _DOZE_SECONDS:
                    self._dozing = True
                    if self._lead.locked():
                        self._reveille.nap(-1)
                    self._dozing = False
                self._bell.nap()
                if self._lead.acquire(False):
                    return True
            return False
        finally:
            self._standby.release()

    def _listen(self) -> tuple[Hashable, Job | None]:
        """Poll until there is a job to start."""
        jobs = self._jobs
        while not self._stopped:
            # Replies must not wait behind a backlog of calls.
            while jobs and self.pump():
                pass
            found, now = None if jobs else self.pump(), monotonic()
            if now > self._next_chores:
                self._next_chores = now + _CHORE_SECONDS
                with self.polling:
                    self._chores()
            if jobs and (len(self._running) < _CROWD or now > self._started + _CROWDED_SECONDS):
                self._started = now
                with self.polling:
                    if not self._stopped:
                        return jobs.popleft()
            if found:
                continue
            if (found is False or now < self._spin_until) and not self._spinning:
                _yield()
            else:
                self._alarm.nap(min(max(_NAP_SECONDS, (now - self._spin_until) / 50), _LONGEST_NAP))
        return None, None
