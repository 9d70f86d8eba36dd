"""A thread that reports long waits, and ends a job that a failed or departed rank has left stuck.

It only looks at the other threads' frames, twice a second, so collectives pay nothing for it.
"""

import os
import sys
import threading
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from resource import RUSAGE_SELF, getrusage
from types import FrameType
from typing import Any

from hpctensor.comm.debug import handlers, waits
from hpctensor.comm.debug.source import Line, stack
from hpctensor.comm.debug.waits import Wait
from hpctensor.comm.job import failure, status
from hpctensor.comm.job.runtime import (
    after_atexit,
    launched_size,
    mpi,
    mpi_is_running,
    on_finalize,
    seconds,
    threads_allowed,
)
from hpctensor.comm.job.status import ROUNDS, Rounds, Status
from hpctensor.layout.grid import rank_list

#: A call can't move more than its rank's memory, and is taken to move this much in a second.
_SLOWEST_KIB = 100_000
_LONGEST_NAP = 0.01


def _joined() -> dict[Rounds, int]:
    return {rounds: rounds.joined for rounds in ROUNDS}


@dataclass
class _Stall:
    """A thread's stay in one call."""

    seconds: float = 0.0
    wait: Wait | None = None
    #: The seconds at which it was last reported, and whether a traceback has been shown.
    reported: float = 0.0
    shown: bool = False
    #: The seconds at which another thread was last at work, which may yet end this wait.
    idle_from: float = 0.0
    #: By rounds, how many this rank had joined before that, or before this call.
    joined: dict[Rounds, int] = field(default_factory=_joined)
    #: Whether a round has found that all ranks are failing, or that one that isn't is stuck.
    together: bool = False
    holds_up: bool = False


