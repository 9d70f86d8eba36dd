"""A recorder that follows a function on stand-ins without values, and lists what it would run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from hpctensor.autograd.captures import Path
from hpctensor.autograd.graph import Leaf, Track, set_track
from hpctensor.comm.debug.counters import Event
from hpctensor.comm.debug.source import Line
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.core.buffer import Buffer, Tie
from hpctensor.core.dispatch import results
from hpctensor.core.op import Op, Plan
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.core.views import select
from hpctensor.inspection.simulation import SimulatedMesh, carried_over
from hpctensor.inspection.stages import Stage
from hpctensor.jit.record.log import Log
from hpctensor.jit.record.recorder import Recorder
from hpctensor.jit.run.program import Action
from hpctensor.jit.schedule.chains import Chain
from hpctensor.jit.schedule.steps import Access, Step
from hpctensor.layout.spec import DTensorSpec


class ValuesNeeded(BaseException):
    """Ends a dry run. It is no ``Exception``, so that the function's own handlers let it pass."""


class DryRun(Recorder):
    """It cuts logs as a real recorder would. If given a mesh, it carries every tensor over to that."""

    dry = True

    def __init__(self, target: ProcessMesh | None) -> None:
        super().__init__()
        self.stages: list[Stage] = []
        self.stopped: Line | None = None
        self._target, self._stale = target, False
        self._stand_ins: dict[int, tuple[DTensor, DTensor]] = {}
        self._buffers: dict[Buffer, Buffer] = {}
        self._lines: dict[Log, dict[int, Line]] = {}

    def argument(self, value: Any) -> Any:
        """Return the stand-in for an argument, which may be a spec."""
        if isinstance(value, DTensorSpec):
            return _valueless(wrap(None, carried_over(value, self._target or value.mesh)))
        return self.adopt(value)

    def rebind(self, reached: list[tuple[Path, Any]]) -> None:
        """Put stand-ins in the real tensors' places, since a layer reads its weights' specs."""
        for path, x in reached if self._target is not None else ():
            if path.links and isinstance(x, DTensor):
                # What a tuple or a frozen object holds is carried when an operator reads it.
                with suppress(TypeError, AttributeError):
                    path.set(self.adopt(x))

    def adopt(self, tensor: Any) -> Any:
        """Return the stand-in for a tensor. It aliases others as the real one does."""
        if not isinstance(tensor, DTensor) or (tensor._local is None and not self._is_real(tensor)):
            return tensor
        if id(tensor) not in self._stand_ins:
            self._stand_ins[id(tensor)] = self._stand_in(tensor), tensor
        return self._stand_ins[id(tensor)][0]

    def _is_real(self, tensor: DTensor) -> bool:
        """Tell whether a tensor without values waits for a real recorder's log."""
        return tensor._buffer.log is not None and tensor._buffer.log not in self.logs.values()

    def _stand_in(self, real: DTensor) -> DTensor:
        view, spec = real._view, real._spec
        self._stale |= real._buffer.stale or bool(
            real._buffer.parent and real._buffer.family.foreign
        )
        if view is not None and view.selection is not None:
            made = select(self.adopt(real._base), view.selection)
            made._view = made._view and replace(made._view, writeable=view.writeable)
            return made
        if self._target is not None and not isinstance(spec.mesh, SimulatedMesh):
            made = _valueless(wrap(None, carried_over(spec, self._target), type(real)))
        else:
            base = self.adopt(real._base)
            made = wrap(None, spec, type(real), self._buffer(real._shared()), view, base)
        if made.base is None and real.requires_grad:
            set_track(made, Track(Leaf(made._spec)))
        return made

    def _buffer(self, real: Buffer) -> Buffer:
        if real not in self._buffers:
            made = self._buffers[real] = Buffer(foreign=real.foreign, dense=real.dense)
            made.reader, made.plain = real.reader, False
            if real.tied:  # Any write then makes the explanation inexact.
                made.tie(self._buffer(real.parent) if real.parent else Buffer(), Tie())
                made.parent = real.parent and made.parent
        return self._buffers[real]

    def record(self, op: Op, plan: Plan, operands: Sequence[Any], static: dict[str, Any]) -> Any:
        """Return stand-ins for an operator's results, or for a write its target."""
        made = super().record(op, plan, operands, static)
        for tensor in made if isinstance(made, tuple) else (made,):
            _valueless(tensor)
        self._stale |= plan.result is None and operands[0]._buffer.tied
        return made

    def _appended(self, log: Log) -> None:
        self._lines.setdefault(log, {})[len(log.values) - 1] = Line.current()

    def _at_once(self, op: Op, plan: Plan, operands: Sequence[Any]) -> Any:
        super()._at_once(op, plan, operands)
        given = [x._spec if isinstance(x, DTensor) else None for x in operands]
        self.stages.append(_alone(op, plan, given, Line.current()))
        return operands[0] if plan.result is None else results(plan, operands, None)

    def pretend(self, name: str, tensor: Any, result: Any, move: Any) -> None:
        """Note that a tensor's block would go through ``move``, into the spec ``result``."""
        self._complete(tensor, name)
        self.stages.append(stage := Stage([name], [Line.current()], [result]))
        stage._add(move.steps)

    def require(self, tensor: DTensor, action: str, write: bool, alone: bool) -> None:
        """End the function."""
        self.need_values(action)

    def need_values(self, action: str) -> None:
        """End the function."""
        self.stopped = Line.current()
        for log in list(self.logs.values()):
            self._flush(log, f"{action} needs values")
        raise ValuesNeeded

    def _run(self, log: Log, reason: str) -> None:
        segment, lines = (log.node.lowered or log.node.lower())[0], self._lines.pop(log)
        program = segment.program(log.waiting()[0])
        stages = [
            _described(action, program.needs[action.unit], lines) for action in program.actions
        ]
        if not stages:  # Nothing refers to any result.
            return
        if segment.sensitive and not log.call.sealed and log.mesh.rank is not None:
            stages[0].transfers.insert(0, Event("status", 1, *[segment.mask_bytes] * 2))
        stages[-1].flush = Line.current(), reason
        self.stages += stages

    def finished(self) -> list[Stage]:
        """Return all stages. A tied copy that is left behind catches up when it is next used."""
        if self._stale and self.stages:
            self.stages[0].exact = False
        return self.stages


