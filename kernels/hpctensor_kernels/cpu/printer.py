"""Prints a kernel as LLVM IR with explicit vectors.

Extents, offsets and most strides are run-time values, which compile nothing. They come in an entry
of a table, which describes one or more *pieces*: sweeps that share their outer loops, and take
turns row by row. So the ends of a row that wraps around are done while that row is in the cache.

The bulk of a long row is done several vectors at a time. A row that isn't a whole number of vectors
ends with one that overlaps the one before, and a row shorter than a vector is done point by point.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any

from hpctensor_kernels.cpu import compiler, trampoline
from hpctensor_kernels.cpu.caches import FOLLOWED_STREAMS, LINE
from hpctensor_kernels.cpu.code import SCALAR_BYTES, Code, Int, Variable
from hpctensor_kernels.cpu.lanes import Lanes, each, part_of
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.cpu.variants import LONG_ROW, Graph, Variant, graph_of
from hpctensor_kernels.expr import COMBINE, Expr, Kernel, Store
from hpctensor_kernels.loops import Sweep

#: From this many operations for each access, arithmetic and not memory sets a kernel's speed.
_HEAVY = 5
#: More scalars than this would not stay in registers, so each is read where it is used.
_HELD_SCALARS = 24
#: With more streams than it follows, the processor is told which lines to fetch, this far ahead.
_AHEAD = 256
#: Where an entry has its number of pieces, and the first of its outer extents.
PIECES, EXTENTS = 2, 3


def address(kernel: Kernel, variant: Variant) -> int:
    """Return where a variant's machine code is."""
    return compiler.address((graph_of(kernel).text, variant), partial(_printed, kernel, variant))


def entry(kernel: int, pieces: Sequence[Sweep], loops: int) -> list[int]:
    """Return the entry that runs the code at an address over sweeps with the same outer extents."""
    words = [len(pieces), *[1] * (loops - len(pieces[0].shape)), *pieces[0].shape[:-1]]
    for shape, arrays, offsets, strides in pieces:
        words.append(shape[-1])
        for array, offset, steps in zip(arrays, offsets, strides, strict=True):
            words += [array, offset, *[0] * (loops - len(shape)), *steps]
    return trampoline.entry(kernel, words)


def _printed(kernel: Kernel, variant: Variant, name: str) -> str:
    code, loops = Code(name), variant.loops
    entry = code.args[0]
    with ExitStack() as nest:
        if kernel.flush_subnormals:
            nest.enter_context(code.flushing_subnormals())
        index = [nest.enter_context(code.range(0, entry[EXTENTS + k])) for k in range(loops - 1)]
        size = 8 * (1 + len(kernel.accesses) * (2 + loops))
        first = entry + 8 * (EXTENTS + loops - 1)
        piece = nest.enter_context(code.range(first, first + entry[PIECES] * size, size))
        _Row(code, kernel, variant, piece, index).emit(piece[0])
    if variant.nontemporal:
        code.builder.fence("seq_cst")
    return code.finish()


