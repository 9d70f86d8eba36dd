"""Rematerialisation: backward computes cheap temporaries again, where their inputs take less room.

A time step's gradient may need a dozen differences and products, all of one field. While they are
still pending, the log has the operators that make them. So the tape can keep the field in their
place, and they are never stored. Only the log and what autograd has saved decide, so ranks agree.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.saved import Saved, is_kept, note_reuse, stand_in
from hpctensor.core.buffer import Buffer
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.state import GradMode, explaining
from hpctensor.core.tensor import DTensor, Scalar, wrap
from hpctensor.core.views import select
from hpctensor.jit.record.log import Log
from hpctensor.jit.record.trie import Node
from hpctensor.jit.schedule.statements import as_statement
from hpctensor.jit.schedule.steps import Access, Base, Step
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.expr import APPROXIMATE, nodes

#: A smaller block takes less time to store than its operators take to record again.
SMALLEST_BYTES = 1 << 17


class _Recipe(NamedTuple):
    """How a temporary is made: by these steps, from these arrays as they are at the end of the log."""

    steps: frozenset[int]
    sources: frozenset[Base]


def _bytes(spec: DTensorSpec) -> int:
    return spec.largest_block * spec.dtype.itemsize


def rematerialize(log: Log) -> None:
    """Drop those of the temporaries that autograd has saved from a log which are better made again."""
    given, log.temporaries = log.temporaries, []
    if log.local and log.mesh.size > 1:  # Ranks may have cut it differently.
        return
    given = [x for x in given if x[0].tensor is not None and _bytes(x[0].spec) >= SMALLEST_BYTES]
    if not given:
        return
    stored = {slot: saved for saved, slot, where in given if where is None}
    steps, recipes = _recipes(log.node, frozenset(slot for _, slot, _ in given), frozenset(stored))
    # A write gives a scalar another block, so only the log has the one that was read.
    inputs = {slot: x for slot, x in log.inputs.values() if type(x) is not Scalar}
    prices = {
        base: _price(base, inputs.get(base.slot), stored)
        for recipe in recipes.values()
        for base in recipe.sources
    }
    sizes: dict[int, int] = {}
    for saved, slot, _ in given:
        sizes[slot] = max(sizes.get(slot, 0), _bytes(saved.spec))
    chosen = _worthwhile(recipes, sizes, prices)
    if dropped := [x for x in given if x[1] in chosen and not x[0].read]:
        numbers = frozenset[int]().union(*(recipes[slot].steps for slot in chosen))
        sources = frozenset[Base]().union(*(recipes[slot].sources for slot in chosen))
        replay = _Replay([steps[at] for at in sorted(numbers)], log, dropped)
        for base in sources:
            replay.keep(base, inputs.get(base.slot), stored.get(base.slot), log)
        for saved, _, _ in dropped:
            saved.drop(replay)
    for base in prices:
        if base.slot in inputs:
            note_reuse(inputs[base.slot])


def _price(base: Base, tensor: DTensor | None, stored: dict[int, Saved]) -> float:
    """Return the bytes that keeping an array adds."""
    if tensor is not None:
        buffer = tensor._buffer
        if buffer.family.foreign or buffer.tied or buffer.family.reader is not None:
            return float("inf")  # It can change unseen, or is not what operators read.
        return 0 if is_kept(tensor) else _bytes(base.spec)
    return 0 if base.slot in stored else _bytes(base.spec)


def _worthwhile(
    recipes: dict[int, _Recipe], sizes: dict[int, int], prices: dict[Base, float]
) -> set[int]:
    """Return the temporaries of each group with common sources that is larger than those sources."""
    groups: list[tuple[set[int], set[Base]]] = []
    for slot, recipe in recipes.items():
        slots, paid = {slot}, {base for base in recipe.sources if prices[base]}
        if all(prices[base] < float("inf") for base in paid):
            for group in [group for group in groups if not paid.isdisjoint(group[1])]:
                groups.remove(group)
                slots, paid = slots | group[0], paid | group[1]
            groups.append((slots, paid))
    gains = (
        s for s, paid in groups if sum(map(sizes.__getitem__, s)) > sum(prices[b] for b in paid)
    )
    return set[int]().union(*gains)


def _recipes(
    node: Node, wanted: frozenset[int], whole: frozenset[int]
) -> tuple[list[Step], dict[int, _Recipe]]:
    """Return a log's steps, and the recipes of the wanted temporaries that have one.

    One of the temporaries that are saved ``whole`` and have none can be a source for others.
    """
    if (known := node.recipes.get((wanted, whole))) is not None:
        return known  # type: ignore[no-any-return]
    steps, recipes = node.steps(), dict[int, _Recipe]()
    made = {step.slot for step in steps}
    for at, step in enumerate(steps):
        target, numbers, sources = step.writes[0], {at}, set[Base]()
        possible = _is_cheap(step) and target.slot in made
        for x in step.reads:
            if x.slot in recipes:
                numbers |= recipes[x.slot].steps
                sources |= recipes[x.slot].sources
            else:
                possible &= x.slot != target.slot and (x.slot not in made or x.slot in whole)
                sources.add(x.base)
        if not step.results:  # What was made from the values before can't be made again.
            stale = [
                s for s, r in recipes.items() if target.base.buffer in {b.buffer for b in r.sources}
            ]
            for slot in stale:
                del recipes[slot]
        if possible:
            recipes[target.slot] = _Recipe(frozenset(numbers), frozenset(sources))
        else:
            recipes.pop(target.slot, None)
    recipes = {slot: recipe for slot, recipe in recipes.items() if slot in wanted}
    # A replay has one array for each slot, so what it makes as it once was can't be a source too.
    remade = {steps[at].writes[0].slot for recipe in recipes.values() for at in recipe.steps}
    recipes = {s: r for s, r in recipes.items() if remade.isdisjoint(b.slot for b in r.sources)}
    found = node.recipes[wanted, whole] = steps, recipes
    return found


def _is_cheap(step: Step) -> bool:
    """Math functions are dear, and may round otherwise when fused otherwise, which ties would notice."""
    if step.plan.allocates:
        return True
    if step.plan.pointwise is None or step.plan.pointwise.table or not (s := as_statement(step)):
        return False
    return not any(node.op in APPROXIMATE for node in nodes([s.value]))


class _Replay:
    """The steps that make some dropped values, which run when backward needs the first of those."""

    def __init__(
        self, steps: list[Step], log: Log, dropped: Sequence[tuple[Saved, int, Selection | None]]
    ) -> None:
        self._steps = steps
        self._dropped = [(weakref.ref(saved), slot, where) for saved, slot, where in dropped]
        scalars = (x.slot for step in steps for x in step.operands if not isinstance(x, Access))
        self._scalars = {slot: log.values[slot] for slot in scalars}
        self._sources: dict[int, Callable[[], DTensor]] = {}

    def keep(self, base: Base, tensor: DTensor | None, stored: Saved | None, log: Log) -> None:
        """Keep a source: an input, a temporary that is stored, or else a replicated operand's block."""
        if tensor is None and stored is None:
            block = log.values[base.slot]
            copy = None if block is None else block.copy()
            self._sources[base.slot] = lambda: _apart(copy, base.spec)
            return
        saved = stand_in(stored.tensor if stored else tensor, log)  # type: ignore[arg-type]

        def values() -> DTensor:
            if not explaining():
                saved.get()._require_values("backward")
            return _apart(saved.get()._local, base.spec)

        self._sources[base.slot] = values

    def __call__(self) -> None:
        arrays = {slot: values() for slot, values in self._sources.items()}

        def view(slot: int, where: Selection | None) -> DTensor:
            return arrays[slot] if where is None else select(arrays[slot], where)

        def operand(x: Any) -> Any:
            return view(x.slot, x.selection) if isinstance(x, Access) else self._scalars[x.slot]

        with GradMode(False), np.errstate(all="ignore"):  # The first run has reported those.
            for step in self._steps:
                if step.results:
                    arrays[step.slot] = apply(step.op, *map(operand, step.operands), **step.static)
                else:
                    mutate(step.op, *map(operand, step.operands), **step.static)
        for reference, slot, where in self._dropped:
            if (saved := reference()) is not None:
                saved.tensor, saved.redo, saved.remake = view(slot, where), None, self


def _apart(block: Any, spec: DTensorSpec) -> DTensor:
    """Ranks may differ in which sources were copied, so none of them may tell what it shares memory with."""
    return wrap(block, spec, DTensor, Buffer(dense=False))
