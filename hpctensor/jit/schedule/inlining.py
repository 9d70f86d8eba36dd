"""Inlining: computing a temporary again where it is read at other points, if that is cheaper.

Such a read would otherwise store the temporary, and end the kernel. An array that is filled part by
part, as by ``pad`` and ``concatenate``, is read from whichever part a point lies in. The temporary's
own statement stays, and is dropped later unless something else needs its result.
"""

from collections import defaultdict
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from hpctensor.jit.schedule import cost
from hpctensor.jit.schedule.reindexing import (
    Reindex,
    ReindexError,
    load,
    loads,
    rebuilt,
    rolled,
)
from hpctensor.jit.schedule.statements import Statement
from hpctensor.jit.schedule.steps import Access, Step, are_near
from hpctensor_kernels.expr import Expr, nodes, where

#: The most parts that one read may come from.
_MOST_PARTS = 16
#: Each region in which reads come from other parts compiles a kernel of its own. These are the most
#: regions of a space, and the most that their number times that of the statements may be.
_MOST_REGIONS, _MOST_COMPILED = 27, 1800


class _Part(NamedTuple):
    """What a view of an array holds, in terms of arrays that are stored in any case."""

    view: Access
    value: Expr
    loads: list[Access]
    cost: int
    #: The steps that the value comes from.
    steps: frozenset[Step]

    @property
    def is_stencil(self) -> bool:
        return len({access.slot for access in self.loads}) < len(self.loads)


def inlined(items: list[Step | Statement]) -> list[Step | Statement]:
    """Return a segment's statements, with cheap temporaries in place of loads."""
    inliner = _Inliner(items)
    found = [inliner.visit(item) for item in items]
    # A plan would always store its result, where a kernel need not even run.
    return [
        replace(x, plain=False) if isinstance(x, Statement) and x.step in inliner.used else x
        for x in found
    ]


def _substituted(value: Expr, new: dict[Any, Expr]) -> Expr:
    """Return a value with others in place of some loads, which are given by their keys."""
    return rebuilt([value], lambda x: new.get(x.value.key, x) if x.op == "load" else x)[0]


