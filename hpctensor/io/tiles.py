"""Cutting a tensor into tiles of bounded size, and bringing each to the one rank that writes it."""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import product

import numpy as np

from hpctensor.comm.collectives import AxisGroup
from hpctensor.comm.transfer import Transfer
from hpctensor.core.tensor import DTensor
from hpctensor.layout.routes import Piece, Route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, Range, Shape, box_shape
from hpctensor_kernels import Array, backend_of, cpu

#: A rank stages a few tiles at most. One is long enough to hide the cost of a call.
TILE_BYTES = 1 << 22
#: A GPU's block is read in slabs of this many tiles. A compressed chunk that two share is read twice.
SLAB_TILES = 16


def whole(shape: Shape) -> Box:
    """Return the box of all of an array."""
    return tuple((0, extent) for extent in shape)


def within(box: Box, outer: Box) -> tuple[slice, ...]:
    """Return where a box lies in the block of a box that contains it."""
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(box, outer, strict=True))


def tile_shape(shape: Shape, itemsize: int, chunks: Shape | None = None, room: int = 1) -> Shape:
    """Return the extents of a tile: whole chunks, at least one, with the last dims filled first."""
    chunks = chunks or (1,) * len(shape)
    room, extents = room * TILE_BYTES // (math.prod(chunks) * itemsize), []
    for extent, chunk in zip(shape[::-1], chunks[::-1], strict=True):
        count = max(1, min(-(-extent // chunk), room))
        extents.append(count * chunk)
        room //= count
    return tuple(extents[::-1])


def tiles(box: Box, itemsize: int, chunks: Shape | None = None, room: int = 1) -> Iterator[Box]:
    """Cut a box into tiles, in row-major order, and never through a chunk. ``room`` scales them."""
    return product(*_cuts(box, itemsize, chunks, room))


def _cuts(box: Box, itemsize: int, chunks: Shape | None, room: int = 1) -> list[list[Range]]:
    if 0 in box_shape(box):
        return [[]]
    chunks = chunks or (1,) * len(box)
    aligned = tuple((a - a % chunk, b) for (a, b), chunk in zip(box, chunks, strict=True))
    steps = tile_shape(box_shape(aligned), itemsize, chunks, room)
    return [
        [(max(at, start), min(at + step, stop)) for at in range(first, stop, step)]
        for (start, stop), (first, _), step in zip(box, aligned, steps, strict=True)
    ]


def read_block(read: Callable[[Box, Array], None], box: Box, block: Array) -> None:
    """Fill a block of either device with a box of a stored array, which ``read`` puts on the host."""
    if isinstance(block, np.ndarray):
        return read(box, block)
    for slab in tiles(box, block.itemsize, room=SLAB_TILES):
        staged = cpu.empty(box_shape(slab), block.dtype)
        read(slab, staged)
        block[(*within(slab, box), ...)] = backend_of(block).bring(staged)


def write_tiles(
    tensor: DTensor, write: Callable[[Box, Array], None], chunks: Shape | None = None
) -> Exception | None:
    """Call ``write`` for each tile of a settled tensor, on one rank. Collective over its mesh.

    Without ``chunks``, a tile is one run of the C-ordered array. It is in host memory. A rank
    whose ``write`` fails goes on serving the others, and returns the error for an agreement.
    """
    if tensor.mesh.rank is None:
        return None
    rows = chunks is None and all(s.longest == s.extent for s in tensor.spec.splits[1:])
    return _write_each(_own_tiles(tensor) if rows else _moved_tiles(tensor, chunks), write)


def funnel_tiles(
    group: AxisGroup,
    tensor: DTensor,
    write: Callable[[Box, Array], None],
    chunks: Shape | None = None,
) -> Exception | None:
    """Like ``write_tiles`` for a library that allows one writer: a group's first rank gets all, in order.

    Collective over the group, which has all ranks of the tensor's mesh.
    """
    spec, mesh, first = tensor.spec, tensor.mesh, group.ids[0]
    boxes = _blocks(spec, [mesh.ids[at] for at in mesh.offsets(sorted(spec.tiling.axes))])

    def gathered() -> Iterator[tuple[Box, Array]]:
        for tile in tiles(whole(spec.shape), spec.dtype.itemsize, chunks):
            mine = tile if group.rank == 0 else None
            route = Route(
                _overlap(first, boxes.get(mesh.me), tile),
                [p for rank, box in boxes.items() for p in _overlap(rank, mine, box)],
            )
            values = cpu.empty((0,) if mine is None else box_shape(mine), spec.dtype)
            Transfer(group.mesh, route, "gather" if group.size > 1 else None)(tensor._local, values)
            if mine is not None:
                yield mine, values

    return _write_each(gathered(), write)


def _write_each(
    pieces: Iterator[tuple[Box, Array]], write: Callable[[Box, Array], None]
) -> Exception | None:
    failure = None
    for box, values in pieces:
        try:
            if failure is None:
                write(box, cpu.bring(values))
        except Exception as error:
            failure = error
    return failure


def _own_tiles(tensor: DTensor) -> Iterator[tuple[Box, Array]]:
    """Whole rows need not move. Replicas take turns."""
    spec, mesh = tensor.spec, tensor.mesh
    spread = [axis for axis in range(mesh.ndim) if axis not in spec.tiling.axes]
    for turn, box in enumerate(tiles(spec.box, spec.dtype.itemsize)):
        if turn % mesh.parts(spread) == mesh.part(spread):
            yield box, tensor._local[(*within(box, spec.box), ...)]


def _moved_tiles(tensor: DTensor, chunks: Shape | None) -> Iterator[tuple[Box, Array]]:
    """Each rank takes a stretch of the tiles, and collects one in each round.

    Short runs would cost a call each, and two ranks that write into one chunk lose data.
    """
    spec, mesh = tensor.spec, tensor.mesh
    cuts = _cuts(whole(spec.shape), spec.dtype.itemsize, chunks)
    counts = tuple(map(len, cuts))
    total = math.prod(counts)

    def tile(rank: int, turn: int) -> Box | None:
        first, stop = (-(-total * (mesh.positions[rank] + i) // mesh.size) for i in (0, 1))
        if first + turn >= stop:
            return None
        return tuple(
            c[i] for c, i in zip(cuts, np.unravel_index(first + turn, counts), strict=True)
        )

    # These ranks hold one copy of the tensor between them.
    boxes = _blocks(spec, AxisGroup(mesh, sorted(spec.tiling.axes)).ids)
    for turn in range(-(-total // mesh.size)):
        mine = tile(mesh.me, turn)
        route = Route(
            [p for rank in boxes for p in _overlap(rank, spec.box, tile(rank, turn))],
            [p for rank, box in boxes.items() for p in _overlap(rank, mine, box)],
        )
        values = cpu.empty((0,) if mine is None else box_shape(mine), spec.dtype)
        Transfer(mesh, route, "all_to_all" if len(boxes) > 1 else None)(tensor._local, values)
        if mine is not None:
            yield mine, values


def scattered(group: AxisGroup, values: Array | None, spec: DTensorSpec) -> Array:
    """Return this rank's block of an array that the group's first rank has. Collective."""
    block = spec.mesh.backend.empty(spec.local_shape, spec.dtype)
    if spec.mesh.rank is None:
        return block
    boxes = {} if values is None else _blocks(spec, group.ids)
    route = Route(
        [p for rank, box in boxes.items() for p in _overlap(rank, whole(spec.shape), box)],
        _overlap(group.ids[0], spec.box, spec.box),
    )
    source = cpu.empty((0,), spec.dtype) if values is None else values
    return Transfer(spec.mesh, route, "scatter" if group.size > 1 else None)(source, block)


def _blocks(spec: DTensorSpec, ranks: Iterable[int]) -> dict[int, Box]:
    """Return the box that each of some ranks holds."""
    mesh, boxes = spec.mesh, {}
    for rank in ranks:
        coordinate = mesh.coordinate_of(mesh.positions[rank])
        boxes[rank] = tuple(s.ranges[mesh.part(s.axes, coordinate)] for s in spec.splits)
    return boxes


def _overlap(peer: int, ours: Box | None, theirs: Box | None) -> list[Piece]:
    if ours is None or theirs is None:
        return []
    common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(ours, theirs, strict=True))
    return [(peer, within(common, ours))] if all(a < b for a, b in common) else []
