"""Runs a sequence of stencil stages as one wavefront, so that memory is read once for them all.

The front moves along one loop, a few rows at a time. Each stage lags behind the earlier ones by
just enough that every element is read and written in the order that whole sweeps would give. So
the arrays are changed in place, and a temporary needs only a ring of rows. If the rows between the
first stage and the last would overflow the cache, the front crosses one narrow strip after another.
A ring must keep what the next strip needs, so with temporaries it does that band by band.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types

from hpctensor_kernels.cpu import compiler, launch, printer, threads
from hpctensor_kernels.cpu.intrinsics import address, call
from hpctensor_kernels.cpu.pool import POOL
from hpctensor_kernels.loops import Place, Stage, Sweep

#: What the rows under the front should fit in: well within a core's second-level cache.
CACHE_BYTES = 384 << 10
#: The points that a stage does in one turn, so that taking turns costs little.
TURN_POINTS = 4096
#: The innermost loop is never cut shorter than this.
SHORTEST_ROW = 512
#: A band is this many times as high as the rows under the front, which each band reads again.
BAND = 4

_LINE = 64
_ALL = 1 << 60


def workers() -> int:
    """Return how many jobs are worth running at once."""
    return threads.count


def run_all(jobs: Sequence[Callable[[], None]]) -> None:
    """Run jobs that don't depend on each other."""
    threads.share(jobs)


class _Skew(NamedTuple):
    """Along one loop, stage ``s`` does position ``p`` when the front is at ``p + lags[s]``."""

    lags: list[int]
    #: For each array, how far the front moves between the first and last touch of an element.
    spans: dict[int, int]
    #: The range of the front, and the most points that any stage has.
    fronts: tuple[int, int]
    extent: int


def _index(place: Place, loop: int) -> int:
    """Return where a place starts in the dim that a loop walks."""
    return sum(i * step for i, step in zip(place.start, place.steps[loop], strict=True))


def _skew(stages: Sequence[Stage], loop: int) -> _Skew:
    lags, written, touched = [], dict[int, int](), dict[int, list[int]]()
    for kernel, nest, corner, _ in stages:
        stored = {item.access for item in kernel.stores}
        accesses = [
            (place.array, _index(place, loop) - corner[loop], k in stored)
            for k, place in enumerate(nest.places)
        ]
        # A read follows all earlier writes of its element, and a write follows reads too.
        bounds = [written[array] + by for array, by, _ in accesses if array in written]
        bounds += [max(touched[a]) + by for a, by, writes in accesses if writes and a in touched]
        lags.append(lag := max(bounds, default=0))
        for array, by, writes in accesses:
            touched.setdefault(array, []).append(lag - by)
            if writes:
                written[array] = max(written.get(array, lag - by), lag - by)
    firsts = [stage.corner[loop] + lag for stage, lag in zip(stages, lags, strict=True)]
    extents = [stage.nest.shape[loop] for stage in stages]
    return _Skew(
        lags,
        {array: max(times) - min(times) for array, times in touched.items()},
        (min(firsts), max(map(sum, zip(firsts, extents, strict=True)))),
        max(extents),
    )


def _stride(place: Place, index: tuple[int, ...], strides: Sequence[tuple[int, ...]]) -> int:
    return sum(i * stride for i, stride in zip(index, strides[place.array], strict=True))


class _Tiles(NamedTuple):
    """The front's loop and the strips', as positions in memory order, with their steps."""

    wave: int
    height: int
    band: int
    strip: int
    width: int


