"""The executor: runs one rank's list of actions, whatever the schedule."""

import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpctensor.autograd.backward import Passes, Seed
from hpctensor.autograd.graph import Edge, Leaf
from hpctensor.autograd.recompute import recompute
from hpctensor.comm.job.failure import abort
from hpctensor.comm.job.runtime import enabled
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.messaging.stage_messages import MessageQueue
from hpctensor.comm.sections import fenced
from hpctensor.core.state import STATE, setting
from hpctensor.core.tensor import DTensor
from hpctensor.pipeline.messages import Channel, Message, TensorMeta
from hpctensor.pipeline.placement import Loans
from hpctensor.pipeline.results import Result, dense_gradient
from hpctensor.pipeline.schedules import Action
from hpctensor.pipeline.stage import Aliases, Link, PipeStage
from hpctensor.random.source import Source
from hpctensor.random.stream import BATCH

#: How long a rank whose stage has failed waits to hear the same from the stage's other ranks.
_GRACE_SECONDS = 10.0
_OWN_TENSORS = "a stage may use only its inputs, and tensors that are its layers' attributes"
_PHASES = {"F": "forward", "B": "backward", "W": "weight gradients"}

Messages = dict[Link, Message]


@dataclass
class _Visit:
    """What a stage keeps of a micro-batch for backward. Of each tensor, only its history."""

    inputs: dict[Link, list[Leaf | None]] = field(default_factory=dict)
    outputs: dict[Link, list[Edge | None]] = field(default_factory=dict)
    seeds: list[Seed] = field(default_factory=list)


