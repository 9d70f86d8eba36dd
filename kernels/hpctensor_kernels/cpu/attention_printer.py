"""Prints attention's kernels, which keep the scores of a few queries and keys in the first-level cache.

Scores are held transposed, with a query in each lane. So the softmax never adds across lanes, and
keys and values are read where they lie, with any number of features.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from hpctensor_kernels.attention import Blocks
from hpctensor_kernels.cpu.caches import LINE
from hpctensor_kernels.cpu.code import SCALAR_BYTES, Code, Int, Variable
from hpctensor_kernels.cpu.matrices import Matrices, Matrix, widest
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.cpu.vectormath import decay
from hpctensor_kernels.expr import BOOL, Expr, where

#: The keys in a tile.
KEYS = 64
_SINGLE = np.dtype(np.float32)


class Variant(NamedTuple):
    """What is compiled in."""

    dtype: "np.dtype[Any]"
    #: The queries in a tile, in vectors.
    vectors: int
    #: The character of the mask's dtype, if there is a mask.
    mask: str
    dropout: bool
    backward: bool
    to_mask: bool


def scratch_bytes(features: int, values: int) -> int:
    """Return the room that a kernel needs: three tiles, and three copies of a tile's queries and results."""
    return (3 * KEYS + 3 * (features + values + 32) + 16) * widest() * host().vector_bytes + LINE


def printed(variant: Variant, name: str) -> str:
    """Return a kernel.

    Its arrays are scratch, each head's offsets into the blocks, and the blocks. Its scalars are the
    scale, the probability of dropout, its gain and the diagonal. Its entry holds the number of heads,
    a range of queries, the numbers of keys, features and values, and each block's pitch.
    """
    return _Printer(variant, Code(name)).printed()


