"""Dispatch: from an operator and its operands, through the cache, to a plan and its results."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.moves import mover
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import STATE, WATCHERS, explaining, need_values, recorder
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, Scalar, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Shape
from hpctensor.sharding.cache import CACHE
from hpctensor.sharding.schema import OpSchema, named_keys
from hpctensor_kernels import Array

_PLANS = CACHE.plans


def apply(op: Op, *operands: Any, **static: Any) -> Any:
    """Run an operator, and return its new tensor or tuple of tensors."""
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        operands = tuple(map(active.adopt, operands))
    observers = STATE.observers if WATCHERS else ()
    if not observers and (plan := _known_plan(op, operands, static)) is not None:
        if WATCHERS and (made := _recorded(op, plan, operands, static)) is not None:
            return made
        return results(plan, (), run_plan(op, plan, operands))
    read, plain = operands, True
    for x in operands:
        if isinstance(x, DTensor) and not x._buffer.plain:
            plain = False
            if x._buffer.deferrer is not None:
                return x._buffer.deferrer(op, operands, static)
            family = x._buffer if x._buffer.parent is None else x._buffer.family
            if (reader := family.reader) is not None:
                read = reader(op, operands, static)
                break
    plan = prepare(op, read, static)
    if not WATCHERS or (made := _recorded(op, plan, read, static)) is None:
        made = results(plan, read, run_plan(op, plan, read))
    for observer in observers:
        observer(op, operands, static, made)
    if not plain and STATE.recording:
        SPECIALS["tape"](op, operands, static, made)
    return made


def mutate(op: Op, target: DTensor, *operands: Any, **static: Any) -> None:
    """Run an operator whose kernel changes the block of its first operand in place.

    The kernel must finish all reads of its other operands before a write can disturb them.
    """
    if type(target) is Scalar or (target._view is not None and not target._view.writeable):
        raise ValueError(f"{op.name}: the destination is read-only")
    operands = (target, *operands)
    if WATCHERS and (active := STATE.recorder) is not None:
        if active.dry:
            operands = tuple(map(active.adopt, operands))
            target = operands[0]
        if active.saving:
            active.before_write(target)
    commit = None
    if (plan := _known_plan(op, operands, static)) is None:
        if target._buffer.parent is not None and not target._buffer.family.foreign:
            refresh(target, write=True)
        plan = prepare(op, operands, static)
        commit = SPECIALS["tape write"](op, operands, static) if STATE.recording else None
        _protect(target, STATE.recording)
    for observer in STATE.observers if WATCHERS else ():
        observer(op, operands, static, None)
    if not WATCHERS or _recorded(op, plan, operands, static) is None:
        run_plan(op, plan, operands)
    target._shared().written()
    if commit is not None:
        commit()


def _known_plan(op: Op, operands: Sequence[Any], static: dict[str, Any]) -> Plan | None:
    """Return the plan if the cache has it, and the operands are plain and C-ordered."""
    key: list[Any] = [op]
    for x in operands:
        if not isinstance(x, DTensor):
            key.append(None if x is None else type(x))
        elif x._buffer.plain and (x._view is None or not x._view.permuted):
            key.append(x._spec)
        else:
            return None
    if static:
        key += named_keys(static)
    plan: Plan | None = _PLANS.get(tuple(key))
    if plan is None or plan.run is None:
        return None
    CACHE.hits += 1
    return plan


def _recorded(op: Op, plan: Plan, operands: Sequence[Any], static: dict[str, Any]) -> Any:
    """Return the pending result of an operator, or None if it is to run now."""
    active = STATE.recorder
    if DEBUG and not explaining():
        where = f" in {active.call.name}" if active is not None and active.call else ""
        verify(op.name + where, operands, static, plan.result)
    if active is not None:
        return active.record(op, plan, operands, static)
    for x in operands:
        if isinstance(x, DTensor) and x._buffer.log is not None:
            x._require_values(op.name)
    return None


def run_plan(op: Op, plan: Plan, operands: Sequence[Any]) -> Any:
    blocks = []
    for x in operands:  # A comprehension would be one more call.
        blocks.append(x._local if isinstance(x, DTensor) else x)
    return attributed(op.name, plan.run, *blocks) if LISTENERS else plan.run(*blocks)


def _protect(target: DTensor, recorded: bool) -> None:
    """Keep a write from changing what autograd has saved. Copying that takes its values."""
    buffer = target._buffer
    if buffer.family.saved is None:
        return
    if (active := recorder()) is not None:
        active.before_copies(target)
    SPECIALS["protect"](buffer, target, recorded)


def readable(tensor: DTensor, action: str) -> Array:
    """Return a tensor's block with its current values, for work outside dispatch. Collective."""
    tensor._require_values(action)
    if tensor._buffer.tied:
        refresh(tensor)
    if tensor._spec.partial:
        settle(tensor)
    return tensor._local


def writable(tensor: DTensor, action: str, *, recorded: bool = False) -> Array:
    """Like ``readable``, for a block that will be changed. Call its buffer's ``written`` afterwards.

    The values that autograd has saved from it are copied if ``recorded``, and otherwise spoilt.
    """
    if WATCHERS:
        tensor._require_values(action, write=True)
    if not tensor._shared().plain:
        refresh(tensor, write=True)
        _protect(tensor, recorded)
    if tensor._spec.partial:
        settle(tensor)
    return tensor._local


