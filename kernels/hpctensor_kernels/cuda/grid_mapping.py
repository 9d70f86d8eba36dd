"""Spreads a loop nest over threads, so that neighbouring threads touch neighbouring memory.

One loop is the *march*. It is cut into chunks, and a chunk is shared by *lanes*, which take its
points in turn. A thread's number has a digit for its chunk, its lane and each other loop, in memory
order, and it decodes them once. Then it takes ``unroll`` points at a time, and loads them all before
it uses any, which hides the latency of memory. A *walk* is the strides that some accesses share.

Nothing here depends on the GPU, so a sum is taken in one order on all of them.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BLOCK = 256
#: A table has room for this many digits or more, so that most shapes share their compiled code.
DIGITS = 4
#: A reduction is divided until about this many threads fill the GPU, or each has this few points.
FULL, FEW = 1 << 18, 64

_WARP = 32


class Digit(NamedTuple):
    """A part of a thread's number: each unit of it is ``by`` points along a loop."""

    extent: int
    loop: int
    by: int = 1


class Spread(NamedTuple):
    """A nest's digits, the most significant first.

    The last ``team`` values of a thread's number belong to lanes that combine their totals.
    """

    digits: tuple[Digit, ...]
    march: int
    length: int
    lanes: int
    turns: int
    team: int

    @property
    def threads(self) -> int:
        """The number of threads that have a place in the nest."""
        return math.prod(digit.extent for digit in self.digits)

    @property
    def grid(self) -> tuple[int]:
        """The blocks to launch."""
        return (_ceil(self.threads, BLOCK),)

    def walk(self, strides: Sequence[int]) -> list[int]:
        """Turn strides along the loops into a walk: its step in the march, and one for each digit."""
        return [self.lanes * strides[self.march], *(d.by * strides[d.loop] for d in self.digits)]

    def table(self, walks: Sequence[Sequence[int]], room: int) -> list[int]:
        """Return the words of a ``Spread`` in grid_mapping.cuh that has ``room`` for digits."""
        steps, *strides = zip(*walks, strict=True)
        rows = [
            [*divisor(digit.extent), digit.by * (digit.loop == self.march), *by]
            for digit, by in zip(self.digits, strides, strict=True)
            if digit.extent > 1
        ][::-1]
        head = [self.threads, len(rows), self.length, self.lanes, self.turns, self.team, *steps]
        padding = [0] * (4 + len(walks)) * (room - len(rows))
        return [*head, *(word for row in rows for word in row), *padding]


def divisor(extent: int) -> tuple[int, int, int]:
    """Return the words of a ``Digit`` in grid_mapping.cuh."""
    shift = (extent - 1).bit_length()
    return extent, _ceil(1 << 63 + shift, extent), shift


def struct(words: Sequence[int]) -> "np.ndarray[Any, Any]":
    """Return 64-bit words as one structured element, which CuPy passes to a kernel by value."""
    packed = np.array([word % 2**64 for word in words], np.uint64)
    return packed.view([("words", np.uint64, (len(words),))])


def pointwise(shape: Sequence[int], unroll: int, most_turns: int) -> Spread:
    """Spread a nest that reduces nothing. Its loops are in memory order."""
    # Down the rows, a stencil finds most of its neighbours in the cache.
    tall = len(shape) > 1 and shape[-2] >= _WARP
    march = len(shape) - 2 if tall else max(range(len(shape)), key=shape.__getitem__)
    lanes = min(_ceil(BLOCK, math.prod(shape[march + 1 :])), _ceil(shape[march], unroll))
    # With threads enough to fill the GPU several times, each does more for the price of decoding.
    spare = min(math.prod(shape) // (4 * FULL), shape[march] // lanes) // unroll
    return _spread(shape, march, lanes, max(1, min(spare, most_turns)), unroll, 1)


def folding(shape: Sequence[int], folded: Sequence[int], unroll: int) -> Spread:
    """Spread a nest that reduces along some loops, one of which becomes the march."""
    last = len(shape) - 1
    rows = last in folded and shape[last] >= _WARP
    march = last if rows else max(folded, key=shape.__getitem__)
    length = shape[march]
    # The number of threads that should share one march.
    parts = min(_ceil(FULL, math.prod(shape) // length), _ceil(length, FEW))
    if march == last:
        wide = min(_ceil(length, 4), BLOCK, max(_WARP, _ceil(FULL, math.prod(shape) // length)))
        team = lanes = 1 << (wide - 1).bit_length()
    else:
        team, lanes = 1, min(parts, _ceil(BLOCK, math.prod(shape[march + 1 :])))
    turns = _ceil(length, _ceil(parts, lanes) * lanes * unroll)
    return _spread(shape, march, lanes, turns, unroll, team)


def _spread(
    shape: Sequence[int], march: int, lanes: int, turns: int, unroll: int, team: int
) -> Spread:
    chunk = lanes * turns * unroll
    digits = [Digit(n, loop) for loop, n in enumerate(shape)]
    digits[march : march + 1] = Digit(_ceil(shape[march], chunk), march, chunk), Digit(lanes, march)
    return Spread(tuple(digits), march, shape[march], lanes, turns, team)


def _ceil(a: int, b: int) -> int:
    return -(-a // b)
