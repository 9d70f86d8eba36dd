"""Where a fused kernel finds its operands: in the rank's own blocks, or in small ghost buffers.

Each load is routed like any transfer. The pieces that one pair of ranks exchanges for one array
are merged where they overlap, so a stencil sends each halo once. The rank's box is then cut into
cells within which every load has one source, so no block is ever copied to make room for a halo.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

from hpctensor.jit.schedule.steps import Access
from hpctensor.layout.routes import Piece, Route, route
from hpctensor.layout.selection import Selection
from hpctensor.layout.split import Box, Shape, Tiling, box_shape
from hpctensor.sharding.cost import traffic
from hpctensor_kernels.loops import Place

Point = tuple[int, ...]
#: Elements of a base tensor: an ascending range of global indices for each dim.
Lattice = tuple[range, ...]


class Exchange(NamedTuple):
    """The messages for one base tensor: from its block, into a flat ghost buffer of ``size``."""

    slot: int
    route: Route
    size: int


class _Ghost(NamedTuple):
    """A lattice that lies C-ordered in a ghost buffer."""

    array: int
    offset: int
    lattice: Lattice


class Halos:
    """The exchanges and the cells of one run on this rank.

    ``arrays`` numbers the kernel's arguments by slot. Ghost buffers follow from ``first_ghost``, one
    for each exchange. Whether there is an exchange is the same on all ranks.
    """

    def __init__(
        self, space: Tiling, loads: Sequence[Access], arrays: dict[int, int], first_ghost: int
    ) -> None:
        self._space, self._loads, self._arrays = space, loads, arrays
        self.exchanges: list[Exchange] = []
        #: For each load: the source of each of its pieces, by the piece's first point in my box.
        self._sources: list[dict[Point, _Ghost | None]] = [{} for _ in loads]
        for slot in sorted({load.slot for load in loads}):  # Ranks may differ in their local loads.
            self._plan(slot, first_ghost + len(self.exchanges))

    def _plan(self, slot: int, array: int) -> None:
        space, me = self._space, self._space.mesh.me
        outgoing: dict[int, list[Lattice]] = defaultdict(list)
        incoming: dict[int, list[Lattice]] = defaultdict(list)
        claims, moves = [], False
        for load, sources in zip(self._loads, self._sources, strict=True):
            if load.slot != slot:
                continue
            have, want, origin = load.spec.tiling, load.wanted(space), load.base.spec.box
            shifts = dict(item for item in enumerate(load.shifts) if item[1])
            found = route(have, want, periods={d: load.spec.shape[d] for d in shifts})
            rolled = any(space.mesh.parts(have.splits[d].axes) > 1 for d in shifts)
            moves = moves or rolled or traffic(have, space if shifts else want).elements > 0
            skipped = [low for low, _ in self._active(load)]
            for peer, index in found.sends:
                if peer != me:
                    first = tuple(
                        s.start + low for s, (low, _) in zip(index, have.box, strict=True)
                    )
                    _absorb(outgoing[peer], _lattice(load.mapping, first, _shape(index)))
            for peer, index in found.receives:
                corner = tuple(s.start + low for s, low in zip(index, skipped, strict=True))
                sources[corner] = None
                if peer != me:
                    lattice = _lattice(load.mapping, self._read_at(load, corner), _shape(index))
                    claims.append((sources, corner, peer, _absorb(incoming[peer], lattice)))
        if not moves:
            return
        ghosts, receives, size = {}, list[Piece](), 0
        for peer, lattices in incoming.items():
            for position, lattice in enumerate(lattices):
                ghosts[peer, position] = _Ghost(array, size, lattice)
                receives.append((peer, (slice(size, size := size + _volume(lattice)),)))
        for sources, corner, peer, position in claims:
            sources[corner] = ghosts[peer, position]
        sends = [
            (
                peer,
                tuple(
                    slice(r.start - low, r[-1] + 1 - low, r.step)
                    for r, (low, _) in zip(lattice, origin, strict=True)
                ),
            )
            for peer, lattices in outgoing.items()
            for lattice in lattices
        ]
        self.exchanges.append(Exchange(slot, Route(sends, receives), size))

    def _active(self, load: Access) -> Box:
        """Return the part of my box in which a load is made, which may be empty."""
        box = self._space.box
        return tuple(
            (min(max(first - low, 0), high - low), max(min(stop, high) - low, 0))
            for (low, high), (first, stop) in zip(box, load.window or box, strict=True)
        )

    def _read_at(self, load: Access, point: Point) -> Point:
        """Return the global index in the load's view that is read at a point of my box."""
        at = [i + low for i, (low, _) in zip(point, self._space.box, strict=True)]
        if load.window:
            at = [i - first for i, (first, _) in zip(at, load.window, strict=True)]
        if load.shifts:
            at = [(i - by) % n for i, by, n in zip(at, load.shifts, load.spec.shape, strict=True)]
        return tuple(at)

    def cells(self, boxes: Sequence[Box]) -> Iterator[tuple[Box, list[Place | None], bool]]:
        """Yield each cell of my box, the place of every load there, and whether any is a ghost.

        No cell crosses an edge of these boxes of the space. A load has no place outside its window.
        """
        extents = box_shape(self._space.box)
        if 0 in extents:
            return
        starts = [
            [sorted({corner[d] for corner in sources}) for d in range(len(extents))]
            for sources in self._sources
        ]
        active, cuts = list(map(self._active, self._loads)), []
        for d, (low, high) in enumerate(self._space.box):
            edges = {edge - low for box in boxes for edge in box[d] if low < edge < high}
            edges.update(*(box[d] for box in active), *(per_load[d] for per_load in starts))
            cuts.append(sorted({0, high - low, *edges}))
        for cell in product(*map(pairwise, cuts)):
            corner, places, on_rim = tuple(low for low, _ in cell), list[Place | None](), False
            for load, sources, per_dim, box in zip(
                self._loads, self._sources, starts, active, strict=True
            ):
                if load.window and not contains(box, corner):
                    places.append(None)
                    continue
                pairs = zip(per_dim, corner, strict=True)
                ghost = sources[tuple(s[bisect_right(s, i) - 1] for s, i in pairs)]
                places.append(self.place(load, corner, ghost))
                on_rim = on_rim or ghost is not None
            yield cell, places, on_rim

    def place(self, access: Access, corner: Point, ghost: _Ghost | None = None) -> Place:
        """Return where an access lies for the cell that starts at a point of my box."""
        at, walks = self._read_at(access, corner), access.mapping.walks
        index = [w.start + (0 if w.dim is None else w.step * at[w.dim]) for w in walks]
        steps = [[w.step * (w.dim == d) for w in walks] for d in range(len(corner))]
        if ghost is None:
            start = (i - low for i, (low, _) in zip(index, access.base.spec.box, strict=True))
            return Place(self._arrays[access.slot], tuple(start), tuple(map(tuple, steps)))

        def flat(offsets: Sequence[int]) -> int:
            total = 0
            for offset, span in zip(offsets, ghost.lattice, strict=True):
                total = total * len(span) + offset // span.step
            return total

        first = flat([i - span.start for i, span in zip(index, ghost.lattice, strict=True)])
        return Place(ghost.array, (ghost.offset + first,), tuple((flat(step),) for step in steps))