class _Watchdog:
    def __init__(self) -> None:
        self._notice, self._deadline = seconds("HPCTENSOR_WAIT_NOTICE", 300), failure.deadline()
        self._tick = min(0.5, self._notice / 4, self._deadline / 12)
        self._stalls: dict[int, _Stall] = {}
        self._error = 0
        #: Whether a thread beside the main one may yet send what other ranks wait for.
        self._working = False
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hpctensor watchdog", daemon=True)
        self._thread.start()
        after_atexit(self.leave)  # The others may be waiting for what an atexit function sends.

    def _run(self) -> None:
        # Time is counted in ticks, so that a job that was suspended hasn't waited meanwhile.
        try:
            while not self._stopped.wait(self._tick):
                self._look()
        except Exception:  # If it were uncaught, it would end a healthy job.
            failure.report(f"{traceback.format_exc()}hpctensor: the watchdog has stopped\n")

    def _look(self) -> None:
        frames, main = sys._current_frames(), threading.main_thread()
        del frames[threading.get_ident()]
        self._stalls = {thread: self._followed(thread, frame) for thread, frame in frames.items()}
        if not failure.guarding() or (frame := frames.get(main.ident or 0)) is None:
            return
        stall = self._stalls[main.ident or 0]
        self._working = any(
            waits.is_at_work(thread, frames[thread.ident])
            and not self._is_long(self._stalls[thread.ident])
            for thread in threading.enumerate()
            if thread is not main and thread.ident in frames
        )
        if self._working:
            stall.idle_from, stall.joined = stall.seconds, _joined()
        ended = [*stack(frame)][-1].f_code.co_qualname == "_shutdown"
        if ended or not main.is_alive():
            failure.end_job_if_uncaught()
        if ended and failure.has_failed() and stall.seconds >= self._deadline:
            self._abort(f"its threads still run {stall.seconds:.0f} s after every rank failed")
        # Before Python 3.12, these are the triples of sys.exc_info.
        held: Any = sys._current_exceptions().get(main.ident or 0)
        error = failure.uncaught() or _counted(held[1] if isinstance(held, tuple) else held)
        lasts, self._error = self._error == id(error), id(error)
        if mpi_is_running():
            leaving = Status.ENDED if ended and not self._working else Status(0)
            self._judge(stall, error if lasts else None, leaving)
            if stall.seconds >= self._deadline / 3 and not ROUNDS:
                self._judge_first_mesh(stall)

    def _is_long(self, stall: _Stall) -> bool:
        """Tell whether a thread has waited for other ranks for long enough to be stuck."""
        patience = self._deadline / 3 + getrusage(RUSAGE_SELF).ru_maxrss / _SLOWEST_KIB
        return stall.wait is not None and stall.seconds - stall.idle_from >= patience

    def _followed(self, thread: int, frame: FrameType) -> _Stall:
        """Update a thread's stall, and report it each time that its length has doubled."""
        if waits.has_moved(thread, frame) or (stall := self._stalls.get(thread)) is None:
            return _Stall()
        stall.seconds += self._tick
        stall.wait = wait = waits.wait_of(frame)
        if wait and not wait.open_ended and stall.seconds >= max(self._notice, 2 * stall.reported):
            stall.reported = stall.seconds
            failure.report(
                f"hpctensor: {_waiting(stall)}\n"
                "  It goes on waiting. HPCTENSOR_WAIT_NOTICE sets the time before this notice.\n"
            )
        return stall

    def _judge(self, stall: _Stall, error: BaseException | None, leaving: Status) -> None:
        """Take part in the rounds for the main thread, and end the job if it can't go on."""
        fatal = error is not None and error is failure.uncaught()
        raising = error is not None and (
            fatal or (handlers.is_unwinding(error) and not handlers.will_be_caught(error))
        )
        doomed = raising and not failure.has_failed()
        blocked = stall.wait is not None and stall.seconds >= 2 * self._tick
        if error is not None and doomed and blocked and not (fatal or stall.shown):
            stall.shown = True
            failure.report(
                f"{_traceback(error)}hpctensor: while this exception is on its way up, "
                f"{_waiting(stall)}\n"
            )
        mine = leaving | (Status.FAILING if error else 0)
        if (threads_allowed() or leaving & Status.LEFT) and failure.ENDING.acquire(blocking=False):
            try:
                for rounds in ROUNDS:
                    self._take_part(rounds, stall, mine, error)
            finally:
                failure.ENDING.release()
        alone = (stall.wait is not None or fatal) and not stall.together
        if doomed and stall.seconds >= self._deadline and (alone or stall.holds_up):
            self._give_up(stall, error, f"it has lasted {stall.seconds:.0f} s")

    def _take_part(
        self, rounds: Rounds, stall: _Stall, mine: Status, error: BaseException | None
    ) -> None:
        if rounds.unanimous(Status.LEFT):
            return
        wait, me = stall.wait, mpi().COMM_WORLD.rank
        long = wait and self._is_long(stall) and _among(wait, rounds) and not self._working
        if wait and long and rounds.joined > stall.joined.get(rounds, 0):
            mine |= Status.STUCK
            # The threads of a program that is over may still answer its own calls, or those at exit.
            ours = wait.within is not None and threading.main_thread().is_alive()
            gone = set(rounds.having(Status.LEFT | (Status.ENDED if ours else 0))) - {me}
            if gone if wait.ranks is None else gone & wait.ranks:
                mine |= Status.DESERTED
        ready = mine & ~Status.ENDED or long or (mine and stall.seconds >= self._deadline / 3)
        gone = set(rounds.having(Status.LEFT | Status.ENDED))
        if not (ready and rounds.poll(mine)):
            return
        failing, stuck = rounds.having(Status.FAILING), rounds.having(Status.STUCK)
        # A rank can't take back what it said on joining a round, which may have been long ago. One
        # that has left only since the last round may have ended the others' waits on its way.
        gone &= set(rounds.having(Status.LEFT | Status.ENDED))
        stall.together |= rounds.unanimous(Status.FAILING | Status.LEFT)
        stall.holds_up = bool(set(stuck) - set(failing))
        if not stuck or gone.union(stuck) != set(rounds.ranks) or rounds.unanimous(Status.LEFT):
            return
        if me in stuck and not mine & Status.STUCK:  # It has gone on since it said that.
            return
        # No rank can go on. One of them says why.
        deserted = rounds.having(Status.DESERTED)
        if failing[:1] == [me]:
            self._give_up(stall, error, "no rank can go on")
        elif deserted[:1] == [me] and not failing:
            self._abort(f"{_have_exited(gone)}, and {_waiting(stall)}")
        elif deserted and me == min(gone, default=None) and failure.exit_origin():
            failure.report(f"hpctensor: rank {me} exited here:\n{failure.exit_origin()}")

    def _judge_first_mesh(self, stall: _Stall) -> None:
        """Before the first mesh there are no rounds, and the library's every call needs all ranks."""
        ours = stall.wait.ranks if stall.wait and stall.wait.within is not None else None
        if ours and (gone := status.published_exit()) in ours:
            self._abort(f"rank {gone} has exited without building a mesh, and {_waiting(stall)}")

    def _give_up(self, stall: _Stall, error: BaseException | None, why: str) -> None:
        if error is not None and not stall.shown:
            failure.report(_traceback(error))
        where = f", and {_waiting(stall)}" if stall.wait else ""
        self._abort(f"of the {type(error).__name__} above: {why}{where}")

    def _abort(self, why: str) -> None:
        failure.abort(
            f"hpctensor: rank {mpi().COMM_WORLD.rank} is ending the job, because {why}\n"
            "  HPCTENSOR_ABORT_TIMEOUT sets how long that takes.\n",
            1,
        )

    def leave(self) -> None:
        """Stay until all ranks have left, as MPI_Finalize would, and take part in the rounds."""
        if self._thread.is_alive():  # In a forked child it isn't.
            self._stopped.set()
            self._thread.join()
        self._working = False
        if not failure.guarding():
            return
        failure.end_job_if_uncaught()
        if not mpi_is_running():
            return
        if not ROUNDS and mpi().COMM_WORLD.size > 1:
            status.publish_exit()
        error, start = _counted(sys.exception()), time.monotonic()
        stall = _Stall(wait=Wait("MPI_Finalize", Line.current()) if error else None)
        while not all(rounds.unanimous(Status.LEFT) for rounds in ROUNDS):
            time.sleep(min(stall.seconds / 8, _LONGEST_NAP))
            stall.seconds = time.monotonic() - start
            self._judge(stall, error, Status.LEFT)


