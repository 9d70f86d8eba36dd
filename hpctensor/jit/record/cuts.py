"""Where a long log is cut. It depends on the log alone, so all ranks cut alike.

A loop is cut at the same point of its body each time, so that its segments repeat, and at the point
that the fewest temporaries live across, so that little more is stored.
"""

from collections.abc import Sequence
from itertools import accumulate

from hpctensor.jit.schedule.steps import Step

#: The lengths at which a log is searched for a period. The first holds several full chains.
CHECKS = (400, 800, 1600)
#: A log without a period is cut here.
LONGEST = 3200
#: A flush of up to so many slight operators takes longer than running them one by one. After a few
#: such flushes in a row, a call runs the next slight operators at once, and then tries again.
SHORT, POOR_FLUSHES, UNRECORDED = 16, 3, 512


def limit(steps: Sequence[Step]) -> int:
    """Return the length at which to cut a log that has reached one of ``CHECKS``."""
    n, period = len(steps), _period(steps)
    if period is None:
        return LONGEST
    # crossing[i] counts the results that are made before step i, and used by it or a later one.
    last_use = {x.slot: at for at, step in enumerate(steps) for x in step.reads}
    changes = [0] * (n + 1)
    for at, step in enumerate(steps):
        if step.slot in last_use:
            changes[at + 1] += 1
            changes[last_use[step.slot] + 1] -= 1
    crossing = list(accumulate(changes))
    # What crosses the last period isn't all known yet. On a tie, the next log starts as this did.
    best = min(
        range(n - 2 * period, n - period),
        key=lambda at: (crossing[at], bool(steps[at - 1].results), at % period),
    )
    return best + 2 * period


def _period(steps: Sequence[Step]) -> int | None:
    """Return the shortest period of the later three quarters, if they repeat it at least twice."""
    kinds = [(step.op, step.writes[0].spec.shape) for step in steps[len(steps) // 4 :]]
    return next((p for p in range(1, len(kinds) // 2 + 1) if kinds[p:] == kinds[:-p]), None)