def _valueless(tensor: DTensor) -> DTensor:
    tensor._shared().plain = False  # So that using it after the dry run is noticed.
    return tensor


def _alone(op: Op, plan: Plan, operands: list[DTensorSpec | None], line: Line) -> Stage:
    given = [spec for spec in operands if spec is not None]
    made = list(plan.result) if isinstance(plan.result, tuple) else [plan.result or given[0]]
    stage = Stage([op.name], [line], made)
    if plan.everywhere or (given or made)[0].mesh.rank is not None:
        numbers = [at for at, spec in enumerate(operands, 1) if spec is not None]
        for move in zip(numbers, given, plan.operands or given, strict=True):
            if move[1] is not move[2]:
                stage.moves.append(move)
        stage._add(plan.steps)
    return stage


def _described(action: Action, needed: set[int], lines: dict[int, Line]) -> Stage:
    unit, fused, _ = action
    if isinstance(unit, Step):
        specs = [x.spec if isinstance(x, Access) else None for x in unit.operands]
        return _alone(unit.op, unit.plan, specs, lines[unit.slot])
    found = {step for s in unit.statements for step in (s.step, *s.inlined)}
    steps = sorted(found, key=lambda step: step.slot)
    stage = Stage(
        [step.op.name for step in steps],
        list(dict.fromkeys(lines[step.slot] for step in steps)),
        [access.spec for access in unit.writes if access.slot in needed] or [unit.writes[-1].spec],
        sweeps=len(unit.stages) if isinstance(unit, Chain) else 1,
    )
    stage._add(fused.steps)
    return stage
