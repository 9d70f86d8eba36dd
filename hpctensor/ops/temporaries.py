"""Finding the large blocks that an expression makes and then drops, so that they are overwritten.

In ``(a + b) * c``, the sum only ever lies on the interpreter's stack. The caller's bytecode proves
that, where a reference count would not: a container in C may hold the only reference.
"""

import dis
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from hpctensor_kernels import Array

#: Instructions that only push, and those that replace the top few values with their result.
_PUSHING = frozenset({
    "EXTENDED_ARG", "KW_NAMES", "LOAD_CONST", "LOAD_DEREF", "LOAD_FAST", "LOAD_FAST_BORROW",
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_FAST_LOAD_FAST", "LOAD_GLOBAL",
    "LOAD_NAME", "LOAD_SMALL_INT", "PUSH_NULL",
})  # fmt: skip
_REPLACING = frozenset({
    "BINARY_OP", "BINARY_SLICE", "BINARY_SUBSCR", "BUILD_SLICE", "BUILD_TUPLE", "CALL", "CALL_KW",
    "LOAD_ATTR", "LOAD_METHOD", "PRECALL", "UNARY_NEGATIVE",
})  # fmt: skip


@dataclass(slots=True)
class _Temporary:
    block: "weakref.ref[Any]"
    #: The only operator that will see it: a running frame's id, and an instruction's offset.
    taker: tuple[int, int]
    #: The memory that it lies in the middle of, which may have some more rows at both ends.
    room: Array
    overwritten: bool = False


#: The temporaries that are alive, by the ids of their blocks.
_ALIVE: dict[int, _Temporary] = {}


@lru_cache(maxsize=256)
def _takers(code: CodeType) -> dict[int, int]:
    """Map the offset of each binary operator to that of another, if only that one sees its result."""
    found, waiting = (
        {},
        dict[int, int](),
    )  # For a result on the stack, how many values are above it.
    for step in dis.get_instructions(code):
        binary, effect = step.opname == "BINARY_OP", dis.stack_effect(step.opcode, step.arg)
        if binary:
            found.update({maker: step.offset for maker, above in waiting.items() if above < 2})
        waiting = {
            maker: above + effect
            for maker, above in waiting.items()
            if step.opname in _PUSHING
            or (step.opname in _REPLACING and min(above, above + effect) > 0)
        }
        if binary:
            waiting[step.offset] = 0
    return found


def expression(caller: FrameType | None) -> FrameType | None:
    """Return the frame whose ``a + b`` or the like led straight to a plan's caller, if one did.

    On that path, dispatch's fastest, no tape or trace keeps an operand or the result.
    """
    if caller is None or caller.f_code.co_qualname != "binary_entry.<locals>.entry":
        return None
    method = caller.f_back
    direct = method is not None and method.f_globals["__name__"] == "hpctensor.core.methods"
    return method.f_back if method and direct else None


def require_intact(operands: Sequence[Any]) -> None:
    """Refuse an overwritten block. Only NumPy's loop over an object array can bring one back."""
    for x in operands:
        if (found := _ALIVE.get(id(x))) and found.overwritten:
            raise RuntimeError(
                "a temporary object array of tensors was broadcast: give that array a name first"
            )


def spare(frame: FrameType, block: Any, shape: tuple[int, ...], dtype: Any, shift: int) -> Array:
    """Return the memory of an operand that this operator is the last to see, if it fits, or None.

    The result has this shape, and begins ``shift`` rows after the operand.
    """
    found = _ALIVE.get(id(block))
    if found and found.taker == (id(frame), frame.f_lasti) and block.dtype == dtype:
        start = (len(found.room) - len(block)) // 2 + shift
        if start >= 0 and (rows := found.room[start : start + shape[0]]).shape == shape:
            found.overwritten = True
            return rows
    return None


def noted(frame: FrameType, room: Array, margin: int) -> Array:
    """Return a new block without its margins, and remember it if only another operator will see it."""
    block = room[margin : len(room) - margin]
    if (offset := _takers(frame.f_code).get(frame.f_lasti)) is not None:
        key, forget = id(block), _ALIVE.pop
        _ALIVE[key] = _Temporary(
            weakref.ref(block, lambda _: forget(key)), (id(frame), offset), room
        )
    return block
