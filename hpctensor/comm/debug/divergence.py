"""For ``HPCTENSOR_DEBUG=1``: before each collective call, ranks wait for each other and compare calls.

Members send their call to the lowest of them, who answers with a verdict. These are plain messages
on a communicator of their own, so that any two calls can be compared, whatever their meshes, and
so that a wait can end. A rank that waits too long calls the roll, and ends the job.
"""

import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

from hpctensor.comm.debug.source import Line
from hpctensor.comm.job.failure import abort
from hpctensor.comm.job.runtime import BACKGROUND, before_finalize, mpi, seconds, threads_allowed
from hpctensor.layout.grid import rank_list

_CALL, _QUESTION, _ANSWER = range(3)
#: A leader tells those who are this late that it waits, in case they have exited.
_LATE_SECONDS = 0.5
_ROLL_CALL_SECONDS = 2.0
_MOST_GROUPS = 8
_REMINDER = "waiting"


class DivergenceError(RuntimeError):
    """With ``HPCTENSOR_DEBUG=1``: ranks that must make the same call did not."""


class Fact(NamedTuple):
    """A value that must be equal on all ranks that state a fact with its subject and ``among``."""

    subject: str
    value: str
    among: Hashable = None


class _Call(NamedTuple):
    name: str
    facts: Sequence[Fact]
    line: str


def _patience() -> float:
    return seconds("HPCTENSOR_DEBUG_TIMEOUT", 120)


class DivergenceChecker:
    """Compares the calls of the ranks of one communicator. Making this is collective over them."""

    def __init__(self, comm: Any, world_ranks: Sequence[int]) -> None:
        self.comm, self._world, self._patience = comm.Dup(), world_ranks, _patience()
        self._me: int = comm.rank
        #: The lowest other rank that has called the roll.
        self._caller: int | None = None
        self._unfinished: list[Any] = []
        _PROCESS.serve(self)

    def check(self, ids: Sequence[int], name: str, facts: Sequence[Fact] = ()) -> None:
        """Wait for these ranks, and raise on all of them unless their calls agree."""
        leader, *others = members = sorted(ids)
        if not others:
            return
        everyone = Fact("its ranks", rank_list(self._world[rank] for rank in members))
        call = _Call(name, [*facts, everyone], Line.current().quoted)
        _PROCESS.waiting[threading.get_ident()] = f"waiting in {name} at {call.line}"
        try:
            if self._me == leader:
                calls = {leader: call, **self._hear(others, remind=True)}
                verdict = _judge({self._world[rank]: calls[rank] for rank in members})
                for rank in others:
                    self.comm.send(verdict, rank, _CALL)
            else:
                request = self.comm.isend(call, leader, _CALL)
                verdict = self._hear([leader], remind=False)[leader]
                request.wait()
        finally:
            del _PROCESS.waiting[threading.get_ident()]
        if verdict:
            raise DivergenceError(verdict)

    def _hear(self, ranks: Sequence[int], *, remind: bool) -> dict[int, Any]:
        heard: dict[int, Any] = {}
        missing, start = list(ranks), time.monotonic()
        while True:
            for rank in missing:
                message = self.comm.improbe(rank, _CALL)
                if message and (content := message.recv()) != _REMINDER:
                    heard[rank] = content
            if not (missing := [rank for rank in missing if rank not in heard]):
                return heard
            waited = time.monotonic() - start
            if remind and waited > _LATE_SECONDS:
                remind = False
                for rank in missing:
                    self.comm.send(_REMINDER, rank, _CALL)
            if waited > self._patience:
                self.call_roll(
                    f"rank {self._world[self._me]} has waited {self._patience:g} s for others "
                    "(HPCTENSOR_DEBUG_TIMEOUT sets the limit)"
                )
            _PROCESS.pause(waited)

    def is_awaited(self) -> bool:
        """Tell whether any rank is known to be in a check that needs this one."""
        return bool(self.comm.iprobe(tag=_CALL))

    def answer(self) -> None:
        """Tell any rank that has asked what this process is doing."""
        while message := self.comm.improbe(tag=_QUESTION):
            caller = message.recv()
            self._caller = caller if self._caller is None else min(caller, self._caller)
            self._unfinished.append(self.comm.isend((self._me, _PROCESS.doing()), caller, _ANSWER))

    def call_roll(self, cause: str) -> NoReturn:
        """Ask every rank where it is, print that, and end the job. Of several callers, one prints."""
        first = self._caller is None
        states = {self._me: _PROCESS.doing()}
        if first:
            others = set(range(self.comm.size)) - {self._me}
            self._unfinished += [self.comm.isend(self._me, rank, _QUESTION) for rank in others]

        def everyone_answered() -> bool:
            while message := self.comm.improbe(tag=_ANSWER):
                states.update([message.recv()])
            return len(states) == len(self._world)

        _PROCESS.wait(everyone_answered, _ROLL_CALL_SECONDS)
        if not first or (self._caller is not None and self._caller < self._me):
            _PROCESS.wait(lambda: False, 3 * _ROLL_CALL_SECONDS)
        rows = _grouped(
            (world_rank, states.get(rank, "no answer"))
            for rank, world_rank in enumerate(self._world)
        )
        abort(f"hpctensor: ending the job, because {cause}\n{rows}\n", 1)


