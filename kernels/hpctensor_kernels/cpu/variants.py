"""What is compiled into a kernel of the sweeps that it runs over. The rest is in a table."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from hpctensor_kernels.cpu.caches import UNCACHED_BYTES
from hpctensor_kernels.cpu.lanes import NEAR
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.cpu.vectormath import EXPANSIONS
from hpctensor_kernels.expr import Expr, Kernel, operands_first
from hpctensor_kernels.loops import Sweep

#: Rows of this many points are worth several vectors at a time, and a first one that aligns them.
LONG_ROW = 64
#: About as many addresses as stay in registers.
HELD_ADDRESSES = 9
#: A stencil's neighbours along a row lie at most this many elements apart.
_NEIGHBOURS = 8
#: Non-temporal stores pay for this many results at most. With 19 they cost a tenth more.
_COMBINED_LINES = 4


class Kin(NamedTuple):
    """How an access finds its address from earlier ones, or from itself."""

    #: An access to the same array, with the same strides.
    leader: int
    #: An access that lies a constant number of bytes before this one.
    anchor: int
    nudge: int


class Variant(NamedTuple):
    """The form of a kernel for some sweeps."""

    loops: int
    #: For each access, the elements that it moves by in the innermost loop, or None for any stride.
    steps: tuple[int | None, ...]
    #: Whether it reads an element that it writes, so that no point may be done twice.
    in_place: bool
    #: Whether any row has at least ``LONG_ROW`` points, and whether any has fewer.
    long_rows: bool
    short_rows: bool
    #: For each access, but only if there are many.
    kin: tuple[Kin, ...]
    #: Whether it writes whole cache lines straight to memory, which saves reading them first.
    nontemporal: bool = False


def steps_of(kernel: Kernel, sweep: Sweep) -> tuple[int | None, ...]:
    """Return the steps of the variant for a sweep. Rows of one point run in any variant."""
    if sweep.shape[-1] == 1:
        return (1,) * len(kernel.accesses)
    pairs = zip(sweep.strides, kernel.accesses, strict=True)
    steps = (divmod(strides[-1], dtype.itemsize) for strides, dtype in pairs)
    return tuple(None if rest or abs(step) > NEAR else step for step, rest in steps)


def variant_for(kernel: Kernel, sweeps: Sequence[Sweep], loops: int, lengths: set[int]) -> Variant:
    """Return the variant for sweeps that have the same steps, cut into rows of some lengths."""
    widest, read = max(sweeps, key=lambda sweep: sweep.shape[-1]), graph_of(kernel).loads
    written = [item.access for item in kernel.stores if item.combine is None]
    in_place = any(
        {(s.arrays[k], s.offsets[k]) for k in written} & {(s.arrays[k], s.offsets[k]) for k in read}
        for s in sweeps
    )
    long, short = max(lengths) >= LONG_ROW, min(lengths) < LONG_ROW
    kin = _kin(kernel, sweeps) if long and len(kernel.accesses) > HELD_ADDRESSES else ()
    return Variant(loops, steps_of(kernel, widest), in_place, long, short, kin)


def bypasses_cache(kernel: Kernel, variant: Variant, points: int) -> bool:
    """Tell whether a variant should take non-temporal stores, for sweeps of so many points in all."""
    dtypes = [kernel.accesses[item.access] for item in kernel.stores]
    return (
        host().gains_by_nontemporal
        and len(dtypes) <= _COMBINED_LINES
        and variant.long_rows
        and not variant.in_place
        and None not in variant.steps
        and all(not item.combine and variant.steps[item.access] == 1 for item in kernel.stores)
        and all(dtype.kind == "f" and dtype == dtypes[0] for dtype in dtypes)
        and points * sum(dtype.itemsize for dtype in dtypes) >= UNCACHED_BYTES
    )


def _kin(kernel: Kernel, sweeps: Sequence[Sweep]) -> tuple[Kin, ...]:
    leaders, anchors, found = dict[Any, int](), dict[Any, list[int]](), []
    for k, dtype in enumerate(kernel.accesses):
        leader = leaders.setdefault(tuple((s.arrays[k], s.strides[k]) for s in sweeps), k)
        first = sweeps[0].offsets
        near = anchors.setdefault((leader, *(s.offsets[k] - first[k] for s in sweeps)), [])
        reach = _NEIGHBOURS * dtype.itemsize
        anchor = next((j for j in near if abs(first[k] - first[j]) <= reach), k)
        near += [k] * (anchor == k)
        found.append(Kin(leader, anchor, first[k] - first[anchor]))
    return tuple(found)


class Graph:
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
def graph_of(kernel: Kernel) -> Graph:
    """Return a kernel's graph, with its math functions as they are."""
    return Graph(kernel, expand=False)
