"""The sums and the maxima of windows, on which pooling is built, and their adjoints.

An image never moves. Each rank folds its own part of every window that meets its block, and the
owners of the positions combine those parts. So a window may be as large as the image.
"""

import math
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, box_shape
from hpctensor.nn.functional.windows import Reach, mapped, resized
from hpctensor_kernels import Array
from hpctensor_kernels.cpu import pooling
from hpctensor_kernels.portable import portable
from hpctensor_kernels.windows import AdaptiveWindow, Runs, Window

Windows = tuple[Window | AdaptiveWindow, ...]
#: The index of a window's part that has no element. It loses every tie.
_NOWHERE = np.iinfo(np.int64).max


class _Layout:
    """The specs of an image's pooled values and their indices, and the windows that meet this block."""

    def __init__(self, image: DTensorSpec, windows: Windows) -> None:
        self.image, self.backend = image.replace(partial=()), image.mesh.backend
        lead, positions, readers = image.splits[:2], [], []
        for side, w in zip(image.splits[2:], windows, strict=True):
            positions.append(resized(image.mesh, side, w.positions))
            readers.append(mapped(side, w.readers) if len(side.table) > 1 else positions[-1])
        self.values = self.image.replace(splits=(*lead, *positions))
        self.indices = self.values.replace(dtype=np.int64)
        self.reach, self.index_reach = (
            Reach(s, (*lead, *readers)) for s in (self.values, self.indices)
        )
        #: The shape of this rank's parts of windows, and whether it has none to work out.
        self.shape = box_shape(self.reach.box)
        self.idle = 0 in (*self.shape, *image.local_shape)
        self.runs = list(map(Runs.of, windows, self.reach.box[2:], image.box[2:]))
        #: The space of this rank's block, and all of it.
        self.block, self.whole = image.box[2:], tuple((0, n) for n in image.shape[2:])

    def full(self, shape: tuple[int, ...], value: float) -> Array:
        """Return a block of the image's dtype."""
        return self.backend.xp.full(shape, value, self.image.dtype)

    def places(self, indices: Array) -> tuple[Array, Array]:
        """Return where some maxima lie in the flattened block, and which do, or None if all do."""
        xp, inside = self.backend.xp, None
        if self.block != self.whole:
            indices, inside = _reindexed(indices, self.whole, self.block)
            indices = xp.where(inside, indices, 0)
        size = math.prod(box_shape(self.block))
        planes = xp.arange(0, math.prod(self.image.local_shape), size, dtype=np.int64)
        return indices + planes.reshape(*self.shape[:2], *[1] * len(self.block)), inside


def _reindexed(index: Array, old: Box, new: Box) -> tuple[Array, Array]:
    """Turn row-major positions in one box into those in another, and tell which lie within that."""
    found: Any = 0
    inside: Any = True
    step = 1
    for (low, high), (start, stop) in zip(old[::-1], new[::-1], strict=True):
        rest = index // (high - low)
        at = index - rest * (high - low) + (low - start)
        found, inside = found + at * step, inside & (at >= 0) & (at < stop - start)
        index, step = rest, step * (stop - start)
    return found, inside


@operator("pooling")
def SUMS(x: DTensorSpec, *, windows: Windows) -> Plan:
    """Add up each window."""
    at, sums = _Layout(x, windows), portable(pooling.sums, x.mesh.backend)

    def kernel(block: Array) -> Array:
        return at.reach.add_back(at.full(at.shape, 0) if at.idle else sums(block, at.runs))

    return Plan(with_steps(kernel, LAUNCH, *at.reach.outward), at.values, [at.image], trusted=True)


@operator("pooling backward")
def _SPREAD(g: DTensorSpec, *, windows: Windows, image: DTensorSpec) -> Plan:
    """Give each element the sum over the windows that hold it."""
    at, sums = (
        _Layout(image.replace(dtype=g.dtype), windows),
        portable(pooling.sums, g.mesh.backend),
    )
    holders = list(map(Runs.transposed, at.runs, image.local_shape[2:]))

    def kernel(block: Array) -> Array:
        values = at.reach.fetch(block)
        return at.full(image.local_shape, 0) if at.idle else sums(values, holders)

    return Plan(with_steps(kernel, *at.reach.inward, LAUNCH), at.image, [at.values], trusted=True)


