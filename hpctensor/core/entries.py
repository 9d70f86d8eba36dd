"""Fast paths into dispatch, for the operators that a time loop calls most.

Each takes the place of a ``general`` function, and calls that unless the operands are plain and the
cache has the plan. It is then one tuple, one look-up, the kernel and a wrap. On small blocks every
further call would add a tenth, so these repeat a few lines in place of sharing them.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from hpctensor.comm.job.runtime import DEBUG
from hpctensor.core.assign import assign
from hpctensor.core.buffer import UNSHARED
from hpctensor.core.dispatch import results, run_plan
from hpctensor.core.op import Op
from hpctensor.core.state import STATE, WATCHERS
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import KNOWN_VIEWS
from hpctensor.sharding.cache import CACHE, VIEWS

Binary = Callable[[Any, Any], Any]

_PLANS, _new, _ndarray = CACHE.plans, object.__new__, np.ndarray
_NO_STATIC: dict[str, Any] = {}


def unary_entry(op: Op, general: Callable[..., Any], *, records: bool = True) -> Callable[..., Any]:
    """Speed up a call with one argument. Unless it ``records``, a jitted call takes ``general``."""

    def entry(a: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            return general(a, *args, **kwargs)
        kind = type(a)
        if (kind is DTensor or kind is Scalar) and a._buffer.plain:
            plan = _PLANS.get((op, a._spec))
            if plan is not None and plan.run is not None and (not a._view or not a._view.permuted):
                if not WATCHERS:
                    CACHE.hits += 1
                    block = plan.run(a._local)
                    if type(block) is not _ndarray:
                        block = plan.result.mesh.backend.xp.asarray(block)
                    result = _new(plan.kind)
                    result._local, result._spec, result._buffer = block, plan.result, UNSHARED
                    result._view = result._base = result._track = None
                    return result
                active = STATE.recorder
                if records and active and not (active.dry or DEBUG or STATE.observers):
                    CACHE.hits += 1
                    made = active.record(op, plan, (a,), _NO_STATIC)
                    return results(plan, (), run_plan(op, plan, (a,))) if made is None else made
        handed = [a]
        del a  # So that a ``consuming`` function can free it.
        return general(handed.pop())

    return entry


def binary_entry(op: Op, general: Binary, *, reflected: bool = False) -> Binary:
    """Speed up a call with two operands, which if ``reflected`` are given in the other order."""

    def entry(self: Any, other: Any) -> Any:
        a, b = self, other
        if reflected:
            a, b = b, a
        x, left = a, type(a)
        if (left is DTensor or left is Scalar) and a._buffer.plain:  # noqa: SIM102
            if a._view is None or not a._view.permuted:
                x, left = a._local, a._spec
        y, right = b, type(b)
        if (right is DTensor or right is Scalar) and b._buffer.plain:  # noqa: SIM102
            if b._view is None or not b._view.permuted:
                y, right = b._local, b._spec
        plan = _PLANS.get((op, left, right))
        if plan is None or plan.run is None:
            return general(a, b)
        if WATCHERS:
            active = STATE.recorder
            if active is None or active.dry or DEBUG or STATE.observers:
                return general(a, b)
            CACHE.hits += 1
            made = active.record(op, plan, (a, b), _NO_STATIC)
            return results(plan, (), run_plan(op, plan, (a, b))) if made is None else made
        CACHE.hits += 1
        block = plan.run(x, y)
        if type(block) is not _ndarray:
            block = plan.result.mesh.backend.xp.asarray(block)
        result = _new(plan.kind)
        result._local, result._spec, result._buffer = block, plan.result, UNSHARED
        result._view = result._base = result._track = None
        return result

    return entry


def in_place_entry(into: Op, binary: Binary | None, general: Binary) -> Binary:
    """Speed up ``a += b``, which is ``into`` of the target, no mask and both operands.

    A recorder sees the ``binary`` form, if there is one that fuses, and an assignment.
    """

    def entry(self: Any, other: Any) -> Any:
        a, b = self, other
        y, right = b, type(b)
        if (right is DTensor or right is Scalar) and b._buffer.plain:
            y, right = b._local, b._spec
        spec, buffer = a._spec, a._buffer
        plan = _PLANS.get((into, spec, None, spec, right))
        if plan is None or not buffer.plain or (a._view is not None and not a._view.writeable):
            return general(a, b)
        if WATCHERS:
            active = STATE.recorder
            if active is None or active.call is None or binary is None or not spec.ndim:
                return general(a, b)
            assign(a, binary(a, b))  # Having the plan proves that shapes and dtypes fit.
            return a
        CACHE.hits += 1
        plan.run(a._local, None, a._local, y)
        (a._shared() if buffer is UNSHARED else buffer).changed = True
        return a

    return entry


def view_entry(general: Binary, fixed: Any = None) -> Callable[..., Any]:
    """Speed up ``a[index]`` for ints and slices, or else the view with the key ``fixed``.

    The keys are those that ``select_by`` has been given, with a triple for each slice.
    """

    def entry(self: Any, other: Any = None) -> Any:
        key = fixed
        if key is None:
            key = ()
            for item in other if type(other) is tuple else (other,):
                if type(item) is slice:
                    item = start, stop, step = item.start, item.stop, item.step
                    # A float would equal an int in the cache, where it has to raise.
                    if not (
                        (start is None or type(start) is int)
                        and (stop is None or type(stop) is int)
                        and (step is None or type(step) is int)
                    ):
                        return general(self, other)
                elif type(item) is not int and item is not None and item is not ...:
                    return general(self, other)
                key += (item,)
        plan, whole, buffer = KNOWN_VIEWS.get((self._spec, key)), self._local, self._buffer
        if plan is None or self._view is not None or type(self) is Scalar:
            return general(self, other)
        if WATCHERS and (active := STATE.recorder) is not None and active.dry:
            return general(self, other)
        VIEWS.hits += 1
        made = _new(DTensor)
        made._spec, made._view, made._base, made._track = plan.spec, plan.view, self, None
        made._buffer = self._shared() if buffer is UNSHARED else buffer
        made._local = None if whole is None else plan.block(whole)
        if whole is None and buffer.result is not None:
            buffer.log.derive(made, self, plan.block)
        return made

    return entry
