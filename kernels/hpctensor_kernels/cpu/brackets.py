"""Sorting only the values that lie within some brackets, which costs about as much as a copy."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from hpctensor_kernels.cpu.pool import POOL

#: The dtypes that have a kernel, by their characters.
DTYPES = "ilqILQfd"

# Each value is written at both ends, and one end advances, so the only branch is rarely taken.
# NaN goes to the back. Unsigned indices need no wrap-around.
_SOURCE = """
from numba import uint64 as u

def kernel(values, low, high, out, within):
    front, back, count = 0, values.size - 1, 0
    for i in range(values.size):
        x = values[u(i)]
        out[u(front)] = x
        out[u(back)] = x
        below, reached = x < low, x <= high
        front += below
        back -= 1 - reached
        if below != reached:
            within[u(count)] = x
            count += 1
    return front, count
"""


@cache
def _kernel(dtype: "np.dtype[Any]") -> Callable[..., tuple[int, int]]:
    import numba

    from hpctensor_kernels.cpu.compiler import build

    element = numba.from_dtype(dtype)
    return build(_SOURCE, (element[::1], element, element, element[::1], element[::1]))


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
    front, count = _kernel(part.dtype)(source, lows[middle], highs[middle], part, spare)
    spare[:count].sort()
    part[front : front + count] = spare[:count]
    for side, rest in (
        (part[:front], slice(middle)),
        (part[front + count :], slice(middle + 1, None)),
    ):
        if len(lows[rest]):
            spare[: side.size] = side  # The kernel overwrites only what it has read of this.
            _divide(spare[: side.size], side, spare, lows[rest], highs[rest])