class _Printer(Matrices):
    def __init__(self, variant: Variant, code: Code) -> None:
        super().__init__(code, variant.dtype)
        self.variant, self.width = variant, variant.vectors * self.count
        self.entry, self.bases, scalars = code.args
        self.keys, self.features, self.values = (self.entry[5 + k] for k in range(3))
        self.scale, self.dropout, self.gain = (
            self.vector.splat(self.scalar.load(scalars + k * SCALAR_BYTES, dtype))
            for k, dtype in enumerate((self.dtype, _SINGLE, self.dtype))
        )
        self.diagonal = (scalars + 3 * SCALAR_BYTES)[0]
        self.free = (self.bases[0] + (LINE - 1)) & -LINE
        #: Where each vector begins in a row of a transposed matrix.
        self.offsets = [k * self.bytes for k in range(variant.vectors)]

    def room(self, rows: Int | int, pitch: Int | None = None) -> Matrix:
        """Take a matrix from the scratch: by default a transposed one, with rows for whole squares."""
        made = Matrix(self.free, self.width * self.size if pitch is None else pitch)
        self.free = made.row((rows + (self.count - 1)) & -self.count)
        return made

    def printed(self) -> str:
        code, entry, count = self.code, self.entry, len(Blocks._fields)
        self.scores, self.extra = self.room(KEYS), self.room(KEYS)
        self.queries, self.results = self.room(self.features), self.room(self.values)
        self.statistics = self.room(3)
        # Weights near underflow would make each product that reads them many times slower.
        with code.flushing_subnormals(), code.range(0, entry[2]) as head:
            offsets = self.bases[1] + head * (8 * count)
            self.blocks = Blocks(
                *(Matrix(self.bases[2 + k] + offsets[k], entry[8 + k]) for k in range(count))
            )
            with code.range(entry[3], entry[4], self.width) as self.row:
                self.rows = (entry[4] - self.row).at_most(self.width)
                query = self.blocks.query.from_(self.row)
                self.take(query, self.features, self.queries, partial(self.times, self.scale))
                self.take(self.blocks.out.from_(self.row), self.values, self.results)
                self.copy_statistics(inward=True)
                self.backward() if self.variant.backward else self.forward()
        return code.finish()

    def forward(self) -> None:
        tops, masses = (
            [Variable(self.code, x) for x in self.line(self.statistics, k)] for k in (0, 1)
        )
        for top, mass in zip(tops, masses, strict=True):
            top.set(self.apply(lambda x, y: where(y.eq(0), -math.inf, x), top.get(), mass.get()))
        self.rescale(self.results, self.values, [mass.get() for mass in masses])
        with self.tiles() as (column, columns):
            before = [top.get() for top in tops]
            with self.code.range(0, columns) as key:
                for top, score in zip(tops, self.line(self.scores, key), strict=True):
                    top.set(self.apply(lambda x, y: where(x > y, x, y), score, top.get()))
            levels = [self.apply(_level, top.get()) for top in tops]
            shrink = [self.apply(_below, *pair) for pair in zip(before, levels, strict=True)]
            sums = [Variable(self.code, self.constant(0)) for _ in tops]
            with self.code.range(0, columns) as key:
                for at, level, total in zip(self.offsets, levels, sums, strict=True):
                    term = self.apply(_below, self.load(self.scores.row(key) + at), level)
                    total.set(self.apply(Expr.__add__, total.get(), term))
                    (self.scores.row(key) + at).store(self.kept(term, key, at))
            for mass, factor, total in zip(masses, shrink, sums, strict=True):
                mass.set(self.apply(Expr.fma, mass.get(), factor, total.get()))
            value = self.blocks.value.from_(column)
            self.add_transposed(self.results, value, self.scores, self.values, columns, shrink)
        for k, variables in enumerate((tops, masses)):
            for at, variable in zip(self.offsets, variables, strict=True):
                (self.statistics.row(k) + at).store(variable.get())
        self.copy_statistics(inward=False)
        self.rescale(self.results, self.values, [self.apply(_inverse, x.get()) for x in masses])
        self.give(self.results, self.values, self.blocks.out.from_(self.row), add=False)

    def backward(self) -> None:
        blocks, slopes, to_queries = self.blocks, self.room(KEYS), self.room(self.features)
        queries = self.packed(blocks.query, self.features, partial(self.times, self.scale))
        gradients = self.packed(blocks.out, self.values, lambda x: x)
        with self.code.range(0, self.features) as feature:
            for at in self.offsets:
                (to_queries.row(feature) + at).store(self.constant(0))
        levels = [self.apply(_level, x) for x in self.line(self.statistics, 0)]
        shares = [self.apply(_inverse, x) for x in self.line(self.statistics, 1)]
        means = self.line(self.statistics, 2)
        with self.tiles() as (column, columns):
            self.multiply(slopes, blocks.value.from_(column), self.results, columns, self.values)
            with self.code.range(0, columns) as key:
                for at, level, share, mean in zip(self.offsets, levels, shares, means, strict=True):
                    score, slope = self.scores.row(key) + at, slopes.row(key) + at
                    weight = self.times(self.apply(_below, self.load(score), level), share)
                    to_weight = self.kept(self.load(slope), key, at)
                    slope.store(self.apply(lambda w, g, m: w * (g - m), weight, to_weight, mean))
                    score.store(self.kept(weight, key, at))
            self.add(blocks.to_value.from_(column), self.scores, gradients, columns, self.values)
            self.add(blocks.to_key.from_(column), slopes, queries, columns, self.features)
            ones = [self.constant(1)] * len(levels)
            keys = blocks.key.from_(column)
            self.add_transposed(to_queries, keys, slopes, self.features, columns, ones)
            if self.variant.to_mask:
                to_mask = blocks.to_mask.from_(self.row, column * self.size)
                self.give(slopes, columns, to_mask, add=True)
        self.rescale(to_queries, self.features, [self.scale] * len(levels))
        self.give(to_queries, self.features, blocks.to_query.from_(self.row), add=True)

    @contextmanager
    def tiles(self) -> Iterator[tuple[Int, Int]]:
        """Loop over the tiles in which any key counts, with their masked scores and dropout's factors."""
        code, blocks, builder = self.code, self.blocks, self.code.builder
        stop = (self.row + self.rows + self.diagonal).at_most(self.keys)
        with code.range(0, stop, KEYS) as column:
            columns = (stop - column).at_most(KEYS)
            with self.masking(column, columns):
                self.multiply(
                    self.scores, blocks.key.from_(column), self.queries, columns, self.features
                )
                self.apply_mask(column, columns)
                # The first query that sees the tile's first key, counted from the tile's first.
                lag = column - self.diagonal - self.row
                with code.range((-lag + 1).at_least(0), columns) as key:
                    for k, at in enumerate(self.offsets):
                        place, hidden = self.scores.row(key) + at, lag + key - k * self.count
                        never = self.constant(-math.inf)
                        place.store(builder.select(self.first(hidden), never, self.load(place)))
                if self.variant.dropout:
                    draws = blocks.draws.from_(self.row, column * _SINGLE.itemsize)
                    self.take(draws, columns, self.extra, self.dropout_factor, _SINGLE)
                yield column, columns

    @contextmanager
    def masking(self, column: Int, columns: Int) -> Iterator[None]:
        """Go on only if the mask lets any key of a tile count, and note whether it changes any score."""
        if not self.variant.mask:
            yield
            return
        code, builder, dtype = self.code, self.code.builder, np.dtype(self.variant.mask)
        mask, none = (
            self.blocks.mask.from_(self.row, column * dtype.itemsize),
            self.first(column * 0),
        )
        counts, changes = Variable(code, none), Variable(code, none)
        rows = code.choose(
            builder.icmp_signed("==", mask.pitch.value, (column * 0).value), 1, self.rows
        )
        with code.range(0, columns, self.count) as at:
            inside = self.first(columns - at)
            with code.range(0, rows) as row:
                found = self.vector.load_some(mask.row(row) + at * dtype.itemsize, dtype, inside)
                for flags, neutral in ((counts, -math.inf), (changes, 0)):
                    differs = builder.fcmp_unordered("!=", self.bias(found), self.constant(neutral))
                    flags.set(builder.or_(flags.get(), builder.and_(differs, inside)))
        self.changes = self.any(changes.get())
        with builder.if_then(self.any(counts.get())):
            yield

    def apply_mask(self, column: Int, columns: Int) -> None:
        if not self.variant.mask:
            return
        dtype = np.dtype(self.variant.mask)
        # A boolean mask also hides a score that is NaN or infinite.
        combine = (lambda x, y: where(y < 0, y, x)) if dtype == BOOL else Expr.__add__
        with self.code.builder.if_then(self.changes):
            mask = self.blocks.mask.from_(self.row, column * dtype.itemsize)
            self.take(mask, columns, self.extra, self.bias, dtype)
            with self.code.range(0, columns) as key:
                for at, bias in zip(self.offsets, self.line(self.extra, key), strict=True):
                    place = self.scores.row(key) + at
                    place.store(self.apply(combine, self.load(place), bias))

    def bias(self, mask: Any) -> Any:
        """Return what a vector of the mask adds to the scores."""
        if self.variant.mask != "?":
            return mask
        return self.code.builder.select(mask, self.constant(0), self.constant(-math.inf))

    def dropout_factor(self, draws: Any) -> Any:
        dropped = self.code.builder.fcmp_ordered("<", draws, self.dropout)
        return self.code.builder.select(dropped, self.constant(0), self.gain)

    def kept(self, value: Any, key: Int, at: int) -> Any:
        """Return a vector of a tile after dropout."""
        if not self.variant.dropout:
            return value
        return self.times(value, self.load(self.extra.row(key) + at))

    def any(self, flags: Any) -> Any:
        bits = self.code.builder.bitcast(flags, ir.IntType(self.count))
        return self.code.builder.icmp_unsigned("!=", bits, bits.type(0))

    def times(self, a: Any, b: Any) -> Any:
        return self.code.builder.fmul(a, b)

    def line(self, matrix: Matrix, row: Int | int) -> list[Any]:
        """Read a row of a transposed matrix."""
        return [self.load(matrix.row(row) + at) for at in self.offsets]

    def rescale(self, matrix: Matrix, rows: Int, factors: list[Any]) -> None:
        with self.code.range(0, rows) as row:
            for at, x, factor in zip(self.offsets, self.line(matrix, row), factors, strict=True):
                (matrix.row(row) + at).store(self.times(x, factor))

    def multiply(self, target: Matrix, a: Matrix, b: Matrix, rows: Int, depth: Int) -> None:
        """Set a transposed matrix to ``a @ b``."""

        def finish(row: Int, k: int, total: Any) -> Callable[[], None]:
            return partial((target.row(row) + self.offsets[k]).store, total)

        self.product(a, b, (rows, depth, len(self.offsets)), finish)

    def add_transposed(
        self, target: Matrix, a: Matrix, b: Matrix, rows: Int, depth: Int, factors: list[Any]
    ) -> None:
        """Multiply a transposed matrix by a factor for each query, and add ``a.T @ b``."""

        def finish(row: Int, k: int, total: Any) -> Callable[[], None]:
            place = target.row(row) + self.offsets[k]
            return partial(place.store, self.apply(Expr.fma, self.load(place), factors[k], total))

        self.product(a, b, (rows, depth, len(self.offsets)), finish, transposed=True)

    def add(self, target: Matrix, a: Matrix, b: Matrix, rows: Int, columns: Int) -> None:
        """Add to a block the product of a tile and what ``packed`` made."""
        wide = widest() * self.count
        with self.code.range(0, whole := columns - columns % wide, wide) as column:
            self.add_columns(target, a, b, rows, column, None)
        with self.code.range(whole, columns, self.count) as column:
            self.add_columns(target, a, b, rows, column, self.first(columns - column))

    def add_columns(
        self, target: Matrix, a: Matrix, b: Matrix, rows: Int, column: Int, inside: Any
    ) -> None:
        vector, dtype, builder = self.vector, self.dtype, self.code.builder

        def finish(row: Int, k: int, total: Any) -> Callable[[], None]:
            place = target.row(row) + column * self.size + k * self.bytes
            if inside is None:
                return partial(place.store, builder.fadd(self.load(place), total))
            total = builder.fadd(vector.load_some(place, dtype, inside), total)
            return partial(vector.store_some, place, total, dtype, inside)

        shape = rows, self.rows, widest() if inside is None else 1
        self.product(a, b.from_(0, column * self.size), shape, finish)

    def packed(self, block: Matrix, columns: Int, convert: Callable[[Any], Any]) -> Matrix:
        """Copy the tile's rows of a block into whole vectors."""
        made = self.room(self.width, ((columns + (self.count - 1)) & -self.count) * self.size)
        with self.code.range(0, self.rows) as row, self.code.range(0, columns, self.count) as at:
            place, inside = block.row(self.row + row) + at * self.size, self.first(columns - at)
            found = self.vector.load_some(place, self.dtype, inside)
            (made.row(row) + at * self.size).store(convert(found))
        return made

    def take(
        self,
        block: Matrix,
        columns: Int,
        target: Matrix,
        convert: Callable[[Any], Any] = lambda x: x,
        dtype: "np.dtype[Any] | None" = None,
    ) -> None:
        """Transpose a tile's rows into scratch. Lanes beyond the last query repeat that one."""
        dtype = self.dtype if dtype is None else dtype

        def read(row: Int, column: Int) -> Any:
            place = block.row(row.at_most(self.rows - 1)) + column * dtype.itemsize
            return convert(self.vector.load_some(place, dtype, self.first(columns - column)))

        def write(column: Int, row: Int, line: Any) -> None:
            (target.row(column) + row * self.size).store(line)

        self.transpose(self.width, columns, read, write)

    def give(self, source: Matrix, columns: Int, block: Matrix, *, add: bool) -> None:
        """Undo ``take``."""
        vector, dtype = self.vector, self.dtype

        def write(row: Int, column: Int, line: Any) -> None:
            place = block.row(row.at_most(self.rows - 1)) + column * self.size
            inside = self.first(self.code.choose(row < self.rows, columns - column, 0))
            if add:
                line = self.code.builder.fadd(vector.load_some(place, dtype, inside), line)
            vector.store_some(place, line, dtype, inside)

        def read(column: Int, row: Int) -> Any:
            return self.load(source.row(column) + row * self.size)

        self.transpose(columns, self.rows, read, write)

    def copy_statistics(self, *, inward: bool) -> None:
        with self.code.range(0, self.width if inward else self.rows) as row:
            outer = self.blocks.statistics.row(self.row + row.at_most(self.rows - 1))
            for k in range(2 + self.variant.backward):
                places = [outer + k * self.size, self.statistics.row(k) + row * self.size]
                source, target = places if inward else places[::-1]
                target.store(self.scalar.load(source, self.dtype))


def _level(top: Expr) -> Expr:
    """Return what is taken from the scores. While no key counts, any finite number will do."""
    return where(top.eq(-math.inf), 0, top)


def _below(score: Expr, level: Expr) -> Expr:
    return decay(score - level)


def _inverse(mass: Expr) -> Expr:
    return mass.like(1) / where(mass.eq(0), 1, mass)
