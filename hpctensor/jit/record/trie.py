"""The trie of all logs so far. A log is a path in it, and a node remembers its segment.

So recording an operator that has come at this point before takes one look-up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from hpctensor.core.op import Op, Plan
from hpctensor.jit.record import cuts
from hpctensor.jit.record.windows import narrowed
from hpctensor.jit.run.segment import Segment
from hpctensor.jit.schedule.steps import Access, Base, Param, Step
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.selection import Selection
from hpctensor.sharding.schema import static_key

#: Beyond this many nodes they are forgotten, and beyond this many segments a generation ends.
MOST_NODES, MOST_SEGMENTS = 50_000, 512


class Operand(NamedTuple):
    """A tensor in a log: a view of the array in a slot. ``new`` describes an input at its first use."""

    slot: int
    selection: Selection | None = None
    new: Base | None = None


class Entry(NamedTuple):
    """An operator in a log."""

    op: Op
    plan: Plan
    static: dict[str, Any]
    operands: tuple[Operand | Param, ...]
    slot: int


class Reorder(NamedTuple):
    """In a log: the result in a slot is not C-ordered."""

    slot: int
    geometry: Geometry


@dataclass(slots=True, eq=False)
class Node:
    """The log that ends with ``entry``."""

    parent: "Node | None" = None
    entry: Entry | Reorder | None = None
    #: The number of operators so far, and the number at which the log is cut.
    length: int = 0
    limit: int = cuts.LONGEST
    flush_subnormals: bool = False
    #: Whether it is short, and all its operators are slight: see ``eligibility``.
    poor: bool = True
    children: dict[Any, "Node"] = field(default_factory=dict)
    #: The segment, and for each window a slot and the function that gives it from that slot's block.
    lowered: tuple[Segment, list[tuple[int, Any]]] | None = None
    #: What ``rematerialization`` has worked out about the log.
    recipes: dict[Any, Any] = field(default_factory=dict)

    def steps(self) -> list[Step]:
        """Return the log's operators."""
        return list(_steps(self.path()))

    def path(self) -> list[Entry | Reorder]:
        """Return the log's entries."""
        entries, node = [], self
        while node.parent is not None and node.entry is not None:
            entries.append(node.entry)
            node = node.parent
        return entries[::-1]

    def extend(self, key: Any, entry: Entry | Reorder) -> "Node":
        """Add and return a child."""
        length = self.length + isinstance(entry, Entry)
        child = Node(self, entry, length, self.limit, self.flush_subnormals)
        slight = isinstance(entry, Reorder) or entry.plan.memo.slight
        child.poor = self.poor and slight and length <= cuts.SHORT
        if (
            child.length > self.length
            and child.length in cuts.CHECKS
            and self.limit == cuts.LONGEST
        ):
            child.limit = cuts.limit(child.steps())
        self.children[key] = child
        TRIE.grown()
        return child

    def flushing(self) -> "Node":
        """Return the root of the logs whose kernels take subnormal numbers as zero."""
        if None not in self.children:
            self.children[None] = Node(flush_subnormals=True)
        return self.children[None]

    def lower(self) -> tuple[Segment, list[tuple[int, Any]]]:
        """Find or make the segment. Logs that differ only in where they slice an array share one."""
        steps, windows = narrowed(self.steps())
        self.lowered = TRIE.segment(steps, self.flush_subnormals), windows
        return self.lowered


def _signature(step: Step) -> tuple[Any, ...]:
    """Return what decides a step's plan. The plan itself may have left the cache, and been made anew."""
    tensors = [
        (x.base, x.selection) if type(x) is Access else x for x in step.operands + step.results
    ]
    return step.op, static_key(tuple(step.static.items())), *tensors


def _steps(entries: Sequence[Entry | Reorder]) -> Iterator[Step]:
    orders = {entry.slot: entry.geometry for entry in entries if isinstance(entry, Reorder)}
    bases: dict[int, Base] = {}
    # A loop uses the same few views again and again, and each Access works out its key once.
    access = cache(lambda slot, selection: Access(bases[slot], selection))
    for entry in entries:
        if isinstance(entry, Reorder):
            continue
        op, plan, static, given, slot = entry
        bases.update((x.slot, x.new) for x in given if isinstance(x, Operand) and x.new)
        operands = [access(x.slot, x.selection) if isinstance(x, Operand) else x for x in given]
        results = []
        if spec := plan.result:
            assert not isinstance(spec, tuple)
            geometry = orders.get(slot) or Geometry.dense(spec.shape, spec.dtype.itemsize)
            bases[slot] = Base(slot, spec, geometry, slot)
            results.append(access(slot, None))
        yield Step(op, plan, static, operands, slot, results)


class Trie:
    """The root, and the segments by their steps. Forgetting either only costs time."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        """Forget everything."""
        self.root, self.size, self.segments = Node(), 0, dict[Any, Segment]()
        self._older: dict[Any, Segment] = {}

    def segment(self, steps: list[Step], flush_subnormals: bool) -> Segment:
        """Find or make a segment. One that a whole generation has not used is forgotten.

        So shapes that depend on data, and never come again, don't push out those of a loop.
        """
        key = flush_subnormals, *map(_signature, steps)
        known = self.segments.get(key) or self._older.pop(key, None)
        segment = known or Segment(steps, flush_subnormals)
        if len(self.segments) >= MOST_SEGMENTS:
            older = self.segments
            self.clear()  # Without their nodes, the logs that are still in use come here again.
            self._older = older
        self.segments[key] = segment
        return segment

    def grown(self) -> None:
        """Count a new node."""
        self.size += 1
        if self.size > MOST_NODES:
            self.root, self.size = Node(), 0


TRIE = Trie()