class _Inliner:
    """Follows what each new array holds, statement by statement."""

    def __init__(self, items: list[Step | Statement]) -> None:
        self.used: set[Step] = set()
        #: For the arrays whose whole content is known: its parts, the latest last.
        self._parts: dict[int, list[_Part]] = {}
        #: The arrays that may never be stored, and those that have been written.
        self._temporary = {result.slot for item in items for result in item.results}
        self._written: set[int] = set()
        self._readers: dict[int, set[Step]] = defaultdict(set)
        #: For each array, the number of points of each view that is read, and those that are written.
        self._views: dict[int, dict[Any, int]] = defaultdict(dict)
        self._targets = {item.writes[0].key for item in items}
        #: For each array and dim, where its reads start. For each space and dim, where its regions do.
        self._starts: dict[tuple[int, int], set[int]] = defaultdict(set)
        self._edges: dict[tuple[int, ...], list[set[int]]] = {}
        self._regions = min(_MOST_REGIONS, max(_MOST_COMPILED // len(items), 3))
        for item in items:
            for access in item.reads:
                for dim, walk in enumerate(access.mapping.walks):
                    self._starts[access.slot, dim].update([walk.start] * (walk.dim is not None))
                self._views[access.slot][access.key] = prod(access.mapping.shape)
                if isinstance(item, Step):
                    self._temporary.discard(access.slot)
                else:
                    self._readers[access.slot].add(item.step)

    def visit(self, item: Step | Statement) -> Step | Statement:
        """Return an item with its loads inlined, and note what it writes."""
        part = None
        if isinstance(item, Statement):
            if any(access.slot in self._parts for access in item.reads):
                item = self._rewritten(item)
            if item.target.slot in self._temporary and not item.reduces:
                part = self._part(item)
        self._write(item, part)
        return item

    def _rewritten(self, item: Statement) -> Statement:
        new, steps, space = {}, set[Step](), item.space.tiling
        for access in item.reads:
            try:
                value, parts = self._read(access, item.space.shape)
            except ReindexError:
                continue
            if (
                self._pays(access, parts)
                and all(
                    are_near(x.spec.tiling, space if x.shifts else x.wanted(space))
                    for x in loads([value])
                )
                and self._cut(access, value, item.space.shape)
            ):
                new[access.key] = value
                steps = steps.union(*(part.steps for part in parts))
        if not new:
            return item
        self.used |= steps
        return replace(
            item, value=_substituted(item.value, new), plain=False, inlined=frozenset(steps)
        )

    def _read(self, access: Access, shape: tuple[int, ...]) -> tuple[Expr, list[_Part]]:
        """Return what a load gives, and the parts that that comes from, the latest first."""
        if access.slot not in self._parts:
            raise ReindexError
        whole = Reindex(shape, access.window or tuple((0, n) for n in shape), access.mapping)
        found = []
        for part in reversed(self._parts[access.slot]):
            if part.view.key == access.key:
                found.append((whole, part.value, part))
                break
            if (reindex := whole.within(part.view.mapping)) is not None:
                found.append((reindex, reindex.value(part.value, part.view.mapping.shape), part))
                if reindex.box == whole.box:
                    break
        if not 0 < len(found) <= _MOST_PARTS:
            raise ReindexError
        value = load(access).like(0)  # Where nothing has been written.
        for reindex, given, _ in reversed(found):
            value = (
                given
                if reindex.box == whole.box
                else where(reindex.inside(whole.box), given, value)
            )
        return rolled(value, access.shifts), [part for *_, part in found]

    def _pays(self, access: Access, parts: list[_Part]) -> bool:
        if parts[0].view.key == access.key:
            # A kernel passes this on in a register. But if all it needs is a result that ends a
            # kernel, it would join that kernel, and be stored for the next.
            sources = {x.slot for x in parts[0].loads}
            return len(sources) == 1 and sources <= self._written
        if len(parts) > 1 and any(
            part.is_stencil and part.cost > len(part.loads) for part in parts
        ):
            return False  # As the residual inside a border of zeros, which is better tiled.
        return self._is_cheap(access, max(parts, key=lambda part: prod(part.view.mapping.shape)))

    def _cut(self, access: Access, value: Expr, shape: tuple[int, ...]) -> bool:
        """Cut a space at the boxes that a value chooses by, unless that makes too many regions."""
        boxes = [node.value for node in nodes([value]) if node.op == "inside"]
        if not boxes and len(self._parts[access.slot]) == 1:
            return True
        before = self._edges.get(shape) or [set() for _ in shape]
        edges = [
            known.union(*(box[dim] for box in boxes)) - {0, n}
            for dim, (known, n) in enumerate(zip(before, shape, strict=True))
        ]
        # The reads to come count too: inlining only the first few would save nothing.
        reads = prod(
            len(self._starts[access.slot, dim]) or 1 for dim in range(access.base.spec.ndim)
        )
        if fits := max(reads, prod(len(cuts) + 1 for cuts in edges)) <= self._regions:
            self._edges[shape] = edges
        return fits

    def _is_cheap(self, access: Access, part: _Part) -> bool:
        """Tell whether all the reads of an array together cost less than storing it."""
        times = sum(self._views[access.slot].values()) / access.base.spec.size
        if part.is_stencil and times > 2.5:
            return False  # A time step: inlining step after step would multiply the work.
        # What others need too is computed for them as well, but one of the rest replaces the original.
        slots = {step.writes[0].slot for step in part.steps} - {access.slot}
        shared = any(not self._readers[slot] <= part.steps for slot in slots)
        return (times - (not shared)) * part.cost <= cost.STORE

    def _part(self, item: Statement) -> _Part | None:
        """Return what a statement writes, unless that is too much work ever to repeat."""
        steps, new = {item.step, *item.inlined}, {}
        for access in item.reads:
            if access.slot in self._temporary:
                try:
                    new[access.key], parts = self._read(access, item.space.shape)
                except ReindexError:
                    return None
                steps = steps.union(*(part.steps for part in parts))
        value = _substituted(item.value, new) if new else item.value
        read = loads([value]) if new else item.reads
        work = cost.arithmetic(nodes([value])) + max(len(read) - 1, 0)
        fits = work <= cost.STORE and all(x.slot != item.target.slot for x in read)
        return _Part(item.target, value, read, work, frozenset(steps)) if fits else None

    def _write(self, item: Step | Statement, part: _Part | None) -> None:
        target = item.writes[0]
        if not item.results:  # What was computed from the old values can't be computed again.
            for slot, parts in list(self._parts.items()):
                if any(target.overlaps(x) for old in parts for x in old.loads):
                    del self._parts[slot]
        slot, before = target.slot, self._parts.pop(target.slot, None)
        if isinstance(item, Step) and item.plan.allocates:
            self._parts[slot] = []
            return
        self._written.add(slot)
        whole = prod(target.mapping.shape) == target.base.spec.size
        elsewhere = not self._targets.issuperset(self._views[slot])
        dear = whole and elsewhere and not (part and self._is_cheap(target, part))
        if isinstance(item, Step) or item.reduces or dear:
            self._temporary.discard(slot)
        elif part is not None and (whole or before is not None):
            kept = [] if whole else [old for old in before or () if old.view.key != target.key]
            self._parts[slot] = [*kept, part]