def prepare(op: Op, operands: Sequence[Any], static: dict[str, Any]) -> Plan:
    """Bring the operands up to date, sum those that can't stay Partial, and return the plan."""
    kinds: list[Any] = []
    for x in operands:
        if isinstance(x, DTensor):
            if x._buffer.tied or x._local is None:
                refresh(x)
            if x._spec.partial and not op.takes_partial:
                settle(x)
            kinds.append(x._spec)
        else:
            kinds.append(None if x is None else type(x))
    plan = plan_for(op, kinds, static)
    if plan.run is None:
        for x in operands:
            if isinstance(x, DTensor):
                settle(x)
        return prepare(op, operands, static)
    return plan


def kind_of(operand: Any) -> Any:
    """Return all that a plan may know of an operand: its spec, or else its type."""
    if isinstance(operand, DTensor):
        return operand._spec
    return None if operand is None else type(operand)


def plan_for(op: Op, kinds: Sequence[Any], static: dict[str, Any]) -> Plan:
    """Look up, or make, the plan for operands with these specs and types. Nothing communicates."""
    plan: Plan | None = _PLANS.get((op, *kinds, *(named_keys(static) if static else ())))
    if plan is None:
        schema = OpSchema(op, kinds, static, op.info)
        return CACHE.make(schema, partial(op.plan, schema))  # type: ignore[no-any-return]
    CACHE.hits += 1
    return plan


def results(plan: Plan, operands: Sequence[Any], made: Any) -> Any:
    """Wrap what a plan made. Without blocks, as under ht.explain, ``made`` is None."""
    spec = plan.result
    if not isinstance(spec, DTensorSpec):
        assert spec is not None
        blocks = made or [None] * len(spec)
        return tuple(wrap(block, s, plan.kind_of(s)) for block, s in zip(blocks, spec, strict=True))
    if not spec.ndim and made is not None:
        made = spec.mesh.backend.xp.asarray(made)
    result = wrap(made, spec, plan.kind)
    return ordered(result, plan, operands) if operands else result


def ordered(result: DTensor, plan: Plan, operands: Sequence[Any]) -> DTensor:
    """Give a plan's result the memory order that follows from its operands'."""
    if plan.order is not None and result._spec.ndim > 1:
        for x in operands:
            if isinstance(x, DTensor) and (not x._buffer.dense or (x._view and x._view.permuted)):
                geometries = tuple([x._geometry for x in operands if isinstance(x, DTensor)])
                return lay_out(result, plan.order(geometries))
    return result


def lay_out(tensor: DTensor, order: Sequence[int]) -> DTensor:
    """Give a new tensor the memory order that NumPy's would have, globally and in its block."""
    spec = tensor._spec
    view, order = _laid_out(spec.shape, spec.dtype.itemsize, tuple(order))
    if view is not None:
        tensor._view = view
        if tensor._buffer.log is not None:
            tensor._buffer.log.reorder(tensor._buffer.slot, view.geometry)
    if tensor._local is not None:
        tensor._local = in_order(tensor._local, spec, order)
    return tensor


@lru_cache(maxsize=1024)
def _laid_out(shape: Shape, itemsize: int, order: Shape) -> tuple[View | None, Shape]:
    """Return the view of a new tensor with its dims in an order, unless that is as good as C's."""
    view = View(Geometry.dense(shape, itemsize, order))
    return (view, order) if view.permuted else (None, tuple(range(len(shape))))


def in_order(block: Array, spec: DTensorSpec, order: Sequence[int]) -> Array:
    """Return a block that is dense with its dims in this order, slowest first."""
    if not spec.ndim:  # Outside the mesh, its block has a dim, so as to be empty.
        return block
    turned = block.transpose(tuple(order))
    if turned.flags.c_contiguous:
        return block
    dense = spec.mesh.backend.empty(turned.shape, block.dtype)
    dense[...] = turned
    return dense.transpose(np.argsort(order).tolist())


def refresh(tensor: DTensor, write: bool = False) -> None:
    """Bring a tensor up to date with the copies that it is tied to.

    A copy looks for writes to its source's raw memory before a ``write``, which would undo them,
    and if that memory is the host code's, before every use.
    """
    buffer = tensor._buffer
    if buffer.parent is not None and (write or buffer.family.foreign) and not explaining():
        attributed("reshape", buffer.notice_raw_writes)
    if tensor._local is None:
        if buffer.log is None and not explaining():
            tensor._require_values("using a tensor")
    elif buffer.tied and buffer.stale:
        if DEBUG:
            verify("updating a reshaped copy", [tensor._spec])
        alone = buffer.family.foreign and tensor._spec.is_replicated  # Logs hold only copies of it.
        need_values("updating a reshaped copy", None if alone else tensor.mesh)
        attributed("reshape", buffer.refresh)


def settle(tensor: DTensor) -> None:
    """Take a Partial tensor's sum, in place, so that it is taken only once. Collective."""
    spec = tensor._spec
    if not spec.partial:
        return
    whole = spec.replace(partial=())
    move = mover(spec, whole, copy=True)
    if (active := recorder()) is not None and active.dry:
        active.pretend("sum of Partial", tensor, whole, move)
    else:
        tensor._require_values("sum of Partial")
        if DEBUG:
            verify("sum of Partial", [tensor])
        block = attributed("sum of Partial", move, tensor._local)
        tensor._local = in_order(block, whole, tensor._geometry.order) if tensor._view else block
    tensor._spec = whole
