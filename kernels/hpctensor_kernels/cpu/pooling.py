"""Sums and maxima over the windows of blocks with shape (images, channels, one to three dims).

Windows are short and uneven, so a vector holds one window in several channels.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import threads
from hpctensor_kernels.cpu.pool import POOL
from hpctensor_kernels.windows import Runs

_LANES, _THREAD_ELEMENTS = 8, 1 << 18
_INDEX, _SUM = np.dtype(np.int64), np.dtype(np.float64)


def sums(x: Any, runs: Sequence[Runs]) -> Any:
    """Return the sum of each window."""
    return _pooled(x, runs, False)[0]


def maxima(x: Any, runs: Sequence[Runs]) -> tuple[Any, Any]:
    """Return each window's maximum, and its flat index within the channel.

    That is the first of equal values, or the last NaN. An empty window has -inf, and any index.
    """
    return _pooled(x, runs, True)


def _pooled(x: Any, runs: Sequence[Runs], largest: bool) -> tuple[Any, Any]:
    shape = (*x.shape[:2], *(len(run.starts) for run in runs))
    values, indices = POOL.empty(shape, x.dtype), POOL.empty(shape if largest else (0,), _INDEX)
    one = Runs(np.zeros(1, _INDEX), np.ones(1, _INDEX), 1)
    runs, sides = (one, one, *runs)[-3:], (1, 1, *x.shape[2:])[-3:]
    steps = [math.prod(sides[d + 1 :]) for d in range(3)]
    tables = [
        np.stack([run.starts, run.starts + run.counts * run.step], 1).astype(_INDEX) * step
        for run, step in zip(runs, steps, strict=True)
    ]
    planes = math.prod(shape[:2])
    workers = max(min(threads.count, planes // _LANES, x.size // _THREAD_ELEMENTS), 1)
    kernel = partial(
        _kernel(x.dtype.char, largest, _LANES * (planes >= _LANES)),
        np.ascontiguousarray(x), values, indices, *tables, *map(len, tables),
        *(run.step * step for run, step in zip(runs, steps, strict=True)), math.prod(sides),
    )  # fmt: skip
    shares = [(planes * k // workers, planes * (k + 1) // workers) for k in range(workers)]
    threads.run_all(kernel, shares)
    return values, indices


@cache
def _kernel(char: str, largest: bool, lanes: int) -> Callable[..., None]:
    from hpctensor_kernels.cpu import compiler, trampoline

    printed = partial(_printed, np.dtype(char), largest, lanes)
    address = compiler.address(("pooling", char, largest, lanes), printed)
    return trampoline.function(6, [_INDEX] * 9, trampoline.entry(address))


def _printed(dtype: "np.dtype[Any]", largest: bool, lanes: int, name: str) -> str:
    from hpctensor_kernels.cpu.code import Code, Variable
    from hpctensor_kernels.cpu.lanes import Lanes
    from hpctensor_kernels.expr import const

    code, size = Code(name), dtype.itemsize
    vector, (_, bases, scalars) = Lanes(code, lanes), code.args
    x, values, indices, *tables = (bases[k] for k in range(6))
    *numbers, elements, first, last = (scalars[2 * k] for k in range(9))
    counts, steps = numbers[:3], numbers[3:]
    positions = counts[0] * counts[1] * counts[2]
    with code.range(first, last, lanes or 1) as plane, ExitStack() as windows:
        plane = plane.at_most(last - (lanes or 1))  # The last vector overlaps the one before.
        image, out = x + plane * elements * size, Variable(code, plane * positions)
        bounds = []
        for table, count in zip(tables, counts, strict=True):
            at = windows.enter_context(code.range(0, count))
            bounds.append((table[at * 2], table[at * 2 + 1]))
        total = Variable(
            code, vector.emit(const(-np.inf, dtype) if largest else const(0, _SUM), [])
        )
        where = Variable(code, vector.splat((bounds[0][0] + bounds[1][0] + bounds[2][0]).value))
        with ExitStack() as taps:
            index: Any = 0
            for (start, stop), step in zip(bounds, steps, strict=True):
                index = taps.enter_context(code.range(start + index, stop + index, step))
            value = vector.load(image + index * size, dtype, elements * size)
            if largest:
                wins = vector.apply(lambda a, b: (a > b) | a.ne(a), dtype, value, total.get())
                total.set(vector.select(wins, value, total.get()))
                where.set(vector.select(wins, vector.splat(index.value), where.get()))
            else:
                wide = vector.apply(lambda a: a.cast(_SUM), dtype, value)
                total.set(code.builder.fadd(total.get(), wide))
        made = total.get() if largest else vector.apply(lambda a: a.cast(dtype), _SUM, total.get())
        vector.store(values + out.get() * size, made, dtype, positions * size)
        if largest:
            vector.store(indices + out.get() * 8, where.get(), _INDEX, positions * 8)
        out.set(out.get() + 1)
    return code.finish()
