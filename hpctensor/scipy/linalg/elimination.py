"""Solving banded systems on blocks: whole lines, or lines of which each rank of a group has a part.

Each rank eliminates the unknowns that only its own rows have. Their columns are whole columns of the
matrix, so partial pivoting finds a pivot unless the matrix is singular. What is left is a small
banded system in the unknowns around the cuts, the *separators*, which every rank solves.

That order of elimination rounds an exact zero pivot to a tiny one, and on rare matrices lets entries
grow. After a sign of either, the ranks take turns at elimination in the natural order, as LAPACK has it.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.layout.split import Split
from hpctensor_kernels import Array, cpu
from hpctensor_kernels.cpu import tridiagonal
from hpctensor_kernels.cpu.banded import eliminate, substitute

#: How much larger than the matrix's entries those of a factor may become.
_MOST_GROWTH = 1e3
#: The number of elements that are packed at a time.
_PIECE = 1 << 15


class Band(NamedTuple):
    """How many diagonals lie below and above the main one, and whether it must be positive definite."""

    lower: int
    upper: int
    definite: bool = False

    @property
    def reach(self) -> int:
        """The number of unknowns in a separator."""
        return self.lower + self.upper


class Lines:
    """The way to solve along an axis, which ``split`` cuts among the members of ``group``."""

    def __init__(self, band: Band, axis: int, split: Split, group: AxisGroup) -> None:
        self._band, self._axis, self._split, self._group = band, axis, split, group
        self._start = split.mine(group.mesh)[0]

    def solve(self, diagonals: Sequence[Array], b: Array, shared: Sequence[int]) -> Array | None:
        """Return the solution, or None if a matrix is singular. All are host arrays of one dtype.

        The diagonals broadcast to ``b``, and along the dims ``shared`` the matrices are the same.
        """
        band, axis, whole = self._band, self._axis, self._group.size == 1
        lines = math.prod(b.shape[:axis] + b.shape[axis + 1 :])
        if not lines:
            return b
        if whole and band == (1, 1, False) and lines >= tridiagonal.LINES:
            return tridiagonal.solve(diagonals, b, axis)
        stacked = [dim for dim in range(b.ndim) if dim != axis and dim not in shared]
        order, each = (
            [*stacked, axis, *shared],
            [1 if d in shared else n for d, n in enumerate(b.shape)],
        )
        systems, sides = (math.prod(b.shape[dim] for dim in dims) for dims in (stacked, shared))
        turned = b.transpose(order)
        given = turned.reshape(systems, b.shape[axis], sides)
        columns = [
            np.broadcast_to(d, each).transpose(order).reshape(given.shape[:2]) for d in diagonals
        ]
        x = self._in_parallel(columns, given) if len(self._split.ascending) > 1 else None
        x = self._in_turn(columns, given) if x is None else x
        if x is None:
            return None
        return x.reshape(turned.shape).transpose(np.argsort(order)).astype(b.dtype, "C")

    def _inside(self, diagonal: int) -> slice:
        """Return those of this rank's rows in which a diagonal is inside the matrix."""
        column = self._start + diagonal - self._band.lower  # Of the first row's entry.
        return slice(max(-column, 0), max(self._split.extent - column, 0))

    def _packed(self, diagonals: Sequence[Array], b: Array, spare: int, dense: int) -> Array:
        """Return this rank's rows in double precision, after some spare ones, and with dense columns."""
        (systems, count, sides), band = b.shape, len(diagonals)
        shape = systems, spare + count, band + dense + sides
        packed = cpu.empty(shape, np.result_type(b.dtype, float))
        rows = packed[:, spare:]
        # Columns are written one by one, so that is done in pieces that stay in the cache.
        length = max(_PIECE // shape[2], 512)
        depth = -(-length // max(count, 1))
        for first, start in product(range(0, systems, depth), range(0, count, length)):
            at = slice(first, first + depth), slice(start, start + length)
            piece = rows[at]
            for c, diagonal in enumerate(diagonals):
                piece[..., c] = diagonal[at]
            for c in range(band, band + dense):
                piece[..., c] = 0
            piece[..., band + dense :] = b[at]
        for c in range(band):
            inside = self._inside(c)
            rows[:, : inside.start, c] = rows[:, inside.stop :, c] = 0
        return packed

    def _in_turn(self, diagonals: Sequence[Array], b: Array) -> Array | None:
        """Eliminate in the natural order. Each rank hands the rows that are left to the next."""
        (lower, _, definite), reach, group = self._band, self._band.reach, self._group
        rows, count, parts = self._packed(diagonals, b, lower, 0), b.shape[1], self._split.ascending
        carried, steps, smallest = _identity_rows(rows, lower, 1.0), 0, math.inf
        for part in parts:
            if part == group.rank:
                rows[:, :lower], steps = carried, count + lower * (part == parts[-1])
                smallest, _ = eliminate(rows, reach + 1, 0, steps, lower, 0 if definite else None)
                carried = rows[:, count:].copy()
            group.broadcast(carried, part)
        if group.all_gather(np.asarray(smallest <= 0), "status").any():
            return None
        x, following = b, np.zeros((len(b), reach, b.shape[2]), rows.dtype)
        for part in reversed(parts):
            if part == group.rank:
                found = substitute(rows, reach + 1, steps, following[:, :0], following)
                x, following = found[:, lower : lower + count], found[:, :reach].copy()
            group.broadcast(following, part)
        return x

    def _in_parallel(self, diagonals: Sequence[Array], b: Array) -> Array | None:
        """Eliminate on all ranks at once. Return None on all of them if that can't be trusted."""
        (lower, upper, definite), reach, group = self._band, self._band.reach, self._group
        rows, count, band = self._packed(diagonals, b, 0, reach), b.shape[1], reach + 1
        left = np.zeros((len(b), reach, rows.shape[2]), rows.dtype)
        sizes, steps = [math.inf, 0.0, 0.0], count - reach
        if count:
            scale = max(abs(d[:, self._inside(c)]).max(initial=0) for c, d in enumerate(diagonals))
            for r in range(reach):  # The first rows reach into the separator before them.
                row, outside = rows[:, r, :band].copy(), reach - r
                rows[:, r, :band] = 0
                rows[:, r, : r + 1], rows[:, r, band + r : band + reach] = (
                    row[:, outside:],
                    row[:, :outside],
                )
            sizes = [
                *eliminate(rows, band, reach, steps, reach, upper if definite else None),
                scale,
            ]
            left[...] = rows[:, steps:]
            if definite:  # Swaps have rotated the first rows, and the diagonal must stay in place.
                left[:, :upper] = np.roll(left[:, :upper], steps, 1)
        parts = self._split.ascending
        gathered = group.all_gather(np.append(left, sizes))[parts]
        smallest, (largest, scale) = gathered[:, -3].real.min(), gathered[:, -2:].real.max(0)
        stack = gathered[:, :-3].reshape(len(parts), *left.shape)
        separators, least = _separators(self._band, stack, scale)
        doubtful = max(self._split.extent, 1000) * np.finfo(float).eps * scale
        largest = max(largest, abs(stack[..., : band + reach]).max(initial=0))
        if not (min(smallest, least) > doubtful and largest <= _MOST_GROWTH * scale):
            return None
        if not count:
            return b
        at = parts.index(group.rank)
        before, after = separators[:, at], separators[:, at + 1]
        x = substitute(rows, band, steps, before, after)
        return np.concatenate([before[:, lower:], x[:, : count - upper]], 1)


def _identity_rows(rows: Array, count: int, size: float) -> Array:
    """Return rows that set the unknowns before the first to zero, so that no row is a special case."""
    made = np.zeros((len(rows), count, rows.shape[2]), rows.dtype)
    made[:, range(count), range(count)] = size
    return made


def _separators(band: Band, left: Array, scale: float) -> tuple[Array, float]:
    """Solve the reduced systems. Return the unknowns around each cut, and the smallest pivot.

    ``left`` has the rows that each part has left: the coefficients of the separator after it, a zero,
    those of the separator before it, and the right-hand sides. The two ends count as cuts.
    """
    parts, systems, reach, width = left.shape
    sides, count = width - 2 * reach - 1, parts * reach
    if not reach:
        return np.zeros((systems, parts + 1, 0, sides), left.dtype), math.inf
    depth, wide = reach - 1 + band.lower, 3 * reach - 1
    rows = np.zeros((systems, depth + count, wide + sides), left.dtype)
    rows[:, :depth] = _identity_rows(rows, depth, scale)
    for r in range(reach):
        row, start = left[:, :, r].swapaxes(0, 1), reach - 1 - r
        placed = rows[:, depth + r :: reach]
        placed[..., start : start + reach] = row[..., reach + 1 : 2 * reach + 1]
        placed[..., start + reach : start + 2 * reach] = row[..., :reach]
        placed[..., wide:] = row[..., 2 * reach + 1 :]
    smallest, _ = eliminate(rows, wide, 0, depth + count, depth, 0 if band.definite else None)
    x = substitute(rows, wide, depth + count, np.empty((systems, 0, sides), left.dtype), 0)
    x = x[:, reach - 1 : reach - 1 + count + reach]
    return x.reshape(systems, parts + 1, reach, sides), smallest
