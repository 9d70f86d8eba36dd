"""Ending the whole job when one rank fails, since the others would wait for it for ever."""

import contextlib
import ctypes
import functools
import gc
import os
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from hpctensor.comm.job.runtime import (
    FINISHING,
    after_atexit,
    enabled,
    mpi,
    mpi_is_running,
    seconds,
)
from hpctensor.comm.job.status import ROUNDS, Status

_GRACE_SECONDS = 2.0

#: Held by the thread that is taking part in the rounds, or deciding whether to end the job.
ENDING = threading.RLock()

_installed = _stood_down = _failed = _late_error = False
_exit_origin = ""


def deadline() -> float:
    """Return how many seconds a rank that fails may take over its way out."""
    return seconds("HPCTENSOR_ABORT_TIMEOUT", 30)


def guarding() -> bool:
    """Tell whether this process is to end the job if it fails."""
    return _installed and not _stood_down


def has_failed() -> bool:
    """Tell whether this rank has failed, together with all others, and is shutting down."""
    return _failed


def exit_origin() -> str:
    """Return the stack of the ``sys.exit`` with which this rank left, if it did."""
    return _exit_origin


def stand_down() -> None:
    """Let this process fail without starting MPI: the caller knows that no rank waits for it."""
    global _stood_down
    _stood_down = True


def uncaught() -> BaseException | None:
    """Return the exception that has ended the program. Python keeps it, whatever the excepthook."""
    trace = getattr(sys, "last_traceback", None)
    # Test runners and shells keep an exception there too, which didn't reach the outermost frame.
    if trace is None or trace.tb_frame.f_back is not None:
        return None
    outermost = trace.tb_frame.f_globals.get("__name__") in ("__main__", "runpy")
    return getattr(sys, "last_value", None) if outermost else None


def end_job_if_uncaught() -> None:
    """Do what our ``sys.excepthook`` does, for a program that has replaced it with its own."""
    if (error := uncaught()) is not None:
        shown = traceback.format_exception(error)  # Its hook may have shown it to nobody.
        _end_job(f"an uncaught {type(error).__name__}", 1, origin=shown)


def fail_at_exit(text: str) -> None:
    """Report an error that came too late to be raised, and have the process exit with status 1."""
    global _late_error
    report(text)
    _late_error = enabled("HPCTENSOR_ABORT")


def _exit_if_late_error() -> None:
    if _late_error:
        if mpi_is_running():
            mpi().Finalize()
        report("")
        os._exit(1)  # By now there is no other way to set the status.


after_atexit(_exit_if_late_error)


def install() -> None:
    """Install the hooks, unless HPCTENSOR_ABORT=0. This makes no MPI call."""
    global _installed
    if _installed or not enabled("HPCTENSOR_ABORT"):
        return
    _installed = True
    show, show_thread = sys.excepthook, threading.excepthook
    os.register_at_fork(after_in_child=stand_down)  # A rank's child is no rank.

    def uncaught_in_main(kind: Any, error: Any, trace: Any) -> None:
        show(kind, error, trace)
        _end_job(f"an uncaught {kind.__name__}", 1)

    def uncaught_in_thread(report: Any) -> None:
        show_thread(report)
        if not issubclass(report.exc_type, SystemExit):
            _end_job(f"an uncaught {report.exc_type.__name__} in a thread", 1, wait=False)

    sys.excepthook, threading.excepthook = uncaught_in_main, uncaught_in_thread
    _watch_exit()


def _watch_exit() -> None:
    """See a SystemExit that nobody catches. Python has no hook for it, and atexit has no status.

    The interpreter reads the exception's ``code`` just before it shuts down, with no Python frame
    running. So that attribute is wrapped, and a SystemExit that is caught changes nothing.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]
    plain = attributes["code"]

    def code(error: SystemExit) -> Any:
        global _exit_origin
        status = plain.__get__(error)
        if sys._getframe().f_back is None:
            raised = traceback.format_tb(error.__traceback__)
            _exit_origin = "".join(getattr(error, "origin", raised))
        if sys._getframe().f_back is None and status is not None and status != 0:
            if not isinstance(status, int):
                print(status, file=sys.stderr)
            number = status if isinstance(status, int) else 1
            _end_job(f"sys.exit({status!r})", number, origin=_exit_origin)
            return number
        return status

    @functools.wraps(sys.exit)  # So that pickle finds it by that name.
    def exit_with_origin(status: Any = None, /) -> NoReturn:
        # Before Python 3.12, the built-in sys.exit makes no exception object to read `code` from.
        error = SystemExit(status)
        vars(error)["origin"] = traceback.format_stack(sys._getframe(1))
        raise error

    attributes["code"] = property(code, plain.__set__)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))
    builtin, sys.exit = sys.exit, exit_with_origin
    script = getattr(sys.modules.get("__main__"), "__dict__", {})
    script.update({name: exit_with_origin for name, value in script.items() if value is builtin})


def _end_job(cause: str, status: int, *, origin: Any = (), wait: bool = True) -> None:
    """Abort, unless every rank is failing too: then each can shut down in good order."""
    global _failed
    report("")
    if _stood_down:  # Not under the lock, which a forked child may have inherited as held.
        return
    with ENDING:
        if _failed and wait:
            return
        try:
            module = mpi()
        except ImportError:
            return
        if module.Is_finalized():
            return
        if not module.Is_initialized():
            module.Init()  # MPICH's launcher leaves the others waiting for a rank that never joined.
        world = module.COMM_WORLD
        if world.size > 1 and not (wait and _all_fail()):
            ending = f"hpctensor: rank {world.rank} is ending the job after {cause}\n"
            abort("".join(origin) + ending, status)
        _failed = world.size > 1


def _all_fail() -> bool:
    """Wait briefly for the other ranks to fail too, and longer while all are on their way to it."""
    rounds = next((rounds for rounds in ROUNDS if rounds.whole_job), None)
    start = heard = time.monotonic()
    while rounds and (now := time.monotonic()) < min(heard, start + deadline()) + _GRACE_SECONDS:
        if rounds.poll(Status.FAILING | Status.FAILED):
            if rounds.unanimous(Status.FAILED):
                return True
            if rounds.unanimous(Status.FAILING) and not rounds.having(Status.STUCK):
                heard = now
        time.sleep(0.002)
    return False


def abort(text: str, status: int) -> NoReturn:
    """Write a report to stderr, and end every rank of the job."""
    report(text)
    limit = time.monotonic() + min(deadline(), threading.TIMEOUT_MAX)
    for thread in filter(threading.Thread.is_alive, tuple(FINISHING)):
        thread.join(limit - time.monotonic())
    time.sleep(0.2)  # Launchers drop output that they have not yet forwarded.
    mpi().COMM_WORLD.Abort(status % 256 or 1)
    os._exit(status % 256 or 1)  # Some libraries' Abort returns before the process is ended.


def report(text: str) -> None:
    """Write to stderr, and flush that and stdout."""
    for stream, addition in ((sys.stdout, ""), (sys.stderr, text)):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.write(addition)
            stream.flush()