class _Row:
    """Emits the innermost loop, for a piece and the indices of the outer loops."""

    def __init__(
        self, code: Code, kernel: Kernel, variant: Variant, piece: Int, index: list[Int]
    ) -> None:
        self.code, self.dtypes, self.variant, self.piece = code, kernel.accesses, variant, piece
        graph = Graph(kernel, expand=True)
        self.nodes, self.stores = graph.nodes, graph.stores
        #: The reductions along the row, whose totals stay in registers.
        self.held = [s for s in self.stores if s.combine and variant.steps[s.access] == 0]
        self.steps: list[Int | int] = []
        #: Where the row starts. Accesses that have kin share this, and add their offsets later.
        self.starts: dict[int, Int] = {}
        for k, step in enumerate(variant.steps):
            self.steps.append(self.word(k, 1 + variant.loops) if step is None else step)
            if not variant.kin or variant.kin[k].leader == k:
                start = code.args[1][self.word(k, 0)]
                for loop, i in enumerate(index):
                    start += i * self.word(k, 2 + loop)
                self.starts[k] = start if variant.kin else start + self.word(k, 1)
        skipped = {item.access for item in self.stores if variant.nontemporal}
        anchors = [
            k
            for k, kin in enumerate(variant.kin)
            if kin.anchor == k and variant.steps[k] == 1 and k not in skipped
        ]
        #: The accesses to prefetch.
        self.streams = anchors * (len(anchors) + len(skipped) > FOLLOWED_STREAMS)
        first = self.places(0)
        #: The values that are the same all along the row.
        self.uniform: dict[Expr, Any] = {}
        for node in self.nodes:
            moves = node.op == "load" and variant.steps[node.value] != 0
            if not moves and all(arg in self.uniform for arg in node.args):
                self.uniform[node] = self.value(Lanes(code, 0), node, self.uniform, first)
        self.work = [node for node in self.nodes if node not in self.uniform]
        self.used = {arg for node in self.work for arg in node.args}
        self.used.update(item.value for item in self.stores)
        self.rereads = ("const", "param") if len(kernel.params) > _HELD_SCALARS else ("const",)

    def word(self, access: int, column: int) -> Int:
        """Read an access's array, offset or one of its strides."""
        return self.piece[1 + access * (2 + self.variant.loops) + column]

    def places(self, point: Int | int) -> Any:
        """Return the function that emits an access's address at a point, once in each block of code."""

        @cache
        def moved(k: int) -> Int:
            step, size = self.steps[k], self.dtypes[k].itemsize
            return self.starts[k] + (step * size if isinstance(step, int) else step) * point

        def place(k: int) -> Int:
            if not self.variant.kin:
                return moved(k)
            leader, anchor, nudge = self.variant.kin[k]
            return moved(leader) + self.word(k, 1) if anchor == k else cached(anchor) + nudge

        cached = cache(place)
        return cached

    def value(self, lanes: Lanes, node: Expr, values: dict[Expr, Any], at: Any) -> Any:
        if node.op == "param":
            place = self.code.args[2] + node.value * SCALAR_BYTES
            return lanes.splat(Lanes(self.code, 0).load(place, node.dtype))
        if node.op == "load":
            return lanes.load(at(node.value), node.dtype, self.steps[node.value])
        if node.op == "lookup":
            return lanes.look_up(at(node.args[0].value), node.dtype, values[node.args[1]])
        return lanes.emit(node, [values[arg] for arg in node.args])

    def shape(self) -> tuple[int, int]:
        """Return the lanes of one register, and how many registers a value takes in a row's bulk."""
        work, variant = [node for node in self.work if node.args], self.variant
        moving = [d for d, step in zip(self.dtypes, variant.steps, strict=True) if step != 0]
        sizes = [part_of(dtype).itemsize for dtype in moving]
        size = max([2, *sizes, *(part_of(node.dtype).itemsize // 2 for node in work)])
        # In a light kernel, the widest loads only cross more cache lines.
        heavy = len(work) >= _HEAVY * len(moving) or len(work) > 32
        lanes = min(host().vector_bytes, 64 if heavy else 32) // size
        # Several registers share the work on addresses, and hide the latency of a chain of
        # operations, as long as the values that are alive at once leave room for that.
        last = {arg: at for at, node in enumerate(self.work) for arg in node.args}
        ends = sorted(last[node] for node in self.work if node in last)
        alive, ended, born = 1, 0, 0
        for at, node in enumerate(self.work):
            while ended < len(ends) and ends[ended] <= at:
                ended += 1
            born += node in last
            alive = max(alive, born - ended)
        registers = 4 if alive <= 4 and len(work) >= 12 else 2 if alive <= 12 else 1
        if self.streams:  # The cache may not keep a line until the next turn.
            registers = max(registers, LINE // (lanes * size))
        if variant.nontemporal:
            registers = max(
                registers, LINE // (lanes * self.dtypes[self.stores[0].access].itemsize)
            )
        plain = variant.long_rows and None not in variant.steps
        return lanes, min(registers, LONG_ROW // lanes) if plain else 1

    def emit(self, n: Int) -> None:
        code, (lanes, registers) = self.code, self.shape()
        # In another order, a product of floats could overflow where NumPy's doesn't.
        if any(item.combine == "multiply" and item.value.dtype.kind in "fc" for item in self.held):
            self.by_points(n)
        elif self.variant.short_rows:
            with code.builder.if_else(n < lanes, likely=False) as (short, long):
                with short:
                    self.by_points(n)
                with long:
                    self.by_vectors(n, lanes, registers)
        else:
            self.by_vectors(n, lanes, registers)

    def by_points(self, n: Int) -> None:
        with self.loop(0) as body, self.code.range(0, n) as point:
            body(point, None)

    def by_vectors(self, n: Int, lanes: int, registers: int) -> None:
        code, width = self.code, lanes * registers
        ahead, done = self.ahead(n, lanes), Variable(code, 0)
        with (
            self.loop(lanes) as narrow,
            self.loop(width) if registers > 1 else nullcontext() as wide,
            code.repeat(lambda: done.get() < n),  # The head, the whole vectors, the tail.
        ):
            i = done.get()
            whole = (n - i) & -lanes
            stop = code.choose(i < ahead, ahead, code.choose(whole > 0, i + whole, n))
            start = i + ((stop - i) & -width) if wide else i
            if wide and self.variant.nontemporal:
                # They need whole lines. Where a result doesn't start one here, the next loop does all.
                at = self.places(i)
                astray = sum((at(k) & (LINE - 1) for k, _, _ in self.stores), i & 0)
                start = code.choose(astray > 0, i, start)
            if wide:
                with code.range(i, start, width) as point:
                    wide(point, None)
            first = code.choose(whole > 0, start, n - lanes)
            mask = Lanes(code, lanes).between(start - first, (stop - first).at_most(lanes))
            with code.range(first, stop, lanes) as point:
                narrow(point, mask)
            done.set(stop)

    def ahead(self, n: Int, lanes: int) -> Int | int:
        """Return the points before the first aligned store. A sum's order must not depend on that."""
        lead = self.stores[0].access
        if self.held or self.variant.steps[lead] != 1 or not self.variant.long_rows:
            return 0
        size = self.dtypes[lead].itemsize
        gap = -self.places(0)(lead) & ((LINE if self.variant.nontemporal else lanes * size) - 1)
        return self.code.choose(n < 16 * lanes, 0, gap // size)

    @contextmanager
    def loop(self, count: int) -> Iterator[Any]:
        """Give what emits the work on so many lanes. Its totals are added to memory afterwards."""
        code, lanes, scalar = self.code, Lanes(self.code, count), Lanes(self.code, 0)
        splats = {
            node: lanes.splat(value)
            for node, value in self.uniform.items()
            if node in self.used and node.op not in self.rereads
        }
        totals, at = {}, self.places(0)
        for k, value, how in self.held:
            total = scalar.load(at(k), value.dtype)
            if count and how in ("add", "multiply"):
                total = scalar.emit(value.like(1 if how == "multiply" else -0.0), [])
            totals[k] = each(partial(Variable, code), lanes.splat(total))
        yield partial(self.body, lanes, splats, totals)
        for k, value, how in self.held:
            total = lanes.across(COMBINE[how], value.dtype, each(Variable.get, totals[k]))
            if count:
                total = scalar.apply(
                    COMBINE[how], value.dtype, scalar.load(at(k), value.dtype), total
                )
            scalar.store(at(k), total, value.dtype)

    def body(
        self, lanes: Lanes, splats: dict[Expr, Any], totals: dict[int, Any], point: Int, mask: Any
    ) -> None:
        """Emit the work of one point, or of a vector of them, of which those in the mask are new."""
        at, values, waiting = self.places(point), dict(splats), list(reversed(self.stores))
        self.prefetch(lanes, at)

        def store(item: Store) -> None:
            (k, node, how), new = item, values[item.value]
            dtype, step, total = node.dtype, self.steps[k], totals.get(k)
            if how or (mask is not None and self.variant.in_place):
                old = lanes.load(at(k), dtype, step) if total is None else each(Variable.get, total)
                new = lanes.apply(COMBINE[how], dtype, old, new) if how else new
                if mask is not None:
                    # Frozen, or LLVM makes it a masked store, which AMD's processors do slowly.
                    new = each(self.code.frozen, lanes.select(mask, new, old))
            if self.variant.nontemporal and lanes.count and mask is None:
                lanes.stream(at(k), new)
            elif total is None:
                lanes.store(at(k), new, dtype, step)
            else:
                each(Variable.set, total, new)

        for node in self.nodes:
            if node not in values and (node in self.used or node not in self.uniform):
                values[node] = self.value(lanes, node, values, at)
            # An early store frees a register, but one in place has to follow all loads.
            while waiting and not self.variant.in_place and waiting[-1].value in values:
                store(waiting.pop())
        for item in reversed(waiting):
            store(item)

    def prefetch(self, lanes: Lanes, at: Any) -> None:
        for k in self.streams if lanes.count else ():
            for line in range(0, lanes.count * self.dtypes[k].itemsize, LINE):
                lanes.prefetch(at(k) + (_AHEAD + line))
