"""``ht.explain``: trace a function on stand-ins, and show what its plans would do."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from itertools import groupby
from operator import add
from typing import Any

from hpctensor.autograd.captures import Path, tensors_reached
from hpctensor.comm.debug.counters import Event
from hpctensor.comm.debug.source import Line
from hpctensor.comm.mesh import ProcessMesh, default_mesh
from hpctensor.comm.moves import mover
from hpctensor.comm.steps import OPAQUE, Steps, steps_of
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import mutate, settle
from hpctensor.core.distribute import print0
from hpctensor.core.observe.text import columns, in_bytes
from hpctensor.core.state import tracing
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves
from hpctensor.core.views import alias, select
from hpctensor.inspection.simulation import SimulatedMesh, carried_over, phantom, simulated_mesh
from hpctensor.jit.bindings import undo_rebinding
from hpctensor.jit.run.program import lower
from hpctensor.jit.schedule.chains import Chain, link
from hpctensor.jit.schedule.fusion import Run, fuse
from hpctensor.jit.schedule.steps import Step, shared
from hpctensor.jit.tracer import TraceError, Tracer
from hpctensor.layout.spec import DTensorSpec, as_ints


@dataclass
class Stage:
    """One operator, or one fused kernel, and this rank's part in it."""

    #: The operators' names: several for a fused kernel.
    operators: list[str]
    lines: list[Line]
    #: The specs of what it makes or writes.
    results: list[DTensorSpec]
    #: The operands that it moves: each one's number, from 1, its spec, and the spec chosen for it.
    moves: list[tuple[int, DTensorSpec, DTensorSpec]] = field(default_factory=list)
    transfers: list[Event] = field(default_factory=list)
    #: False if it may communicate beyond ``transfers``, in ways that are settled only when it runs.
    exact: bool = True
    #: How many sweeps over the block it does together, tile by tile.
    sweeps: int = 1

    def _add(self, steps: Steps) -> None:
        self.exact &= OPAQUE not in steps
        for event in (step.event for step in steps if step.event):
            if not event.kind and self.transfers:  # It is a further leg of another.
                before = self.transfers.pop()
                event = Event(before.kind, *map(add, before[1:], event[1:]))
            self.transfers.append(event)

    def _rows(self) -> list[tuple[str, ...]]:
        notes = [
            f"operand {number} moves from {_placed(have)} to {_placed(want)}"
            for number, have, want in self.moves
            if have.placements != want.placements
        ]
        for kind in dict.fromkeys(event.kind for event in self.transfers):
            alike = [event[1:] for event in self.transfers if event.kind == kind]
            times = f"{len(alike)} x " * (len(alike) > 1)
            notes.append(f"{times}{kind}: {_amounts(*map(sum, zip(*alike, strict=True)))}")
        notes += ["may send more, which is decided when it runs"] * (not self.exact)
        notes += [f"{self.sweeps} sweeps, tiled together"] * (self.sweeps > 1)
        name, (first, *others) = self.operators[0], self.lines
        if len(self.operators) > 1:
            counts = Counter(self.operators).items()
            parts = ", ".join(f"{n} x {name}" if n > 1 else name for name, n in counts)
            also = f"; also from {', '.join(map(str, others))}" * bool(others)
            name, notes = "fused kernel", [f"does {parts}{also}", *notes]
        made = [f"{spec.dtype} {spec.shape} {_placed(spec)}" for spec in self.results]
        head, *rest = [*dict.fromkeys(made), *(f"  {note}" for note in notes)]
        return [(str(first), name, head), *(("", "", text) for text in rest)]


@dataclass(repr=False)
class Explanation:
    """What one rank would do in a call. ``str`` gives the table that ``explain`` prints.

    Attributes
    ----------
    stages : list of Stage
    messages, bytes_sent, bytes_received : int
        As ``ht.profile`` would count them on the rank ``mesh.me``.
    exact : bool
        False if those are only part of the traffic.
    stopped : Line or None
        Where the function needed a tensor's values, which ended the explanation.
    """

    name: str
    mesh: ProcessMesh
    stages: list[Stage]
    stopped: Line | None

    def __post_init__(self) -> None:
        events = [event for stage in self.stages for event in stage.transfers]
        self.messages = sum(event.messages for event in events)
        self.bytes_sent = sum(event.bytes_sent for event in events)
        self.bytes_received = sum(event.bytes_received for event in events)
        self.exact = self.stopped is None and all(stage.exact for stage in self.stages)

    def __str__(self) -> str:
        lines = [f"{self.name} on {self.mesh}, for rank {self.mesh.me}"]
        if self.stages:
            lines.append(columns([row for stage in self.stages for row in stage._rows()], left=3))
        if self.stopped is not None:
            lines.append(f"the rest depends on values, from {self.stopped.quoted}")
        total = _amounts(self.messages, self.bytes_sent, self.bytes_received)
        return "\n".join([*lines, f"{'in all' if self.exact else 'predicted so far'}: {total}"])

    def __repr__(self) -> str:
        return f"<Explanation of {self.name}: {len(self.stages)} stages>"


