"""Solving many tridiagonal systems at once, with partial pivoting, a tile of lines to a vector."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import threads
from hpctensor_kernels.cpu.pool import POOL

#: The number of lines in a tile.
LINES = 16
#: A thread needs this many elements to be worth starting.
_THREAD_ELEMENTS = 1 << 16

# A tile is copied into `tile`, where a row of the system has four slots of LINES values each: the
# three diagonals and the right-hand side. Elimination leaves the row of U there, with its second
# superdiagonal in the first slot. The pivot is selected and not branched on, so the loops vectorise.
# `layout` has six numbers for each dim, the solved one last: its extent, and each array's stride.
# `lanes` is LINES again, for loops that LLVM would unroll, and not vectorise, if it knew their length.
_SOURCE = f"""
import numpy as np

W, ROW, RUN = {LINES}, {4 * LINES}, 32

def kernel(lower, diagonal, upper, b, x, tile, layout, starts, singular, dims, lanes, first, last):
    along, zeros = 6 * (dims - 1), 0
    n = layout[along]
    for line in range(first, last, W):
        for w in range(lanes):
            rest = min(line + w, last - 1)  # A short tile repeats its last line.
            for k in range(5):
                starts[k * W + w] = 0
            for dim in range(dims - 2, -1, -1):
                rest, at = rest // layout[6 * dim], rest % layout[6 * dim]
                for k in range(5):
                    starts[k * W + w] += at * layout[6 * dim + 1 + k]
        for slot in range(4):
            source = lower if slot == 0 else diagonal if slot == 1 else upper if slot == 2 else b
            step, to = layout[along + 1 + slot], slot * W
            start, gap = starts[to], starts[to + 1] - starts[to]  # Or -1, if lines are unevenly spaced.
            for w in range(2, lanes):
                if starts[to + w] - starts[to + w - 1] != gap:
                    gap = -1
            if gap == 0:
                for i in range(n):
                    value = source[start + i * step]
                    for w in range(W):
                        tile[i * ROW + to + w] = value
            elif gap == 1:
                for i in range(n):
                    for w in range(lanes):
                        tile[i * ROW + to + w] = source[start + i * step + w]
            else:
                for run in range(0, n, RUN):
                    for w in range(lanes):
                        start = starts[to + w]
                        for i in range(run, min(run + RUN, n)):
                            tile[i * ROW + to + w] = source[start + i * step]
        end = (n - 1) * ROW
        for w in range(W):
            tile[end + 2 * W + w] = 0
        for row in range(0, end, ROW):
            for w in range(W):
                at, to = row + w, row + ROW + w
                p0, p1, p2, p3 = tile[at + W], tile[at + 2 * W], ZERO, tile[at + 3 * W]
                q0, q1, q2, q3 = tile[to], tile[to + W], tile[to + 2 * W], tile[to + 3 * W]
                if abs(q0.real) + abs(q0.imag) > abs(p0.real) + abs(p0.imag):
                    p0, p1, p2, p3, q0, q1, q2, q3 = q0, q1, q2, q3, p0, p1, p2, p3
                zeros += p0 == 0
                factor = np.divide(q0, p0)
                tile[at], tile[at + W], tile[at + 2 * W], tile[at + 3 * W] = p2, p0, p1, p3
                tile[to + W] = q1 - factor * p1
                tile[to + 2 * W] = q2 - factor * p2
                tile[to + 3 * W] = q3 - factor * p3
        for w in range(W):
            zeros += tile[end + W + w] == 0
            tile[end + w] = tile[end + ROW + 3 * W + w] = tile[end + 2 * ROW + 3 * W + w] = 0
        for row in range(end, -1, -ROW):
            for w in range(lanes):
                at = row + w
                known = tile[at + 2 * W] * tile[at + ROW + 3 * W] + tile[at] * tile[at + 2 * ROW + 3 * W]
                tile[at + 3 * W] = np.divide(tile[at + 3 * W] - known, tile[at + W])
        step = layout[along + 5]
        if step == 1:
            for run in range(0, n, RUN):
                for w in range(lanes):
                    start = starts[4 * W + w]
                    for i in range(run, min(run + RUN, n)):
                        x[start + i] = tile[i * ROW + 3 * W + w]
        else:
            for i in range(n):
                for w in range(lanes):
                    x[starts[4 * W + w] + i * step] = tile[i * ROW + 3 * W + w]
    singular[0] = zeros
"""


@cache
def _kernel(dtype: "np.dtype[Any]") -> Callable[..., None]:
    from hpctensor_kernels.cpu import handwritten

    source = f"{_SOURCE}\nZERO = np.{dtype.name}(0)\n"
    return handwritten.build(source, [dtype] * 6 + [np.int64] * 3, [np.int64] * 4)


def solve(diagonals: Sequence[Any], b: Any, axis: int) -> Any:
    """Return the solutions along an axis, or None if a system is singular.

    The three diagonals have the dtype of ``b``, which is not empty, and broadcast to its shape.
    """
    x, n = POOL.empty(b.shape, b.dtype), b.shape[axis]
    given = [
        a if a.flags.aligned and not np.any(np.mod(a.strides, a.itemsize)) else a.copy()
        for a in (*diagonals, b)
    ]
    arrays = [*(np.broadcast_to(a, b.shape) for a in given), x]
    dims = [*(dim for dim in range(b.ndim) if dim != axis), axis]
    layout = np.array([[b.shape[d], *(a.strides[d] // a.itemsize for a in arrays)] for d in dims])
    lines, count = b.size // n, max(1, min(threads.count, b.size // _THREAD_ELEMENTS))
    share = LINES * math.ceil(lines / LINES / count)
    kernel, singular = _kernel(b.dtype), np.zeros(count, np.int64)

    def run(job: int) -> None:
        tile, starts = POOL.empty((n + 2, 4, LINES), b.dtype), np.empty((5, LINES), np.int64)
        bounds = job * share, min((job + 1) * share, lines)
        kernel(*arrays, tile, layout, starts, singular[job:], b.ndim, LINES, *bounds)

    threads.share([partial(run, job) for job in range(count)])
    return None if singular.any() else x