def _tiles(skews: list[_Skew], sizes: dict[int, int], temporaries: list[int]) -> _Tiles:
    """Choose tiles for loops in memory order. ``sizes`` are the arrays' element sizes."""
    extents, last = [skew.extent for skew in skews], len(skews) - 1

    def height(loop: int, points: int) -> int:
        return max(TURN_POINTS // points, SHORTEST_ROW if loop == last else 1)

    def across(loop: int) -> int:
        return math.prod(extents) // extents[loop]

    def ring_share(loop: int) -> float:
        rows = sum(skews[loop].spans[t] + height(loop, across(loop)) for t in temporaries)
        return max(rows / extents[loop], 0.5) if extents[loop] > 1 else math.inf

    wave = min(range(last + 1), key=ring_share)
    strip = wave + 1 if wave < last else wave - 1
    rows = height(wave, across(wave))
    whole = _Tiles(wave, rows, rows, strip, _ALL)
    if wave == last:
        return whole
    column = sum((skews[wave].spans[array] + 1) * size for array, size in sizes.items())
    points = across(wave) // extents[strip]
    narrowest = SHORTEST_ROW if strip == last else 2 * max(skews[strip].spans.values()) + 1
    width = max(CACHE_BYTES // (column * points), narrowest)
    if width >= extents[strip]:
        return whole
    first, stop = skews[strip].fronts
    width = -((first - stop) // -((first - stop) // width))  # Strips of equal width.
    rows = height(wave, width * points)
    band = min(BAND * max(skews[wave].spans.values()), extents[wave] // 8) if temporaries else _ALL
    return _Tiles(wave, rows, max(band // rows, 1) * rows, strip, width)


def _reusing(stages: Sequence[Stage], given: int) -> list[Stage]:
    """Renumber the temporaries so that each takes the place of one that is no longer needed."""
    last = {place.array: s for s, stage in enumerate(stages) for place in stage.nest.places}
    numbers, tenants, renumbered = dict[int, int](), list[tuple[int, int]](), []
    for s, stage in enumerate(stages):
        places = list(stage.nest.places)
        for k, (place, dtype) in enumerate(zip(places, stage.kernel.accesses, strict=True)):
            if place.array < given:
                continue
            if place.array not in numbers:
                free = (
                    n for n, (size, end) in enumerate(tenants) if size == dtype.itemsize and end < s
                )
                room = next(free, len(tenants))
                tenants[room : room + 1] = [(dtype.itemsize, last[place.array])]
                numbers[place.array] = given + room
            places[k] = place._replace(array=numbers[place.array])
        renumbered.append(stage._replace(nest=stage.nest._replace(places=tuple(places))))
    return renumbered


class _Ring(NamedTuple):
    """Room for a temporary: ``rows`` along the front's loop, and all that is used of the others."""

    offset: int
    rows: int
    #: For each loop, the first index that it holds, and the stride.
    origin: list[int]
    strides: list[int]


def _rings(
    stages: Sequence[Stage],
    order: list[int],
    wave: int,
    rows: dict[int, int],
    sizes: dict[int, int],
) -> tuple[dict[int, _Ring], int]:
    """Lay the rings out in one buffer, and return them with its size."""
    rings, size = {}, 0
    for array, needed in rows.items():
        used = [(s.nest.shape, p) for s in stages for p in s.nest.places if p.array == array]
        origin = [min(_index(place, loop) for _, place in used) for loop in order]
        shape = [
            max(_index(place, loop) + extents[loop] for extents, place in used) - first
            for loop, first in zip(order, origin, strict=True)
        ]
        shape[wave] = min(shape[wave], needed)
        strides, stride = [0] * len(order), sizes[array]
        for loop in reversed(range(len(order))):
            strides[loop], stride = stride, stride * shape[loop]
            if stride >= 16 * _LINE:  # Whole cache lines, and rows that don't share cache sets.
                stride = (stride // _LINE + 1 | 1) * _LINE
        rings[array] = _Ring(size, shape[wave], origin, strides)
        size += -(-stride // _LINE) * _LINE
    return rings, size


def bind(
    stages: Sequence[Stage], strides: Sequence[tuple[int, ...]], params: Sequence[Any]
) -> Callable[[Sequence[Any], Sequence[Any]], None]:
    """Return a function of arrays and scalars that has the effect of the stages in turn."""
    stages = _reusing([_with_two_loops(stage) for stage in stages], len(strides))
    given, loops = len(strides), len(stages[0].corner)
    sizes = {
        place.array: dtype.itemsize
        for stage in stages
        for place, dtype in zip(stage.nest.places, stage.kernel.accesses, strict=True)
    }
    order = _memory_order(stages, strides)
    skews = [_skew(stages, loop) for loop in order]
    temporaries = [array for array in sizes if array >= given]
    wave, height, band, strip, width = _tiles(skews, sizes, temporaries)
    needed = {array: skews[wave].spans[array] + band for array in temporaries}
    rings, room = _rings(stages, order, wave, needed, sizes)
    record = np.dtype([(f"x{k}", dtype) for k, dtype in enumerate(params)] or "u1", align=True)
    fields: Any = record.fields

    most = max(len(stage.nest.places) for stage in stages)
    turns, moves, rows = [], np.zeros((len(stages), most, 5), np.int64), []
    for s, (kernel, nest, corner, numbers) in enumerate(stages):
        paths = []
        for k, place in enumerate(nest.places):
            if ring := rings.get(place.array):
                start = [
                    _index(place, loop) - i for loop, i in zip(order, ring.origin, strict=True)
                ]
                by, period, phase = ring.strides, ring.rows, start[wave]
                offset = ring.offset + sum(i * n for i, n in zip(start, by, strict=True))
            else:
                by, period, phase = [_stride(place, place.steps[d], strides) for d in order], 0, 0
                offset = _stride(place, place.start, strides)
            moves[s, k] = offset - phase * by[wave], by[wave], by[strip], period, phase
            paths.append((place.array, offset, tuple(by)))
        sweep = Sweep(tuple(nest.shape[loop] for loop in order), *zip(*paths, strict=True))
        source = printer.stage_source(*launch.specialised(kernel, [sweep]), loops)
        sweep = sweep._replace(arrays=tuple(min(array, given) for array in sweep.arrays))
        rows.append([*launch.table_of([sweep], loops)[0], *(fields[f"x{k}"][1] for k in numbers)])
        turn = [compiler.pointer(source, (types.int64,) * 3), len(paths)]
        for loop in (wave, strip):
            turn += [corner[order[loop]] + skews[loop].lags[s], sweep.shape[loop]]
        turns.append(turn)
    longest = max(map(len, rows))
    table = np.array([row + [0] * (longest - len(row)) for row in rows], np.int64)
    plan = np.array(turns, np.int64)
    limits = (loops, wave, *skews[wave].fronts, height, band, strip, *skews[strip].fronts, width)
    advance = _driver()

    def run(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        scratch = POOL.empty((room,), np.uint8)
        bases = np.array([array.ctypes.data for array in (*arrays, scratch)], np.int64)
        with np.errstate(over="ignore"):
            packed = np.array([tuple(scalars) or 0], record).view(np.uint8)
        advance(plan, moves, table.copy(), bases, packed, limits)

    return run


def _with_two_loops(stage: Stage) -> Stage:
    if len(stage.corner) > 1:
        return stage
    shape, places = stage.nest
    wide = tuple(p._replace(steps=((0,) * len(p.start), *p.steps)) for p in places)
    return stage._replace(
        nest=stage.nest._replace(shape=(1, *shape), places=wide), corner=(0, *stage.corner)
    )


def _memory_order(stages: Sequence[Stage], strides: Sequence[tuple[int, ...]]) -> list[int]:
    """Order the loops, slowest first, as the last of the caller's arrays to be written lies."""
    loops = list(range(len(stages[0].corner)))
    for kernel, nest, _, _ in reversed(stages):
        for item in kernel.stores:
            if (place := nest.places[item.access]).array < len(strides):
                by = [abs(_stride(place, step, strides)) or math.inf for step in place.steps]
                return sorted(loops, key=lambda loop: -by[loop])
    return loops


@cache
def _driver() -> Callable[..., None]:
    tables = (types.Array(types.int64, ndim, "C") for ndim in (2, 3, 2, 1))
    signature = (*tables, types.Array(types.uint8, 1, "C"), types.UniTuple(types.int64, 10))
    header = "from typing import Any\nfrom hpctensor_kernels.cpu.intrinsics import *\n"
    return compiler.build(f"{header}{inspect.getsource(_advance)}kernel = _advance\n", signature)


def _advance(plan: Any, moves: Any, table: Any, bases: Any, scalars: Any, limits: Any) -> None:
    """Move the front: in each tile, fit every stage's row of the table to it, and call the stage."""
    loops, wave, first, stop, height, band, strip, leftmost, rightmost, width = limits
    for top in range(first, stop, band):
        for edge in range(leftmost, rightmost, width):
            for front in range(top, min(top + band, stop), height):
                for s in range(len(plan)):
                    low, left = front - plan[s, 2], edge - plan[s, 4]
                    high, right = min(low + height, plan[s, 3]), min(left + width, plan[s, 5])
                    low, left = max(low, 0), max(left, 0)
                    while low < high and left < right:
                        count = high - low
                        for k in range(plan[s, 1]):
                            row, period = low + moves[s, k, 4], moves[s, k, 3]
                            if period:  # A ring: stop where it wraps around.
                                row %= period
                                count = min(count, period - row)
                            offset = moves[s, k, 0] + row * moves[s, k, 1] + left * moves[s, k, 2]
                            table[s, loops + k * (2 + loops) + 1] = offset
                        table[s, wave], table[s, strip] = count, right - left
                        entry = address(table) + s * table.strides[0]
                        call(plan[s, 0], entry, address(bases), address(scalars))
                        low += count
