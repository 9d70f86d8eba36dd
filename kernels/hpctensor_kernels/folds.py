"""Expressions that fold a row to one value and use it again, and the passes that they need."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor_kernels.expr import Expr, operands_first

#: A point's position in its row, and the number of points in that row, over all ranks.
COLUMN, LENGTH = Expr("column", np.int64), Expr("length", np.float64)
#: What a back end is told of each operand: a dtype, ``float`` for a scalar, or None if it is absent.
Kind = Any


def largest(x: Expr) -> Expr:
    """Return the row's maximum. Whether a NaN counts is left open."""
    return Expr("fold", x.dtype, (x,), "maximum")


def total(x: Expr) -> Expr:
    """Return the row's sum, in float64 whatever the input, so that long rows lose no digits."""
    return Expr("fold", np.float64, (x.cast(np.float64),), "add")


def parked(x: Expr) -> Expr:
    """Mark the one value, of the first result's dtype, that is better stored than computed again."""
    return Expr("parked", x.dtype, (x,))


def substituted(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> tuple[Expr, ...]:
    """Return expressions with some nodes replaced, and nothing parked."""
    new = dict(replacements)
    for x in operands_first(roots, new):
        args = tuple(new[arg] for arg in x.args)
        new[x] = args[0] if x.op == "parked" else Expr(x.op, x.dtype, args, x.value)
    return tuple(new[root] for root in roots)


class RowProgram:
    """A function of rows, traced for some kinds of operand.

    Blocks become ``load`` nodes and scalars float64 ``param`` nodes, each numbered in order. The
    operands named in ``per_row`` hold one value for each row.
    """

    def __init__(
        self, build: Callable[..., Any], kinds: Mapping[str, Kind], per_row: Sequence[str]
    ) -> None:
        self.name = build.__name__
        #: The leaf of each operand, or None.
        self.operands: dict[str, Expr | None] = dict.fromkeys(kinds)
        self.loads: list[Expr] = []
        self.params: list[Expr] = []
        #: The nodes whose value changes along a row.
        self.varying = {COLUMN}
        self._constant: set[Expr] = set()
        for name, kind in kinds.items():
            if kind is float:
                self.params.append(leaf := Expr("param", float, value=len(self.params)))
            elif kind is not None:
                self.loads.append(leaf := Expr("load", kind, value=len(self.loads)))
                self.varying.update([] if name in per_row else [leaf])
            self.operands[name] = None if kind is None else leaf
        built = build(*self.operands.values())
        self.results: tuple[Expr, ...] = built if isinstance(built, tuple) else (built,)
        #: Every node, after its operands, with the most folds on any way from it to a result.
        self.nodes: dict[Expr, int] = {}
        for node in operands_first(self.results, self.nodes):
            self.nodes[node] = 0
            if node.op != "fold" and not self.varying.isdisjoint(node.args):
                self.varying.add(node)
            elif node.op == "const" or (node.args and self._constant.issuperset(node.args)):
                self._constant.add(node)
        groups: dict[tuple[int, str], list[Expr]] = {}
        for node in reversed(self.nodes):
            for arg in node.args:
                self.nodes[arg] = max(self.nodes[arg], self.nodes[node] + (node.op == "fold"))
            if node.op == "fold":
                groups.setdefault((self.nodes[node], node.value), []).insert(0, node)
        #: The folds of each pass but the last, which stores. Each is as late as it can be, so
        #: that as many as possible share a pass, and an all-reduce.
        self.passes = [groups[key] for key in sorted(groups, reverse=True)]

    def inputs(self, roots: Sequence[Expr]) -> list[Expr]:
        """Return what a pass over some nodes reads: varying leaves, then values of the whole row."""
        found, stack = set(), list(roots)
        while stack:
            if (node := stack.pop()) not in found:
                found.add(node)
                stack += node.args if node in self.varying else ()
        leaves = [x for x in (*self.loads, COLUMN) if x in found and x in self.varying]
        fixed = found - self.varying - self._constant
        return leaves + [x for x in self.nodes if x in fixed]


class RowStrides(NamedTuple):
    """Where a program's loads find their rows. In each, a row is one run of memory.

    A kernel takes the loads' blocks, with a dim for each of ``loops`` and one for the row, then
    flat blocks for the results, then the params.
    """

    #: The three loops over the rows, outermost first.
    loops: tuple[int, ...]
    length: int
    #: For each load, its stride in bytes along each loop.
    steps: tuple[tuple[int, ...], ...]
