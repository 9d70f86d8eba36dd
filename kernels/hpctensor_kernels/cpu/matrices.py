"""Emits products and transposes of matrices that are small enough to stay in the cache."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from hpctensor_kernels.cpu.code import I32, Code, Int, Variable
from hpctensor_kernels.cpu.lanes import Lanes
from hpctensor_kernels.cpu.target import host
from hpctensor_kernels.expr import Expr, const


class Matrix(NamedTuple):
    """An address, and the bytes from one row to the next. A row is dense."""

    start: Int
    pitch: Int | int

    def row(self, index: Int | int) -> Int:
        """Return the address of a row."""
        return self.start + index * self.pitch

    def from_(self, row: Int | int, byte: Int | int = 0) -> "Matrix":
        """Return the part that begins at a row, and so many bytes into it."""
        return Matrix(self.row(row) + byte, self.pitch)


def widest() -> int:
    """Return how many vectors wide a product's block of sums is, with the registers that there are."""
    return 4 if host().vector_bytes == 64 else 2


class Matrices:
    """Work on matrices of one dtype, in whole vectors."""

    def __init__(self, code: Code, dtype: "np.dtype[Any]") -> None:
        self.code, self.dtype, self.size = code, dtype, dtype.itemsize
        self.bytes = host().vector_bytes
        self.count = self.bytes // self.size
        self.scalar, self.vector = Lanes(code, 0), Lanes(code, self.count)

    def constant(self, value: float) -> Any:
        """Return a vector of one number."""
        return self.vector.emit(const(value, self.dtype), [])

    def apply(self, build: Callable[..., Expr], *values: Any) -> Any:
        """Return a function of expressions for some vectors."""
        return self.vector.apply(build, self.dtype, *values)

    def load(self, address: Int) -> Any:
        """Read a vector."""
        return self.vector.load(address, self.dtype)

    def first(self, length: Int) -> Any:
        """Return the mask of the first so many lanes. The number may lie outside their range."""
        return self.vector.between(length * 0, length.at_least(0).at_most(self.count))

    def product(
        self,
        a: Matrix,
        b: Matrix,
        shape: tuple[Int, Int, int],
        finish: Callable[[Int, int, Any], Callable[[], None]],
        *,
        transposed: bool = False,
    ) -> None:
        """Emit ``a @ b``, or ``a.T @ b``. ``shape`` is its rows, the terms of a sum, and its vectors.

        ``finish(row, vector, sum)`` reads what it needs, and returns what writes. The last row may
        come several times, and all of its reads come before its writes.
        """
        code, (rows, depth, vectors) = self.code, shape
        height = 8 if vectors == 1 else 4 if self.bytes == 64 else 6
        down, across = (self.size, a.pitch) if transposed else (a.pitch, self.size)
        with code.range(0, rows, height) as top:
            chosen = [(top + k).at_most(rows - 1) for k in range(height)]
            starts = [a.start + row * down for row in chosen]
            sums = [[Variable(code, self.constant(0)) for _ in range(vectors)] for _ in chosen]
            offset = Variable(code, 0)  # The pitch of ``a`` may be zero or negative.
            with code.range(b.start, b.row(depth), b.pitch) as right:
                factors = [self.load(right + k * self.bytes) for k in range(vectors)]
                along = Int(code, code.frozen(offset.get().value))
                offset.set(along + across)
                for start, line in zip(starts, sums, strict=True):
                    left = self.vector.splat(self.scalar.load(start + along, self.dtype))
                    for total, factor in zip(line, factors, strict=True):
                        total.set(self.apply(Expr.fma, left, factor, total.get()))
            writes = [
                finish(row, k, total.get())
                for row, line in zip(chosen, sums, strict=True)
                for k, total in enumerate(line)
            ]
            for write in writes:
                write()

    def transpose(
        self,
        rows: Int | int,
        columns: Int | int,
        read: Callable[[Int, Int], Any],
        write: Callable[[Int, Int, Any], None],
    ) -> None:
        """Emit a transpose, in squares that may reach beyond the edges.

        ``read(row, column)`` gives a vector along a row, and ``write(column, row, vector)`` takes one
        along a column.
        """
        count, half = self.count, self.count // 2
        with self.code.range(0, rows, count) as row, self.code.range(0, columns, count) as column:
            lines = [read(row + k, column) for k in range(count)]
            for _ in range(count.bit_length() - 1):  # Each round interleaves the two halves.
                lines = [
                    self._interleaved(lines[k], lines[k + half], start)
                    for k in range(half)
                    for start in (0, half)
                ]
            for k, line in enumerate(lines):
                write(column + k, row, line)

    def _interleaved(self, a: Any, b: Any, start: int) -> Any:
        order = [start + k // 2 + k % 2 * self.count for k in range(self.count)]
        return self.code.builder.shuffle_vector(a, b, ir.VectorType(I32, self.count)(order))
