"""Gather and scatter, each other's adjoints, on which all indexing by arrays is built.

A rank sends each of its positions to the rank that holds that row of the table, so neither the
table nor the indices are ever assembled. ``layout.lookup`` names the parts.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from operator import setitem
from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import retyped, spread
from hpctensor.autograd.custom_gradients import differentiable_if
from hpctensor.autograd.sums import Edit
from hpctensor.autograd.tape import wanted
from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.moves import mover, transfer
from hpctensor.core.dispatch import apply, mutate, plan_for
from hpctensor.core.op import Plan, operator, with_steps
from hpctensor.core.tensor import DTensor
from hpctensor.layout.lookup import Kept, Lookup, aligned
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.create.creation import arange, empty
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.routing import Checked, Router
from hpctensor.ops.index.short_lists import is_short, short_gather, short_scatter
from hpctensor.sharding import cost
from hpctensor.sharding.rule import broadcast_shape
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import accumulator, dtype_kind, is_half
from hpctensor_kernels.mixed_precision import combine_at
from hpctensor_kernels.portable import portable

#: A rank asks for this many bytes of rows at a time, which bounds what the owner of popular rows holds.
ROUND_BYTES = 1 << 21
#: From this many updates a rank, a small table's are added up before they travel.
MANY_UPDATES = 1 << 16


def _working(lookup: Lookup, table: DTensorSpec, indices: Sequence[DTensorSpec]) -> DTensorSpec:
    """Return the table's spec, recut if keeping it would assemble long indices on every rank."""
    axes = lookup.clashes(table, indices)
    limit = min(cost.GATHER_BYTES, table.nbytes // table.mesh.parts(axes))
    return lookup.deepened(table, axes) if sum(i.nbytes for i in indices) > limit else table


@operator("gather")
def GATHER(x: DTensorSpec, *indices: DTensorSpec, kept: Kept, routed: bool = False) -> Plan:
    """Read ``x`` at the positions that one integer tensor for each dim not ``kept`` gives.

    With ``routed``, positions are sent to their owners even if they are a short list.
    """
    lookup = Lookup.of(x.shape, kept, broadcast_shape([index.shape for index in indices]))
    if not routed and is_short(lookup, x, indices):
        general = plan_for(GATHER, [x, *indices], {"kept": kept, "routed": True})
        return short_gather(lookup, x, indices, general)
    table = _working(lookup, x, indices)
    axes = [*(axis for index in indices for axis in index.tiling.axes), *lookup.owners(table)]
    splits = list(table.splits)
    for dim, r in enumerate(kept):  # A replicated table follows an index that spans a kept dim.
        for split in (index.splits[r] for index in indices if r in lookup.varying):
            taken = {axis for other in splits for axis in other.axes}
            if split.extent == x.shape[dim] and not (splits[dim].axes or taken & {*split.axes}):
                splits[dim] = split
    result = lookup.selected(table.replace(splits=splits), indices, axes)
    if x.size <= result.largest_block and x.nbytes <= cost.GATHER_BYTES:
        # A table that is smaller than a rank's share of the result is cheaper to send than to ask.
        splits = [
            Split.whole(s.extent) if r is None else s for s, r in zip(splits, kept, strict=True)
        ]
    table = table.replace(splits=splits)
    router = Router(lookup, table, result, lookup.owners(table))
    dims = [*lookup.varying, *lookup.carried]
    shape, back = [result.local_shape[r] for r in dims], np.argsort(dims).tolist()
    # Ranks that ask for the same positions can't tell from their own that all of them are at home.
    distinct = set(lookup.owners(table)) <= set(result.tiling.axes)
    axis = lookup.indexed[0]
    in_place = len(indices) == 1 and lookup.varying == tuple(range(axis, axis + len(lookup.listed)))
    in_place = in_place and lookup.carried == [r for r in kept if r is not None]
    row = math.prod(result.splits[r].longest for r in lookup.carried) * x.dtype.itemsize
    most = math.prod(result.splits[r].longest for r in lookup.varying)
    step = max(ROUND_BYTES // (row + 8), 1)

    turns = [slice(start, start + step) for start in range(0, most, step)]
    listed = (math.prod(shape[: len(lookup.varying)]), *shape[len(lookup.varying) :])

    def kernel(block: Array, *given: Array) -> Array:
        checked = router.check(given)
        if router.peers.size == 1 or (checked.local and distinct):
            offsets = router.at_home(checked.indices)
            if in_place and axis and block.size:
                return np.take(block, offsets, axis).reshape(result.local_shape)
            return router.read(block, offsets).reshape(shape).transpose(back)
        rows = x.mesh.backend.empty(listed, x.dtype)
        for turn, offsets, _, away, way in router.rounds(checked, turns):
            if len(away) < len(offsets):
                router.read(block, offsets, rows[turn])
            rows[turn][away] = way.fetch(router.read(block, way.asked))
        return rows.reshape(shape).transpose(back)

    return Plan(with_steps(kernel, router), result, [table, *(aligned(i, result) for i in indices)])


@operator("scatter")
def SCATTER(
    x: DTensorSpec,
    values: DTensorSpec | None,
    *indices: DTensorSpec,
    kept: Kept,
    combine: np.ufunc | None = None,
    routed: bool = False,
) -> Plan:
    """Write values where ``GATHER`` would read, or ``combine`` them with what is there.

    The values have the selected tensor's dims and broadcast to it; a unary ``combine`` has none.
    Positions take effect in row-major order, so of several plain writes the last one stays.
    """
    lookup = Lookup.of(x.shape, kept, broadcast_shape([index.shape for index in indices]))
    if values is not None and not routed and combine is not np.power:
        cut = set(values.tiling.axes)
        short = is_short(lookup, x, indices) and not _accumulates(combine, x)
        if short and cut in (set(), set(x.tiling.axes)):
            static = {"kept": kept, "combine": combine, "routed": True}
            general = plan_for(SCATTER, [x, values, *indices], static)
            return short_scatter(lookup, x, values, indices, combine, general)
    given = [*([] if values is None else [values]), *indices]
    if combine is not None:  # NumPy's error for these dtypes, on ranks without rows too.
        combine.at(np.ones(1, x.dtype), [0], *(np.ones(1, v.dtype) for v in given[: -len(indices)]))
    table = _working(lookup, x, indices)
    selected, listing, replicas = _updates(lookup, table, given, min(cost.GATHER_BYTES, x.nbytes))
    sums = _may_presum(combine, x, values) and replicas
    if not sums:  # The replicas share out the rows for now, and then collect them.
        table = lookup.deepened(table, replicas)
    router = Router(lookup, table, selected, [a for a in listing if a in lookup.owners(table)])
    write = _writer(router, selected, values, combine)
    if sums:
        write = _summing(write, table, AxisGroup(x.mesh, replicas))
    if table is not x:
        write = _recutting(write, x, table)
    return Plan(write, None, [x, *(aligned(spec, selected) for spec in given)])


@operator("scatter")
def SCATTER_SUM(values: DTensorSpec, *indices: DTensorSpec, kept: Kept, spec: DTensorSpec) -> Plan:
    """Add values into zeros with a spec. Where its replicas get different ones, the result is Partial."""
    lookup = Lookup.of(spec.shape, kept, broadcast_shape([index.shape for index in indices]))
    table, given = _working(lookup, spec, indices), [values, *indices]
    # The sum of a small table costs next to nothing, since it travels with other gradients.
    few = cost.GATHER_BYTES * (spec.nbytes > cost.GATHER_BYTES)
    selected, listing, replicas = _updates(lookup, table, given, few)
    router = Router(lookup, table, selected, [a for a in listing if a in lookup.owners(table)])
    write = _writer(router, selected, values, np.add)

    def kernel(*blocks: Array) -> Array:
        total = table.mesh.backend.empty(table.local_shape, table.dtype)
        total.fill(0)
        write(total, *blocks)
        return total

    with_steps(kernel, write)
    return Plan(kernel, table.replace(partial=replicas), [aligned(s, selected) for s in given])


def _updates(
    lookup: Lookup, table: DTensorSpec, given: Sequence[DTensorSpec], few: int
) -> tuple[DTensorSpec, list[int], list[int]]:
    """Lay out updates. Return their spec, their list's mesh axes, and those that the table lacks."""
    axes = [axis for spec in given for axis in spec.tiling.axes]
    if sum(spec.nbytes for spec in given) <= few:
        # Every replica of the table needs every update, and these are few.
        axes = [axis for axis in axes if axis in table.tiling.axes]
    selected = lookup.selected(table, given, axes)
    listing = [axis for r in lookup.listed for axis in selected.splits[r].axes]
    return selected, listing, [axis for axis in listing if axis not in table.tiling.axes]


Write = Callable[..., None]


def _writer(
    router: Router, selected: DTensorSpec, values: DTensorSpec | None, combine: np.ufunc | None
) -> Write:
    lookup, peers, table = router.lookup, router.peers, router.table
    dims = [*lookup.varying, *lookup.carried]
    travels = values is not None and any(values.shape[r] != 1 for r in lookup.varying)
    cut = [r for r in lookup.listed if selected.splits[r].axes]
    # Rows that arrive member by member are in row-major order if only the list's first dim is cut.
    ordered = all(
        math.prod(lookup.shape[q] for q in lookup.listed if q < r) == 1
        and selected.splits[r].ascending == sorted(selected.splits[r].ascending)
        for r in cut
    )
    owners, addends = lookup.owners(table), None
    distinct = set(owners) <= set(selected.tiling.axes)
    share = math.prod(selected.splits[r].longest for r in lookup.varying)
    if distinct and share >= MANY_UPDATES and _may_presum(combine, table, values):
        # Each rank can add into a table of its own, if that is no larger than its updates and indices.
        pairs = zip(table.splits, lookup.kept, strict=True)
        whole = [Split.whole(split.extent) if r is None else split for split, r in pairs]
        addends = table.replace(splits=whole, partial=owners)
        addends = addends if addends.largest_block <= 2 * selected.largest_block else None
    everyone = AxisGroup(table.mesh)
    update = portable(combine or setitem, router.backend)

    def turns() -> Array:
        turn: Array = 0
        for r in lookup.listed:
            turn = turn * lookup.shape[r] + router.along(r, *selected.box[r])
        return router.flat(turn)

    def change(block: Array, offsets: Array, given: Array) -> None:
        rows, index = router.rows(block, offsets)
        if combine is None:
            update(rows, index, given)
        elif _accumulates(combine, table):
            combine_at(combine, rows, index, given)
        elif given is None:
            update.at(rows, index)
        else:
            update.at(rows, index, given if given.size != 1 else given.reshape(()))

    def routed(checked: Checked, given: Array) -> list[tuple[Array, Array]]:
        """Return the offsets and the values of all updates of this rank's rows, in their order."""
        ((_, offsets, outside, away, way),) = router.rounds(checked, [slice(None)])
        if not travels:
            return [*((part, given) for part in _without(offsets, outside)), (way.asked, given)]
        arrived, cut = way.deliver(given[away]), way.earlier
        home = zip(_without(offsets, outside), _without(given, outside), strict=True)
        parts = [(way.asked[:cut], arrived[:cut]), *home, (way.asked[cut:], arrived[cut:])]
        if ordered or peers.size == 1:
            return parts
        theirs = way.deliver((numbers := turns())[away])
        order = np.argsort(np.concatenate([theirs[:cut], numbers[~outside], theirs[cut:]]))
        offsets, given = (np.concatenate(column)[order] for column in zip(*parts, strict=True))
        return [(offsets, given)]

    def write(block: Array, given: Array, *blocks: Array) -> None:
        checked = router.check(blocks)
        if given is not None:
            given, lead = given.transpose(dims), len(lookup.varying)
            row = given.shape[lead:]
            if travels:
                given = np.broadcast_to(given, (*(router.shape[r] for r in lookup.varying), *row))
            given = given.reshape(math.prod(router.shape) if travels else 1, *row)
        # At home, all writes to a row come from one rank, in their order.
        if not owners or (checked.local and distinct):
            parts = [(router.at_home(checked.indices), given)]
        elif addends is not None and checked.scattered:
            mine = _zero_addend(addends)
            change(mine, router.at_home(checked.indices, addends), given)
            block += mover(addends, table)(mine)
            return
        else:
            parts = routed(checked, given)
        if len(parts) > 1 and _accumulates(combine, table):
            every, values_of = zip(*parts, strict=True)
            parts = [(np.concatenate(every), np.concatenate(values_of) if travels else given)]
        parts = [(_apart(offsets, block), _apart(given, block)) for offsets, given in parts]
        # Alone among ufuncs, power fails on some values.
        with everyone.agreement() if combine is np.power else nullcontext():
            for offsets, given in parts:
                if len(offsets):
                    change(block, offsets, given)

    return with_steps(write, router, *[everyone] * (combine is np.power))


def _without(rows: Array, dropped: Array) -> Iterator[Array]:
    """Yield in parts the rows that aren't dropped. Where most stay, most parts are views."""
    for start in range(0, len(rows), MANY_UPDATES):
        part, gone = rows[start : start + MANY_UPDATES], dropped[start : start + MANY_UPDATES]
        yield part[~gone] if gone.any() else part


def _apart(operand: Array, block: Array) -> Array:
    """Return an operand that a write to a block can't change."""
    return (
        operand.copy() if operand is not None and np.may_share_memory(operand, block) else operand
    )


def _accumulates(combine: np.ufunc | None, table: DTensorSpec) -> bool:
    """Tell whether all updates of a half element are summed in float32, and rounded once."""
    return combine in (np.add, np.subtract) and is_half(table.dtype)


def _may_presum(combine: np.ufunc | None, table: DTensorSpec, values: DTensorSpec | None) -> bool:
    """Tell whether updates may be added up first, which changes only how their sum is rounded."""
    same = values is not None and values.dtype == table.dtype
    return combine is np.add and same and table.dtype.char not in "eE?"


def _zero_addend(spec: DTensorSpec) -> Array:
    block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
    # Only -0.0 leaves every float as it is.
    block.fill({"f": -0.0, "c": complex(-0.0, -0.0)}.get(dtype_kind(spec.dtype), 0))
    return block


def _summing(write: Write, table: DTensorSpec, replicas: AxisGroup) -> Write:
    """Let each replica add up its own updates, so that only their totals travel."""
    total = replicas.all_reducer(table.local_shape, table.dtype, np.add)

    def add(block: Array, *operands: Array) -> None:
        write(mine := _zero_addend(table), *operands)
        block += total(mine)

    return with_steps(add, write, total)


def _recutting(write: Write, x: DTensorSpec, table: DTensorSpec) -> Write:
    """Write to a copy in another layout, and bring that back."""
    there, back = mover(x, table, copy=True), transfer(table.tiling, x.tiling)

    def recut(block: Array, *operands: Array) -> None:
        part = there(block)
        write(part, *operands)
        back(part, block)

    return with_steps(recut, there, write, back.step(x.dtype))


Indices = Sequence[DTensor]


def _read(x: DTensor, indices: Indices, kept: Kept) -> Any:
    return apply(GATHER, x, *indices, kept=kept)


def _summed(values: DTensor, indices: Indices, kept: Kept, table: DTensorSpec) -> Any:
    wide = retyped(values, accumulator(values.dtype))
    spec = table.replace(dtype=wide.dtype, partial=())
    return retyped(apply(SCATTER_SUM, wide, *indices, kept=kept, spec=spec), values.dtype)


def _combined(
    x: Any, spec: DTensorSpec, values: DTensor, indices: Indices, kept: Kept, combine: Any = None
) -> Any:
    result = spread(x, spec)
    mutate(SCATTER, result, values, *indices, kept=kept, combine=combine)
    return result


def _to_unwritten(g: DTensor, indices: Indices, kept: Kept) -> Any:
    zero = spread(0, DTensorSpec.replicated(g.mesh, (1,) * indices[0].ndim, g.dtype))
    return Edit(lambda total: mutate(SCATTER, total, zero, *indices, kept=kept, combine=None), g)


def _to_table(g: DTensor, x_spec: DTensorSpec, indices: Indices, kept: Kept) -> Any:
    """Add a few rows straight into the table's gradient, unless its replicas would have to share them."""
    spread_out = x_spec.mesh.parts(x_spec.tiling.axes) == x_spec.mesh.size
    if not spread_out or 4 * g.size > x_spec.size:
        return _summed(g, indices, kept, x_spec)
    g = retyped(g, accumulator(g.dtype))  # As the sum that it joins is.
    return Edit(lambda total: mutate(SCATTER, total, g, *indices, kept=kept, combine=np.add))


def _to_last_writes(g: DTensor, x_spec: DTensorSpec, indices: Indices, kept: Kept) -> Any:
    """Write each position's number in place of its row, to see which of them stay."""
    shape = broadcast_shape([index.shape for index in indices])
    if math.prod(shape) == 1:
        return _read(g, indices, kept)
    pairs = zip(x_spec.splits, kept, strict=True)
    splits = [Split.whole(1) if r is not None and shape[r] == 1 else split for split, r in pairs]
    turns = arange(math.prod(shape), mesh=g.mesh).reshape(shape)
    spec = x_spec.replace(splits=splits, dtype=turns.dtype, partial=())
    last = empty(spec.shape, spec.dtype, placements=spec)  # Only what is written is read.
    mutate(SCATTER, last, turns, *indices, kept=kept, combine=None)
    return where(_read(last, indices, kept) == turns, _read(g, indices, kept), 0)


def _to_extremes(
    g: DTensor, x: DTensor, values: DTensor, indices: Indices, kept: Kept, combine: np.ufunc
) -> Any:
    """Share the gradient equally among the element and the values that tie."""
    out = _combined(x, x.spec, values, indices, kept, combine)
    stays, wins = x == out, values.astype(x.dtype, copy=False) == _read(out, indices, kept)
    ties = stays + _summed(wins.astype(np.intp), indices, kept, x.spec)
    share = g / where(ties == 0, np.nan, ties)
    return where(stays, share, 0), where(wins, _read(share, indices, kept), 0)


def _to_factors(g: DTensor, x: DTensor, values: DTensor, indices: Indices, kept: Kept) -> Any:
    """Multiply by the product of the other factors, without dividing by zero."""
    zero = values == 0
    if wanted(values):
        message = "multiply.at has no second derivative where a factor is zero"
        values = differentiable_if(values, ~zero.any(), message)
    safe = where(zero, 1, values).conj()
    scaled = _combined(g, x.spec, safe, indices, kept, np.multiply)
    zeros = _combined(0, x.spec.replace(dtype=np.intp), zero.astype(np.intp), indices, kept, np.add)
    others = _read(scaled * x.conj(), indices, kept) / safe
    return where(zeros == 0, scaled, 0), where(_read(zeros, indices, kept) == zero, others, 0)


GATHER.differentiate(x=_to_table)
GATHER.linear_in("x")
SCATTER_SUM.differentiate(values=_read)
SCATTER_SUM.linear_in("values")
for _linear in (None, np.add, np.subtract):
    SCATTER.linear_in("x", "values", case={"combine": _linear})
SCATTER.differentiate(case={"combine": None}, x=_to_unwritten, values=_to_last_writes)
SCATTER.differentiate(case={"combine": np.add}, x=lambda g: g, values=_read)
SCATTER.differentiate(
    case={"combine": np.subtract},
    x=lambda g: g,
    values=lambda g, indices, kept: -_read(g, indices, kept),
)
SCATTER.differentiate_jointly(_to_factors, "x", "values", case={"combine": np.multiply})
for _combine in (np.maximum, np.minimum, np.fmax, np.fmin):
    SCATTER.differentiate_jointly(_to_extremes, "x", "values", case={"combine": _combine})
