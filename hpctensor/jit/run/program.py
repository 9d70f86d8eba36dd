"""A trace made ready to replay: its actions in order, with each value freed after its last use."""

from collections.abc import Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from hpctensor.autograd.tape import protect
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import mutate, refresh
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.state import WATCHERS
from hpctensor.jit.run.fused import FusedRun, like_stand_in
from hpctensor.jit.run.tiling import TiledChain
from hpctensor.jit.schedule.chains import Chain, link
from hpctensor.jit.schedule.fusion import Run, fuse
from hpctensor.jit.schedule.steps import Access, Action, Slots, Step, fetcher, shared
from hpctensor.jit.symbols import TracedScalar
from hpctensor.jit.tracer import Tracer
from hpctensor.layout.geometry import Geometry


class Program:
    """Replays a trace on the slots of one call. ``outputs`` are needed afterwards."""

    def __init__(self, tracer: Tracer, outputs: Sequence[Access], *, checked: bool = True) -> None:
        self.name = f"jit {tracer.name}"
        runs, returned = fuse(tracer.steps), [access.buffer for access in outputs]
        units = link(runs, shared(runs, returned))
        escaping = shared(units, returned)
        touched = [unit.reads + unit.writes + unit.results for unit in units]
        last_use = {access.slot: at for at, accesses in enumerate(touched) for access in accesses}
        kept = {access.slot for access in outputs}
        self._prelude = tracer.prelude
        self._actions: list[tuple[Action, bool, list[int]]] = []
        self._writes = _writes_to_inputs(tracer) if checked else []
        if checked and (pairs := _unseen_aliases(tracer)):
            self._actions.append((partial(_check_apart, tracer.name, pairs), False, []))
        made = {result.slot for unit in units for result in unit.results} - kept
        for at, unit in enumerate(units):
            dead = list({a.slot for a in touched[at] if a.slot in made and last_use[a.slot] == at})
            if isinstance(unit, Step):
                self._actions.append((_eager(unit), False, dead))
            elif (fused := lower(unit, escaping)) is not None:
                if DEBUG:
                    self._actions.append((partial(_verify, self.name, unit, fused), False, []))
                self._actions.append((fused, True, dead))

    def start(self, slots: Slots) -> None:
        """Fill the slots that involve no tensor work."""
        for action in self._prelude:
            action(slots)

    def finish(self, slots: Slots) -> None:
        """Do the work. Its steps are not recorded one by one, so the caller turns recording off."""
        for slot, region, recorded in self._writes:
            if (buffer := slots[slot]._buffer).saved or buffer.tied:
                protect(buffer, region, recorded)
        for action, fused, dead in self._actions:
            if fused and WATCHERS:
                attributed(self.name, action, slots)
            else:
                action(slots)
            for slot in dead:
                slots[slot] = None


def lower(unit: Run | Chain, escaping: set[Buffer]) -> FusedRun | TiledChain | None:
    """Return the action that does a run or a chain, unless nothing would see its work."""
    if isinstance(unit, Chain):
        return TiledChain(unit, escaping)
    return None if (fused := FusedRun(unit, escaping)).idle else fused


def _eager(step: Step) -> Action:
    function, static, fetchers = step.function, step.static, [fetcher(arg) for arg in step.args]
    results = [(result.slot, result.base) for result in step.results]

    def action(slots: Slots) -> None:
        made = function(*[fetch(slots) for fetch in fetchers], **static)
        if results:
            for (slot, model), tensor in zip(
                results, made if type(made) is tuple else (made,), strict=True
            ):
                slots[slot] = like_stand_in(tensor, model)

    return action


def _verify(name: str, run: Run | Chain, fused: FusedRun | TiledChain, slots: Slots) -> None:
    """Compare a fused run between ranks: its tensors, and each statement with its scalars."""

    def stated(x: Any) -> Any:
        if isinstance(x, Access):
            return x.spec.shape, x.geometry.offset, x.geometry.strides, x.shifts
        return slots[x.slot] if isinstance(x, TracedScalar) else x

    statements = {
        f"of statement {i + 1}": (s.step.args[0].name, *map(stated, s.operands), s.step.static)
        for i, s in enumerate(run.statements)
    }
    tensors = fused.tensors(slots)
    for tensor in tensors:
        refresh(tensor)
    verify(name, tensors, statements, tuple(s.target.spec for s in run.statements))


def _writes_to_inputs(tracer: Tracer) -> list[tuple[int, Geometry | None, bool]]:
    """Return the slot, region and grad mode of each write to memory that autograd may have saved."""
    found = []
    for step in tracer.steps:
        for write in step.writes if step.function is mutate else ():
            related = [a for a in tracer.inputs if a.buffer.family is write.buffer.family]
            if related:
                region = write.geometry if related[0].buffer is write.buffer else None
                found.append((related[0].slot, region, step.recorded))
    return list(dict.fromkeys(found))


def _unseen_aliases(tracer: Tracer) -> list[tuple[int, int]]:
    """Return the inputs that may share memory without sharing a buffer, where it would matter."""
    written: set[Buffer] = {write.buffer for step in tracer.steps for write in step.writes}
    return [
        (a.slot, b.slot)
        for a, b in combinations(tracer.inputs, 2)
        if a.buffer is not b.buffer
        and (a.buffer.foreign or b.buffer.foreign)
        and {a.buffer, b.buffer} & written
    ]


def _check_apart(name: str, pairs: list[tuple[int, int]], slots: Slots) -> None:
    for a, b in pairs:
        if np.shares_memory(slots[a]._local, slots[b]._local):
            raise ValueError(
                f"{name} writes to a tensor whose memory another of its inputs wraps separately, "
                "which ht.jit can't follow: call from_local once and take views of that tensor"
            )
