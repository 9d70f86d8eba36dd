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
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.rpc_transport import Mailbox
from hpctensor.rpc.failures import Failure
from hpctensor.rpc.future import Future
from hpctensor.rpc.packing import Packing, Parcel
from hpctensor.rpc.refcounts import Claim, Ledger
from hpctensor.rpc.scope import SCOPE, Inherited, adopt, inherited
from hpctensor.rpc.workers import Crew

# A call is answered with a value or an error. The result of a "make" stays with the callee.
_CALL, _MAKE, _VALUE, _ERROR, _RELEASE, _EXCUSE = range(6)
_NOTHING: Parcel = [], []
_LONGEST_NAP = 0.02


#: A future and its deadline, the rank that does its job and the job's key, its name and its timeout.
_Awaited = tuple[Future, float, int, Hashable, str, float]


class _Reply:
    """A result that is unpacked once, by the first thread that wants it."""

    __slots__ = ("_lock", "_nbytes", "_packing", "_parcel", "_value")

    def __init__(self, parcel: Parcel, packing: Packing, nbytes: int) -> None:
        self._parcel: Parcel | None = parcel
        self._packing, self._nbytes, self._lock = packing, nbytes, threading.Lock()

    def __call__(self) -> Any:
        with self._lock:
            if self._parcel is not None:
                self._value, self._parcel = self._packing.unpack(self._parcel), None
                if LISTENERS:
                    report("", 0, 0, self._nbytes)
        return self._value


