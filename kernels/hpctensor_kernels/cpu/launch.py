"""Binds a kernel to loop nests: picks the loops to compile, builds their table, and uses threads."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numba import from_dtype, types

from hpctensor_kernels.cpu import compiler, printer, threads
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.loops import Nest, Sweep, sweep

#: Waking a thread pays from about this many points.
THREAD_POINTS = 1 << 17
_PARTS_A_THREAD = 8
#: How much of a plane a stencil sweeps before the next, so that it finds its neighbours in the cache.
STRIP_BYTES = 96 << 10


def bind(
    kernel: Kernel, nests: Sequence[Nest], strides: Sequence[tuple[int, ...]]
) -> Callable[..., None]:
    """Return a function of the kernel's arrays and params that runs it over all the nests.

    The arrays must have these strides. An array that is reduced into is dense and is not read
    otherwise, and holds the reduction's identity, or a partial result, beforehand.
    """
    lead = next((item.access for item in kernel.stores if item.combine is None), 0)
    sweeps = [sweep(nest, strides, lead) for nest in nests]
    # Always two loops or more, so that whether rows happen to join compiles nothing new.
    loops = max(2, *(len(nest.shape) for nest in nests))
    kernel, motions = specialised(kernel, sweeps)
    arrays = [
        types.Array(from_dtype(d), len(s), "A", readonly=True)
        for d, s in zip(kernel.arrays, strides, strict=True)
    ]
    signature = (types.Array(types.int64, 2, "C"), *arrays, *map(from_dtype, kernel.params))
    run = compiler.build(printer.source(kernel, motions, loops), signature)

    sweeps = [strip for whole in sweeps for strip in _strips(whole)]
    parts = sum(math.prod(s.shape) for s in sweeps) // THREAD_POINTS
    if min(threads.count, parts) <= 1:
        return partial(run, table_of(sweeps, loops))
    totals = {sweeps[0].arrays[item.access]: item.combine for item in kernel.stores if item.combine}
    # Spare parts let a thread that starts late, or shares its core, do less. Each costs a total.
    parts = min(parts, threads.count * (1 if totals else _PARTS_A_THREAD))
    tables = [table_of([_share(s, k, parts) for s in sweeps], loops) for k in range(parts)]
    if not totals:
        return lambda *args: threads.share([partial(run, table, *args) for table in tables])

    def run_on_threads(*args: Any) -> None:
        calls = [[table, *args] for table in tables]
        for array, how in totals.items():
            for call in calls[1:]:
                start = {"add": -0.0, "multiply": 1}.get(how, args[array])
                call[1 + array] = np.full_like(args[array], start)
        threads.run_all(run, calls)
        for array, how in totals.items():
            for call in calls[1:]:
                getattr(np, how)(args[array], call[1 + array], out=args[array])

    return run_on_threads


def specialised(kernel: Kernel, sweeps: list[Sweep]) -> tuple[Kernel, tuple[str, ...]]:
    """Return the kernel to print for some sweeps, and how each access moves in the inner loop."""
    motions = (_motion(sweeps, k, dtype.itemsize) for k, dtype in enumerate(kernel.accesses))
    return _in_place(kernel, sweeps), tuple(motions)


def _in_place(kernel: Kernel, sweeps: list[Sweep]) -> Kernel:
    """Make a store use the very pointer that loads the same elements.

    Given two pointers, LLVM tests at run time whether they overlap, and then takes its scalar loop.
    """
    paths = [
        (dtype, [(s.arrays[k], s.offsets[k], s.strides[k]) for s in sweeps])
        for k, dtype in enumerate(kernel.accesses)
    ]
    stores = (item._replace(access=paths.index(paths[item.access])) for item in kernel.stores)
    return replace(kernel, stores=tuple(stores))


def _motion(sweeps: list[Sweep], access: int, itemsize: int) -> str:
    steps = {s.strides[access][-1] for s in sweeps if s.shape[-1] > 1}
    return (
        printer.UNIT if steps <= {itemsize} else printer.FIXED if steps == {0} else printer.STRIDED
    )


def _strips(whole: Sweep) -> list[Sweep]:
    """Cut the planes of a sweep that reads one array in several places."""
    if len(whole.shape) < 3 or len(set(whole.arrays)) > len(whole.arrays) - 2:
        return [whole]
    n, row = whole.shape[1], math.prod(whole.shape[2:]) * max(abs(s[-1]) for s in whole.strides)
    rows = max(STRIP_BYTES // max(row, 1), 8)
    return [whole.part(1, first, min(first + rows, n)) for first in range(0, n, rows)]


def _share(whole: Sweep, worker: int, workers: int) -> Sweep:
    """Return one thread's part of the outermost loop that is long enough to divide evenly."""
    loop = max(range(len(whole.shape)), key=lambda k: min(whole.shape[k], 8 * workers))
    n = whole.shape[loop]
    return whole.part(loop, n * worker // workers, n * (worker + 1) // workers)


def table_of(sweeps: list[Sweep], loops: int) -> "np.ndarray[Any, Any]":
    """Return the table that printed kernels read, with a row for each sweep."""
    rows = []
    for shape, arrays, offsets, strides in sweeps:
        unused = loops - len(shape)
        row = [1] * unused + list(shape)
        for array, offset, steps in zip(arrays, offsets, strides, strict=True):
            row += [array, offset, *[0] * unused, *steps]
        rows.append(row)
    return np.array(rows, np.int64)
