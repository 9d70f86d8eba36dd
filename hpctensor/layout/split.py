"""How one tensor dim is cut: its mesh axes, and the range that each coordinate holds."""

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakValueDictionary

from hpctensor.layout.grid import Grid

Range = tuple[int, int]
Box = tuple[Range, ...]
Shape = tuple[int, ...]

EMPTY: Range = (0, 0)

_interned: "WeakValueDictionary[object, Split]" = WeakValueDictionary()
_lock = threading.RLock()


class Split:
    """One range for each coordinate over ``axes``, major axis first. Interned: compare with ``is``.

    In a spec the ranges partition the dim, in any order. As a request they may also overlap, as
    halos do, leave gaps, or reach outside the dim.
    """

    axes: tuple[int, ...]
    ranges: tuple[Range, ...]

    def __new__(cls, axes: Iterable[int], ranges: Iterable[Range]) -> "Split":
        key = (tuple(axes), tuple([r if r[0] < r[1] else EMPTY for r in ranges]))
        with _lock:
            split = _interned.get(key)
            if split is None:
                split = _interned[key] = super().__new__(cls)
                split.axes, split.ranges = key
        return split

    @staticmethod
    def whole(extent: int) -> "Split":
        """Return the split of a dim that every rank holds in full."""
        return Split((), [(0, extent)])

    @staticmethod
    def balanced(grid: Grid, axes: Sequence[int], extent: int) -> "Split":
        """Return the default split: each axis in turn cuts evenly, longer parts first."""
        lengths = [extent]
        for axis in axes:
            n = grid.shape[axis]
            lengths = [length // n + (i < length % n) for length in lengths for i in range(n)]
        return Split.from_lengths(axes, lengths)

    @staticmethod
    def from_lengths(axes: Iterable[int], lengths: Sequence[int]) -> "Split":
        """Return the split whose parts have these lengths and follow each other in order."""
        stops = list(accumulate(lengths))
        return Split(axes, zip([0, *stops], stops, strict=False))

    @cached_property
    def extent(self) -> int:
        """The total length of the ranges."""
        return sum(stop - start for start, stop in self.ranges)

    @cached_property
    def longest(self) -> int:
        """The length of the longest range."""
        return max(stop - start for start, stop in self.ranges)

    @cached_property
    def _search(self) -> tuple[list[int], list[int], list[int]]:
        parts = sorted(
            (p for p, r in enumerate(self.ranges) if r != EMPTY), key=self.ranges.__getitem__
        )
        reach = list(accumulate((self.ranges[p][1] for p in parts), max))
        return parts, [self.ranges[p][0] for p in parts], reach

    @property
    def ascending(self) -> list[int]:
        """The parts that are not empty, in the order of their ranges."""
        return self._search[0]

    @property
    def span(self) -> Range:
        """The smallest range that contains all the others."""
        _, starts, reach = self._search
        return (starts[0], reach[-1]) if starts else EMPTY

    def overlapping(self, start: int, stop: int) -> list[int]:
        """Return, by bisection, the parts whose ranges meet ``[start, stop)``."""
        if start >= stop:
            return []
        parts, starts, reach = self._search
        near = parts[bisect_right(reach, start) : bisect_left(starts, stop)]
        return [part for part in near if self.ranges[part][1] > start]

    def mine(self, grid: Grid) -> Range:
        """Return this rank's range."""
        return EMPTY if grid.rank is None else self.ranges[grid.part(self.axes)]

    def widened(self, before: int, after: int) -> "Split":
        """Return this split with each range that is not empty extended at both ends."""
        return Split(
            self.axes, [(a - before, b + after) if a < b else EMPTY for a, b in self.ranges]
        )

    def shifted(self, by: int) -> "Split":
        """Return this split with ``by`` added to every index."""
        return self.widened(-by, by) if by else self

    def scaled(self, times: int, over: int = 1) -> "Split":
        """Return this split with every bound multiplied by ``times / over``."""
        return Split(self.axes, [(a * times // over, b * times // over) for a, b in self.ranges])

    def __repr__(self) -> str:
        return f"Split(axes={self.axes}, ranges={self.ranges})"


class Tiling(NamedTuple):
    """A box for every rank of a grid: the product of one range from each split."""

    mesh: Grid
    splits: tuple[Split, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        """The mesh axes that split some dim."""
        return tuple(axis for split in self.splits for axis in split.axes)

    @property
    def box(self) -> Box:
        """This rank's box."""
        return tuple(split.mine(self.mesh) for split in self.splits)

    def replace(self, dim: int, split: Split) -> "Tiling":
        """Return this tiling with another split of one dim."""
        return Tiling(self.mesh, (*self.splits[:dim], split, *self.splits[dim + 1 :]))


def box_shape(box: Box) -> Shape:
    """Return the extents of a box."""
    return tuple(stop - start for start, stop in box)
