"""Agent: one rank's end of all calls, from ``init`` to ``shutdown``."""

import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic, sleep
from typing import Any, NoReturn

from hpctensor.comm.debug.counters import LISTENERS, report
from hpctensor.comm.debug.waits import polls, serves
from hpctensor.comm.job.runtime import BACKGROUND
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.rpc_transport import Transport
from hpctensor.rpc.failures import Failure
from hpctensor.rpc.future import Future
from hpctensor.rpc.packing import Packing, Payload
from hpctensor.rpc.refcounts import Claim, RefCounts
from hpctensor.rpc.scope import SCOPE, Inherited, adopt, inherited
from hpctensor.rpc.workers import WorkerPool

# A call is answered with a value or an error. The result of a "make" stays with the callee.
_CALL, _MAKE, _VALUE, _ERROR, _RELEASE, _EXCUSE = range(6)
_NOTHING: Payload = [], []
_LONGEST_NAP = 0.02


#: A future and its deadline, the rank that does its job and the job's key, its name and its timeout.
_Awaited = tuple[Future, float, int, Hashable, str, float]


class _Reply:
    """A result that is unpacked once, by the first thread that wants it."""

    __slots__ = ("_lock", "_nbytes", "_packing", "_payload", "_value")

    def __init__(self, payload: Payload, packing: Packing, nbytes: int) -> None:
        self._payload: Payload | None = payload
        self._packing, self._nbytes, self._lock = packing, nbytes, threading.Lock()

    def __call__(self) -> Any:
        with self._lock:
            if self._payload is not None:
                self._value, self._payload = self._packing.unpack(self._payload), None
                if LISTENERS:
                    report("", 0, 0, self._nbytes)
        return self._value


