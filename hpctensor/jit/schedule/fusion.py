"""Fusion: grouping a segment's steps into runs that one kernel can do."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hpctensor.jit.schedule.steps import Access, Step, must_precede
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Tiling
from hpctensor.sharding.cost import LATENCY, traffic
from hpctensor_kernels.expr import Expr, operands_first

#: Compile time grows faster than a kernel's length.
_LONGEST_RUN = 256
#: How many units a step may pass to join a run.
_LOOK_BACK = 12
#: A loop that takes a new array in each turn is cut at this many, so that its kernels repeat.
_MOST_ARRAYS = 24
#: A loop such as ``x[i] -= c * x[i + 1]`` is cut after this many turns, so that its kernels repeat.
_LONGEST_RECURRENCE = 4


@dataclass(eq=False)
class Statement:
    """A step that can be fused. It works point by point over ``space``, and writes ``target``."""

    step: Step
    space: DTensorSpec
    target: Access
    #: Accesses over the whole space, and scalars.
    operands: list[Any]


@dataclass(eq=False)
class Run:
    """Statements over one space. Their loads hold an Access, and their params a scalar."""

    statements: list[Statement] = field(default_factory=list)
    #: The latest statement that wrote each place, with the value. Later reads get that value.
    stores: dict[Any, tuple[Statement, Expr]] = field(default_factory=dict)
    reductions: list[tuple[Statement, Expr]] = field(default_factory=list)
    reads: list[Access] = field(default_factory=list)
    writes: list[Access] = field(default_factory=list)
    results: list[Access] = field(default_factory=list)
    #: The layout of the existing tensors that it assigns to, if any. Writes never move.
    pinned: Tiling | None = None
    #: The slots that it reads, but for those of 0-d arrays.
    arrays: set[int] = field(default_factory=set)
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
        assigns = not new.step.results
        if len(self.statements) >= _LONGEST_RUN or (assigns and self.pinned not in (None, tiling)):
            return False
        touched = [x for x in new.operands if isinstance(x, Access)]
        arrays = self.arrays.union(x.slot for x in touched if x.base.spec.ndim)
        if len(arrays.difference(result.slot for result in self.results)) > _MOST_ARRAYS:
            return False
        if any(self.turns.get(x.key, (0, 0))[1] >= _LONGEST_RECURRENCE for x in touched):
            return False
        linked = False
        for access in touched + [new.target] * assigns:
            stored = self.stores.get(replace(access, shifts=()).key)
            if stored is not None and (not access.shifts or stored[1].op == "load"):
                linked = True
            elif any(access.overlaps(write) for write in self.writes):
                return False
        # Unrelated work in a distant layout would be moved for nothing.
        return linked or traffic(first.tiling, tiling).elements <= max(
            LATENCY, first.largest_block // 4
        )

    def add(self, new: Statement) -> None:
        """Append a statement that the run accepts."""
        plan = new.step.plan
        if plan.reduction is not None:
            self.reductions.append((new, self._value(new.operands[0], plan.reduction.dtype)))
        else:
            assert plan.pointwise is not None
            values = map(self._value, new.operands, plan.pointwise.dtypes)
            self.stores[new.target.key] = new, plan.pointwise.build(*values)
        read = [self.turns.get(x.key) for x in new.operands if isinstance(x, Access)]
        source, count = max(filter(None, read), key=lambda turn: turn[1], default=(None, 0))
        if not new.step.results and source != (key := new.target.key):
            source, count = key, count + 1 if source and source[0] == key[0] else 1
        self.turns[new.target.key] = source, count
        self.statements.append(new)
        self.reads += new.step.reads
        self.arrays.update(x.slot for x in new.step.reads if x.base.spec.ndim)
        self.writes += new.step.writes
        self.results += new.step.results
        self.pinned = self.pinned if new.step.results else new.space.tiling

    @property
    def tiling(self) -> Tiling:
        """The layout that it is computed in."""
        return (
            self.pinned
            or (self.reductions[-1][0] if self.reductions else self.statements[-1]).space.tiling
        )

    def kept(self, escaping: set[int]) -> list[tuple[Access, Expr]]:
        """Return the stores that anything outside the run can see, with their values."""
        unseen = {result.slot for result in self.results} - escaping
        return [(s.target, v) for s, v in self.stores.values() if s.target.slot not in unseen]

    def loads(self, escaping: set[int]) -> list[Access]:
        """Return the distinct loads that its totals, and the stores that can be seen, need."""
        return numbered([value for _, value in (*self.kept(escaping), *self.reductions)])[0]

    def _value(self, operand: Any, dtype: "np.dtype[Any]") -> Expr:
        if not isinstance(operand, Access):
            return Expr("param", dtype, value=operand)
        stored = self.stores.get(replace(operand, shifts=()).key)
        if stored is not None and not operand.shifts:
            return stored[1].cast(dtype)
        if stored is not None:  # A roll of a roll is one shifted load.
            inner = stored[1].value
            shifts = zip(
                operand.shifts,
                inner.shifts or [0] * len(operand.shifts),
                operand.spec.shape,
                strict=True,
            )
            operand = replace(inner, shifts=tuple((a + b) % n for a, b, n in shifts))
        return Expr("load", operand.spec.dtype, value=operand).cast(dtype)


def as_statement(step: Step) -> Statement | None:
    """Return the fusable form of a step, if it has one."""
    plan, target = step.plan, step.writes[0]
    if plan.reduction is not None:
        return Statement(step, step.reads[0].spec, target, step.operands)
    if plan.pointwise is None or not target.spec.ndim:
        return None
    shifts, operands = plan.pointwise.shifts, step.operands[0 if step.results else 1 :]
    for i, x in enumerate(operands):
        if isinstance(x, Access):
            operands[i] = (
                replace(x, shifts=shifts) if any(shifts) else x.broadcast(target.spec.shape)
            )
    return Statement(step, target.spec, target, operands)


def fuse(steps: list[Step]) -> list[Step | Run]:
    """Group steps into runs, reordering only what is independent. A lone step stays as it is."""
    units: list[Step | Run] = []
    for step in steps:
        statement = as_statement(step)
        if statement is None:
            units.append(step)
            continue
        run = _joinable(units, statement)
        if run is None:
            units.append(run := Run())
        run.add(statement)
    return [
        u.statements[0].step if isinstance(u, Run) and len(u.statements) == 1 else u for u in units
    ]


def _joinable(units: list[Step | Run], statement: Statement) -> Run | None:
    """Find a run for a statement, moving ahead of it the later units that the statement needs."""
    needed: list[Step | Run] = []
    for at in reversed(range(max(len(units) - _LOOK_BACK, 0), len(units))):
        unit = units[at]
        blocked = any(must_precede(unit, later) for later in needed)
        if isinstance(unit, Run) and not blocked and unit.accepts(statement):
            units[at:] = [*needed, unit, *(u for u in units[at + 1 :] if u not in needed)]
            return unit
        if blocked or must_precede(unit, statement.step):
            needed.insert(0, unit)
    return None


def numbered(roots: list[Expr]) -> tuple[list[Access], list[Expr], list[Expr]]:
    """Return the distinct loads and params that values need, and the values with numbers in their leaves."""
    loads: dict[Any, tuple[int, Access]] = {}
    params: list[Expr] = []
    done: dict[Expr, Expr] = {}
    for node in operands_first(roots, done):
        value = node.value
        if node.op == "load":
            value = loads.setdefault(value.key, (len(loads), value))[0]
        elif node.op == "param":
            value = len(params)
            params.append(node)
        done[node] = Expr(node.op, node.dtype, tuple(done[arg] for arg in node.args), value)
    return [access for _, access in loads.values()], params, [done[root] for root in roots]
