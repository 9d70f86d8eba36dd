"""Statements: steps as scalar expressions, with a short dim of components written out.

An array such as ``f[19, x, y]`` or ``position[n, 3]`` is used both whole and component by component.
With a statement for each component, all of them are over one space, and so fit in one kernel.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np

from hpctensor.core.dispatch import plan_for
from hpctensor.jit.schedule.reindexing import Reindex, load, loads, rolled
from hpctensor.jit.schedule.steps import Access, Step
from hpctensor.layout.selection import Selection, Walk
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import EMPTY
from hpctensor_kernels.dtypes import is_half
from hpctensor_kernels.expr import COMBINE, Expr

#: A dim of components is at most this long, which takes in a D3Q27 lattice.
MOST_COMPONENTS = 32
#: And each component has at least so many times as many elements as there are components.
_SLENDERNESS = 8
#: Writing out more statements than this would take seconds to compile.
_MOST_WRITTEN_OUT = 2000

#: The number of dims, the dim of components, and its extent.
_Components = tuple[int, int, int]


@dataclass(eq=False)
class Statement:
    """Work that is done point by point over ``space``, and writes ``target``.

    The ``value`` is stored, or if ``reduces``, folded into the target as its step's plan says.
    """

    step: Step
    space: DTensorSpec
    target: Access
    value: Expr
    #: The target, if the statement makes that array.
    results: list[Access]
    reduces: bool = False
    #: Whether its step's own plan would do instead.
    plain: bool = True
    #: The earlier steps that it computes again.
    inlined: frozenset[Step] = frozenset()

    @cached_property
    def reads(self) -> list[Access]:
        """What it loads."""
        return loads([self.value])

    @property
    def writes(self) -> list[Access]:
        """What it makes or changes."""
        return [self.target]


def as_statement(step: Step) -> Statement | None:
    """Return the fusable form of a step, if it has one."""
    plan, target = step.plan, step.writes[0]
    if plan.reduction is not None:
        value = load(step.reads[0]).cast(plan.reduction.dtype)
        return Statement(step, step.reads[0].spec, target, value, step.results, reduces=True)
    if plan.pointwise is None or not target.spec.ndim:
        return None
    shifts = plan.pointwise.shifts if any(plan.pointwise.shifts) else ()
    operands = step.operands[not step.results :]
    if plan.pointwise.table:
        table = step.reads[0].base
        operands[0] = Access(table, Selection(target.spec.shape, (Walk(0),) * table.spec.ndim))
    values = [
        rolled(load(x.broadcast(target.spec.shape)), shifts).cast(dtype)
        if isinstance(x, Access)
        else Expr("param", np.float64 if is_half(dtype) else dtype, value=x).cast(dtype)
        for x, dtype in zip(operands, plan.pointwise.dtypes, strict=True)
    ]
    return Statement(step, target.spec, target, plan.pointwise.build(*values), step.results)


def statements(steps: list[Step]) -> list[Step | Statement]:
    """Return the steps as statements, where they can be."""
    items = [as_statement(step) or step for step in steps]
    axes = set(_component_axes(items))
    dims = [_split_dim(item, axes) if axes else None for item in items]
    lengths = (
        item.writes[0].spec.shape[d] for item, d in zip(items, dims, strict=True) if d is not None
    )
    affordable, found = sum(lengths) <= _MOST_WRITTEN_OUT, list[Step | Statement]()
    for item, dim in zip(items, dims, strict=True):
        if isinstance(item, Step):
            found.append(item)
        elif dim is not None and affordable:
            found += _split(item, dim)
        else:
            found.append(item if (folded := _folded_dim(item)) is None else _unrolled(item, folded))
    return found


def _is_short(spec: DTensorSpec, dim: int) -> bool:
    n = spec.shape[dim]
    return (
        1 < n <= MOST_COMPONENTS and not spec.splits[dim].axes and spec.size >= _SLENDERNESS * n * n
    )


def _folded_dim(item: Step | Statement) -> int | None:
    """Return the dim of components that a statement reduces, if that is all that it reduces."""
    if isinstance(item, Step) or (reduction := item.step.plan.reduction) is None:
        return None
    dims = reduction.dims
    return dims[0] if len(dims) == 1 and _is_short(item.space, dims[0]) else None


def _component_axes(items: list[Step | Statement]) -> Iterator[_Components]:
    """Yield the dims whose indices are all used singly, or that are reduced and then broadcast."""
    used: dict[tuple[int, int], set[int]] = defaultdict(set)
    folded: set[_Components] = set()
    for item in (item for item in items if isinstance(item, Statement)):
        if (dim := _folded_dim(item)) is not None:
            folded.add((item.space.ndim, dim, item.space.shape[dim]))
        for access in (item.target, *item.reads):
            spec, mapping = access.base.spec, access.selection
            if mapping is None:
                continue
            repeated = {(len(mapping.shape), d, mapping.shape[d]) for d in mapping.repeated}
            yield from folded & repeated
            for dim, (start, _, walked) in enumerate(mapping.walks):
                if (walked is None or mapping.shape[walked] == 1) and _is_short(spec, dim):
                    (indices := used[access.slot, dim]).add(start)
                    if len(indices) == spec.shape[dim]:
                        yield spec.ndim, dim, spec.shape[dim]


def _split_dim(item: Step | Statement, axes: set[_Components]) -> int | None:
    """Return the dim along which a statement is better done component by component."""
    if isinstance(item, Step) or item.reduces:
        return None
    space, target = item.space, item.target
    if (item.results and target.base.geometry.permuted) or any(
        x.key != target.key and x.overlaps(target) for x in item.reads
    ):
        return None
    fits = (
        d for d, n in enumerate(space.shape) if (space.ndim, d, n) in axes and _is_short(space, d)
    )
    return next(fits, None)


def _component(shape: tuple[int, ...], dim: int, index: int) -> Reindex:
    walks = (Walk(index) if d == dim else Walk(0, 1, d - (d > dim)) for d in range(len(shape)))
    return Reindex.of(Selection(shape[:dim] + shape[dim + 1 :], tuple(walks)))


def _split(whole: Statement, dim: int) -> Iterator[Step | Statement]:
    step, shape = whole.step, whole.space.shape
    if whole.results:
        static = {"spec": whole.space}
        yield Step(EMPTY, plan_for(EMPTY, [], static), static, [], step.slot, whole.results)
    for index in range(shape[dim]):
        part = _component(shape, dim, index)
        target = part.access(whole.target)
        yield Statement(step, target.spec, target, part.value(whole.value, shape), [], plain=False)


def _unrolled(total: Statement, dim: int) -> Statement:
    """Return a reduction over components as a sum of terms, in the order of their indices."""
    shape, result, reduction = total.space.shape, total.target.spec, total.step.plan.reduction
    assert reduction is not None
    terms = []
    for index in range(shape[dim]):
        part = _component(shape, dim, index).selection
        if result.ndim == len(shape):  # The dim is kept.
            part = part.then(Selection.indexed(part.shape, [slice(None)] * dim + [None]))
        terms.append(Reindex.of(part).value(total.value, shape))
    value = reduce(COMBINE[reduction.combine], terms, terms[0].like(reduction.identity))
    return Statement(total.step, result, total.target, value, total.results, plain=False)
