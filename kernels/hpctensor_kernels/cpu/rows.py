"""Runs all the passes of a program over one row before the next, so that the row stays in cache.

Where the blocks are too large for the cache, the next row is fetched while this one is computed,
and results go straight to memory, which saves reading the lines that they overwrite.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import compiler, threads, trampoline
from hpctensor_kernels.cpu.caches import LINE, UNCACHED_BYTES
from hpctensor_kernels.cpu.code import SCALAR_BYTES, Code, Int, Variable
from hpctensor_kernels.cpu.lanes import Lanes
from hpctensor_kernels.cpu.launch import THREAD_POINTS
from hpctensor_kernels.expr import Expr, where
from hpctensor_kernels.folds import COLUMN, LENGTH, RowProgram, RowStrides

#: Blocks of this size stream, if their rows fit in the second-level cache or take one pass.
STREAM_BYTES, ROW_BYTES = UNCACHED_BYTES, 1 << 18
_AHEAD = 4096

#: Each fold's identity and step. This maximum passes over a NaN, and so is one instruction.
_FOLDS: dict[str, tuple[float, Callable[[Expr, Expr], Expr]]] = {
    "add": (0, Expr.__add__),
    "maximum": (-math.inf, lambda total, value: where(value > total, value, total)),
}


def bind(program: RowProgram, rows: RowStrides) -> Callable[..., None] | None:
    """Return the kernel, or None if there are so few rows that threads have to share them."""
    count, length, first = math.prod(rows.loops), rows.length, program.loads[0].dtype
    workers = max(1, min(threads.count, count * length // THREAD_POINTS))
    if count < workers and program.passes:
        return None
    stream = count * length * first.itemsize >= STREAM_BYTES and (
        not program.passes or length * first.itemsize <= ROW_BYTES
    )
    address, layout = _compiled(program, stream), [*rows.loops[1:], length, *sum(rows.steps, ())]
    parks = stream and any(node.op == "parked" for node in program.nodes)
    by_rows = count >= workers * (1 if program.passes else 8)

    def share(k: int) -> Callable[..., None]:
        part = [(count if by_rows else length) * j // workers for j in (k, k + 1)]
        words = [*part, 0, length, *layout] if by_rows else [0, count, *part, *layout]
        arrays, params = 1 + len(program.loads) + len(program.results), program.params
        return trampoline.function(
            arrays, [x.dtype for x in params], trampoline.entry(address, words)
        )

    runs = [share(k) for k in range(workers)]
    if workers == 1 and not parks:
        return partial(runs[0], np.empty(0, first))
    return lambda *args: threads.share(
        [partial(run, np.empty(length * parks, first), *args) for run in runs]
    )


@lru_cache(maxsize=256)
def _compiled(program: RowProgram, stream: bool) -> int:
    order = {node: k for k, node in enumerate(program.nodes)}
    text = [
        (x.op, x.dtype.char, str(x.value), x in program.varying, [order[arg] for arg in x.args])
        for x in order
    ]
    roots = [[order[x] for x in nodes] for nodes in (program.results, *program.passes)]
    loads = [(x.dtype.char, x in program.varying) for x in program.loads]
    return compiler.address(
        (text, roots, loads, stream), lambda name: _Body(program, stream, Code(name)).printed()
    )


class _Body:
    """Emits the loop over rows. A vector is one cache line of the first operand."""

    def __init__(self, program: RowProgram, stream: bool, code: Code) -> None:
        self.program, self.stream, self.code = program, stream, code
        self.itemsize = program.loads[0].dtype.itemsize
        self.scalar, self.vector = Lanes(code, 0), Lanes(code, LINE // self.itemsize)
        #: The values of the current row, and where it starts in the arrays that vary along it.
        self.values: dict[Expr, Any] = {}
        self.starts: dict[Expr, Int] = {}
        #: The start of the next row, for each load that varies.
        self.following: dict[Expr, Int] = {}

    def printed(self) -> str:
        """Return the kernel. Its arrays are a row of scratch, the loads and the results."""
        program, code, scalar = self.program, self.code, self.scalar
        entry, bases, scalars = code.args
        first, last, left, right, middle, inner, length, *steps = (
            entry[2 + k] for k in range(7 + 3 * len(program.loads))
        )
        self.length = length
        with code.range(first, last) as row:
            self.values = {
                x: scalar.load(scalars + x.value * SCALAR_BYTES, x.dtype) for x in program.params
            }
            self.values[LENGTH] = code.builder.sitofp(length.value, scalar.type(LENGTH.dtype))
            plane = row // inner
            index = plane // middle, plane % middle, row % inner
            for k, load in enumerate(program.loads):
                start = bases[1 + k]
                for i, step in zip(index, steps[3 * k : 3 * k + 3], strict=True):
                    start += i * step
                if load in program.varying:
                    self.starts[load], self.following[load] = start, start + steps[3 * k + 2]
                else:
                    self.values[load] = scalar.load(start, load.dtype)
            places = {
                x: bases[k] + (row * length if x in program.varying else row) * x.dtype.itemsize
                for k, x in enumerate(program.results, 1 + len(program.loads))
            }
            self.park = bases[0] if self.stream else places[program.results[0]]
            for number, folds in enumerate(program.passes):
                self.fold(number, folds)
            for x, place in places.items():
                if x in program.varying:
                    self.store(x, place, left, right)
                else:
                    scalar.store(place, scalar.evaluate([x], self.values)[0], x.dtype)
        if self.stream:
            code.builder.fence("seq_cst")
        return code.finish()

    def points(self, number: int, roots: Sequence[Expr]) -> Callable[[Int, Any], list[Any]]:
        """Return what emits the values of some nodes, in a pass, from a column on and under a mask."""
        program, vector = self.program, self.vector
        inputs, starts = program.inputs(roots), dict(self.starts)
        fixed = [x for x in inputs if x not in program.varying]
        splats = map(vector.splat, self.scalar.evaluate(fixed, self.values))
        known = dict(zip(fixed, splats, strict=True))

        def emit(column: Int, mask: Any) -> list[Any]:
            values = {**known, COLUMN: vector.columns(column)}
            for x, start in starts.items():  # LLVM drops the loads that a pass doesn't use.
                at = start + column * x.dtype.itemsize
                whole = mask is None
                values[x] = (
                    vector.load(at, x.dtype) if whole else vector.load_some(at, x.dtype, mask)
                )
            found = vector.evaluate(roots, values)
            for x in program.nodes:
                if x.op == "parked" and x in values and x not in starts:
                    self.write(self.park + column * self.itemsize, values[x], x, mask, False)
                    self.starts[x] = self.park
            if self.stream and mask is None:
                self.fetch(number, column)
            return found

        return emit

    def write(self, place: Int, value: Any, x: Expr, mask: Any, stream: bool) -> None:
        if mask is not None:
            self.vector.store_some(place, value, x.dtype, mask)
        elif stream:
            self.vector.stream(place, value)
        else:
            self.vector.store(place, value, x.dtype)

    def fetch(self, number: int, column: Int) -> None:
        """Prefetch. The passes after the first, which reads this row, share out the next one."""
        later = len(self.program.passes)
        for x, following in self.following.items():
            if not later:
                self.vector.prefetch(self.starts[x] + _AHEAD + column * x.dtype.itemsize)
            elif number:
                done = (column + self.length * (number - 1)) // later
                self.vector.prefetch(following + done * x.dtype.itemsize)

    def whole(self, start: Int, stop: Int, body: Callable[[Int, Any], None]) -> None:
        """Emit a body for each whole vector of a range of columns, and then for the rest."""
        count = self.vector.count
        end = stop - ((stop - start) & (count - 1))
        with self.code.range(start, end, count) as column:
            body(column, None)
        self.part(end, stop, body)

    def part(self, start: Int, stop: Int, body: Callable[[Int, Any], None]) -> None:
        """Emit a body for less than a vector."""
        with self.code.builder.if_then(start < stop):
            body(start, self.vector.between(start * 0, stop - start))

    def fold(self, number: int, folds: list[Expr]) -> None:
        vector, (identity, combine) = self.vector, _FOLDS[folds[0].value]
        emit = self.points(number, [x.args[0] for x in folds])
        idle = [vector.emit(x.like(identity), []) for x in folds]
        totals = [Variable(self.code, value) for value in idle]

        def body(column: Int, mask: Any) -> None:
            for x, total, value, none in zip(folds, totals, emit(column, mask), idle, strict=True):
                value = value if mask is None else vector.select(mask, value, none)
                total.set(vector.apply(combine, x.dtype, total.get(), value))

        self.whole(self.length * 0, self.length, body)
        for x, total in zip(folds, totals, strict=True):
            self.values[x] = vector.across(combine, x.dtype, total.get())

    def store(self, x: Expr, place: Int, start: Int, stop: Int) -> None:
        emit, size = self.points(len(self.program.passes), [x]), x.dtype.itemsize
        stream = self.stream and size >= self.itemsize  # Or a vector would not fill a line.

        def body(column: Int, mask: Any) -> None:
            self.write(place + column * size, emit(column, mask)[0], x, mask, stream)

        if stream:
            aligned = (start + (-(place + start * size) & (LINE - 1)) // size).at_most(stop)
            self.part(start, aligned, body)
            start = aligned
        self.whole(start, stop, body)
