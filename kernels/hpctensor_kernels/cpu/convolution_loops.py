"""The two inner loops of a convolution, which keep a tile of sums in vector registers.

Vectors run along the positions of a flat image, in which a tap is a constant offset: see
``convolution``. So weights are read where they lie, and nothing is transposed. Extents, strides and
offsets come at run time, and only the dtype and the tile are compiled in.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from hpctensor_kernels.cpu import compiler, trampoline
from hpctensor_kernels.cpu.code import I32, Code, Int, Variable
from hpctensor_kernels.cpu.lanes import Lanes
from hpctensor_kernels.cpu.target import host


class Loops(NamedTuple):
    """What a loop reads from its table entry, before the terms. Distances are in bytes.

    A loop has three arrays, each with a part for every group. ``dense`` and ``weights`` have a
    row for each channel of the tile. A *term* is a pair of offsets, into ``shifted`` and into a row of
    the weights. Its scalars are the number of groups, and whether to add to the weights' values.
    """

    rows: int
    dense_group: int
    dense_row: int
    shifted_group: int
    weights_group: int
    weights_row: int
    #: Where position 0 is in a row of ``dense``.
    origin: int
    #: The range of positions, in whole vectors.
    start: int
    stop: int
    #: So many positions and terms are worked through at a time, which keeps them in the cache.
    positions_block: int
    terms_block: int
    terms: int


def tile(rows: int) -> tuple[int, int]:
    """Return the rows and columns of sums that fit the registers, for so many channels."""
    if rows <= 2:
        return 1, 8
    return (8, 3) if rows > 4 and host().vector_bytes == 64 else (4, 3)


def entry(
    kind: str, dtype: "np.dtype[Any]", loops: Loops, terms: "np.ndarray[Any, Any]"
) -> list[int]:
    """Return a table entry for a loop over the arrays ``dense``, ``shifted`` and ``weights``.

    "combine" sets ``dense[row, p]`` to the sum over terms of ``weights[row, b] * shifted[a + p]``.
    "dot" sets ``weights[row, b]`` to the sum over ``p`` of ``dense[row, p] * shifted[a + p]``, for
    terms whose ``b`` are consecutive.
    """
    address = _compiled(kind, dtype.char, *tile(loops.rows))
    return trampoline.entry(address, [*loops, *terms.ravel().tolist()])


@cache
def _compiled(kind: str, char: str, rows: int, columns: int) -> int:
    return compiler.address(
        ("convolution", kind, char, rows, columns),
        lambda name: _Printer(Code(name), np.dtype(char), rows, columns).printed(kind),
    )


class _Printer:
    """Emits the loops over groups, blocks and rows, around those of one kind."""

    def __init__(self, code: Code, dtype: "np.dtype[Any]", rows: int, columns: int) -> None:
        self.code, self.dtype, self.rows, self.columns = code, dtype, rows, columns
        self.width = host().vector_bytes
        self.vector = Lanes(code, self.width // dtype.itemsize)
        self.zero = self.vector.type(dtype)(None)
        table, count = code.args[0], len(Loops._fields)
        self.loops: Any = Loops(*(table[2 + k] for k in range(count)))  # type: ignore[arg-type]
        self.terms = table + (2 + count) * 8

    def printed(self, kind: str) -> str:
        code, at = self.code, self.loops
        _, bases, scalars = code.args
        with (
            code.range(0, scalars[0]) as group,
            code.range(at.start, at.stop, at.positions_block) as start,
            code.range(0, at.terms, at.terms_block) as first,
            code.range(0, at.rows, self.rows) as row,
        ):
            self.start, self.stop = start, (start + at.positions_block).at_most(at.stop)
            self.first, self.last = first, (first + at.terms_block).at_most(at.terms)
            # A tile that overhangs repeats the last row, and so stores the same values again.
            rows = [(row + k).at_most(at.rows - 1) for k in range(self.rows)]
            dense = bases[0] + group * at.dense_group + at.origin
            self.dense = [dense + k * at.dense_row for k in rows]
            self.shifted = bases[1] + group * at.shifted_group
            self.weights = [bases[2] + group * at.weights_group + k * at.weights_row for k in rows]
            if kind == "dot":
                self.dot(code.builder.or_(scalars[2] > 0, start > at.start))
            else:
                whole = self.stop - (self.stop - start) % (self.columns * self.width)
                self.combine(start, whole, self.columns)
                self.combine(whole, self.stop, 1)
        return code.finish()

    def accumulate(self, total: Variable, a: Any, b: Any) -> None:
        fused = self.vector.apply(
            lambda x, y, z: x.call("fma", y, z), self.dtype, a, b, total.get()
        )
        total.set(fused)

    def combine(self, start: Int, stop: Int, columns: int) -> None:
        code, vector, dtype = self.code, self.vector, self.dtype
        offsets = [k * self.width for k in range(columns)]
        with code.range(start, stop, columns * self.width) as position:
            sums = [[Variable(code, self.zero) for _ in offsets] for _ in self.dense]
            places = [
                (total, row + position + by)
                for row, totals in zip(self.dense, sums, strict=True)
                for total, by in zip(totals, offsets, strict=True)
            ]
            with code.builder.if_then(self.first > 0):
                for total, place in places:
                    total.set(vector.load(place, dtype))
            here = self.shifted + position
            # Each tile of positions fetches one row of the weights that the next rows will need.
            turn = position // (columns * self.width) % self.rows
            ahead = self.weights[0] + (turn + self.rows) * self.loops.weights_row
            with code.range(self.terms + self.first * 16, self.terms + self.last * 16, 16) as term:
                source, column = here + term[0], term[1]
                values = [vector.load(source + by, dtype) for by in offsets]
                if self.rows > 1:
                    vector.prefetch(ahead + column)
                for row, totals in zip(self.weights, sums, strict=True):
                    weight = vector.splat(Lanes(code, 0).load(row + column, dtype))
                    for total, value in zip(totals, values, strict=True):
                        self.accumulate(total, weight, value)
            for total, place in places:
                vector.store(place, total.get(), dtype)

    def dot(self, adds: Any) -> None:
        code, vector, dtype, columns = self.code, self.vector, self.dtype, self.columns
        short = Lanes(code, 1 << (columns - 1).bit_length())
        with code.range(self.first, self.last, columns) as term:
            sources = [
                self.shifted + self.terms[(term + k).at_most(self.last - 1) * 2]
                for k in range(columns)
            ]
            sums = [[Variable(code, self.zero) for _ in sources] for _ in self.dense]
            with code.range(self.start, self.stop, self.width) as position:
                values = [vector.load(source + position, dtype) for source in sources]
                for row, totals in zip(self.dense, sums, strict=True):
                    factor = vector.load(row + position, dtype)
                    for total, value in zip(totals, values, strict=True):
                        self.accumulate(total, factor, value)
            found = iter(self.across([total.get() for totals in sums for total in totals]))
            count = (self.last - term).at_most(columns)
            written = short.between(count * 0, count)
            read = short.between(count * 0, code.choose(adds, count, 0))
            places = [row + self.terms[term * 2 + 1] for row in self.weights]
            earlier = [short.load_some(place, dtype, read) for place in places]
            for place, old in zip(places, earlier, strict=True):
                new = short.type(dtype)(None)
                for lane in range(columns):
                    new = code.builder.insert_element(new, next(found), I32(lane))
                short.store_some(place, code.builder.fadd(old, new), dtype, written)

    def across(self, vectors: Sequence[Any]) -> list[Any]:
        """Return the sum of each vector's lanes. Pairs of vectors share each step of that."""
        builder, lanes, count = self.code.builder, self.vector.count, len(vectors)
        picks = [ir.VectorType(I32, lanes)(list(range(k, 2 * lanes, 2))) for k in (0, 1)]
        for _ in range(lanes.bit_length() - 1):
            pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
            vectors = [
                builder.fadd(*(builder.shuffle_vector(a, b, pick) for pick in picks))
                for a, b in pairs
            ]
        return [builder.extract_element(vectors[k // lanes], I32(k % lanes)) for k in range(count)]
