"""Fusion: grouping a segment's statements into runs that one kernel can do."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpctensor.jit.schedule.inlining import inlined
from hpctensor.jit.schedule.reindexing import loads, rebuilt
from hpctensor.jit.schedule.statements import Statement, statements
from hpctensor.jit.schedule.steps import Access, Step, are_near, must_precede
from hpctensor.layout.split import Tiling
from hpctensor_kernels.expr import Expr, nodes

#: How many units a step may pass to join a run.
_LOOK_BACK = 12
#: A loop such as ``x[i] -= c * x[i + 1]`` is cut after this many turns, so that its kernels repeat.
_LONGEST_RECURRENCE = 4


@dataclass(eq=False)
class Run:
    """Statements over one space."""

    flush_subnormals: bool = False
    statements: list[Statement] = field(default_factory=list)
    #: The latest statement that wrote each place, with the value. Later reads get that value.
    stores: dict[Any, tuple[Statement, Expr]] = field(default_factory=dict)
    reductions: list[tuple[Statement, Expr]] = field(default_factory=list)
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    results: list[Access] = field(default_factory=list)
    #: The layout of the existing tensors that it assigns to, if any. Writes never move.
    pinned: Tiling | None = None
    #: The places that it writes, by buffer.
    places: dict[int, dict[Any, Access]] = field(default_factory=dict)
    #: The keys of the places and the scalars that its kernel may take.
    arguments: set[Any] = field(default_factory=set)
    #: For each place that is stored: the latest assigned place that its value comes from, and how
    #: many places of that one's array it has passed through.
    turns: dict[Any, tuple[Any, int]] = field(default_factory=dict)

    def accepts(self, new: Statement) -> bool:
        """Tell whether a statement can be done at the same point as all before it."""
        first, tiling = self.statements[0].space, new.space.tiling
        alike = (first.mesh, first.shape) == (new.space.mesh, new.space.shape)
        if not alike or any(
            a.axes != b.axes for a, b in zip(first.splits, tiling.splits, strict=True)
        ):
            return False
        assigns = not new.results
        if assigns and self.pinned not in (None, tiling):
            return False
        if len(self.arguments) >= first.mesh.backend.most_arguments:
            return False
        touched, linked = new.reads + [new.target] * assigns, False
        if any(self.turns.get(x.key, (0, 0))[1] >= _LONGEST_RECURRENCE for x in new.reads):
            return False
        for access in touched:
            if access.key in self.stores:
                linked = True
            elif any(map(access.overlaps, self.places.get(access.base.buffer, {}).values())):
                return False
        # Unrelated work in a distant layout would be moved for nothing.
        return linked or are_near(first.tiling, tiling)

    def add(self, new: Statement) -> None:
        """Append a statement that the run accepts."""

        def forwarded(leaf: Expr) -> Expr:
            key = leaf.value.key if leaf.op == "load" else leaf.value
            if leaf.op == "load" and key in self.stores:
                return self.stores[key][1]
            self.arguments.add(key if leaf.op != "const" else None)
            return leaf

        (value,), target = rebuilt([new.value], forwarded), new.target
        if new.reduces:
            self.reductions.append((new, value))
        else:
            self.stores[target.key] = new, value
        read = [self.turns.get(x.key) for x in new.reads]
        source, count = max(filter(None, read), key=lambda turn: turn[1], default=(None, 0))
        if not new.results and source != (key := target.key):
            source, count = key, count + 1 if source and source[0] == key[0] else 1
        self.turns[target.key] = source, count
        self.statements.append(new)
        self.reads += new.reads
        self.writes.append(target)
        self.places.setdefault(target.base.buffer, {})[target.key] = target
        self.results += new.results
        if not new.results:
            self.pinned = new.space.tiling
            self.arguments.add(target.key)

    @property
    def tiling(self) -> Tiling:
        """The layout that it is computed in."""
        return (
            self.pinned
            or (self.reductions[-1][0] if self.reductions else self.statements[-1]).space.tiling
        )

    def kept(self, needed: set[int]) -> list[tuple[Access, Expr]]:
        """Return the stores to some slots, with their values."""
        return [(s.target, v) for s, v in self.stores.values() if s.target.slot in needed]

    def loads(self, needed: set[int] | None = None) -> list[Access]:
        """Return the distinct loads of its totals, and of its stores to some slots or else to all."""
        stores = self.stores.values() if needed is None else self.kept(needed)
        return loads([value for _, value in (*stores, *self.reductions)])


def fuse(steps: list[Step], flush_subnormals: bool) -> list[Step | Run]:
    """Group steps into runs, reordering only what is independent. A lone step stays as it is."""
    units: list[Step | Run] = []
    items = inlined(statements(steps))
    late = _late(items)
    for item in items:
        if isinstance(item, Step):
            units.append(item)
            continue
        run = _joinable(units, item, early=item not in late)
        if run is None:
            units.append(run := Run(flush_subnormals))
        run.add(item)
    for at, unit in enumerate(units):
        if isinstance(unit, Run) and not flush_subnormals:
            first, *others = unit.statements
            units[at] = first.step if first.plain and not others else unit
    return units


def _late(items: list[Step | Statement]) -> set[Statement]:
    """Return the statements that read a result at other points, and those that pass values on to them."""
    places = {item.writes[0].key for item in items}
    buffers, wanted, found = {key[0] for key in places}, set[Any](), set()
    for item in reversed(items):
        if isinstance(item, Statement) and (
            item.target.key in wanted
            or any(x.base.buffer in buffers and x.key not in places for x in item.reads)
        ):
            found.add(item)
            wanted.update(x.key for x in item.reads)
    return found


def _joinable(units: list[Step | Run], statement: Statement, early: bool) -> Run | None:
    """Find a run for a statement, moving ahead of it the later units that the statement needs.

    That is the latest that accepts it. An ``early`` one would rather join the run of its operands.
    """
    needed: list[Step | Run] = []
    latest = None
    for at in reversed(range(max(len(units) - _LOOK_BACK, 0), len(units))):
        unit = units[at]
        blocked = any(must_precede(unit, later) for later in needed)
        if isinstance(unit, Run) and not blocked and unit.accepts(statement):
            if not early or needed or any(x.key in unit.stores for x in statement.reads):
                units[at:] = [*needed, unit, *(u for u in units[at + 1 :] if u not in needed)]
                return unit
            latest = latest or unit
        if blocked or must_precede(unit, statement):
            if latest:
                break
            needed.insert(0, unit)
    return latest


def needs(units: list[Step | Run], kept: set[int]) -> dict[Step | Run, set[int]]:
    """Return the units that have any work, each with the slots that are needed after it.

    Those are the inputs, the results that are ``kept``, and what later units load.
    """
    made = {result.slot for unit in units for result in unit.results}
    needed = kept | {access.slot for unit in units for access in unit.writes} - made
    found = {}
    for unit in reversed(units):
        if isinstance(unit, Run):
            works, read = bool(unit.reductions or unit.kept(needed)), unit.loads(needed)
        else:  # A plan may communicate, so whether it runs must not hang on what one rank keeps.
            works, read = not unit.plan.allocates or unit.slot in needed, unit.reads
        if works:
            found[unit] = needed
            if slots := {access.slot for access in read} - needed:
                needed = needed | slots
    return dict(reversed(found.items()))


def params_of(roots: Sequence[Expr]) -> list[Expr]:
    """Return the distinct params that values need."""
    return list({(x.dtype, x.value): x for x in nodes(roots) if x.op == "param"}.values())


def numbered(
    roots: list[Expr], params: list[Expr] | None = None
) -> tuple[list[Access], list[Expr], list[Expr]]:
    """Return the distinct loads and params that values need, and the values with numbers in their leaves.

    Given ``params``, which may be more than are needed, it numbers those.
    """
    read, params = loads(roots), params_of(roots) if params is None else params
    leaves = {x.key: Expr("load", x.base.spec.dtype, value=k) for k, x in enumerate(read)}
    leaves |= {(x.dtype, x.value): Expr("param", x.dtype, value=k) for k, x in enumerate(params)}

    def leaf(node: Expr) -> Expr:
        if node.op == "load":
            return leaves[node.value.key]
        return leaves[node.dtype, node.value] if node.op == "param" else node

    return read, params, rebuilt(roots, leaf)