def _placed(spec: DTensorSpec) -> str:
    return str(list(spec.placements))


def _amounts(messages: int, sent: int, received: int) -> str:
    plural = "s" * (messages != 1)
    return f"{messages} message{plural}, {in_bytes(sent)} sent, {in_bytes(received)} received"


class _Steps(list[Step]):
    """A trace's steps, with the source line of each and the jitted call that it is in, if any."""

    def __init__(self) -> None:
        self.lines: dict[Step, Line] = {}
        self.calls: dict[Step, object] = {}
        self.call: object = None

    def append(self, step: Step) -> None:
        super().append(step)
        self.lines[step], self.calls[step] = Line.current(), self.call


class _Explainer(Tracer):
    """A tracer that takes specs for tensors and, if given a mesh, carries every tensor over to it."""

    steps: _Steps
    replays = False

    def __init__(self, name: str, target: ProcessMesh | None) -> None:
        super().__init__(name, [])
        self.steps, self._target = _Steps(), target
        #: The buffers that jitted calls return, which their kernels must therefore fill.
        self.returned: set[Buffer] = set()
        self.stopped: Line | None = None
        self.stale = False
        self._carried: dict[int, tuple[DTensor, DTensor]] = {}

    def argument(self, value: Any) -> Any:
        if isinstance(value, DTensorSpec):
            value = phantom(carried_over(value, self._target or value.mesh))
        return self.adopt(value)

    def adopt(self, tensor: Any) -> Any:
        if isinstance(tensor, DTensor) and tensor._local is not None:
            if self._target is not None and not isinstance(tensor.mesh, SimulatedMesh):
                with tracing(None):
                    tensor = self._carry(tensor, self._target)
            self.stale |= tensor._buffer.stale
        return super().adopt(tensor)

    def rebind(self, reached: list[tuple[Path, Any]]) -> None:
        """Put carried tensors in the real ones' places, since a layer reads its weights' specs."""
        if self._target is not None:
            for path, x in reached:
                if path.links and isinstance(x, DTensor) and not isinstance(x.mesh, SimulatedMesh):
                    # What a tuple or a frozen object holds is carried when an operator reads it.
                    with tracing(None), suppress(TypeError, AttributeError):
                        path.set(self._carry(x, self._target))

    def _carry(self, real: DTensor, mesh: ProcessMesh) -> DTensor:
        if id(real) not in self._carried:
            view = real._view
            if view is not None and view.base is not None and view.selection is not None:
                made = select(self._carry(view.base, mesh), view.selection)
            else:
                made = phantom(carried_over(real.spec, mesh), type(real))
                made = made.requires_grad_() if real.requires_grad else made
            self._carried[id(real)] = made, real
        return self._carried[id(real)][0]

    def inline(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.replays:
            return function(*args, **kwargs)
        self.steps.call, self.replays = object(), True
        try:
            result = function(*args, **kwargs)
        finally:
            self.steps.call, self.replays = None, False
        kept = tensors_reached([result, function, *args, *kwargs.values()])
        self.returned.update(x._buffer for _, x in kept if isinstance(x, DTensor))
        return result

    def refuse(self, action: str) -> Exception:
        self.stopped = Line.current()
        return super().refuse(action)

    def stages(self) -> list[Stage]:
        """Fuse the steps of each jitted call as ht.jit would, and describe what is left to do."""
        calls = [(call, list(steps)) for call, steps in groupby(self.steps, self.steps.calls.get)]
        runs = [(call, [*steps] if call is None else fuse(steps)) for call, steps in calls]
        escaping = shared([unit for _, group in runs for unit in group], self.returned)
        units = [u for call, group in runs for u in (link(group, escaping) if call else group)]
        escaping = shared(units, self.returned)
        found = [self._alone(u) if isinstance(u, Step) else self._fused(u, escaping) for u in units]
        stages = [stage for stage in found if stage is not None]
        if self.stale and stages:
            stages[0].exact = False
        return stages

    def _fused(self, run: Run | Chain, escaping: set[Buffer]) -> Stage | None:
        if (fused := lower(run, escaping)) is None:
            return None
        steps, fresh = [s.step for s in run.statements], {r.buffer for r in run.results}
        written = [w for w in run.writes if w.buffer in escaping or w.buffer not in fresh]
        stage = Stage(
            [step.args[0].name for step in steps],
            list(dict.fromkeys(self.steps.lines[step] for step in steps)),
            [access.spec for access in written],
            transfers=fused.halos,
            exact=not any(map(_writes_tied, steps)),
            sweeps=len(run.stages) if isinstance(run, Chain) else 1,
        )
        for finish in fused.finishers:
            stage._add(steps_of(finish))
        return stage

    def _alone(self, step: Step) -> Stage | None:
        given, lines = [access.spec for access in step.reads], [self.steps.lines[step]]
        results = [access.spec for access in step.writes or step.results]
        if step.function is settle:
            stage = Stage(["sum of Partial"], lines, [given[0].replace(partial=())])
            stage._add(mover(given[0], stage.results[0], copy=True).steps)
        elif step.function is alias and step.args[1].restore is not None:
            stage = Stage(["reshape"], lines, results)
            stage._add(step.args[1].block.steps)
        elif (plan := step.plan) is not None:
            stage = Stage([step.args[0].name], lines, results, exact=not _writes_tied(step))
            if plan.everywhere or (given or results)[0].mesh.rank is not None:
                numbers = [i for i, x in enumerate(step.args) if any(x is a for a in step.reads)]
                for move in zip(numbers, given, plan.operands or given, strict=True):
                    if move[1] is not move[2]:
                        stage.moves.append(move)
                stage._add(plan.steps)
        else:
            return None  # A view.
        return stage


def _writes_tied(step: Step) -> bool:
    """Tell whether a step leaves a reshaped copy or its base behind, to be updated when next used."""
    return step.function is mutate and step.writes[0].buffer.tied


def explain(
    function: Callable[..., Any],
    /,
    *args: Any,
    mesh: ProcessMesh | int | Sequence[int] | None = None,
    show: bool = True,
    **kwargs: Any,
) -> Explanation:
    """Show the placements, transfers and fused kernels of a call. Nothing communicates.

    The function is traced on stand-ins, as ``ht.jit`` does it, so no tensor changes. If it needs a
    tensor's values, the explanation ends there and says so.

    Parameters
    ----------
    function : callable
        Plain or jitted. Only what is jitted is shown as fused.
    *args, **kwargs
        Its arguments. A DTensorSpec stands for a tensor of that shape and layout.
    mesh : shape or ProcessMesh, optional
        Plan for this mesh, which may be far larger than the job. Tensors keep their placements if
        it has as many axes as their own. Otherwise those that are sharded get the default ones.
    show : bool, optional
        Whether to print the table, on the first rank.
    """
    if not callable(function):
        raise TypeError(f"ht.explain takes a function and its arguments, not {function!r}")
    meshes = [x.mesh for x in leaves((args, kwargs)) if isinstance(x, DTensor | DTensorSpec)]
    target = _target(mesh, meshes)
    home = target or (meshes[0] if meshes else default_mesh())
    name = getattr(function, "__name__", type(function).__name__)
    tracer = _Explainer(name, target)
    reached = tensors_reached([function, *args, *kwargs.values()])
    with tracing(tracer), home if isinstance(home, SimulatedMesh) or target else nullcontext():
        args, kwargs = map_leaves(tracer.argument, (args, kwargs))
        try:
            tracer.rebind(reached)
            function(*args, **kwargs)
            tracer.stopped = None
        except TraceError:
            if tracer.stopped is None:
                raise
        finally:
            undo_rebinding(reached)
    explanation = Explanation(name, home, tracer.stages(), tracer.stopped)
    if show:
        print0(explanation)
    return explanation


def _target(mesh: Any, given: list[ProcessMesh]) -> ProcessMesh | None:
    """Return the mesh to plan for. One made from a shape has the axis names of the arguments'."""
    if mesh is None or isinstance(mesh, ProcessMesh):
        return mesh
    alike = given and given[0].ndim == len(as_ints(mesh))
    return simulated_mesh(mesh, given[0].dim_names if alike else None)
