"""Assignment: the value moves to the target, whose spec never changes."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from hpctensor.comm.moves import transfer
from hpctensor.core.buffer import UNSHARED
from hpctensor.core.dispatch import mutate
from hpctensor.core.op import Plan, Pointwise, operator, with_steps
from hpctensor.core.operands import SCALARS, as_tensor, first_tensor, replicated
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor, Scalar
from hpctensor.core.views import KNOWN_VIEWS
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.sharding.cache import CACHE
from hpctensor_kernels import Array

_DOUBLE = np.dtype(float)
#: Copying this many elements takes less time than asking whether they overlap.
_FEW = 256


def assign(target: DTensor, value: Any) -> None:
    """Do ``target[...] = value``. All reads finish before any write."""
    if isinstance(value, DTensor):
        ours, theirs = target._view, value._view
        # `x[i] += y` ends by assigning the view that it changed to itself.
        if ours and theirs and target._base is value._base and ours.writeable:  # noqa: SIM102
            if ours.selection and ours.selection == theirs.selection:
                return
    elif isinstance(value, SCALARS):
        mutate(ASSIGN, target, as_element(value, target._spec.dtype))
        return
    elif first_tensor(value) is None:
        value = replicated(value, target.mesh, target.dtype)
    else:
        value = as_tensor(value, target.mesh)
    mutate(
        ASSIGN, target, castable(value, target.dtype) if value._spec.dtype.kind == "c" else value
    )


def assign_known(x: DTensor, key: Hashable, value: Any) -> bool:
    """The fast path of assigning to ``select_by(x, key)``, with no watchers. It tells if it applied."""
    view, buffer = KNOWN_VIEWS.get((x._spec, key)), x._buffer
    if view is None or x._view is not None or not buffer.plain or type(x) is not DTensor:
        return False
    kind: Any = type(value)
    if kind is DTensor or kind is Scalar:
        if value._view is view.view and value._base is x:
            return True
        if not value._buffer.plain:
            return False
        kind, value = value._spec, value._local
    elif kind is float and view.spec.dtype is _DOUBLE:
        kind = np.float64
    elif kind is float or kind is int:
        kind = type(value := as_element(value, view.spec.dtype))
    else:
        return False
    if (plan := CACHE.plans.get((ASSIGN, view.spec, kind))) is None:
        return False
    CACHE.hits += 2
    plan.run(view.block(x._local), value)
    (x._shared() if buffer is UNSHARED else buffer).changed = True
    return True


def castable(value: DTensor, dtype: "np.dtype[Any]") -> DTensor:
    """Drop the imaginary parts that a cast would, with NumPy's warning on every rank."""
    if value.dtype.kind != "c" or dtype.kind in "bc":
        return value
    message = "Casting complex values to real discards the imaginary part"
    warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=user_frame()[1])
    parts: DTensor = value.real
    return parts


def as_element(value: Any, dtype: "np.dtype[Any]") -> Any:
    """Convert a scalar as assignment does. Ranks with nothing to write must fail on it too."""
    cell = np.empty((), dtype)
    cell[()] = value
    return cell[()]


@operator("assign")
def ASSIGN(target: DTensorSpec, value: Any) -> Plan:
    """Copy into a tensor a scalar of its dtype, or a tensor that broadcasts."""
    pointwise = Pointwise((target.dtype,), lambda x: x)
    if not isinstance(value, DTensorSpec):
        return Plan(target.mesh.backend.xp.ndarray.fill, None, pointwise=pointwise)
    overlap = target.mesh.backend.xp.may_share_memory
    on_host = target.mesh.device == "cpu"
    lined, few = target.ndim == 1 or not on_host, on_host and value.size <= _FEW

    def copy(block: Array, given: Array) -> None:
        # NumPy's own overlap check for assignment misses 1-D views with unequal strides.
        block[...] = given.copy() if lined and (few or overlap(block, given)) else given

    extra = max(value.ndim - target.ndim, 0)
    shape = value.shape if any(n != 1 for n in value.shape[:extra]) else value.shape[extra:]
    walks = Selection.broadcast(shape, target.shape).walks
    splits = [Split.whole(1) if walk.dim is None else target.splits[walk.dim] for walk in walks]
    wanted = value.replace(splits=[Split.whole(1)] * extra + splits)
    if value.shape != target.shape or value.dtype != target.dtype or wanted is value:
        return Plan(copy, None, (target, wanted), pointwise=None if extra else pointwise)
    carry = transfer(value.tiling, target.tiling)

    def deliver(block: Array, given: Array) -> None:
        carry(given.copy() if overlap(block, given) else given, block)

    return Plan(with_steps(deliver, carry.step(target.dtype)), None, pointwise=pointwise)
