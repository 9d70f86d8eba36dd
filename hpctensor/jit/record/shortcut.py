"""The shortcut: repeating what a pure call ran, on other blocks and without its Python.

Blocks are followed by identity, from the call's tensors to its result. One that comes from anywhere
else, as after a read of values or a change of memory order, leaves the call without a shortcut.
"""

from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from hpctensor.core.dispatch import results
from hpctensor.core.op import Plan
from hpctensor.core.operands import SCALARS
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.core.views import selector
from hpctensor.jit.record.log import Log
from hpctensor.jit.record.purity import Proof
from hpctensor.jit.run.errstate import ERRSTATE, under
from hpctensor.jit.schedule.steps import Param
from hpctensor_kernels import Array

#: The blocks of one repetition: those of the call's tensors, and then each that is made.
Registers = list[Any]
#: A script holds every block that its call makes. Beyond these bounds the Python hardly counts.
_MOST_BYTES, _MOST_ACTIONS = 32 << 20, 1000
_block = attrgetter("_local")


class UnrepeatableError(Exception):
    """A call did something that its script can't repeat."""


class Script:
    """What a call runs, in order. Its methods raise UnrepeatableError for what can't be repeated."""

    def __init__(self, proof: Proof) -> None:
        self._proof, tensors = proof, proof.tensors
        self._tensors, self._blocks = tensors, [tensor._local for tensor in tensors]
        self._registers = {id(block): at for at, block in enumerate(self._blocks)}
        self._actions: list[Callable[[Registers], None]] = []
        #: For each register, the last action that reads it.
        self._last_use: dict[int, int] = {}
        self._written: set[int] = set()
        self._held, self._errstate = 0, ERRSTATE.get()

    def _read(self, block: Array, write: bool = False) -> int:
        at = self._registers.get(id(block))
        if at is None or self._held > _MOST_BYTES or len(self._actions) > _MOST_ACTIONS:
            raise UnrepeatableError
        self._last_use[at] = len(self._actions)
        if write:
            self._written.add(at)
        return at

    def _define(self, block: Array) -> None:
        self._registers[id(block)] = len(self._blocks)
        self._blocks.append(block)  # Which also keeps its id in use.
        self._held += block.nbytes

    def add_segment(self, log: Log, given: list[Any], live: int, kept: list[int]) -> None:
        """Note a flush that began with the slots ``given``, and left results in the slots ``kept``."""
        assert log.node.lowered is not None
        segment, windows = log.node.lowered
        blank, sources, made = [None] * len(given), {}, {step.slot for step in segment.steps}
        for step in segment.steps:
            blank[step.slot] = given[step.slot]  # Its error state.
            for x in step.operands:
                if isinstance(x, Param):
                    blank[x.slot] = given[x.slot]
                elif x.slot not in made:
                    sources[x.slot] = self._read(given[x.slot], x is step.writes[0])
        inputs, run = list(sources.items()), segment.runner(live, log.call.name, log.call.sealed)

        def action(registers: Registers) -> None:
            slots = blank.copy()
            for slot, at in inputs:
                slots[slot] = registers[at]
            for slot, window in windows:
                slots[slot] = window(slots[slot])
            run(slots)
            for slot in kept:
                registers.append(slots[slot])

        self._actions.append(action)
        for slot in kept:
            self._define(log.values[slot])

    def run_operator(self, plan: Plan, operands: Sequence[Any]) -> Any:
        """Run an operator at once, and note it. Return its result, or its target."""
        fetchers = [
            self._fetcher(x, plan.result is None and not at) for at, x in enumerate(operands)
        ]
        spec, run = plan.result, plan.run
        if isinstance(spec, tuple) or plan.calls_user:
            raise UnrepeatableError
        if (errstate := ERRSTATE.get()) is not self._errstate:
            run = partial(under, errstate, run)
        asarray = None if spec is None else spec.mesh.backend.xp.asarray

        def action(registers: Registers) -> None:
            made = run(*[fetch(registers) for fetch in fetchers])
            if asarray is not None:
                registers.append(asarray(made))

        self._actions.append(action)
        action(blocks := self._blocks.copy())
        if spec is None:
            return operands[0]
        self._define(blocks[-1])
        return results(plan, operands, blocks[-1])

    def _fetcher(self, x: Any, write: bool) -> Callable[[Registers], Any]:
        if isinstance(x, SCALARS) or x is None:
            return lambda registers: x
        if not isinstance(x, DTensor):  # Such as a generator's state.
            raise UnrepeatableError
        if x._view is None or x._view.selection is None or (base := x._base) is None:
            at = self._read(x._local, write)
            return lambda registers: registers[at]
        at, view = self._read(base._local, write), selector(base._spec, x._view.selection)
        return lambda registers: view(registers[at])

    def finish(self, result: Any) -> Callable[[list[DTensor]], Any]:
        """Return the function that repeats the call, given its tensors."""
        if len({id(tensor._local) for tensor in self._tensors}) < len(set(map(id, self._tensors))):
            raise UnrepeatableError  # Two tensors wrap one array.
        if not self._proof.lists_are_unchanged():
            raise UnrepeatableError
        build, uses = self._builder(result, set()), self._last_use.items()
        last, written = (
            len(self._actions) - 1,
            [at for at in self._written if at < len(self._tensors)],
        )
        steps = [
            (action, [at for at, use in uses if use == k < last])
            for k, action in enumerate(self._actions)
        ]

        def repeat(tensors: list[DTensor]) -> Any:
            registers = list(map(_block, tensors))
            for action, dead in steps:
                action(registers)
                for at in dead:
                    registers[at] = None
            for at in written:
                tensors[at]._shared().changed = True
            return build(tensors, registers)

        return repeat

    def _builder(self, value: Any, seen: set[int]) -> Callable[[list[DTensor], Registers], Any]:
        if value is None or type(value) in (bool, int, float, complex):
            return lambda tensors, registers: value
        if type(value) in (tuple, list) and id(value) not in self._proof.seen:
            kind, parts = type(value), [self._builder(item, seen) for item in value]
            return lambda tensors, registers: kind([part(tensors, registers) for part in parts])
        if not isinstance(value, DTensor):
            raise UnrepeatableError
        at, spec, made = self._read(value._local), value._spec, type(value)
        if at < len(self._tensors) and value is self._tensors[at]:
            return lambda tensors, registers: tensors[at]
        if at < len(self._tensors) or at in seen or value._view or not value._buffer.plain:
            raise UnrepeatableError
        seen.add(at)
        return lambda tensors, registers: wrap(registers[at], spec, made)
