"""Binds a kernel to loop nests: picks the loops to compile, builds their table, and uses threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import printer, threads, trampoline
from hpctensor_kernels.cpu.lanes import NEAR
from hpctensor_kernels.cpu.variants import bypasses_cache, steps_of, variant_for
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.loops import Nest, Sweep, sweep

#: Waking a thread pays from about this many points.
THREAD_POINTS = 1 << 17
_PARTS_A_THREAD = 8
#: How much of a plane a stencil sweeps before the next, so that it finds its neighbours in the cache.
STRIP_BYTES = 96 << 10
#: That is for a stencil that reads so many planes again, as one of order 8 does. More get less each.
_STRIP_PLANES = 8
#: The points of a column that are done before its neighbour, which shares their cache lines.
_COLUMN = 256


def bind(
    kernel: Kernel, nests: Sequence[Nest], strides: Sequence[tuple[int, ...]]
) -> Callable[..., None]:
    """Return a function of the kernel's arrays and params that runs it over all the nests.

    The arrays must have these strides. An array that is reduced into is dense and is not read
    otherwise, and holds the reduction's identity, or a partial result, beforehand.
    """
    lead = next((item.access for item in kernel.stores if item.combine is None), 0)
    sweeps = [sweep(nest, strides, lead) for nest in nests]
    if all(item.combine != "multiply" for item in kernel.stores):  # A product keeps its order.
        sweeps = [piece for whole in sweeps for piece in _columns(whole)]
    # Always two loops or more, so that whether rows happen to join compiles nothing new.
    loops = max(2, *(len(nest.shape) for nest in nests))
    parts = max(sum(math.prod(s.shape) for s in sweeps) // THREAD_POINTS, 1)
    totals = {sweeps[0].arrays[item.access]: item.combine for item in kernel.stores if item.combine}
    # Spare parts let a thread that starts late, or shares its core, do less. Each costs a total.
    spare = 1 if totals or threads.count == 1 else _PARTS_A_THREAD
    tables = _tables(kernel, sweeps, loops, min(parts, threads.count * spare))
    runs = [trampoline.function(len(kernel.arrays), kernel.params, table) for table in tables]
    if len(runs) == 1:
        return runs[0]
    if not totals:
        return lambda *args: threads.share([partial(run, *args) for run in runs])

    def run_on_threads(*args: Any) -> None:
        calls = [list(args) for _ in runs]
        for array, how in totals.items():
            for call in calls[1:]:
                start = {"add": -0.0, "multiply": 1}.get(how, args[array])
                call[array] = np.full_like(args[array], start)
        threads.share([partial(run, *call) for run, call in zip(runs, calls, strict=True)])
        for array, how in totals.items():
            for call in calls[1:]:
                getattr(np, how)(args[array], call[array], out=args[array])

    return run_on_threads


def _columns(whole: Sweep) -> Iterator[Sweep]:
    """Turn many very short rows, as of an ``(n, 3)`` array, into columns of a few hundred points."""
    *outer, n, width = (0, *whole.shape)
    if not (1 < width <= NEAR and n >= _COLUMN):
        yield whole
        return
    loop, (count, rest) = len(whole.shape) - 2, divmod(n, _COLUMN)
    strides = tuple((*by[:-2], by[-2] * _COLUMN, by[-2]) for by in whole.strides)
    for column in (whole.part(loop + 1, k, k + 1) for k in range(width)):
        yield column._replace(shape=(*outer[1:], count, _COLUMN), strides=strides)
        if rest:
            last = column.part(loop, n - rest, n)
            yield last._replace(shape=(*outer[1:], 1, rest), strides=strides)


def _tables(kernel: Kernel, sweeps: list[Sweep], loops: int, parts: int) -> list[list[int]]:
    """Return a table for each of so many parts of the work."""
    alike: dict[tuple[int | None, ...], list[Sweep]] = {}
    for whole in sorted(sweeps, key=lambda s: (s.shape[-1] == 1, -math.prod(s.shape))):
        steps = steps_of(kernel, whole)
        if whole.shape[-1] == 1:  # It fits the largest sweep's variant, as it does any.
            steps = next(iter(alike), steps)
        alike.setdefault(steps, []).append(whole)
    tables: list[list[int]] = [[] for _ in range(parts)]
    for group in alike.values():
        rows = list(_rows(group))
        shares = [[_share(pieces, k, parts) for pieces in rows] for k in range(parts)]
        lengths = {piece.shape[-1] for share in shares for pieces in share for piece in pieces}
        variant = variant_for(kernel, group, loops, lengths)
        if bypasses_cache(kernel, variant, sum(math.prod(whole.shape) for whole in group)):
            variant = variant._replace(nontemporal=True)
        address = printer.address(kernel, variant)
        for table, share in zip(tables, shares, strict=True):
            for pieces in share:
                table += printer.entry(address, pieces, loops)
    return tables


def _rows(sweeps: list[Sweep]) -> Iterator[list[Sweep]]:
    """Gather the sweeps that are pieces of the same rows, and cut them into strips."""
    groups: list[list[Sweep]] = []
    latest: dict[Any, list[Sweep]] = {}
    for piece in sorted(sweeps, key=lambda s: s.offsets[-1]):
        # The last access is a store, which lies in one array for all sweeps.
        strides = piece.strides[-1]
        group = latest.get(key := (piece.shape[:-1], strides[:-1]))
        if not group or len(strides) < 2 or piece.offsets[-1] - group[0].offsets[-1] >= strides[-2]:
            groups.append(group := [])
            latest[key] = group
        group.append(piece)
    for group in groups:
        yield from _strips(group)


def _strips(pieces: list[Sweep]) -> list[list[Sweep]]:
    """Cut the planes of sweeps that read one array in several places."""
    whole = max(pieces, key=lambda piece: piece.shape[-1])
    if len(whole.shape) < 3 or len(set(whole.arrays)) > len(whole.arrays) - 2:
        return [pieces]
    n, row = whole.shape[1], math.prod(whole.shape[2:]) * max(abs(s[-1]) for s in whole.strides)
    planes = 0
    for array in set(whole.arrays):
        uses = [k for k, other in enumerate(whole.arrays) if other == array and whole.strides[k][0]]
        reach = [whole.offsets[k] / whole.strides[k][0] for k in uses] or [0]
        planes += min(round(max(reach) - min(reach)), len(uses) - 1 if uses else 0)
    rows = max(STRIP_BYTES * _STRIP_PLANES // max(planes, _STRIP_PLANES) // max(row, 1), 8)
    rows = -(-n // -(-n // rows))
    return [[p.part(1, at, min(at + rows, n)) for p in pieces] for at in range(0, n, rows)]


def _share(pieces: list[Sweep], worker: int, workers: int) -> list[Sweep]:
    """Return one thread's part of the outermost loop that is long enough to divide evenly."""
    shape = max(piece.shape for piece in pieces)
    loop = max(range(len(shape)), key=lambda k: min(shape[k], 8 * workers))
    return [
        p.part(loop, p.shape[loop] * worker // workers, p.shape[loop] * (worker + 1) // workers)
        for p in pieces
    ]
