"""Dispatch: from an operator and its operands, through the cache, to a plan and its results."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.job.runtime import DEBUG
from hpctensor.comm.moves import mover
from hpctensor.core.buffer import UNSHARED
from hpctensor.core.observe.divergence import verify
from hpctensor.core.observe.profile import attributed
from hpctensor.core.op import Op, Plan
from hpctensor.core.state import STATE, WATCHERS, Symbol
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor, View, wrap
from hpctensor.layout.geometry import Geometry
from hpctensor.layout.spec import DTensorSpec
from hpctensor.sharding.cache import CACHE
from hpctensor.sharding.schema import OpSchema, static_key
from hpctensor_kernels import Array


def apply(op: Op, *operands: Any, **static: Any) -> Any:
    """Run an operator, and return its new tensor or tuple of tensors."""
    tracer = STATE.tracer if WATCHERS else None
    if tracer is not None:
        operands = tuple(map(tracer.adopt, operands))
    read, plain = operands, True
    for x in operands:
        if isinstance(x, DTensor) and not x._buffer.plain:
            plain = False
            if (reader := x._buffer.family.reader) is not None:
                read = reader(op, operands, static)
                break
    plan = prepare(op, read, static)
    if tracer is not None:
        made = tracer.record(apply, op, plan, read, static)
    else:
        if WATCHERS and DEBUG:
            verify(op.name, read, static, plan.result)
        blocks = [x._local if isinstance(x, DTensor) else x for x in read]
        made = results(
            plan, read, attributed(op.name, plan.run, *blocks) if WATCHERS else plan.run(*blocks)
        )
    if not plain and STATE.recording:
        SPECIALS["tape"](op, operands, static, made)
    return made


def mutate(op: Op, target: DTensor, *operands: Any, **static: Any) -> None:
    """Run an operator whose kernel changes the block of its first operand in place.

    The kernel must finish all reads of its other operands before a write can disturb them.
    """
    if not target._writeable:
        raise ValueError(f"{op.name}: the destination is read-only")
    tracer = STATE.tracer if WATCHERS else None
    operands = (
        (target, *operands) if tracer is None else tuple(map(tracer.adopt, (target, *operands)))
    )
    target, plan = operands[0], prepare(op, operands, static)
    commit = SPECIALS["tape write"](op, operands, static) if STATE.recording else None
    if not target._buffer.plain:
        SPECIALS["protect"](target._buffer, target._geometry, STATE.recording)
    if tracer is not None:
        tracer.record(mutate, op, plan, operands, static)
    else:
        if WATCHERS and DEBUG:
            verify(op.name, operands, static)
        attributed(
            op.name, plan.run, *[x._local if isinstance(x, DTensor) else x for x in operands]
        )
        target._shared().written()
    if commit is not None:
        commit()


def prepare(op: Op, operands: Sequence[Any], static: dict[str, Any]) -> Plan:
    """Bring the operands up to date, sum those that can't stay Partial, and return the plan."""
    for x in operands:
        if isinstance(x, DTensor):
            if not x._buffer.plain:
                refresh(x)
            if x._spec.partial and not op.takes_partial:
                settle(x)
    plan = plan_for(op, [kind_of(x) for x in operands], static)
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
    return (
        None if operand is None else operand.kind if isinstance(operand, Symbol) else type(operand)
    )


def plan_for(op: Op, kinds: Sequence[Any], static: dict[str, Any]) -> Plan:
    """Look up, or make, the plan for operands with these specs and types. Nothing communicates."""
    named = [(name, static_key(static[name])) for name in sorted(static)] if static else ()
    plan: Plan | None = CACHE.find((op, *kinds, *named))
    if plan is None:
        schema = OpSchema(op, kinds, static, op.info)
        plan = CACHE.make(schema, lambda: op.plan(schema))
    return plan


def results(plan: Plan, operands: Sequence[Any], made: Any) -> Any:
    """Wrap what a plan made. Without blocks, as in a trace, ``made`` is None."""
    spec = plan.result
    if not isinstance(spec, DTensorSpec):
        assert spec is not None
        blocks = made or [None] * len(spec)
        return tuple(wrap(block, s, plan.kind_of(s)) for block, s in zip(blocks, spec, strict=True))
    if not spec.ndim and made is not None:
        made = spec.mesh.backend.xp.asarray(made)
    result = wrap(made, spec, plan.kind)
    if plan.order is not None and spec.ndim > 1:
        tensors = [x for x in operands if isinstance(x, DTensor)]
        if not all(x._buffer.plain for x in tensors):
            lay_out(result, plan.order(tuple(x._geometry for x in tensors)))
    return result


def lay_out(tensor: DTensor, order: Sequence[int]) -> DTensor:
    """Give a new tensor the memory order that NumPy's would have, globally and in its block."""
    geometry = Geometry.dense(tensor.shape, tensor.itemsize, order)
    if geometry.permuted:
        tensor._view = View(geometry)
        tensor._shared().plain = False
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
    """Make sure that a tensor's block holds its current values."""
    if tensor._local is None:
        if STATE.tracer is None:
            tensor._require_values("using a tensor")
    elif tensor._buffer.tied:
        if DEBUG and tensor._buffer.stale:
            verify("updating a reshaped copy", [tensor._spec])
        attributed("reshape", tensor._buffer.refresh)


def settle(tensor: DTensor) -> None:
    """Take a Partial tensor's sum, in place, so that it is taken only once. Collective."""
    spec = tensor._spec
    if not spec.partial:
        return
    whole = spec.replace(partial=())
    if WATCHERS and STATE.tracer is not None:
        STATE.tracer.settle(tensor)
    else:
        tensor._require_values("using a tensor")
        if DEBUG:
            verify("sum of Partial", [tensor])
        block = attributed("sum of Partial", mover(spec, whole, copy=True), tensor._local)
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
        return general(a, *args, **kwargs)

    return entry


def binary_entry(op: Op, general: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Return ``general`` with a fast path: one tuple, one look-up, the kernel and a wrap."""
    cache, plans, new = CACHE, CACHE.plans, object.__new__

    def entry(a: Any, b: Any) -> Any:
        if WATCHERS:
            return general(a, b)
        x, left = a, type(a)
        if left is DTensor and a._buffer.plain:
            x, left = a._local, a._spec
        y, right = b, type(b)
        if right is DTensor and b._buffer.plain:
            y, right = b._local, b._spec
        plan = plans.get((op, left, right))
        if plan is None or plan.run is None or plan.kind is not DTensor:
            return general(a, b)
        cache.hits += 1
        result = new(DTensor)
        result._local = plan.run(x, y)
        result._spec = plan.result
        result._buffer = UNSHARED
        result._view = result._track = None
        return result

    return entry
