"""The tracer: it gives a function stand-ins without values, and records the primitives on them."""

import linecache
from collections.abc import Callable, Sequence
from typing import Any

from hpctensor.autograd.tape import Leaf, Track, set_track
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import mutate, results, settle
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import STATE, user_frame
from hpctensor.core.tensor import DTensor, wrap
from hpctensor.core.views import select
from hpctensor.jit.schedule.steps import Access, Action, Slots, Step, fetcher
from hpctensor.jit.symbols import TracedScalar
from hpctensor.layout.spec import DTensorSpec


class TraceError(RuntimeError):
    """A function under ``ht.jit`` needs a value, which it does not have while it is traced."""


class Tracer:
    """Records one call. The first slots hold the function's inputs.

    Attributes
    ----------
    prelude : list
        Actions that involve no tensor work: arithmetic on scalars, and finding the bases of views.
    captured : list
        The slots and the real tensors that the function reached other than through its arguments.
    """

    replays = True

    def __init__(self, name: str, inputs: Sequence[Any]) -> None:
        self.name = name
        self.steps: list[Step] = []
        self.prelude: list[Action] = []
        self.captured: list[tuple[int, DTensor]] = []
        #: The accesses of whole inputs.
        self.inputs: list[Access] = []
        #: For each input that requires a gradient, by slot, where the trace's own tape ends.
        self.leaves: dict[int, Leaf] = {}
        self.assumptions: list[Callable[[], bool]] = []
        self.size = self.arguments = len(inputs)
        self._given = {id(x): slot for slot, x in reversed(list(enumerate(inputs)))}
        self._stand_ins: dict[int, tuple[DTensor, DTensor]] = {}
        self._slots: dict[int, tuple[int, DTensor]] = {}
        self._buffers: dict[Buffer, Buffer] = {}

    def _new_slot(self) -> int:
        self.size += 1
        return self.size - 1

    def adopt(self, tensor: Any) -> Any:
        """Return the stand-in for a tensor, which becomes an input if it comes from outside."""
        if not isinstance(tensor, DTensor) or tensor._local is None:
            return tensor
        if id(tensor) not in self._given:
            self._given[id(tensor)] = self._new_slot()
            self.captured.append((self._given[id(tensor)], tensor))
        return self._stand_in(tensor, self._given[id(tensor)])

    def assume(self, holds: Callable[[], bool]) -> None:
        """Record a fact about Python state, without which a call needs another trace."""
        self.assumptions.append(holds)

    def has_seen(self, tensor: Any) -> bool:
        """Tell whether a real tensor is among the inputs."""
        return isinstance(tensor, DTensor) and id(tensor) in self._given

    def owns(self, value: Any) -> bool:
        """Tell whether a value is a stand-in or a float of this trace."""
        if not isinstance(value, DTensor):
            return isinstance(value, TracedScalar) and value.recorder is self
        view = value._view
        return id(view.base if view and view.selection else value) in self._slots

    def specs(self) -> list[tuple[DTensor, DTensorSpec]]:
        """Return every stand-in with its present spec, which settling would change."""
        return [(tensor, tensor._spec) for _, tensor in self._slots.values()]

    def _stand_in(self, real: DTensor, slot: int) -> DTensor:
        if id(real) in self._stand_ins:
            return self._stand_ins[id(real)][0]
        view, base = real._view, None
        if view is not None and view.base is not None:
            # Views of a view are taken from its base, and its history is its owner's.
            at = self._new_slot()
            self.prelude.append(lambda slots: slots.__setitem__(at, slots[slot]._view.base))
            base = self._stand_in(view.base, at)
        if view is not None and base is not None and view.selection is not None:
            made = select(base, view.selection)
            made._view = made._view and made._view._replace(writeable=view.writeable)
        else:
            described = view and view._replace(base=base)
            made = wrap(None, real._spec, type(real), self._buffer(real._shared()), described)
            self._slots[id(made)] = slot, made
            self.inputs.append(self.access(made))
            if real._track is not None:
                self.leaves[slot] = Leaf(real._spec)
                set_track(made, Track(self.leaves[slot]))
        self._stand_ins[id(real)] = made, real
        return made

    def new_input(self, spec: DTensorSpec) -> DTensor:
        """Return the stand-in for a plain tensor that the caller of a replay will put in its slot."""
        return self._define(wrap(None, spec)).base

    def close(self) -> None:
        """Let go of the real tensors, which symbols that outlive the trace would keep alive."""
        self._given, self._stand_ins, self._buffers, self.captured = {}, {}, {}, []

    def _buffer(self, real: Buffer) -> Buffer:
        if real not in self._buffers:
            made = self._buffers[real] = Buffer(foreign=real.foreign, dense=real.dense)
            made.tied, made.reader, made.plain = real.tied, real.reader, False
            made.parent = None if real.parent is None else self._buffer(real.family)
        return self._buffers[real]

    def access(self, tensor: DTensor) -> Access:
        """Describe a stand-in as it is now."""
        view = tensor._view
        base, selection = (view.base, view.selection) if view and view.selection else (tensor, None)
        if base is None or id(base) not in self._slots:
            raise self.refuse("using a tensor that was stored during an earlier trace")
        return Access(self._slots[id(base)][0], base, base._spec, selection)

    def _define(self, tensor: DTensor) -> Access:
        tensor._shared().plain = False  # So that using it after the trace is noticed.
        self._slots[id(tensor)] = self._new_slot(), tensor
        return self.access(tensor)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, TracedScalar) and value.recorder is not self:
            raise self.refuse("using a float that was stored during an earlier trace")
        return self.access(value) if isinstance(value, DTensor) else value

    def record(self, primitive: Any, op: Op, plan: Plan, operands: Any, static: Any) -> Any:
        """Record ``primitive(op, *operands, **static)``, and return stand-ins for its results."""
        step = Step(
            primitive,
            (op, *map(self._argument, operands)),
            static,
            plan=plan,
            recorded=STATE.recording,
        )
        self.steps.append(step)
        if primitive is mutate:
            step.writes = [step.args[1]]
            return None
        made = results(plan, operands, None)
        step.writes = step.results = [
            self._define(t) for t in (made if isinstance(made, tuple) else [made])
        ]
        return made

    def settle(self, tensor: DTensor) -> None:
        """Record that a Partial tensor is summed in place."""
        access = self.access(tensor)
        self.steps.append(Step(settle, (access,), writes=[access]))

    def record_alias(self, function: Any, source: DTensor, args: Any, result: DTensor) -> None:
        """Record that ``function(source, *args)`` gives ``result``, which aliases ``source``."""
        if result._buffer is not source._buffer:
            result._buffer.tied = source._buffer.tied = True
        self.steps.append(
            Step(function, (self.access(source), *args), results=[self._define(result)])
        )

    def inline(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Record the call of a jitted function, whose steps become part of this trace."""
        return function(*args, **kwargs)

    def compute(self, function: Callable[..., Any], args: tuple[Any, ...]) -> TracedScalar:
        """Record a call on scalars, and return the symbol for its result."""
        example = function(
            *(x.example if isinstance(x, TracedScalar) else x for x in map(self._argument, args))
        )
        return self._scalar(function, args, type(example), example)

    def defer(self, function: Callable[[], Any], kind: type) -> TracedScalar:
        """Record a call that every replay makes anew, such as advancing a random generator."""
        return self._scalar(function, (), kind, None)

    def _scalar(
        self, function: Callable[..., Any], args: tuple[Any, ...], kind: type, example: Any
    ) -> TracedScalar:
        slot, fetchers, name = self._new_slot(), [fetcher(arg) for arg in args], self.name

        def action(slots: Slots) -> None:
            value = slots[slot] = function(*[fetch(slots) for fetch in fetchers])
            if type(value) is not kind:
                raise TraceError(
                    f"in {name}, arithmetic on a float argument gave {value!r}, where the trace "
                    f"had a {kind.__name__}: list the argument in static="
                )

        self.prelude.append(action)
        return TracedScalar(self, slot, kind, example)

    def refuse(self, action: str) -> Exception:
        """Return the error for something that needs values, naming the user's line."""
        frame = user_frame()[0]
        file, line = frame.f_code.co_filename, frame.f_lineno
        return TraceError(
            f"{action} is not possible while ht.jit traces {self.name}, at {file}, line {line}:\n"
            f"    {linecache.getline(file, line).strip()}\n"
            "A trace has no values to branch on or to take a shape from. Use ht.where, move this out "
            "of the function, or list a float argument in ht.jit(static=...)."
        )