def _among(wait: Wait, rounds: Rounds) -> bool:
    """Tell whether only ranks that take part in some rounds can end a wait."""
    if wait.ranks is None:
        return rounds.whole_job or wait.within is not None
    return wait.ranks <= set(rounds.ranks)


def _counted(error: BaseException | None) -> BaseException | None:
    """Return an exception, unless it is an ordinary way to stop."""
    clean = isinstance(error, SystemExit) and error.args[:1] in ((), (None,), (0,))
    return None if clean or isinstance(error, GeneratorExit) else error


def _traceback(error: BaseException) -> str:
    """Return an exception's traceback with the frames that it has yet to pass through."""
    described = traceback.TracebackException.from_exception(error)
    if error.__traceback__ and (caller := error.__traceback__.tb_frame.f_back):
        described.stack[:0] = traceback.extract_stack(caller)
    return "".join(described.format())


def _waiting(stall: _Stall) -> str:
    return f"rank {mpi().COMM_WORLD.rank} has waited {round(stall.seconds, 1):g} s {stall.wait}"


def _have_exited(ranks: set[int]) -> str:
    return ("ranks {} have exited" if len(ranks) > 1 else "rank {} has exited").format(
        rank_list(ranks)
    )


_watchdog = cache(_Watchdog)


def guard_launched_job() -> None:
    """Start guarding if a launcher started several ranks. This makes no MPI call."""
    # A rank's subprocesses inherit the launcher's variables, and must not try to join its job.
    me = str(os.getpid())
    if launched_size()[1] > 1 and os.environ.setdefault("_HPCTENSOR_RANK_PID", me) == me:
        failure.install()
        _watchdog()


def guard(private: Any, ranks: Sequence[int]) -> None:
    """Start guarding, given a private communicator and its world ranks. Collective over it."""
    if mpi().COMM_WORLD.size > 1:
        failure.install()
        if failure.guarding():
            status.cover(private, ranks)
        _watch_finalize()


@cache
def _watch_finalize() -> None:
    on_finalize(_watchdog().leave)
