"""A region of a stored array, as a stored array of its own that reads only what it needs."""

import math
import operator
from itertools import product
from typing import Any

import numpy as np

from hpctensor.io import raw
from hpctensor.io.stored import Stored
from hpctensor.io.tiles import tiles
from hpctensor.layout.selection import Selection
from hpctensor.layout.split import Box, box_shape
from hpctensor_kernels import Array


def as_index(region: Any) -> tuple[Any, ...]:
    """Return a basic index as a tuple, with Python's own integers."""

    def plain(item: Any) -> Any:
        if isinstance(item, bool | np.bool_) or np.ndim(item):
            raise TypeError
        return item if item is None or item is Ellipsis else operator.index(item)

    try:
        return tuple(
            slice(*map(plain, (i.start, i.stop, i.step))) if isinstance(i, slice) else plain(i)
            for i in (region if isinstance(region, tuple) else (region,))
        )
    except TypeError:
        raise TypeError(
            f"a region is made of integers, slices, None and ..., as np.s_[3, ::2] is, not {region!r}"
        ) from None


def restricted(stored: Stored, index: tuple[Any, ...]) -> Stored:
    """Return what a basic index selects."""
    shape, walks = Selection.indexed(stored.shape, index)

    def read(box: Box, out: Array) -> None:
        # View the block with the file's dims, each in the file's direction.
        walked = {walk.dim for walk in walks}
        out = out[(*(slice(None) if dim in walked else 0 for dim in range(out.ndim)), ...)]
        ranges, turns = [], list[Any]()
        for start, step, dim in walks:
            if dim is None:
                ranges.append(range(start, start + 1))
                turns.append(None)
            else:
                turns.append(slice(None, None, 1 if step > 0 else -1))
                first, stop = (start + step * i for i in box[dim])
                ranges.append(range(first, stop, step)[turns[-1]])
        _read_ranges(stored, ranges, out[(*turns, ...)])

    return Stored(shape, stored.dtype, read)


def _read_ranges(stored: Stored, ranges: list[range], out: Array) -> None:
    """Skip the gaps that are worth a call: those that can hold a chunk, or else the long ones."""
    spans, dense = [], True
    for dim, wanted in enumerate(ranges):
        gap = (wanted.step - 1) * math.prod(stored.shape[dim + 1 :]) * stored.dtype.itemsize
        apart = wanted.step > stored.chunks[dim] if stored.chunks else gap > raw.SIEVE_BYTES
        spans.append([(i, i + 1) for i in wanted] if apart else [(wanted[0], wanted[-1] + 1)])
        dense &= apart or wanted.step == 1
    for span in product(*spans):
        for tile in [span] if dense else tiles(span, out.itemsize, stored.chunks):
            place = [
                slice(*(-((wanted.start - bound) // wanted.step) for bound in bounds))
                for wanted, bounds in zip(ranges, tile, strict=True)
            ]
            target = out[(*place, ...)]
            if dense:
                stored.read(tile, target)
            elif target.size:
                parts = [wanted[part] for wanted, part in zip(ranges, place, strict=True)]
                box = tuple((part[0], part[-1] + 1) for part in parts)
                stored.read(box, staged := np.empty(box_shape(box), out.dtype))
                target[...] = staged[tuple(slice(None, None, part.step) for part in parts)]
