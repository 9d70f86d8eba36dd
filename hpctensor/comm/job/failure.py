"""Ending the whole job when one rank fails, since the others would wait for it for ever."""

import contextlib
import ctypes
import gc
import os
import sys
import threading
import time
import traceback
from typing import Any, NoReturn

from hpctensor.comm.job.runtime import enabled, launched_size, mpi

_GRACE_SECONDS = 2.0

_installed = False
_stood_down = False
_rendezvous: Any = None


def guard_launched_job() -> None:
    """Install the hooks if a launcher started several ranks. This makes no MPI call."""
    if launched_size()[1] > 1:
        _install()


def guard(private: Any) -> None:
    """Install the hooks, given a private communicator that all its ranks pass here together."""
    global _rendezvous
    world = mpi().COMM_WORLD
    if world.size > 1:
        _install()
        if _rendezvous is None and private.size == world.size:
            _rendezvous = private.Dup()


def stand_down() -> None:
    """Let this process fail without starting MPI: the caller knows that no rank waits for it."""
    global _stood_down
    _stood_down = True


def _install() -> None:
    global _installed
    if _installed or not enabled("HPCTENSOR_ABORT"):
        return
    _installed = True
    show, show_thread = sys.excepthook, threading.excepthook

    def uncaught(kind: Any, error: Any, trace: Any) -> None:
        show(kind, error, trace)
        _end_job(f"an uncaught {kind.__name__}", 1)

    def uncaught_in_thread(report: Any) -> None:
        show_thread(report)
        if not issubclass(report.exc_type, SystemExit):
            _end_job(f"an uncaught {report.exc_type.__name__} in a thread", 1, wait=False)

    sys.excepthook, threading.excepthook = uncaught, uncaught_in_thread
    _watch_exit()


def _watch_exit() -> None:
    """See a SystemExit that nobody catches. Python has no hook for it, and atexit has no status.

    The interpreter reads the exception's ``code`` just before it shuts down, with no Python frame
    running. So that attribute is wrapped, and a SystemExit that is caught changes nothing.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]
    plain = attributes["code"]

    def code(error: SystemExit) -> Any:
        status = plain.__get__(error)
        if sys._getframe().f_back is None and status is not None and status != 0:
            if not isinstance(status, int):
                print(status, file=sys.stderr)
            number = status if isinstance(status, int) else 1
            _end_job(f"sys.exit({status!r})", number, origin=getattr(error, "origin", ()))
            return number
        return status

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
    _flush()
    if _stood_down:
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
    if world.size == 1 or (wait and _all_arrive()):
        return
    abort(
        f"{''.join(origin)}hpctensor: rank {world.rank} is ending the job after {cause}\n", status
    )


def abort(report: str, status: int) -> NoReturn:
    """Write a report to stderr, and end every rank of the job."""
    with contextlib.suppress(OSError, ValueError):
        sys.stderr.write(report)
    _flush()
    time.sleep(0.2)  # Launchers drop output that they have not yet forwarded.
    mpi().COMM_WORLD.Abort(status % 256 or 1)
    os._exit(status % 256 or 1)  # Some libraries' Abort returns before the process is ended.


def _all_arrive() -> bool:
    if _rendezvous is None:
        return False
    request, deadline = _rendezvous.Ibarrier(), time.monotonic() + _GRACE_SECONDS
    while not request.Test():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
