"""Merging sorted runs. Numba loads only for long ones."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from hpctensor_kernels.cpu.pool import POOL

#: Below this length, NumPy's own merge costs less than loading a kernel.
COMPILED_LENGTH = 1 << 16

# A step waits for the load that the last one chose, so both ends advance at once, without branches.
# Neither can overrun in as many steps as the shorter run has. Unsigned indices need no wrap-around.
_SOURCE = """
from numba import uint64 as u

def kernel(a, b, out):
    i, j, m, n = 0, 0, a.size - 1, b.size - 1
    while i <= m and j <= n:
        for _ in range(min(m - i, n - j) + 1):
            x, y = a[u(i)], b[u(j)]
            second = y < x
            out[u(i + j)] = y if second else x
            i += 1 - second
            j += second
            x, y = a[u(m)], b[u(n)]
            first = y < x
            out[u(m + n + 1)] = x if first else y
            m -= first
            n -= 1 - first
    for k in range(i, m + 1):
        out[u(k + j)] = a[u(k)]
    for k in range(j, n + 1):
        out[u(k + i)] = b[u(k)]
"""


@cache
def _kernel(dtype: "np.dtype[Any]") -> Callable[..., None]:
    import numba

    from hpctensor_kernels.cpu.compiler import build

    return build(_SOURCE, (numba.from_dtype(dtype)[::1],) * 3)


def _merge_pair(a: Any, b: Any, out: Any) -> None:
    m, n = (
        run.searchsorted(run.dtype.type("nan")) if run.dtype.kind == "f" else run.size
        for run in (a, b)
    )
    _kernel(out.dtype)(a[:m], b[:n], out)
    np.concatenate([a[m:], b[n:]], out=out[m + n :])


def merged(runs: Any, lengths: Sequence[int]) -> Any:
    """Stably merge the sorted runs that fill a contiguous array, which is used up. NaN comes last."""
    if runs.size < COMPILED_LENGTH or runs.dtype.char not in "ilqILQfd":
        runs.sort(kind="stable")
        return runs
    bounds = sorted({0, *accumulate(lengths)})
    while len(bounds) > 2:
        out = POOL.empty(runs.shape, runs.dtype)
        bounds += bounds[-1:] * (1 - len(bounds) % 2)
        for (start, stop), middle in zip(pairwise(bounds[::2]), bounds[1::2], strict=True):
            _merge_pair(runs[start:middle], runs[middle:stop], out[start:stop])
        runs, bounds = out, bounds[::2]
    return runs
