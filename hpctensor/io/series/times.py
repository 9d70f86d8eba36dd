"""Where a time belongs among those of a series, which always increase."""

import math
from bisect import bisect_left
from typing import Any

import numpy as np

from hpctensor.io.series.schema import Contents

#: On a restart, a time is taken for a stored one if it differs by at most this part of its value,
#: which covers float32 and long sums, and this part of the step between the stored times.
ROUNDING, OF_STEP = 2.0**-23, 1e-3


def as_time(time: Any) -> "np.floating[Any]":
    """Return a time as a float of its own precision."""
    given = np.asarray(time)
    if given.ndim or given.dtype.kind not in "iuf":
        raise TypeError(f"the time must be one real number, not {time!r}")
    if not math.isfinite(given) or (given.dtype.kind != "f" and float(given) != int(given)):
        raise ValueError(f"the time must be a finite number that float64 holds, not {time}")
    value: np.floating[Any] = (given.dtype.type if given.dtype in ("f2", "f4") else np.float64)(
        given
    )
    return value


def place(contents: Contents, time: "np.floating[Any]", running: bool) -> tuple[int, bool]:
    """Return the number of steps before a time, and whether the next one has that time.

    A ``running`` series has just written its last step, so the next may be as close as it likes.
    """

    def at(index: int) -> float:
        return contents.times(index, index + 1)[0]

    value, length = float(time), contents.length
    slack = 4 * math.ulp(value)
    if not length or (running and value - at(length - 1) > slack):
        return length, False
    index = bisect_left(range(length), value, key=at)
    first = max(index - 2, 0)
    near = contents.times(first, min(index + 2, length))
    step = min(np.diff(near).tolist(), default=0.0)
    slack = max(slack, min(ROUNDING * abs(value), OF_STEP * step))
    closest = min(near, key=lambda stored: abs(stored - value))
    with np.errstate(over="ignore"):
        same = abs(closest - value) <= slack or bool(type(time)(closest) == time)
    return first + near.index(closest) if same else index, same
