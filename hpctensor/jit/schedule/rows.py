"""Runs that reduce each row and use the result on that row, as a softmax does, joined into one.

Rows lie along the last dims, which no mesh axis cuts. So such a run sends nothing, and its kernel
does all the passes over one row while that is in the cache.
"""

import math
from dataclasses import dataclass, field

from hpctensor.jit.schedule import cost
from hpctensor.jit.schedule.fusion import Run
from hpctensor.jit.schedule.reindexing import rebuilt
from hpctensor.jit.schedule.statements import Statement, as_statement
from hpctensor.jit.schedule.steps import Access, Step
from hpctensor.layout.selection import Walk
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding.cost import traffic
from hpctensor_kernels.dtypes import is_half
from hpctensor_kernels.expr import Expr, nodes, where
from hpctensor_kernels.folds import largest, total
from hpctensor_kernels.formula import can_evaluate

#: In a shorter row, starting and ending each pass would outweigh the work.
SHORTEST_ROW = 16
#: Each fold takes a pass, which may compute again all that the passes before it did.
_MOST_FOLDS = 3


@dataclass(eq=False, kw_only=True)
class RowRun(Run):
    """A run whose values may hold folds. Each target is new, with a value for each point or row."""

    #: The layout of the rows, the number of dims before them, and a dense load of floats that has it.
    space: DTensorSpec
    lead: int
    dense: Access
    #: For each fold, the cost of computing what it folds.
    passes: list[int] = field(default_factory=list)

    @property
    def is_cheap(self) -> bool:
        """Whether its passes repeat less work than a store would cost."""
        return len(self.passes) <= _MOST_FOLDS and sum(self.passes) <= cost.STORE

    def varies(self, access: Access) -> bool:
        """Tell whether an access moves along the rows."""
        shape, walks = access.mapping
        return any(dim is not None and dim >= self.lead and shape[dim] > 1 for *_, dim in walks)

    def loads(self, needed: set[int] | None = None) -> list[Access]:
        """Return the loads of its stores, after the one that gives the kernel its shape."""
        return [self.dense, *super().loads(needed)]

    def takes(self, new: Statement) -> bool:
        """Append a statement if it fits, and tell whether it did."""
        space, lead, values = new.space, self.lead, {}
        per_row = math.prod(space.shape[lead:]) == 1 and not new.reduces
        if (
            space.mesh is not self.space.mesh
            or space.splits[:lead] != self.space.splits[:lead]
            or not (per_row or space.splits == self.space.splits)
            or not all(map(_fits_rows, nodes([new.value])))
        ):
            return False
        stored = {s.target.slot: (s.target, value) for s, value in self.stores.values()}
        target = new.target
        if target.base.geometry.permuted or not (new.results or target.key in self.stores):
            return False
        for access in new.reads:
            if access.shifts or access.window:
                return False
            if access.slot in stored:
                place, values[access.key] = stored[access.slot]
                if access.key != place.key and not self._is_same_row(access):
                    return False
            elif traffic(access.spec.tiling, space.tiling).elements or (
                self.varies(access) and not _is_dense(access, lead)
            ):
                return False
        value: Expr | None = rebuilt(
            [new.value], lambda x: values.get(x.value.key, x) if x.op == "load" else x
        )[0]
        if value is not None and new.reduces:
            self.passes.append(cost.arithmetic(in_pass(value)))
            value = _folded(new, value) if self.is_cheap and _lead(new) == lead else None
        if value is None:
            return False
        self.stores[target.key] = new, value
        self.statements.append(new)
        self.reads += new.reads
        self.writes.append(target)
        self.results += new.results
        return True

    def _is_same_row(self, access: Access) -> bool:
        """Tell whether an access reads, at each point, the one value that its base has for that row."""
        shape, walks = access.base.spec.shape, access.mapping.walks
        return math.prod(shape[self.lead :]) == 1 and all(
            shape[dim] == 1 or walks[dim] == Walk(0, 1, dim) for dim in range(self.lead)
        )


def _fits_rows(node: Expr) -> bool:
    return can_evaluate(node) and node.dtype.kind != "c" and not is_half(node.dtype)


def in_pass(root: Expr) -> list[Expr]:
    """Return the nodes that a pass computes for a value, given the folds of earlier passes."""
    found, stack = dict[Expr, None](), [root]
    while stack:
        if (node := stack.pop()) not in found and node.op != "fold":
            found[node] = None
            stack += node.args
    return list(found)


def _is_dense(access: Access, lead: int) -> bool:
    shape, strides, stride, _ = access.geometry
    for n, by in zip(shape[lead:][::-1], strides[::-1], strict=False):
        if n > 1 and by != stride:
            return False
        stride *= n
    return True


def _lead(statement: Statement) -> int | None:
    """Return the number of dims before those that a statement reduces, if these make long local rows."""
    reduction, space = statement.step.plan.reduction, statement.space
    if not statement.reduces or reduction is None:
        return None
    lead = space.ndim - len(reduction.dims)
    fits = lead and reduction.dims == tuple(range(lead, space.ndim))
    whole = not any(split.axes for split in space.splits[lead:])
    return lead if fits and whole and math.prod(space.shape[lead:]) >= SHORTEST_ROW else None


def _folded(statement: Statement, x: Expr) -> Expr | None:
    reduction = statement.step.plan.reduction
    if reduction is None or x.dtype.kind != "f" or reduction.combine == "multiply":
        return None
    if reduction.combine == "add":
        return total(x).cast(x.dtype)
    extreme = largest(x) if reduction.combine == "maximum" else -largest(-x)
    return where(largest(x.ne(x).cast(x.dtype)) > 0, math.nan, extreme)


def _statements(unit: Step | Run) -> list[Statement]:
    if isinstance(unit, Run):
        return [] if unit.flush_subnormals else unit.statements
    return list(filter(None, [as_statement(unit)]))


def _joined(units: list[Step | Run]) -> tuple[RowRun, int] | None:
    """Return a row run of as many of the first units as fit, and their number, if it uses a fold."""
    first = _statements(units[0])
    folds = [(s.space, lead) for s in first if (lead := _lead(s))]
    if not folds:
        return None
    (space, lead), made = folds[0], {result.slot for result in units[0].results}
    given = (x for s in first for x in s.reads if x.slot not in made and x.spec.dtype.char in "fd")
    dense = next((x for x in given if _is_dense(x, lead)), None)
    if dense is None:
        return None
    run, count = RowRun(space=space, lead=lead, dense=dense), 0
    for unit in units:
        if not (parts := _statements(unit)) or not all(map(run.takes, parts)):
            break
        count += 1
    if (
        not run.is_cheap
    ):  # In a loop of folds, each kernel already ends one pass and begins the next.
        return None
    run = RowRun(space=space, lead=lead, dense=dense)  # Without the part of a unit that did fit.
    wide = [
        s.space.shape == space.shape for u in units[:count] for s in _statements(u) if run.takes(s)
    ]
    return (run, count) if any(wide[len(first) :]) else None


def join_rows(units: list[Step | Run]) -> list[Step | Run]:
    """Return the units, with row runs in place of those that they do."""
    found, at = list[Step | Run](), 0
    while at < len(units):
        unit, count = _joined(units[at:]) or (units[at], 1)
        found.append(unit)
        at += count
    return found
