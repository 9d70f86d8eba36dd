"""Assignment: the value moves to the target, whose spec never changes."""

import warnings
from typing import Any

import numpy as np

from hpctensor.comm.moves import transfer
from hpctensor.core.dispatch import mutate
from hpctensor.core.op import Plan, Pointwise, operator, with_steps
from hpctensor.core.operands import SCALARS, as_tensor, first_tensor, replicated
from hpctensor.core.state import user_frame
from hpctensor.core.tensor import DTensor
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor_kernels import Array


def assign(target: DTensor, value: Any) -> None:
    """Do ``target[...] = value``. All reads finish before any write."""
    if isinstance(value, DTensor):
        ours, theirs = target._view, value._view
        same = (
            ours
            and theirs
            and ours.selection
            and (ours.selection, id(ours.base)) == (theirs.selection, id(theirs.base))
        )
        if same and target._writeable:
            return  # `x[i] += y` ends by assigning the view that it changed to itself.
    elif not isinstance(value, SCALARS):
        plain = first_tensor(value) is None
        value = (
            replicated(value, target.mesh, target.dtype) if plain else as_tensor(value, target.mesh)
        )
    else:
        value = as_element(value, target.dtype)
    mutate(ASSIGN, target, castable(value, target.dtype) if isinstance(value, DTensor) else value)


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
    """Copy a scalar, or a tensor that broadcasts, into a tensor."""
    pointwise = Pointwise((target.dtype,), lambda x: x)
    if not isinstance(value, DTensorSpec):
        return Plan(
            lambda block, x: block.fill(as_element(x, target.dtype)), None, pointwise=pointwise
        )
    overlap = target.mesh.backend.xp.may_share_memory

    def copy(block: Array, given: Array) -> None:
        # NumPy's own overlap check for assignment misses 1-D views with unequal strides.
        block[...] = given.copy() if overlap(block, given) else given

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
