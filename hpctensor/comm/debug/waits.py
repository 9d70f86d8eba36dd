"""Telling from a thread's frames whether it waits for other ranks, at no cost to that thread."""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from functools import lru_cache, reduce
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

from hpctensor.comm.debug.bytecode import instructions
from hpctensor.comm.debug.source import Line, stack, user_frame
from hpctensor.comm.job.runtime import BACKGROUND, mpi, mpi_is_running, threads_allowed
from hpctensor.layout.grid import rank_list

F = TypeVar("F", bound=Callable[..., Any])

_POLLS: dict[CodeType, tuple[str, bool]] = {}
_SERVES: set[CodeType] = set()
#: A thread whose innermost frame is in one of these modules waits for something to do.
_IDLING = {"threading", "selectors", "concurrent.futures.thread"}

# The main thread empties this set, through a pending call, as soon as it runs any bytecode.
_UNANSWERED: set[bool] = set()
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


def polls(what: str, *, open_ended: bool = False) -> Callable[[F], F]:
    """Declare that a function waits for other ranks in a loop, perhaps rightly for a whole run."""

    def declare(function: F) -> F:
        _POLLS[function.__code__] = what, open_ended
        return function

    return declare


def serves(function: F) -> F:
    """Declare that a function does work that other ranks may wait for, in a daemon thread."""
    _SERVES.add(function.__code__)
    return function


def is_at_work(thread: threading.Thread, frame: FrameType) -> bool:
    """Tell whether a thread has yet to finish some of the program's work, and isn't idle."""
    needed = not thread.daemon or any(caller.f_code in _SERVES for caller in stack(frame))
    return needed and frame.f_globals.get("__name__") not in _IDLING


class Wait(NamedTuple):
    """A call that waits for other ranks."""

    call: str
    line: Line
    #: The other world ranks that take part, if they are known.
    ranks: frozenset[int] | None = None
    #: The library's public function that made the call, or None if the program made it.
    within: str | None = None
    open_ended: bool = False

    def __str__(self) -> str:
        whom = "other ranks"
        if self.ranks and min(self.ranks) >= 0:
            whom = f"{'some of ranks' if len(self.ranks) > 1 else 'rank'} {rank_list(self.ranks)}"
        call = f"{self.within} ({self.call})" if self.within else self.call
        return f"for {whom} in {call}, at {self.line.quoted}"


def has_moved(thread: int, frame: FrameType) -> bool:
    """Tell whether a thread has left the call in which the last look found it.

    The same line of the same function may be another call, so something must mark the old one.
    Keeping its frame would keep its arrays alive.
    """
    poll = _polling(frame)
    if poll is None and thread == threading.main_thread().ident:
        if _UNANSWERED:
            return False
        _UNANSWERED.add(True)
        if _add_pending_call(
            ctypes.cast(ctypes.pythonapi.PySet_Clear, ctypes.c_void_p), id(_UNANSWERED)
        ):
            _UNANSWERED.clear()
        return True
    frame = poll or frame
    if frame.f_trace is not None or user_frame(frame)[0] is frame:
        return True
    unmarked, frame.f_trace_lines = frame.f_trace_lines, False  # Only a debugger reads this flag.
    return unmarked


def wait_of(frame: FrameType) -> Wait | None:
    """Return what a thread that isn't moving waits for, or None if that isn't other ranks."""
    if not mpi_is_running():
        return None
    module, line, user = mpi(), Line.current(frame), user_frame(frame)[0]
    inside = list(iter(stack(frame).__next__, user))
    named = (f.f_code.co_qualname for f in reversed(inside))
    within = next((n for n in named if "<" not in n and n[0] != "_"), "") if inside else None
    if poll := _polling(frame):
        what, open_ended = _POLLS[poll.f_code]
        return Wait(what, line, _awaited(poll), within, open_ended)
    root, *attributes = names = _callee(frame.f_code, frame.f_lasti) or ("",)
    known = any(hasattr(kind, names[-1]) for kind in (module.Intracomm, module.Request))
    if not (known or inside):
        return None
    try:
        local = (
            root in frame.f_code.co_varnames + frame.f_code.co_freevars + frame.f_code.co_cellvars
        )
        callee = reduce(getattr, attributes, (frame.f_locals if local else frame.f_globals)[root])
    except Exception:  # It is no chain of names, as in `requests[0].Wait()`.
        sure = names[-1][:1].isupper() or "comm" in names
        return Wait(f"MPI_{names[-1].capitalize()}", line, None, within) if known and sure else None
    owner = getattr(callee, "__self__", None)
    if isinstance(owner, module.Comm):
        ranks = _others(owner)
    elif isinstance(owner, module.Request) or owner is module.Request:
        ranks = _awaited(frame) if inside else None
    else:
        return None
    return Wait(f"MPI_{callee.__name__.capitalize()}", line, ranks, within)


def _polling(frame: FrameType) -> FrameType | None:
    return next((caller for caller in stack(frame) if caller.f_code in _POLLS), None)


def _awaited(frame: FrameType) -> frozenset[int] | None:
    """The library's objects that wait for some ranks list them as ``awaited``."""
    return getattr(frame.f_locals.get("self"), "awaited", None)


def _others(comm: Any) -> frozenset[int] | None:
    if not threads_allowed():
        return None
    world = mpi().COMM_WORLD
    with BACKGROUND, contextlib.ExitStack() as groups:
        theirs, everyone = comm.Get_remote_group() if comm.is_inter else comm.group, world.group
        groups.callback(theirs.Free)
        groups.callback(everyone.Free)
        return frozenset(theirs.Translate_ranks(None, everyone)) - {world.rank}


@lru_cache(maxsize=16)
def _callee(code: CodeType, offset: int) -> tuple[str, ...]:
    """Return the names in ``a.b.c(...)`` for the call at an offset, with "" for any other step.

    They belong to the instructions before it whose source starts where the call's does.
    """
    *before, call = (step for step in instructions(code) if step.offsets.start <= offset)
    names: list[str] = []
    for step in reversed(before) if "CALL" in call.name else ():
        if step.start and step.start == call.start:
            if step.name == "LOAD_ATTR":
                names.append(step.value)
            elif step.name.startswith("LOAD_") and isinstance(step.value, str):
                return step.value, *reversed(names)
            elif names:
                break
    return "", *reversed(names)
