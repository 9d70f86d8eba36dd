"""Dispatch: from an operator and its operands, through the cache, to a plan and its results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.debug.counters import LISTENERS
from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.moves import mover
from hpctensor.core.buffer import UNSHARED
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import STATE, WATCHERS, explaining, need_values, recorder
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding.cache import CACHE
from hpctensor.sharding.schema import OpSchema, static_key
from hpctensor_kernels import Array


def apply(op: Op, *operands: Any, **static: Any) -> Any:
    """Run an operator, and return its new tensor or tuple of tensors."""
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        operands = tuple(map(active.adopt, operands))
    read, plain = operands, True
    for x in operands:
        if isinstance(x, DTensor) and not x._buffer.plain:
            plain = False
            if x._buffer.deferrer is not None:
                return x._buffer.deferrer(op, operands, static)
            if (reader := x._buffer.family.reader) is not None:
                read = reader(op, operands, static)
                break
    plan = prepare(op, read, static)
    if not WATCHERS or (made := _recorded(op, plan, read, static)) is None:
        made = results(plan, read, _run(op, plan, read))
    if not plain and STATE.recording:
        SPECIALS["tape"](op, operands, static, made)
    return made


def mutate(op: Op, target: DTensor, *operands: Any, **static: Any) -> None:
    """Run an operator whose kernel changes the block of its first operand in place.

    The kernel must finish all reads of its other operands before a write can disturb them.
    """
    if not target._writeable:
        raise ValueError(f"{op.name}: the destination is read-only")
    operands = (target, *operands)
    if WATCHERS and (active := STATE.recorder) is not None and active.dry:
        operands = tuple(map(active.adopt, operands))
    target, plan = operands[0], prepare(op, operands, static)
    commit = SPECIALS["tape write"](op, operands, static) if STATE.recording else None
    if not target._buffer.plain:
        _protect(target, STATE.recording)
    if not WATCHERS or _recorded(op, plan, operands, static) is None:
        _run(op, plan, operands)
    target._shared().written()
    if commit is not None:
        commit()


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


def _run(op: Op, plan: Plan, operands: Sequence[Any]) -> Any:
    blocks = [x._local if isinstance(x, DTensor) else x for x in operands]
    return attributed(op.name, plan.run, *blocks) if LISTENERS else plan.run(*blocks)


def _protect(target: DTensor, recorded: bool) -> None:
    """Keep a write from changing what autograd has saved. Copying that takes its values."""
    buffer = target._buffer
    if buffer.family.saved is None:
        return
    if (active := recorder()) is not None:
        active.before_copies(target)
    SPECIALS["protect"](buffer, target._geometry, recorded)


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
        refresh(tensor)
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
    named = [(name, static_key(static[name])) for name in sorted(static)] if static else ()
    plan: Plan | None = CACHE.find((op, *kinds, *named))
    if plan is None:
        schema = OpSchema(op, kinds, static, op.info)
        plan = CACHE.make(schema, lambda: op.plan(schema))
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
    return ordered(wrap(made, spec, plan.kind), plan, operands)


def ordered(result: DTensor, plan: Plan, operands: Sequence[Any]) -> DTensor:
    """Give a plan's result the memory order that follows from its operands'."""
    if plan.order is not None and result._spec.ndim > 1:
        for x in operands:
            if isinstance(x, DTensor) and not x._buffer.plain:
                geometries = tuple([x._geometry for x in operands if isinstance(x, DTensor)])
                return lay_out(result, plan.order(geometries))
    return result


def lay_out(tensor: DTensor, order: Sequence[int]) -> DTensor:
    """Give a new tensor the memory order that NumPy's would have, globally and in its block."""
    geometry = Geometry.dense(tensor.shape, tensor.itemsize, order)
    if geometry.permuted:
        tensor._view = View(geometry)
        tensor._shared().plain = False
        if tensor._buffer.log is not None:
            tensor._buffer.log.reorder(tensor._buffer.slot, geometry)
    if tensor._local is not None:
        tensor._local = in_order(
            tensor._local, tensor.spec, order if geometry.permuted else range(tensor.ndim)
        )
    return tensor


def in_order(block: Array, spec: DTensorSpec, order: Sequence[int]) -> Array:
    """Return a block that is dense with its dims in this order, slowest first."""
    turned = block.transpose(tuple(order))
    if turned.flags.c_contiguous:
        return block
    dense = spec.mesh.backend.empty(turned.shape, block.dtype)
    dense[...] = turned
    return dense.transpose(np.argsort(order).tolist())


def refresh(tensor: DTensor) -> None:
    """Bring a tensor up to date with the copies that it is tied to."""
    buffer = tensor._buffer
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


def unary_entry(op: Op, general: Callable[..., Any]) -> Callable[..., Any]:
    """Return ``general`` with a fast path for one argument and a hit on a trusted plan of ``op``."""
    cache, plans, new, ndarray = CACHE, CACHE.plans, object.__new__, np.ndarray

    def entry(a: Any, *args: Any, **kwargs: Any) -> Any:
        if type(a) is DTensor and a._buffer.plain and not (WATCHERS or args or kwargs):
            plan = plans.get((op, a._spec))
            if plan is not None and plan.run is not None:
                cache.hits += 1
                block = plan.run(a._local)
                if type(block) is not ndarray:
                    block = plan.result.mesh.backend.xp.asarray(block)
                result = new(plan.kind)
                result._local = block
                result._spec = plan.result
                result._buffer = UNSHARED
                result._view = result._track = None
                return result
        if args or kwargs:
            return general(a, *args, **kwargs)
        handed = [a]
        del a  # So that a ``consuming`` function can free it.
        return general(handed.pop())

    return entry


def binary_entry(op: Op, general: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return ``general`` with a fast path: one tuple, one look-up, the kernel and a wrap."""
    cache, plans, new, none = CACHE, CACHE.plans, object.__new__, dict[str, Any]()

    def entry(a: Any, b: Any) -> Any:
        x, left = a, type(a)
        if left is DTensor and a._buffer.plain:
            x, left = a._local, a._spec
        y, right = b, type(b)
        if right is DTensor and b._buffer.plain:
            y, right = b._local, b._spec
        plan = plans.get((op, left, right))
        if plan is None or plan.run is None or plan.kind is not DTensor:
            return general(a, b)
        if WATCHERS:
            active = STATE.recorder
            if active is None or active.dry or DEBUG:
                return general(a, b)
            cache.hits += 1
            made = active.record(op, plan, (a, b), none)
            return wrap(_run(op, plan, (a, b)), plan.result) if made is None else made
        cache.hits += 1
        result = new(DTensor)
        result._local = plan.run(x, y)
        result._spec = plan.result
        result._buffer = UNSHARED
        result._view = result._track = None
        return result

    return entry
