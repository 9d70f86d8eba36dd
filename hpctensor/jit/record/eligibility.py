"""Which log an operator may join, if any. That follows from its plan, and is worked out once."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpctensor.core.op import Plan
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor_kernels.expr import APPROXIMATE, Expr, nodes

#: Sweeping over fewer elements takes less time than starting a segment.
_SMALL = 1 << 16
#: On fewer elements, the passes over memory that fusing saves take less time than recording.
_SLIGHT = 1 << 12


@dataclass(slots=True)
class Eligibility:
    """What follows from a plan alone."""

    #: The key of the log that it may join: its mesh, or for the local log a tuple of that.
    log: Any
    #: Whether it makes a replicated result of sharded operands, which any rank may then read alone.
    gathers: bool = False
    #: The operands that are Python ints, by position, each with the dtype that it must fit.
    ints: tuple[tuple[int, Any], ...] = ()
    #: The positions of the replicated operands.
    replicas: tuple[int, ...] = ()
    #: Whether it is worth recording only to fuse with pending work on its operands.
    follows: bool = False
    #: Whether any of the last three needs a look at the operands.
    picky: bool = False
    #: Whether it is pointwise, on few elements, and sends nothing.
    slight: bool = False


def eligibility(plan: Plan, operands: Sequence[Any]) -> Eligibility:
    """Return a plan's eligibility, and keep it in the plan."""
    found = Eligibility(None)
    if plan.pointwise or plan.reduction or plan.allocates or plan.check:
        given = {at: x._spec for at, x in enumerate(operands) if isinstance(x, DTensor)}
        target: Any = plan.result or given[0]
        if (key := _log_for(plan, list(given.values()), target)) is not None:
            dtypes = plan.pointwise.dtypes if plan.pointwise else ()
            typed = zip(range(len(operands))[::-1], dtypes[::-1], strict=False)
            ints = tuple((at, dtype) for at, dtype in typed if type(operands[at]) is int)
            replicas = tuple(at for at, spec in given.items() if spec.is_replicated)
            gathers = key is target.mesh and target.is_replicated
            quick = plan.pointwise and plan.pointwise.compiled and target.largest_block < _SMALL
            follows = bool(gathers or quick or plan.check)
            small = plan.pointwise and not plan.check and target.largest_block < _SLIGHT
            slight = bool(small) and all(step.action == "launch" for step in plan.steps)
            found = Eligibility(
                key, gathers, ints, replicas, follows, bool(ints or replicas or follows), slight
            )
    plan.memo = found
    return found


def _log_for(plan: Plan, given: list[DTensorSpec], target: DTensorSpec) -> Any:
    """Return the key of the log that a plan of a kind that fuses can join, if any."""
    space = given[0] if plan.reduction else target
    if not space.ndim or not space.size or any(s.dtype.char in "gG" for s in (*given, target)):
        return None
    if not space.is_replicated:
        return space.mesh
    # Ranks may cut a local log differently, so only what fuses to NumPy's own bits can join it.
    if plan.reduction or plan.check or not all(spec.is_replicated for spec in given):
        return None
    if plan.pointwise:
        value = plan.pointwise.build(*(Expr("load", d, value=0) for d in plan.pointwise.dtypes))
        if any(node.op in APPROXIMATE for node in nodes([value])):
            return None
    return (space.mesh,)
