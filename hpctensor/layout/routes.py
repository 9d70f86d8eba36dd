"""Intersect the boxes that ranks have with the boxes that they want, from one rank's side."""

from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from hpctensor.layout.grid import Grid
from hpctensor.layout.split import Range, Split, Tiling

#: A peer's rank id, and the part of this rank's own block that goes to it or comes from it.
Piece = tuple[int, tuple[slice, ...]]


class Route(NamedTuple):
    """One rank's pieces, those for itself included. Both ends list a pair's pieces in one order."""

    sends: list[Piece]
    receives: list[Piece]


def route(
    have: Tiling,
    want: Tiling,
    *,
    summed: Sequence[int] = (),
    periods: Mapping[int, int] | None = None,
) -> Route:
    """Find what this rank sends and receives so that every rank gets the box that it wants.

    ``summed`` names mesh axes of ``have`` along which every block contributes, in ascending order
    of coordinate; along other axes that split nothing, one replica serves. ``periods`` gives the
    extents of dims in which wanted indices wrap around. What nobody has is not delivered.
    """
    source, target, periods = have.mesh, want.mesh, periods or {}
    spread = [axis for axis in range(source.ndim) if axis not in (*have.axes, *summed)]
    replicas = source.offsets(spread)

    def replica_for(position: int) -> int:
        """Choose the replica that serves a target position: its own, if it has one."""
        own = source.positions.get(target.ids[position])
        return replicas[position % len(replicas)] if own is None else source.offset(spread, own)

    receives: list[Piece] = []
    if target.rank is not None:
        overlaps = [
            _overlaps(source, split, mine, _turns(periods.get(dim), asked.span, -1))
            for dim, (split, asked, mine) in enumerate(
                zip(have.splits, want.splits, want.box, strict=True)
            )
        ]
        first = replica_for(target.rank)
        receives = _pieces(source, overlaps, [first + offset for offset in source.offsets(summed)])

    sends: list[Piece] = []
    if source.rank is not None:
        overlaps = [
            _overlaps(target, asked, mine, _turns(periods.get(dim), asked.span, 1))
            for dim, (asked, mine) in enumerate(zip(want.splits, have.box, strict=True))
        ]
        free = [axis for axis in range(target.ndim) if axis not in want.axes]
        if source is not target:
            me = source.offset(spread, source.rank)
            sends = _pieces(target, overlaps, target.offsets(free), lambda p: replica_for(p) == me)
        else:
            # The same choice, made dim by dim, so that the work follows the number of peers.
            for split, found in zip(want.splits, overlaps, strict=True):
                if tied := [axis for axis in split.axes if axis in spread]:
                    me = source.offset(tied, source.rank)
                    found[:] = [m for m in found if source.offset(tied, m[0]) == me]
            first = source.offset([axis for axis in free if axis in spread], source.rank)
            copies = target.offsets(axis for axis in free if axis not in spread)
            sends = _pieces(target, overlaps, [first + offset for offset in copies])
    return Route(sends, receives)


def _turns(period: int | None, span: Range, sign: int) -> list[int]:
    """Return the multiples of a period that carry indices of the dim into the wanted span."""
    if not period:
        return [0]
    return [sign * turn * period for turn in range(span[0] // period, -(-span[1] // period))]


def _overlaps(grid: Grid, split: Split, mine: Range, shifts: list[int]) -> list[tuple[int, slice]]:
    """Return the position offset of each part that meets my range, and where in my range it does."""
    offsets, length = grid.offsets(split.axes), mine[1] - mine[0]
    found: list[tuple[int, slice]] = []
    for shift in shifts:
        origin = mine[0] + shift
        parts = split.overlapping(origin, origin + length)
        bounds = np.minimum(np.maximum(split.table[parts] - origin, 0), length)
        found += zip([offsets[part] for part in parts], map(slice, *bounds.T.tolist()), strict=True)
    return found


def _pieces(
    grid: Grid,
    overlaps: list[list[tuple[int, slice]]],
    bases: Sequence[int],
    keep: Callable[[int], bool] | None = None,
) -> list[Piece]:
    offsets = map(sum, product(*[[offset for offset, _ in found] for found in overlaps]))
    indices = product(*[[index for _, index in found] for found in overlaps])
    return [
        (grid.ids[base + offset], index)
        for offset, index in zip(offsets, indices, strict=True)
        for base in bases
        if keep is None or keep(base + offset)
    ]