@operator("max pooling")
def MAXIMA(x: DTensorSpec, *, windows: Windows) -> Plan:
    """Return each window's maximum and its index: the first of equal values, or the last NaN."""
    at, maxima = _Layout(x, windows), portable(pooling.maxima, x.mesh.backend)
    xp, backs = at.backend.xp, [*at.reach.outward, *at.index_reach.outward]

    def nothing(shape: tuple[int, ...]) -> tuple[Array, Array]:
        return at.full(shape, -math.inf), xp.full(shape, _NOWHERE, np.int64)

    def kernel(block: Array) -> tuple[Array, Array]:
        values, indices = nothing(at.shape) if at.idle else maxima(block, at.runs)
        if not at.idle and at.block != at.whole:
            indices = _reindexed(indices, at.block, at.whole)[0]
            for dim, run in enumerate(at.runs, 2):
                for position in np.flatnonzero(run.counts == 0).tolist():
                    indices[(*[slice(None)] * dim, position)] = _NOWHERE
        if not backs:
            return values, indices
        best, where = nothing(at.values.local_shape)
        candidates = zip(backs[0].pieces(values), backs[1].pieces(indices), strict=True)
        for (part, value), (_, index) in candidates:
            old, earlier = best[part], index < where[part]
            ahead = (value > old) | ((value == old) & earlier)
            wins = xp.where(value != value, (old == old) | ~earlier, ahead)
            best[part], where[part] = xp.where(wins, value, old), xp.where(wins, index, where[part])
        return best, where

    with_steps(kernel, LAUNCH, *backs)
    return Plan(kernel, (at.values, at.indices), [at.image], trusted=True)


@operator("max pooling backward")
def _SCATTER(g: DTensorSpec, indices: DTensorSpec, *, windows: Windows, image: DTensorSpec) -> Plan:
    """Add each window's value to the element that its index names."""
    at = _Layout(image.replace(dtype=g.dtype), windows)
    xp = at.backend.xp

    def kernel(block: Array, named: Array) -> Array:
        values, named = at.reach.fetch(block), at.index_reach.fetch(named)
        total = at.backend.empty(image.local_shape, g.dtype)
        total.fill(0)
        if not at.idle:
            places, inside = at.places(named)
            values = values if inside is None else xp.where(inside, values, 0)
            xp.add.at(total.reshape(-1), places.reshape(-1), values.reshape(-1))
        return total

    with_steps(kernel, *at.reach.inward, *at.index_reach.inward, LAUNCH)
    return Plan(kernel, at.image, [at.values, at.indices], trusted=True)


@operator("max pooling")
def _PICK(x: DTensorSpec, indices: DTensorSpec, *, windows: Windows) -> Plan:
    """Give each window the element that its index names."""
    at = _Layout(x, windows)

    def kernel(block: Array, named: Array) -> Array:
        named = at.index_reach.fetch(named)
        if at.idle:
            return at.reach.add_back(at.full(at.shape, 0))
        places, inside = at.places(named)
        values = block.reshape(-1)[places]
        return at.reach.add_back(
            values if inside is None else at.backend.xp.where(inside, values, 0)
        )

    with_steps(kernel, *at.index_reach.inward, LAUNCH, *at.reach.outward)
    return Plan(kernel, at.values, [at.image, at.indices])


SUMS.differentiate(x=lambda g, x_spec, windows: apply(_SPREAD, g, windows=windows, image=x_spec))
_SPREAD.differentiate(g=lambda outer, windows: apply(SUMS, outer, windows=windows))
MAXIMA.differentiate(
    x=lambda g, extras, x_spec, windows: apply(
        _SCATTER, g[0], *extras, windows=windows, image=x_spec
    )
)
_SCATTER.differentiate(
    g=lambda outer, indices, windows: apply(_PICK, outer, indices, windows=windows)
)
_PICK.differentiate(
    x=lambda g, indices, x_spec, windows: apply(_SCATTER, g, indices, windows=windows, image=x_spec)
)
SUMS.linear_in("x")
_SPREAD.linear_in("g")
_SCATTER.linear_in("g")
_PICK.linear_in("x")
