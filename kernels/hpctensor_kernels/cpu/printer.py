"""Prints a kernel as LLVM IR with explicit vectors.

Extents, offsets and most strides are run-time values, which compile nothing. They come in an entry
of a table, which describes one or more *pieces*: sweeps that share their outer loops, and take
turns row by row. So the ends of a row that wraps around are done while that row is in the cache.

A row that isn't a whole number of vectors ends with one that overlaps the one before. A row that
is shorter than a vector is done point by point.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, NamedTuple

from hpctensor_kernels.cpu import compiler, trampoline
from hpctensor_kernels.cpu.code import SCALAR_BYTES, Code, Int, Variable
from hpctensor_kernels.cpu.lanes import NEAR, Lanes, each, part_of
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.expr import COMBINE, Expr, Kernel, Store, operands_first
from hpctensor_kernels.loops import Sweep

#: From this many operations for each access, arithmetic and not memory sets a kernel's speed.
_HEAVY = 5
#: Rows of this many points are worth several vectors at a time, and a first one that aligns them.
_LONG_ROW = 64
#: More scalars than this would not stay in registers, so each is read where it is used.
_HELD_SCALARS = 24
#: Where an entry has its number of pieces, and the first of its outer extents.
PIECES, EXTENTS = 2, 3


class Variant(NamedTuple):
    """What is compiled in of the sweeps that a kernel runs over."""

    loops: int
    #: For each access, the elements that it moves by in the innermost loop, or None for any stride.
    steps: tuple[int | None, ...]
    #: Whether it reads an element that it writes, so that no point may be done twice.
    in_place: bool
    long_rows: bool


def steps_of(kernel: Kernel, sweep: Sweep) -> tuple[int | None, ...]:
    """Return the steps of the variant for a sweep. Rows of one point run in any variant."""
    if sweep.shape[-1] == 1:
        return (1,) * len(kernel.accesses)
    pairs = zip(sweep.strides, kernel.accesses, strict=True)
    steps = (divmod(strides[-1], dtype.itemsize) for strides, dtype in pairs)
    return tuple(None if rest or abs(step) > NEAR else step for step, rest in steps)


def variant_for(kernel: Kernel, sweeps: Sequence[Sweep], loops: int) -> Variant:
    """Return the variant for sweeps that have the same steps."""
    widest, read = max(sweeps, key=lambda sweep: sweep.shape[-1]), _graph(kernel).loads
    written = [item.access for item in kernel.stores if item.combine is None]
    in_place = any(
        {(s.arrays[k], s.offsets[k]) for k in written} & {(s.arrays[k], s.offsets[k]) for k in read}
        for s in sweeps
    )
    return Variant(loops, steps_of(kernel, widest), in_place, widest.shape[-1] >= _LONG_ROW)


def address(kernel: Kernel, variant: Variant) -> int:
    """Return where a variant's machine code is."""
    return compiler.address((_graph(kernel).text, variant), partial(_printed, kernel, variant))


def entry(kernel: int, pieces: Sequence[Sweep], loops: int) -> list[int]:
    """Return the entry that runs the code at an address over sweeps with the same outer extents."""
    words = [len(pieces), *[1] * (loops - len(pieces[0].shape)), *pieces[0].shape[:-1]]
    for shape, arrays, offsets, strides in pieces:
        words.append(shape[-1])
        for array, offset, steps in zip(arrays, offsets, strides, strict=True):
            words += [array, offset, *[0] * (loops - len(shape)), *steps]
    return trampoline.entry(kernel, words)


class _Graph:
    """A kernel's nodes, each after its operands, with equal ones merged."""

    def __init__(self, kernel: Kernel, expand: bool) -> None:
        self.nodes: list[Expr] = []
        self._expand, self._merged, self._numbers = expand, dict[Expr, Expr](), dict[Any, int]()
        self._positions: dict[Expr, int] = {}
        self.stores = [item._replace(value=self._add(item.value)) for item in kernel.stores]
        self.loads = {node.value for node in self.nodes if node.op == "load"}
        stores = [(k, self._positions[value], how) for k, value, how in self.stores]
        accesses = [dtype.char for dtype in kernel.accesses]
        #: All that the machine code depends on.
        self.text = repr((list(self._numbers), stores, accesses, kernel.flush_subnormals))

    def _add(self, root: Expr) -> Expr:
        merged = self._merged
        for node in operands_first([root] * (root not in merged), merged):
            args = tuple(merged[arg] for arg in node.args)
            if self._expand and node.op in EXPANSIONS:
                merged[node] = self._add(EXPANSIONS[node.op](*args))
                continue
            value = node.value.tobytes() if node.op == "const" else node.value
            key = node.op, node.dtype.char, value, *(self._positions[arg] for arg in args)
            if (at := self._numbers.setdefault(key, len(self.nodes))) == len(self.nodes):
                self.nodes.append(made := Expr(node.op, node.dtype, args, node.value))
                merged[made], self._positions[made] = made, at
            merged[node] = self.nodes[at]
        return merged[root]


