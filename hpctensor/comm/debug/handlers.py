"""Telling from a thread's frames whether the exception that it is handling will end it."""

import contextlib
import inspect
from bisect import bisect_right
from collections import ChainMap
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from hpctensor.comm.debug.bytecode import Instruction, handlers_around, instructions
from hpctensor.comm.debug.source import stack

_RAISES = {"RERAISE", "RAISE_VARARGS"}
#: The next instruction does not run after these.
_LEAVES = (*_RAISES, "JUMP_FORWARD", "JUMP_BACKWARD", "RETURN")


def is_unwinding(error: BaseException) -> bool:
    """Tell whether the block that has an exception will raise when it ends, as ``finally`` does."""
    if error.__traceback__ is None:
        return False
    frame = error.__traceback__.tb_frame
    code = _instructions(frame.f_code)
    at = _place(code, frame.f_lasti)
    return code[at].name == "WITH_EXCEPT_START" or _must_raise(code, at)


def will_be_caught(error: BaseException) -> bool:
    """Tell whether an ``except`` clause further up matches an exception, and may not raise again."""
    frames = stack(error.__traceback__ and error.__traceback__.tb_frame)
    # The clauses of contextlib only hand an exception back to the `with` statement.
    return any(_catches(f, error) for f in frames if f.f_globals.get("__name__") != "contextlib")


def _catches(frame: FrameType, error: BaseException) -> bool:
    code = _instructions(frame.f_code)
    for offset in handlers_around(frame.f_code, frame.f_lasti):
        if code[at := _place(code, offset)].name == "PUSH_EXC_INFO":
            body = _matching_clause(frame, at + 1, error)
            if body is not None and not _must_raise(code, body):
                return True
    return False


def _matching_clause(frame: FrameType, at: int, error: BaseException) -> int | None:
    """Return where the body of the clause for an exception starts, given the first clause's place.

    Classes are found by their global names. None stands for ``finally`` and ``with`` too.
    """
    code, names = _instructions(frame.f_code), ChainMap(frame.f_globals, frame.f_builtins)
    classes: list[Any] = []
    while (step := code[at]).name != "POP_TOP":  # That starts a bare `except:`.
        at += 1
        if step.name in ("LOAD_GLOBAL", "LOAD_NAME"):
            classes.append(names.get(step.value))
        elif step.name == "LOAD_ATTR" and classes:
            classes[-1] = inspect.getattr_static(classes[-1], step.value, None)
        elif step.name == "CHECK_EXC_MATCH":
            at = next(n for n in range(at, len(code)) if code[n].jumps)
            with contextlib.suppress(TypeError):  # A name that is no class.
                if isinstance(error, tuple(classes)):
                    return at + 1
            at, classes = _place(code, code[at].value), []
        elif step.name != "BUILD_TUPLE":
            return None
    return None if classes else at


def _must_raise(code: list[Instruction], start: int) -> bool:
    """Tell whether every path from an instruction of a handler ends in raising."""
    ahead, seen = [start], set()
    while ahead:  # Follow every path that no further exception starts.
        if (at := ahead.pop()) in seen or at == len(code):
            continue
        seen.add(at)
        if (step := code[at]).name == "POP_EXCEPT":
            return False
        if step.jumps:
            ahead.append(_place(code, step.value))
        if not step.name.startswith(_LEAVES):
            ahead.append(at + 1)
    return any(code[at].name in _RAISES for at in seen)


def _place(code: list[Instruction], offset: int) -> int:
    """Return the index of the instruction that an offset belongs to."""
    return bisect_right(code, offset, hi=len(code) - 1, key=lambda step: step.offsets.stop)


@lru_cache(maxsize=16)
def _instructions(code: CodeType) -> list[Instruction]:
    return instructions(code)
