"""Runs all the passes of a program over one row before the next, so that the row stays in cache.

Where the blocks are too large for the cache, the next row is fetched while this one is computed,
and results go straight to memory, which saves reading the lines that they overwrite.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils as _cgutils

from hpctensor_kernels.cpu import compiler, threads
from hpctensor_kernels.cpu.intrinsics import intrinsic
from hpctensor_kernels.cpu.lanes import I64, Lanes
from hpctensor_kernels.cpu.launch import THREAD_POINTS
from hpctensor_kernels.expr import Expr
from hpctensor_kernels.folds import COLUMN, LENGTH, RowProgram, RowStrides

cgutils: Any = _cgutils

#: Blocks of this size stream, if their rows fit in the second-level cache or take one pass.
STREAM_BYTES, ROW_BYTES = 1 << 24, 1 << 18
_LINE, _AHEAD = 64, 4096

#: The body of each kernel, by the name that its source uses.
BODIES: dict[str, Any] = {}

_SOURCE = """
from hpctensor_kernels.cpu.intrinsics import address
from hpctensor_kernels.cpu.rows import BODIES
body = BODIES["{key}"]

def kernel(table, scratch, {arrays} {params}):
    body(address(table), address(scratch), ({addresses}), ({params}))
"""


def bind(program: RowProgram, rows: RowStrides) -> Callable[..., None] | None:
    """Return the kernel, or None if there are so few rows that threads have to share them."""
    count, length, first = math.prod(rows.loops), rows.length, program.loads[0].dtype
    workers = max(1, min(threads.count, count * length // THREAD_POINTS))
    if count < workers and program.passes:
        return None
    stream = count * length * first.itemsize >= STREAM_BYTES and (
        not program.passes or length * first.itemsize <= ROW_BYTES
    )
    run, layout = _compiled(program, stream), [*rows.loops[1:], length, *sum(rows.steps, ())]
    parks = stream and any(node.op == "parked" for node in program.nodes)
    by_rows = count >= workers * (1 if program.passes else 8)

    def table(k: int) -> "np.ndarray[Any, Any]":
        part = [(count if by_rows else length) * j // workers for j in (k, k + 1)]
        return np.array([*part, 0, length, *layout] if by_rows else [0, count, *part, *layout])

    tables = [table(k) for k in range(workers)]
    if workers == 1 and not parks:
        return partial(run, tables[0], np.empty(0, first))

    def launch(*args: Any) -> None:
        threads.run_all(run, [(t, np.empty(length * parks, first), *args) for t in tables])

    return launch


@cache
def _emitter() -> str:
    names = "rows.py", "lanes.py", "vectormath.py"
    return "".join(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in names)


@lru_cache(maxsize=256)
def _compiled(program: RowProgram, stream: bool) -> Callable[..., None]:
    order = {node: k for k, node in enumerate(program.nodes)}
    text = [
        (x.op, x.dtype.char, str(x.value), x in program.varying, [order[arg] for arg in x.args])
        for x in order
    ]
    roots = [[order[x] for x in nodes] for nodes in (program.results, *program.passes)]
    key = hashlib.sha256(f"{text} {roots} {stream} {_emitter()}".encode()).hexdigest()

    def body(typing: Any, table: Any, scratch: Any, blocks: Any, params: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
            unpacked = (cgutils.unpack_tuple(builder, arg) for arg in args[2:])
            _Body(program, stream, builder).emit(args[0], args[1], *unpacked)

        return types.void(table, scratch, blocks, params), emit

    BODIES.setdefault(key, intrinsic(body))
    arrays = [f"a{k}" for k in range(len(program.loads) + len(program.results))]
    source = _SOURCE.format(
        key=key,
        arrays="".join(f"{name}, " for name in arrays),
        addresses="".join(f"address({name}), " for name in arrays),
        params="".join(f"x{k}, " for k in range(len(program.params))),
    )
    signature = (
        types.int64[::1],
        from_dtype(program.loads[0].dtype)[::1],
        *(types.Array(from_dtype(x.dtype), 4, "A", readonly=True) for x in program.loads),
        *(from_dtype(x.dtype)[::1] for x in program.results),
        *[types.float64] * len(program.params),
    )
    return compiler.build(source, signature)


class _Body:
    """Emits the loop over rows. A vector is one cache line of the first operand."""

    def __init__(self, program: RowProgram, stream: bool, builder: Any) -> None:
        self.program, self.stream, self.builder = program, stream, builder
        self.itemsize = program.loads[0].dtype.itemsize
        self.scalar, self.vector = Lanes(builder, 0), Lanes(builder, _LINE // self.itemsize)
        #: The values of the current row, and where it starts in the arrays that vary along it.
        self.values: dict[Expr, Any] = {}
        self.starts: dict[Expr, Any] = {}
        #: The start of the next row, for each load that varies.
        self.following: dict[Expr, Any] = {}

    def at(self, start: Any, index: Any, size: int) -> Any:
        return self.builder.add(start, self.builder.mul(index, I64(size)))

    def emit(self, table: Any, scratch: Any, blocks: list[Any], params: list[Any]) -> None:
        program, builder = self.program, self.builder
        first, last, left, right, middle, inner, length, *steps = (
            self.scalar.load(self.at(table, I64(k), 8), np.dtype(np.int64))
            for k in range(7 + 3 * len(program.loads))
        )
        self.length = length
        with cgutils.for_range(builder, last, first) as loop:
            row = loop.index
            self.values = dict(zip(program.params, params, strict=True))
            self.values[LENGTH] = builder.sitofp(length, ir.DoubleType())
            plane = builder.udiv(row, inner)
            index = (
                builder.udiv(plane, middle),
                builder.urem(plane, middle),
                builder.urem(row, inner),
            )
            for k, load in enumerate(program.loads):
                start = blocks[k]
                for i, step in zip(index, steps[3 * k : 3 * k + 3], strict=True):
                    start = builder.add(start, builder.mul(i, step))
                if load in program.varying:
                    self.starts[load] = start
                    self.following[load] = builder.add(start, steps[3 * k + 2])
                else:
                    self.values[load] = self.scalar.load(start, load.dtype)
            places = {
                x: self.at(
                    block,
                    builder.mul(row, length) if x in program.varying else row,
                    x.dtype.itemsize,
                )
                for x, block in zip(program.results, blocks[len(program.loads) :], strict=True)
            }
            self.park = scratch if self.stream else places[program.results[0]]
            for number, folds in enumerate(program.passes):
                self.fold(number, folds)
            for x, place in places.items():
                if x in program.varying:
                    self.store(x, place, left, right)
                else:
                    self.scalar.store(place, self.scalar.evaluate([x], self.values)[0], x.dtype)
        if self.stream:
            builder.fence("seq_cst")

    def points(self, number: int, roots: Sequence[Expr]) -> Callable[[Any, Any], list[Any]]:
        """Return what emits the values of some nodes, in a pass, from a column on and under a mask."""
        program, vector = self.program, self.vector
        inputs, starts = program.inputs(roots), dict(self.starts)
        fixed = [x for x in inputs if x not in program.varying]
        splats = map(vector.splat, self.scalar.evaluate(fixed, self.values))
        known = dict(zip(fixed, splats, strict=True))

        def emit(column: Any, mask: Any) -> list[Any]:
            values = {**known, COLUMN: vector.columns(column)}
            for x, start in starts.items():  # LLVM drops the loads that a pass doesn't use.
                values[x] = vector.load(self.at(start, column, x.dtype.itemsize), x.dtype, mask)
            found = vector.evaluate(roots, values)
            for x in program.nodes:
                if x.op == "parked" and x in values and x not in starts:
                    vector.store(
                        self.at(self.park, column, self.itemsize), values[x], x.dtype, mask
                    )
                    self.starts[x] = self.park
            if self.stream and mask is None:
                self.fetch(number, column)
            return found

        return emit

    def fetch(self, number: int, column: Any) -> None:
        """Prefetch. The passes after the first, which reads this row, share out the next one."""
        builder, later = self.builder, len(self.program.passes)
        for x, following in self.following.items():
            if not later:
                ahead = builder.add(self.starts[x], I64(_AHEAD))
                self.vector.prefetch(self.at(ahead, column, x.dtype.itemsize))
            elif number:
                done = builder.udiv(self.at(column, self.length, number - 1), I64(later))
                self.vector.prefetch(self.at(following, done, x.dtype.itemsize))

    def whole(self, start: Any, stop: Any, body: Callable[[Any, Any], None]) -> None:
        """Emit a body for each whole vector of a range of columns, and then for the rest."""
        builder, count = self.builder, self.vector.count
        end = builder.sub(stop, builder.and_(builder.sub(stop, start), I64(count - 1)))
        with cgutils.for_range_slice(builder, start, end, I64(count)) as (column, _):
            body(column, None)
        self.part(end, stop, body)

    def part(self, start: Any, stop: Any, body: Callable[[Any, Any], None]) -> None:
        """Emit a body for less than a vector."""
        builder, vector = self.builder, self.vector
        with builder.if_then(builder.icmp_signed("<", start, stop)):
            body(start, builder.icmp_signed("<", vector.columns(start), vector.splat(stop)))

    def fold(self, number: int, folds: list[Expr]) -> None:
        builder, vector, how = self.builder, self.vector, folds[0].value
        emit = self.points(number, [x.args[0] for x in folds])
        idle = [vector.evaluate([x.like(0 if how == "add" else -math.inf)], {})[0] for x in folds]
        totals = [cgutils.alloca_once_value(builder, value) for value in idle]

        def body(column: Any, mask: Any) -> None:
            for place, value, identity in zip(totals, emit(column, mask), idle, strict=True):
                value = value if mask is None else builder.select(mask, value, identity)
                builder.store(vector.combine(how, builder.load(place), value), place)

        self.whole(I64(0), self.length, body)
        for x, place in zip(folds, totals, strict=True):
            self.values[x] = vector.across(how, builder.load(place))

    def store(self, x: Expr, place: Any, start: Any, stop: Any) -> None:
        builder, emit = self.builder, self.points(len(self.program.passes), [x])
        size = x.dtype.itemsize

        def body(column: Any, mask: Any) -> None:
            (value,) = emit(column, mask)
            self.vector.store(self.at(place, column, size), value, x.dtype, mask, self.stream)

        if self.stream:
            gap = builder.and_(builder.neg(self.at(place, start, size)), I64(_LINE - 1))
            aligned = builder.add(start, builder.udiv(gap, I64(size)))
            aligned = builder.select(builder.icmp_signed("<", aligned, stop), aligned, stop)
            self.part(start, aligned, body)
            start = aligned
        self.whole(start, stop, body)