@dataclass
class Executor:
    """One step on one rank.

    After an error the actions go on without computing, and send None. So every rank comes to the
    end of its list, and can be told.
    """

    stages: Sequence[PipeStage]
    #: The mesh of this rank's stages, and the length of the pipeline's axis.
    mesh: ProcessMesh
    ranks: int
    channel: Channel
    loans: Loans
    #: For each micro-batch, its rows and the first stage's input.
    rows: Sequence[range]
    inputs: list[Any]
    result: Result
    generators: Sequence[Source]
    #: How many of the micro-batches are recomputed.
    recomputed: int
    #: The leaves of the parameters that are under ``no_sync``.
    unsynced: Collection[Leaf]

    def __post_init__(self) -> None:
        self.error: Exception | None = None
        self.stopped = False
        self._start = self._states()
        #: On the last stage: where the unsplit model would leave the generators.
        self.states = self._start
        self._visits: dict[tuple[int, int], _Visit] = {}
        self._passes = Passes(self.unsynced)

    def run(self, actions: Sequence[Action]) -> Message | None:
        """Do the actions, and return the whole batch's result if this rank has it."""
        self._split = {(a.stage, a.micro_batch) for a in actions if a.kind == "W"}
        try:
            for action in actions:
                self._perform(action)
            made = self.guarded("the end of the step", self._finish)
        except BaseException:
            self.channel.close(wait=False)
            raise
        self.channel.close()
        return made  # type: ignore[no-any-return]

    def _perform(self, action: Action) -> None:
        kind, index, at = action
        stage = self.stages[index]
        work, sources, targets = {
            "F": (self._forward, stage.inputs, stage.outputs),
            "B": (self._backward, stage.outputs, stage.inputs),
            "W": (self._weights, [], []),
        }[kind]
        received = {
            link: self.channel.take((kind, link.number, at), link.label) for link in sources
        }
        self.stopped |= None in received.values()
        with setting(BATCH, rows=self.rows[at]):
            where = f"{stage}, in the {_PHASES[kind]} of micro-batch {at}"
            made = self.guarded(where, work, stage, at, received) or {}
        for link in targets:
            rank = (link.target if kind == "F" else link.source) % self.ranks
            self.channel.send(rank, (kind, link.number, at), link.label, made.get(link))

    def guarded(self, where: str, work: Callable[..., Any], *args: Any) -> Any:
        """Do some of a stage's work on its mesh, unless the step has failed. Keep any error."""
        if self.stopped:
            return None
        try:
            with self.mesh, fenced(self.mesh, _OWN_TENSORS):
                return work(*args)
        except Exception as error:
            error.add_note(f"This was on rank {self.mesh.me} of a pipeline, in {where}.")
            if not _failed_together(self.mesh, where):
                # The stage's other ranks may be waiting for this one inside an operator.
                if enabled("HPCTENSOR_ABORT"):
                    abort(f"{traceback.format_exc()}hpctensor: ending the job\n", 1)
                raise
            self.error, self.stopped = error, True
            return None

    def _forward(self, stage: PipeStage, at: int, received: Messages) -> Messages:
        visit = _Visit()
        given = {link.key: self._opened(visit, link, received.pop(link)) for link in stage.inputs}
        # The generators travel with the micro-batch, so each layer draws what it would unsplit.
        value, states, marks = given.pop(None, (self.inputs[at], self._start, []))
        aliases = Aliases(stage, value, marks)
        if not stage.index:
            self.inputs[at] = None
        for generator, state in zip(self.generators, states, strict=True):
            generator.state = state
        popped: Any = given
        if at < self.recomputed:
            value, skips = recompute(stage.forward, value, popped)
        else:
            value, skips = stage.forward(value, popped)
        marks = aliases.onward(value, skips)
        if stage is self.stages[-1]:
            self.result.add(at, value, self._passes)
            pairs = zip(self.states, self._states(), self._start, strict=True)
            self.states = [
                new if old is first or new["draw"] > old["draw"] else old
                for old, new, first in pairs
            ]
        self.loans.check()
        made = {}
        for link in stage.outputs:
            sent = (value, self._states(), marks) if link.key is None else skips[link.key]
            made[link], visit.outputs[link] = Message.of(sent, self.mesh)
        self._visits[stage.index, at] = visit
        return made

    def _opened(self, visit: _Visit, link: Link, message: Message) -> Any:
        leaves = visit.inputs[link] = []

        def as_leaf(tensor: DTensor, meta: TensorMeta) -> DTensor:
            wanted = meta.requires_grad and STATE.recording
            leaves.append(tensor.requires_grad_()._track.leaf if wanted else None)
            return tensor

        return message.open(self.mesh, as_leaf)

    def _backward(self, stage: PipeStage, at: int, received: Messages) -> Messages:
        visit = self._visits.pop((stage.index, at))
        if stage is self.stages[-1]:
            visit.seeds = self.result.seeds(at)
        for link, edges in visit.outputs.items():
            pairs = zip(edges, received.pop(link).open(self.mesh, lambda g, _: g), strict=True)
            visit.seeds += [(edge, g) for edge, g in pairs if edge and g is not None]
        inputs = [leaf for leaves in visit.inputs.values() for leaf in leaves if leaf]
        split = (stage.index, at) in self._split
        rest = self._passes.run(visit.seeds, inputs, split=split)
        if split:
            self._visits[stage.index, at] = _Visit(seeds=rest)
        return {
            link: Message.of([dense_gradient(leaf) for leaf in leaves], self.mesh)[0]
            for link, leaves in visit.inputs.items()
        }

    def _weights(self, stage: PipeStage, at: int, received: Messages) -> None:
        self._passes.run(self._visits.pop((stage.index, at)).seeds)

    def _finish(self) -> Message | None:
        self._passes.finish()
        last = self.stages[-1].mesh is self.mesh
        return Message.of(self.result.whole(), self.mesh)[0] if last else None

    def _states(self) -> list[dict[str, Any]]:
        return [generator.state for generator in self.generators]


def _failed_together(mesh: ProcessMesh, where: str) -> bool:
    """Tell whether all ranks of a stage have failed at the same work."""
    queue = MessageQueue(mesh, range(mesh.ndim))
    others = [member for member in range(mesh.size) if member != mesh.rank]
    for member in others:
        queue.send(member, where)
    together = all((heard := queue.receive(_GRACE_SECONDS)) and heard[1] == where for _ in others)
    queue.close(wait=together)
    return together