def await_arrival(comm: Any) -> None:
    """Wait for all ranks of a communicator that has no divergence check yet, or end the job."""
    if not _PROCESS.wait(comm.Ibarrier().Test, patience := _patience()):
        abort(
            f"hpctensor: ending the job, because rank {mpi().COMM_WORLD.rank} has waited "
            f"{patience:g} s for others to build their first mesh on a communicator, at "
            f"{Line.current().quoted}\n",
            1,
        )


def _judge(calls: dict[int, _Call]) -> str | None:
    """Return the message for the first difference between some ranks' calls, if they have one."""
    if len({call.name for call in calls.values()}) > 1:
        rows = _grouped((rank, f"{call.name}, at {call.line}") for rank, call in calls.items())
        return f"ranks are making different calls:\n{rows}"
    stated: dict[tuple[str, Hashable], dict[int, str]] = defaultdict(dict)
    for rank, call in calls.items():
        for fact in call.facts:
            stated[fact.subject, fact.among][rank] = fact.value
    for (subject, among), values in stated.items():
        if among is None:
            values = {rank: values.get(rank, "not given") for rank in calls}
        if len(set(values.values())) > 1:
            rows = _grouped((r, f"{value}, at {calls[r].line}") for r, value in values.items())
            return f"{calls[min(calls)].name}: ranks differ in {subject}:\n{rows}"
    return None


def _grouped(texts: Iterable[tuple[int, str]]) -> str:
    """Return a row for each distinct text, with the ranks that it is about."""
    groups = defaultdict(list)
    for rank, text in texts:
        groups[text].append(rank)
    rows = [
        f"  rank{'s' * (len(ranks) > 1)} {rank_list(ranks)}: {text}"
        for text, ranks in groups.items()
    ]
    more = len(rows) - _MOST_GROUPS
    return "\n".join(rows[:_MOST_GROUPS] + [f"  and {more} more"] * (more > 0))


class _Process:
    """Answers roll calls: from a thread, so that a rank that is stuck anywhere can say where."""

    def __init__(self) -> None:
        self.waiting: dict[int, str] = {}
        self._served: list[DivergenceChecker] = []
        self._exited = threading.Event()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    def serve(self, checker: DivergenceChecker) -> None:
        with self._lock:
            self._served.append(checker)
            if len(self._served) > 1:
                return
        before_finalize(self._leave)
        if threads_allowed():
            self._thread = threading.Thread(target=self._listen, name="roll call", daemon=True)
            self._thread.start()

    def doing(self) -> str:
        if self._exited.is_set():
            return "has exited"
        if waits := list(self.waiting.values()):
            return "; ".join(waits)
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        return f"busy at {Line.current(frame).quoted}"

    def pause(self, waited: float) -> None:
        if waited < 0.02:
            os.sched_yield()
        else:
            self._answer()
            time.sleep(0.001)

    def wait(self, done: Callable[[], bool], patience: float) -> bool:
        start = time.monotonic()
        while not done():
            if (waited := time.monotonic() - start) > patience:
                return False
            self.pause(waited)
        return True

    def _answer(self) -> None:
        for checker in tuple(self._served):
            checker.answer()

    def _listen(self) -> None:
        while not self._exited.wait(0.1):
            with BACKGROUND:
                self._answer()

    def _leave(self) -> None:
        """Stay until all have exited, as MPI_Finalize would, but notice if anyone waits for us."""
        if self._exited.is_set():
            return
        self._exited.set()
        if self._thread is not None:
            self._thread.join()
        barriers = [checker.comm.Ibarrier() for checker in self._served]

        def all_left() -> bool:
            for checker in self._served:
                if checker.is_awaited():
                    checker.call_roll(f"rank {mpi().COMM_WORLD.rank} exited while others need it")
            return bool(mpi().Request.Testall(barriers))

        self.wait(all_left, float("inf"))


_PROCESS = _Process()
