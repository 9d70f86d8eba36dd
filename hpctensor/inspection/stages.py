"""What ``ht.explain`` returns: the stages of a call, and their table."""

from collections import Counter
from dataclasses import dataclass, field
from operator import add

from hpctensor.comm.debug.counters import Event
from hpctensor.comm.debug.source import Line
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.steps import OPAQUE, Steps
from hpctensor.core.observe.text import columns, in_bytes
from hpctensor.layout.spec import DTensorSpec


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
    #: If it is the last of a jitted segment: the line that ends the segment, and why.
    flush: tuple[Line, str] | None = None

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
        if self.flush is not None:
            notes.append(f"the segment ends at {self.flush[0]}, because {self.flush[1]}")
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
