"""Runs a sequence of stencil stages as one wavefront, so that memory is read once for them all.

The front moves along one loop, a few rows at a time. Each stage lags behind the earlier ones by
just enough that every element is read and written in the order that whole sweeps would give. So
the arrays are changed in place, and a temporary needs only a ring of rows. If the rows between the
first stage and the last would overflow the cache, the front crosses one narrow strip after another.
A ring must keep what the next strip needs, so with temporaries it does that band by band.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpctensor_kernels.cpu import compiler, printer, threads, trampoline
from hpctensor_kernels.cpu.caches import LINE
from hpctensor_kernels.cpu.code import SCALAR_BYTES, Code, Variable
from hpctensor_kernels.cpu.pool import POOL
from hpctensor_kernels.cpu.variants import variant_for
from hpctensor_kernels.loops import Place, Stage, Sweep

#: What the rows under the front should fit in: well within a core's second-level cache.
CACHE_BYTES = 384 << 10
#: The points that a stage does in one turn, so that taking turns costs little.
TURN_POINTS = 4096
#: The innermost loop is never cut shorter than this.
SHORTEST_ROW = 512
#: Both give way to the cache, but only down to this.
FEWEST_POINTS = 64
#: A band is this many times as high as the rows under the front, which each band reads again.
BAND = 4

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


def _fixed(place: Place) -> tuple[int, ...]:
    """Return a place's indices in the dims that no loop walks."""
    return tuple(i for i, *steps in zip(place.start, *place.steps, strict=True) if not any(steps))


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
    """Choose tiles for loops in memory order. ``sizes`` are the bytes of each array at a point."""
    extents, last = [skew.extent for skew in skews], len(skews) - 1
    # A sweep along another dim has a whole column at each point, which has to stay in the cache.
    fitting = max(CACHE_BYTES // sum(sizes.values()), FEWEST_POINTS)
    turn, shortest = min(TURN_POINTS, fitting), min(SHORTEST_ROW, fitting)

    def height(loop: int, points: int) -> int:
        return max(turn // points, shortest if loop == last else 1)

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
    narrowest = shortest if strip == last else 2 * max(skews[strip].spans.values()) + 1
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
            if stride >= 16 * LINE:  # Whole cache lines, and rows that don't share cache sets.
                stride = (stride // LINE + 1 | 1) * LINE
        rings[array] = _Ring(size, shape[wave], origin, strides)
        size += -(-stride // LINE) * LINE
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
    levels = {(p.array, _fixed(p)) for stage in stages for p in stage.nest.places}
    columns = {array: sizes[array] * n for array, n in Counter(a for a, _ in levels).items()}
    wave, height, band, strip, width = _tiles(skews, columns, temporaries)
    needed = {array: skews[wave].spans[array] + band for array in temporaries}
    rings, room = _rings(stages, order, wave, needed, sizes)

    table, turns, numbered = list[int](), list[int](), list[int]()
    for s, (kernel, nest, corner, numbers) in enumerate(stages):
        paths, moves = [], []
        for place in nest.places:
            if ring := rings.get(place.array):
                start = [
                    _index(place, loop) - i for loop, i in zip(order, ring.origin, strict=True)
                ]
                by, period, phase = ring.strides, ring.rows, start[wave]
                offset = ring.offset + sum(i * n for i, n in zip(start, by, strict=True))
            else:
                by, period, phase = [_stride(place, place.steps[d], strides) for d in order], 0, 0
                offset = _stride(place, place.start, strides)
            moves += [offset - phase * by[wave], by[wave], by[strip], period, phase]
            paths.append((place.array, offset, tuple(by)))
        sweep = Sweep(tuple(nest.shape[loop] for loop in order), *zip(*paths, strict=True))
        # Each row of a ring wraps around at its own time, so to the kernel it is another array.
        apart = [
            a * _ALL + (moves[5 * k + 4] if a in rings else 0) for k, a in enumerate(sweep.arrays)
        ]
        lengths = {1, sweep.shape[-1]}  # A tile may leave a row of any length.
        variant = variant_for(kernel, [sweep._replace(arrays=tuple(apart))], loops, lengths)
        address = printer.address(kernel, variant)
        sweep = sweep._replace(arrays=tuple(min(array, given) for array in sweep.arrays))
        turns += [len(table), len(numbered), len(paths)]
        for loop in (wave, strip):
            turns += [corner[order[loop]] + skews[loop].lags[s], sweep.shape[loop]]
        turns += moves
        table += printer.entry(address, [sweep], loops)
        numbered += numbers
    limits = [given + 1, loops, wave, *skews[wave].fronts, height, band]
    limits += [strip, *skews[strip].fronts, width]
    driver = trampoline.entry(compiler.address("wavefront", _driver), limits + turns)
    advance = trampoline.function(given + 2, [params[k] for k in numbered], driver)
    entries = np.array(table, np.int64)

    def run(arrays: Sequence[Any], scalars: Sequence[Any]) -> None:
        scratch = POOL.empty((room,), np.uint8)
        advance(*arrays, scratch, entries.copy(), *[scalars[k] for k in numbered])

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


def _driver(name: str) -> str:
    """Print what moves the front: in each tile, it fits every stage's entry to the tile, and runs it.

    After the limits, its own entry has a turn for each stage: seven words, and five for each access.
    """
    code = Code(name)
    this, bases, scalars = code.args
    table, loops, wave, first, stop, height, band, strip, leftmost, rightmost, width = (
        this[2 + k] for k in range(11)
    )
    with (
        code.range(first, stop, band) as top,
        code.range(leftmost, rightmost, width) as edge,
        code.range(top, (top + band).at_most(stop), height) as front,
    ):
        turns = Variable(code, this + 13 * 8)
        with code.repeat(lambda: turns.get() < this + this[1] * 8):
            turn = turns.get()
            entry, accesses = bases[table] + turn[0] * 8, turn[2]
            turns.set(turn + (accesses * 5 + 7) * 8)
            low, left = front - turn[3], edge - turn[5]
            high, right = (low + height).at_most(turn[4]), (left + width).at_most(turn[6])
            rows, left = Variable(code, low.at_least(0)), left.at_least(0)
            with code.repeat(lambda: code.builder.and_(rows.get() < high, left < right)):
                count = Variable(code, high - rows.get())
                with code.range(0, accesses) as k:
                    move = turn + (k * 5 + 7) * 8
                    row, period = Variable(code, rows.get() + move[4]), move[3]
                    with code.builder.if_then(period > 0):  # A ring: stop where it wraps around.
                        row.set(row.get() % period)
                        count.set(count.get().at_most(period - row.get()))
                    offset = move[0] + row.get() * move[1] + left * move[2]
                    entry[loops + k * (loops + 2) + printer.EXTENTS + 1] = offset
                entry[wave + printer.EXTENTS] = count.get()
                entry[strip + printer.EXTENTS] = right - left
                code.call_kernel(entry, bases, scalars + turn[1] * SCALAR_BYTES)
                rows.set(rows.get() + count.get())
    return code.finish()