def contains(box: Box, point: Sequence[int]) -> bool:
    """Tell whether a point lies in a box."""
    return all(low <= i < high for i, (low, high) in zip(point, box, strict=True))


def _shape(index: tuple[slice, ...]) -> Shape:
    return tuple(s.stop - s.start for s in index)


def _volume(lattice: Lattice) -> int:
    return math.prod(map(len, lattice))


def _lattice(mapping: Selection, first: Point, shape: Shape) -> Lattice:
    """Return the elements of the base that a box of a view covers."""
    spans = []
    for start, step, dim in mapping.walks:
        ends = (
            [start]
            if dim is None
            else [start + step * i for i in (first[dim], first[dim] + shape[dim] - 1)]
        )
        spans.append(range(min(ends), max(ends) + 1, abs(step) or 1))
    return tuple(spans)


def _absorb(hulls: list[Lattice], lattice: Lattice) -> int:
    """Put a lattice in the first hull that grows by no more than its size, and return which."""
    for position, hull in enumerate(hulls):
        pairs = list(zip(hull, lattice, strict=True))
        if all(a.step == b.step and (a.start - b.start) % a.step == 0 for a, b in pairs):
            grown = tuple(
                range(min(a.start, b.start), max(a.stop, b.stop), a.step) for a, b in pairs
            )
            if _volume(grown) <= _volume(hull) + _volume(lattice):
                hulls[position] = grown
                return position
    hulls.append(lattice)
    return len(hulls) - 1
