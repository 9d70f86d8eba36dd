"""Where a loop that is run backwards takes its snapshots: Griewank and Walther's binomial schedule.

With ``s`` snapshots, and no step run more than ``r`` times before the run that records it, at most
C(s + r, s) steps can be reversed.
"""

from math import comb


def advance(steps: int, snapshots: int) -> int:
    """Return how far to go to the next snapshot, when two or more steps are left to reverse.

    ``snapshots`` counts those that are free, and the one at the start of these steps.
    """
    if snapshots == 1:
        return steps - 1
    repeats = 1
    while comb(snapshots + repeats, snapshots) < steps:
        repeats += 1
    # The steps before it have then used up one repeat, and those after it have one snapshot less.
    most_before = comb(snapshots + repeats - 1, snapshots)
    fewest_after = comb(snapshots + repeats - 2, snapshots - 1)
    return min(most_before, steps - fewest_after)
