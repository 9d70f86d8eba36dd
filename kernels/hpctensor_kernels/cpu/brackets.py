"""Sorting only the values that lie within some brackets, which costs about as much as a copy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hpctensor_kernels.cpu.pool import POOL

#: The dtypes that have a kernel, by their characters.
DTYPES = "ilqILQfd"

# Each value is written at both ends, and one end advances, so the only branch is rarely taken.
# NaN goes to the back.
_SOURCE = """
def kernel(values, out, within, counts, size, low, high):
    front, back, count = 0, size - 1, 0
    for i in range(size):
        x = values[i]
        out[front] = x
        out[back] = x
        below, reached = x < low, x <= high
        front += below
        back -= 1 - reached
        if below != reached:
            within[count] = x
            count += 1
    counts[0], counts[1] = front, count
"""


@cache
def _kernel(dtype: "np.dtype[Any]") -> Callable[..., None]:
    from hpctensor_kernels.cpu import handwritten

    return handwritten.build(_SOURCE, (dtype, dtype, dtype, np.int64), (np.int64, dtype, dtype))


def sorted_within(values: Any, lows: Any, highs: Any) -> Any:
    """Return a copy of a line in which each value within a bracket is in its sorted place.

    The others lie on the proper side of each bracket. Both bounds must ascend, without NaN.
    """
    out, spare = (POOL.empty(values.shape, values.dtype) for _ in range(2))
    _divide(np.ascontiguousarray(values), out, spare, lows, highs)
    return out


def _divide(source: Any, part: Any, spare: Any, lows: Any, highs: Any) -> None:
    # Not a closure: one that calls itself is a cycle, and keeps its arrays until a collection.
    middle = len(lows) // 2
    counts = np.empty(2, np.int64)
    _kernel(part.dtype)(source, part, spare, counts, source.size, lows[middle], highs[middle])
    front, count = counts.tolist()
    spare[:count].sort()
    part[front : front + count] = spare[:count]
    for side, rest in (
        (part[:front], slice(middle)),
        (part[front + count :], slice(middle + 1, None)),
    ):
        if len(lows[rest]):
            spare[: side.size] = side  # The kernel overwrites only what it has read of this.
            _divide(spare[: side.size], side, spare, lows[rest], highs[rest])