class Agent:
    """Sends calls and serves them. Making one is collective; it serves once it is started."""

    def __init__(self, comm: Any, mesh: ProcessMesh) -> None:
        self.mesh, self._mailbox = mesh, Mailbox(comm)
        self.rank, self.size = self._mailbox.rank, self._mailbox.size
        self.crew = Crew(self._poll, self._chores, mesh)
        self.future: Callable[[], Future] = partial(Future, self.crew, self.rank)
        self.ledger = Ledger(self.rank, self.future)
        self._packing = Packing(mesh, self.ledger)
        #: What the layers above keep until shutdown, and what they do when it begins.
        self.registry: dict[Hashable, Any] = {}
        self.farewells: list[Callable[[], None]] = []
        self.bytes_sent = self.bytes_received = self._sent = self._received = 0
        self._awaited: dict[int, _Awaited] = {}
        self._numbers = itertools.count()
        self._sending = threading.RLock()
        self._closed = False

    def call(self, rank: int, request: tuple[Any, ...], name: str, timeout: float) -> Future:
        """Have a rank call a function with arguments and keywords, and send back the result."""
        parcel = self._packed(request, name)
        future, number = self.future(), next(self._numbers)
        self._awaited[number] = (
            future,
            monotonic() + timeout,
            rank,
            (self.rank, number),
            name,
            timeout,
        )
        self._request(rank, (_CALL, number, inherited()), parcel)
        return future

    def make(self, rank: int, request: tuple[Any, ...], name: str, timeout: float) -> Claim:
        """Like ``call``, but the result stays on that rank."""
        parcel, claim = self._packed(request, name), self.ledger.name(rank)
        parcel[1].append(claim)
        self._request(rank, (_MAKE, next(self._numbers), (inherited(), name, timeout)), parcel)
        return claim

    def _packed(self, request: tuple[Any, ...], name: str) -> Parcel:
        try:
            return self._packing.pack(request)
        except Exception as error:
            error.add_note(
                f"The call of {name} was not sent. Its function and arguments are pickled: use "
                "functions that are defined at the top of a module, not lambdas or local ones."
            )
            raise

    def _request(self, rank: int, head: tuple[Any, ...], parcel: Parcel) -> None:
        if (nbytes := self._send(rank, head, parcel)) is None:
            raise RuntimeError("rpc has been shut down")
        if LISTENERS:
            report("rpc", int(rank != self.rank), nbytes, 0)

    def _send(self, rank: int, head: tuple[Any, ...], parcel: Parcel = _NOTHING) -> int | None:
        """Return the number of bytes that leave this rank, or None if it is too late to send."""
        parts, claims = parcel
        tickets = self.ledger.tickets(claims) if claims else ()
        with self._sending:
            if self._closed:
                return None
            nbytes = self._mailbox.post(rank, (*head, tickets), parts) * (rank != self.rank)
            self._sent += 1
            self.bytes_sent += nbytes
        return nbytes

    def _poll(self) -> bool | None:
        letter = self._mailbox.collect()
        if letter is None:
            return False if self._mailbox.flowing else None
        source, (kind, number, detail, tickets), parts, nbytes = letter
        nbytes *= source != self.rank
        self._received += 1
        self.bytes_received += nbytes
        parcel = parts, [Claim(self.ledger, *ticket) for ticket in tickets] if tickets else []
        if kind == _CALL:
            self.crew.submit(
                partial(self._answer, source, number, detail, parcel), (source, number)
            )
        elif kind in (_VALUE, _ERROR):
            if awaited := self._awaited.pop(number, None):  # A late reply only drops its claims.
                awaited[0]._settle(
                    _Reply(parcel, self._packing, nbytes)
                    if kind == _VALUE
                    else Failure(*detail).throw
                )
        elif kind == _MAKE:
            (scope, name, timeout), key, own = detail, (source, number), next(self._numbers)
            future = self.ledger.future(parcel[1][-1].key)
            self._awaited[own] = future, monotonic() + timeout, self.rank, key, name, timeout
            self.crew.submit(partial(self._make, own, future, scope, parcel), key)
        elif kind == _RELEASE:
            self._release(detail)
        else:
            self.crew.owed.discard(detail)
        return True

    def _run(self, parcel: Parcel) -> Any:
        SCOPE.agent = self
        function, args, kwargs = self._packing.unpack(parcel)
        return function(*args, **kwargs)

    def _answer(self, source: int, number: int, scope: Inherited, parcel: Parcel) -> None:
        adopt(*scope)
        try:
            value = self._run(parcel)
            try:
                reply = self._packing.pack(value)
            except Exception as error:
                error.add_note("The call ran, but its result can't be sent. rpc.remote keeps one.")
                raise
        except BaseException as error:
            self._send(source, (_ERROR, number, tuple(Failure.of(error, self.rank))))
        else:
            self._send(source, (_VALUE, number, None), reply)

    def _make(self, number: int, future: Future, scope: Inherited, parcel: Parcel) -> None:
        future._compute(partial(self._run, parcel), scope)
        self._awaited.pop(number, None)

    def _release(self, releases: list[Any]) -> None:
        if freed := self.ledger.release(releases):
            self.crew.submit(freed.clear)  # Their finalisers may do anything, so not here.

    def _chores(self) -> None:
        """Report dropped claims, and fail the calls that are overdue."""
        if dropped := self.ledger.dropped:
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
        with self._sending:
            self._closed = True
        # A finaliser, or a call that timed out, may have sent something just before that.
        if not self._drain(deadline):
            return False
        self.crew.stop()
        self._mailbox.close()
        for future, *_ in self._awaited.copy().values():
            future._abandon()
        self._awaited.clear()
        self.registry.clear()
        self.ledger.close()
        return True

    def _drain(self, deadline: float) -> bool:
        """Wait until no message and no job is left anywhere.

        Each rank counts its messages at a moment when it is idle. Only a message can end that, so
        if all that were sent have arrived, and a second round finds the same, it is over.
        """
        before = None
        while (counts := _awaiting(self._counts_if_idle, deadline)) is not None:
            sums = _awaiting(self._mailbox.start_sum(counts), deadline)
            if sums is None:
                break
            if sums == before and sums[0] == sums[1]:
                return True
            before = sums
        return False

    def _counts_if_idle(self) -> list[int] | None:
        with self.crew.polling, self._sending:
            return None if self.crew.owed else [self._sent, self._received]


def _awaiting(attempt: Callable[[], list[int] | None], deadline: float) -> list[int] | None:
    """Repeat something, ever more rarely, until it gives a result or the deadline passes."""
    start = monotonic()
    while (now := monotonic()) < deadline:
        if (result := attempt()) is not None:
            return result
        sleep(min((now - start) / 8, _LONGEST_NAP))
    return None
