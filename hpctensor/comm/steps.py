"""What a planned function does on this rank, as data that can be read without running it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol, cast

from hpctensor.comm.debug.counters import Event


class PlanStep(NamedTuple):
    """Local work, a transfer, an all-reduce, or an algorithm whose traffic is known only when it runs."""

    action: Literal["launch", "transfer", "all_reduce", "opaque"]
    #: What a profile will count. One with an empty kind is a further leg of the step before.
    event: Event | None = None


Steps = tuple[PlanStep, ...]
LAUNCH, OPAQUE = PlanStep("launch"), PlanStep("opaque")


class Planned(Protocol):
    """A function of blocks that lists its steps."""

    steps: Steps

    def __call__(self, *blocks: Any) -> Any:
        """Carry out the steps."""


def steps_of(*parts: Any) -> Steps:
    """List in order some steps, and the ``steps`` of other parts. A part without any is a launch."""
    lists = ([x] if isinstance(x, PlanStep) else getattr(x, "steps", [LAUNCH]) for x in parts)
    return tuple(step for steps in lists for step in steps)


def with_steps(function: Callable[..., Any], *parts: Any) -> Planned:
    """Give a function the steps of the parts that it calls. It is not wrapped, so calls cost the same."""
    planned = cast(Planned, function)
    planned.steps = steps_of(*parts)
    return planned