@lru_cache(maxsize=64)
def _graph(kernel: Kernel) -> _Graph:
    return _Graph(kernel, expand=False)


def _printed(kernel: Kernel, variant: Variant, name: str) -> str:
    code, loops = Code(name), variant.loops
    entry, bases, scalars = code.args
    rows = _Rows(code, kernel, variant, scalars)
    with ExitStack() as nest:
        if kernel.flush_subnormals:
            nest.enter_context(code.flushing_subnormals())
        index = [nest.enter_context(code.range(0, entry[EXTENTS + k])) for k in range(loops - 1)]
        size = 8 * (1 + len(kernel.accesses) * (2 + loops))
        first = entry + 8 * (EXTENTS + loops - 1)
        piece = nest.enter_context(code.range(first, first + entry[PIECES] * size, size))
        starts, steps = [], list[Int | int]()
        for k, step in enumerate(variant.steps):
            at = 1 + k * (2 + loops)
            start = bases[piece[at]] + piece[at + 1]
            for loop, i in enumerate(index):
                start += i * piece[at + 2 + loop]
            starts.append(start)
            steps.append(piece[at + 1 + loops] if step is None else step)
        rows.emit(piece[0], starts, steps)
    return code.finish()


class _Rows:
    """Emits the innermost loop."""

    def __init__(self, code: Code, kernel: Kernel, variant: Variant, scalars: Int) -> None:
        self.code, self.dtypes, self.variant, self.scalars = code, kernel.accesses, variant, scalars
        graph = _Graph(kernel, expand=True)
        self.nodes, self.stores = graph.nodes, graph.stores
        #: The reductions along the row, whose totals stay in registers.
        self.held = [s for s in self.stores if s.combine and variant.steps[s.access] == 0]
        #: The nodes whose value is the same all along a row.
        self.uniform: set[Expr] = set()
        for node in self.nodes:
            moves = node.op == "load" and variant.steps[node.value] != 0
            if not moves and self.uniform.issuperset(node.args):
                self.uniform.add(node)
        self.rereads_scalars = len(kernel.params) > _HELD_SCALARS

    def shape(self) -> tuple[int, int]:
        """Return the lanes of one register, and how many registers a value takes."""
        work = [node for node in self.nodes if node.args and node not in self.uniform]
        moving = [d for d, step in zip(self.dtypes, self.variant.steps, strict=True) if step != 0]
        sizes = [part_of(dtype).itemsize for dtype in moving]
        size = max(2, *sizes, *(part_of(node.dtype).itemsize // 2 for node in work))
        # In a light kernel, the widest loads only cross more cache lines.
        heavy = len(work) >= _HEAVY * len(moving)
        lanes = min(host().vector_bytes, 64 if heavy else 32) // size
        depths: dict[Expr, int] = {}
        for node in work:
            depths[node] = 1 + max(depths.get(arg, 0) for arg in node.args)
        # Several registers hide the latency of a long chain of operations, or of a running total.
        depth = max(depths.values(), default=0)
        breadth = len(work) / depth if depth > 12 else 4
        registers = 4 if breadth < 2 else 2 if breadth < 4 or self.held or len(work) < 12 else 1
        plain = self.variant.long_rows and None not in self.variant.steps
        return lanes, min(registers, _LONG_ROW // lanes) if plain else 1

    def emit(self, n: Int, starts: list[Int], steps: list[Int | int]) -> None:
        code, scalar = self.code, Lanes(self.code, 0)
        self.starts, self.steps, self.known = starts, steps, dict[Expr, Any]()
        for node in self.nodes:
            if node in self.uniform:
                self.known[node] = self.value(scalar, node, self.known, starts)
        lanes, registers = self.shape()
        # In another order, a product of floats could overflow where NumPy's doesn't.
        if any(item.combine == "multiply" and item.value.dtype.kind in "fc" for item in self.held):
            self.loop(scalar, n, 1)
            return
        with code.builder.if_else(n < lanes * registers, likely=False) as (short, long):
            with short:
                self.loop(scalar, n, 1)
            with long:
                self.loop(Lanes(code, lanes * registers), n, lanes)

    def value(self, lanes: Lanes, node: Expr, values: dict[Expr, Any], at: list[Int]) -> Any:
        if node.op == "param":
            place = self.scalars + node.value * SCALAR_BYTES
            return lanes.splat(Lanes(self.code, 0).load(place, node.dtype))
        if node.op == "load":
            return lanes.load(at[node.value], node.dtype, self.steps[node.value])
        return lanes.emit(node, [values[arg] for arg in node.args])

    def loop(self, lanes: Lanes, n: Int, aligned: int) -> None:
        """Emit the loop over a row. Its stores start at multiples of ``aligned`` points."""
        code, count, scalar = self.code, lanes.count, Lanes(self.code, 0)
        used = {arg for node in self.nodes if node not in self.uniform for arg in node.args}
        used.update(item.value for item in self.stores)
        self.used, self.totals = used, dict[int, Any]()
        self.splats = {
            node: lanes.splat(value)
            for node, value in self.known.items()
            if node in used
            and node.op != "const"
            and not (node.op == "param" and self.rereads_scalars)
        }
        before = [scalar.load(self.starts[k], value.dtype) for k, value, _ in self.held]
        for (k, value, how), total in zip(self.held, before, strict=True):
            if count and how in ("add", "multiply"):
                total = scalar.emit(value.like(1 if how == "multiply" else -0.0), [])
            self.totals[k] = each(partial(Variable, code), lanes.splat(total))
        if count:
            ahead, done = self.ahead(n, aligned), Variable(code, 0)
            with code.repeat(lambda: done.get() < n):  # The head, the whole vectors, the tail.
                i = done.get()
                whole = (n - i) & -count
                stop = code.choose(i < ahead, ahead, code.choose(whole > 0, i + whole, n))
                first = i.at_most(n - count)
                mask = lanes.between(i - first, (stop - first).at_most(count))
                with code.range(first, stop, count) as point:
                    self.body(lanes, point, mask)
                done.set(stop)
        else:
            with code.range(0, n) as point:
                self.body(lanes, point, None)
        for (k, value, how), old in zip(self.held, before, strict=True):
            total = lanes.across(COMBINE[how], value.dtype, each(Variable.get, self.totals[k]))
            total = scalar.apply(COMBINE[how], value.dtype, old, total) if count else total
            scalar.store(self.starts[k], total, value.dtype)

    def ahead(self, n: Int, lanes: int) -> Int | int:
        """Return the points before the first aligned store. A sum's order must not depend on that."""
        lead = self.stores[0].access
        if self.held or self.variant.steps[lead] != 1 or not self.variant.long_rows:
            return 0
        size = self.dtypes[lead].itemsize
        return self.code.choose(
            n < 16 * lanes, 0, (-self.starts[lead] & (lanes * size - 1)) // size
        )

    def body(self, lanes: Lanes, point: Int, mask: Any) -> None:
        """Emit the work of one point, or of a vector of them, of which those in the mask are new."""
        at = [
            start + point * (step * dtype.itemsize if isinstance(step, int) else step)
            for start, step, dtype in zip(self.starts, self.steps, self.dtypes, strict=True)
        ]
        values, waiting = dict(self.splats), list(reversed(self.stores))
        for node in self.nodes:
            if node not in values and (node in self.used or node not in self.uniform):
                values[node] = self.value(lanes, node, values, at)
            # An early store frees a register, but one in place has to follow all loads.
            while waiting and not self.variant.in_place and waiting[-1].value in values:
                item = waiting.pop()
                self.store(lanes, item, values[item.value], at[item.access], mask)
        for item in reversed(waiting):
            self.store(lanes, item, values[item.value], at[item.access], mask)

    def store(self, lanes: Lanes, item: Store, new: Any, place: Int, mask: Any) -> None:
        dtype, step, total = item.value.dtype, self.steps[item.access], self.totals.get(item.access)
        if item.combine or (mask is not None and self.variant.in_place):
            old = lanes.load(place, dtype, step) if total is None else each(Variable.get, total)
            new = lanes.apply(COMBINE[item.combine], dtype, old, new) if item.combine else new
            new = new if mask is None else lanes.select(mask, new, old)
        if total is None:
            lanes.store(place, new, dtype, step)
        else:
            each(Variable.set, total, new)