class Agent:
    """Sends calls and serves them. Making one is collective; it serves once it is started."""

    def __init__(self, comm: Any, mesh: ProcessMesh) -> None:
        self.mesh, self._transport = mesh, Transport(comm)
        self.rank, self.size = self._transport.rank, self._transport.size
        self.workers = WorkerPool(self._poll, self._chores, mesh)
        self.future: Callable[[], Future] = partial(Future, self.workers, self.rank)
        self.refcounts = RefCounts(self.rank, self.future)
        self._packing = Packing(mesh, self.refcounts)
        #: What the layers above keep until shutdown, and what they do when it begins.
        self.registry: dict[Hashable, Any] = {}
        self.farewells: list[Callable[[], None]] = []
        self.bytes_sent = self.bytes_received = self._sent = self._received = 0
        self._awaited: dict[int, _Awaited] = {}
        self._numbers = itertools.count()
        self._closed = False

    def call(self, rank: int, request: tuple[Any, ...], name: str, timeout: float) -> Future:
        """Have a rank call a function with arguments and keywords, and send back the result."""
        payload = self._packed(request, name)
        future, number = self.future(), next(self._numbers)
        self._awaited[number] = (
            future,
            monotonic() + timeout,
            rank,
            (self.rank, number),
            name,
            timeout,
        )
        self._request(rank, (_CALL, number, inherited()), payload)
        return future

    def make(self, rank: int, request: tuple[Any, ...], name: str, timeout: float) -> Claim:
        """Like ``call``, but the result stays on that rank."""
        payload, claim = self._packed(request, name), self.refcounts.name(rank)
        payload[1].append(claim)
        self._request(rank, (_MAKE, next(self._numbers), (inherited(), name, timeout)), payload)
        return claim

    def _packed(self, request: tuple[Any, ...], name: str) -> Payload:
        try:
            return self._packing.pack(request)
        except Exception as error:
            error.add_note(
                f"The call of {name} was not sent. Its function and arguments are pickled: use "
                "functions that are defined at the top of a module, not lambdas or local ones."
            )
            raise

    def _request(self, rank: int, head: tuple[Any, ...], payload: Payload) -> None:
        if (nbytes := self._send(rank, head, payload)) is None:
            raise RuntimeError("rpc has been shut down")
        if LISTENERS:
            report("rpc", int(rank != self.rank), nbytes, 0)

    def _send(self, rank: int, head: tuple[Any, ...], payload: Payload = _NOTHING) -> int | None:
        """Return the number of bytes that leave this rank, or None if it is too late to send."""
        parts, claims = payload
        tickets = self.refcounts.tickets(claims) if claims else ()
        with BACKGROUND:
            if self._closed:
                return None
            nbytes = self._transport.post(rank, (*head, tickets), parts) * (rank != self.rank)
            self._sent += 1
            self.bytes_sent += nbytes
        return nbytes

    def _poll(self) -> bool | None:
        with BACKGROUND:
            incoming = self._transport.collect()
        if incoming is None:
            return False if self._transport.flowing else None
        source, (kind, number, detail, tickets), parts, nbytes = incoming
        nbytes *= source != self.rank
        self._received += 1
        self.bytes_received += nbytes
        payload = parts, [Claim(self.refcounts, *ticket) for ticket in tickets] if tickets else []
        if kind == _CALL:
            self.workers.submit(
                partial(self._answer, source, number, detail, payload), (source, number)
            )
        elif kind in (_VALUE, _ERROR):
            if awaited := self._awaited.pop(number, None):  # A late reply only drops its claims.
                awaited[0]._settle(
                    _Reply(payload, self._packing, nbytes)
                    if kind == _VALUE
                    else Failure(*detail).throw
                )
        elif kind == _MAKE:
            (scope, name, timeout), key, own = detail, (source, number), next(self._numbers)
            future = self.refcounts.future(payload[1][-1].key)
            self._awaited[own] = future, monotonic() + timeout, self.rank, key, name, timeout
            self.workers.submit(partial(self._make, own, future, scope, payload), key)
        elif kind == _RELEASE:
            self._release(detail)
        else:
            self.workers.owed.discard(detail)
        return True

    @serves
    def _run(self, payload: Payload) -> Any:
        SCOPE.agent = self
        function, args, kwargs = self._packing.unpack(payload)
        return function(*args, **kwargs)

    def _answer(self, source: int, number: int, scope: Inherited, payload: Payload) -> None:
        adopt(*scope)
        try:
            value = self._run(payload)
            try:
                reply = self._packing.pack(value)
            except Exception as error:
                error.add_note("The call ran, but its result can't be sent. rpc.remote keeps one.")
                raise
        except BaseException as error:
            self._send(source, (_ERROR, number, tuple(Failure.of(error, self.rank))))
        else:
            self._send(source, (_VALUE, number, None), reply)

    def _make(self, number: int, future: Future, scope: Inherited, payload: Payload) -> None:
        future._compute(partial(self._run, payload), scope)
        self._awaited.pop(number, None)

    def _release(self, releases: list[Any]) -> None:
        if freed := self.refcounts.release(releases):
            self.workers.submit(freed.clear)  # Their finalisers may do anything, so not here.

    def _chores(self) -> None:
        """Report dropped claims, and fail the calls that are overdue."""
        if dropped := self.refcounts.dropped:
            by_owner = defaultdict(list)
            while dropped:
                owner, release = dropped.popleft()
                by_owner[owner].append(release)
            self._release(by_owner.pop(self.rank, []))
            for owner, releases in by_owner.items():
                for at in range(0, len(releases), 128):
                    self._send(owner, (_RELEASE, 0, releases[at : at + 128]))
        if self._awaited:
            now = monotonic()
            for number, awaited in self._awaited.copy().items():
                if now > awaited[1]:
                    self._awaited.pop(number, None)
                    awaited[0]._settle(partial(self._give_up, *awaited[2:]))

    def _give_up(self, rank: int, job: Hashable, name: str, timeout: float) -> NoReturn:
        # Now that somebody knows that the call failed, shutdown needn't wait for it.
        self._send(rank, (_EXCUSE, 0, job))
        raise TimeoutError(
            f"the call of {name} on rank {rank} did not finish within {timeout:g} s, and may still "
            "be running: pass a larger timeout=, or None"
        )

    def stop(self, patience: float = math.inf) -> bool:
        """Serve until no rank has work left, and then close. Return False if patience runs out."""
        deadline = monotonic() + patience
        if not self._drain(deadline):
            return False
        with BACKGROUND:
            self._closed = True
        # A finaliser, or a call that timed out, may have sent something just before that.
        if not self._drain(deadline):
            return False
        self.workers.stop()
        with BACKGROUND:
            self._transport.close()
        for future, *_ in self._awaited.copy().values():
            future._abandon()
        self._awaited.clear()
        self.registry.clear()
        self.refcounts.close()
        return True

    @polls("the end of all remote calls", open_ended=True)
    def _drain(self, deadline: float) -> bool:
        """Wait until no message and no job is left anywhere.

        Each rank counts its messages at a moment when it is idle. Only a message can end that, so
        if all that were sent have arrived, and a second round finds the same, it is over.
        """
        before = None
        while (counts := _awaiting(self._counts_if_idle, deadline)) is not None:
            sums = _awaiting(self._transport.start_sum(counts), deadline)
            if sums is None:
                break
            if sums == before and sums[0] == sums[1]:
                return True
            before = sums
        return False

    def _counts_if_idle(self) -> list[int] | None:
        with self.workers.polling, BACKGROUND:
            return None if self.workers.owed else [self._sent, self._received]


def _awaiting(attempt: Callable[[], list[int] | None], deadline: float) -> list[int] | None:
    """Repeat something, ever more rarely, until it gives a result or the deadline passes."""
    start = monotonic()
    while (now := monotonic()) < deadline:
        if (result := attempt()) is not None:
            return result
        sleep(min((now - start) / 8, _LONGEST_NAP))
    return None
