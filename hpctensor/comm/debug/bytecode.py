"""CPython's bytecode in one vocabulary, which is close to Python 3.11's, on every version.

An instruction that is not known here keeps its name, so a reader must distrust the names that it
doesn't list. A new Python may also give an old name a new meaning: see ``AUDITED``.
"""

import dis
import re
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

#: Whether proofs may rest on this interpreter's bytecode. Before raising the version, compare its
#: instructions with those that ``jit.record`` lists, and run ``make test-newest``.
AUDITED = sys.implementation.name == "cpython" and sys.version_info < (3, 16)

#: These do nothing that a program can see, or only prepare the instruction after them.
_PREFIXES = {"EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_SYNONYMS = {
    "LOAD_SMALL_INT": "LOAD_CONST", "LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_CHECK": "LOAD_FAST",
    "LOAD_FAST_BORROW": "LOAD_FAST", "POP_ITER": "POP_TOP", "END_FOR": "POP_TOP",
}  # fmt: skip
#: From Python 3.13, one instruction may load or store two variables.
_PAIR = re.compile(r"(LOAD_FAST|STORE_FAST)(?:_BORROW)?_(LOAD_FAST|STORE_FAST)(?:_BORROW)?")
#: What ``LOAD_COMMON_CONSTANT`` loads, by the text that ``dis`` shows for it.
_COMMON = {repr(value): value for value in (None, True, False, -1, "")} | {
    value.__name__: value for value in (all, any, list, set, tuple)
}
#: The type of a lazy import that has not been used yet, or None before Python 3.15.
LAZY_IMPORT: Any = getattr(types, "LazyImportType", None)


class Instruction(NamedTuple):
    """One step, with the instructions that only prepare it."""

    name: str
    #: The argument as ``dis`` resolves it, such as a name or a jump's target, and as it shows it.
    value: Any
    text: str
    #: What ``f_lasti`` may be while it runs, which varies as the interpreter specialises.
    offsets: range
    #: Whether it may go on at the offset ``value``, and whether any jump leads here.
    jumps: bool
    is_jump_target: bool
    #: The line and column at which its source starts.
    start: tuple[int | None, ...]


def instructions(code: types.CodeType) -> list[Instruction]:
    """Return a code object's instructions."""
    listed, found = list(dis.get_instructions(code)), list[Instruction]()
    begin, is_target = 0, False
    for this, following in zip(listed, [*listed[1:], None], strict=True):
        is_target |= this.is_jump_target
        if this.opname in _PREFIXES:
            continue
        offsets = range(begin, following.offset if following else len(code.co_code))
        for at, step in enumerate(_translated(this)):
            where = this.positions
            if at:  # The second of a pair has no position, but `a.b` starts where `a` does.
                where = (
                    following.positions if following and following.opname == "LOAD_ATTR" else None
                )
            start = (where.lineno, where.col_offset) if where else ()
            jumps = this.opcode in _JUMPS
            found.append(Instruction(*step, offsets, jumps, is_target and not at, start))
        begin, is_target = offsets.stop, False
    return found


def _translated(this: dis.Instruction) -> Iterator[tuple[str, Any, str]]:
    name, value, text = this.opname, this.argval, this.argrepr
    if pair := _PAIR.fullmatch(name):
        yield from zip(pair.groups(), value, value, strict=True)
    elif name == "RETURN_CONST":
        yield from (("LOAD_CONST", value, text), ("RETURN_VALUE", None, ""))
    elif name == "LOAD_COMMON_CONSTANT" and text in _COMMON:
        yield "LOAD_CONST", _COMMON[text], text
    elif name == "BINARY_OP" and text == "[]":
        yield "BINARY_SUBSCR", None, ""
    elif name == "CALL_INTRINSIC_1":
        yield text.removeprefix("INTRINSIC_"), None, ""
    else:
        yield _SYNONYMS.get(name, name), value, repr(value) if name == "LOAD_SMALL_INT" else text


def handlers_around(code: types.CodeType, offset: int) -> Iterator[int]:
    """Yield the offsets of the handlers that an exception at an offset passes, from the inside."""
    table, seen = vars(dis.Bytecode(code))["exception_entries"], set()
    while offset not in seen:
        seen.add(offset)
        offset = next((entry.target for entry in table if entry.start <= offset < entry.end), -1)
        if offset < 0:
            return
        yield offset


def loaded(scope: dict[str, Any], name: str) -> Any:
    """Read a module's variable as its code does: from Python 3.15, it may be a lazy import.

    Whether that has been used yet differs among ranks, so it must not decide anything.
    """
    if type(scope[name]) is LAZY_IMPORT:
        with suppress(Exception):  # The program will meet the error, if it gets that far.
            scope[name] = scope[name].resolve()
    return scope[name]
