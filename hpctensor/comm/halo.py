"""Halo exchange: a copy of each block with the elements around it, for stencils of any kind."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.moves import kind_of
from hpctensor.comm.transfer import Transfer
from hpctensor.layout.routes import Route, route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Box, Split, Tiling, box_shape
from hpctensor_kernels import Array


def _folded(index: Array, period: int, mirror: int) -> Array:
    return np.minimum(index % period, mirror - index % period)


#: For each of ``numpy.pad``'s modes, where indices outside a dim of extent ``n`` read from.
MODES: dict[str, Callable[[Array, int], Array]] = {
    "edge": lambda index, n: np.clip(index, 0, n - 1),
    "reflect": lambda index, n: _folded(index, max(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda index, n: _folded(index, 2 * n, 2 * n - 1),
}


def _hollowed(
    pieces: Route, me: int, block: Box, window: Box, dims: list[int], depth: int
) -> Route:
    """Replace the copy of a whole block into its window by copies of its ends along some dims."""

    def within(part: Box, outer: Box) -> tuple[slice, ...]:
        return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(part, outer, strict=True))

    given, taken = ([index for peer, index in side if peer == me] for side in pieces)
    kept = [pair for pair in zip(given, taken, strict=True) if pair[1] != within(block, window)]
    for d in dims if len(kept) < len(given) else ():
        start, stop = block[d]
        for end in (start, min(start + depth, stop)), (max(stop - depth, start), stop):
            part = (*block[:d], end, *block[d + 1 :])
            kept.append((within(part, block), within(part, window)))
    sends, receives = ([piece for piece in side if piece[0] != me] for side in pieces)
    return Route(sends + [(me, a) for a, _ in kept], receives + [(me, b) for _, b in kept])


class Halo:
    """Fetches the ranges in ``splits``, which may overlap and reach outside the tensor.

    There the ``periodic`` dims wrap around. The others take a constant, or what ``mode`` reads,
    which must lie within those ranges. Planning is local.

    With a ``shell``, only that many slices at each end of the block's widened dims are copied. The
    rest is left unset, for a reader that takes it from the block itself.
    """

    def __init__(
        self,
        spec: DTensorSpec,
        splits: Sequence[Split],
        periodic: Collection[int] = (),
        mode: str | None = None,
        shell: int | None = None,
    ) -> None:
        mesh, want = spec.mesh, Tiling(spec.mesh, tuple(splits))
        wraps = any(
            splits[d] is not spec.splits[d] and len(splits[d].ascending) > 1 for d in periodic
        )
        inside = map(Split.clipped, splits, spec.shape)
        kind = "halo" if wraps else kind_of(spec.tiling, Tiling(mesh, tuple(inside)))
        periods = {d: spec.shape[d] for d in periodic}
        pieces = route(spec.tiling, want, periods=periods)
        if shell is not None:
            widened = [d for d, split in enumerate(spec.splits) if len(split.ascending) > 1]
            pieces = _hollowed(pieces, mesh.me, spec.box, want.box, widened, shell)
        self.carry, self._planned = Transfer(mesh, pieces, kind), (spec, pieces, kind)
        self._empty, self.steps = mesh.backend.empty, (self.carry.step(spec.dtype),)
        self.box, self.shape = want.box, box_shape(want.box)
        #: The index of each part beyond an open boundary, and that of what a mode copies into it.
        self._rims: list[tuple[Any, Any]] = []
        for d, ((start, stop), n) in enumerate(zip(self.box, spec.shape, strict=True)):
            lead = (slice(None),) * d
            for a, b in (start, min(stop, 0)), (max(start, n), stop):
                if a < b and d not in periodic:
                    source = mode and (*lead, MODES[mode](np.arange(a, b), n) - start)
                    self._rims.append(((*lead, slice(a - start, b - start)), source))

    @classmethod
    def around(
        cls,
        spec: DTensorSpec,
        reach: Sequence[int],
        periodic: Collection[int] = (),
        shell: int | None = None,
    ) -> "Halo":
        """Plan a halo of ``reach`` on both sides of each sharded dim, which ends at open boundaries.

        A function that applies its own boundary condition to such a window is right on the block:
        an end of the window is the tensor's, or else out of the block's reach.
        """
        splits = list(spec.splits)
        for d, (split, by) in enumerate(zip(spec.splits, reach, strict=True)):
            if len(split.ascending) > 1:
                wide = split.widened(by, by)
                splits[d] = wide if d in periodic else wide.clipped(spec.shape[d])
        return cls(spec, splits, periodic, shell=shell)

    def __call__(self, block: Array) -> Array:
        """Return a new array with all that any rank holds of this rank's ranges. Collective."""
        return self.carry(block, self._empty(self.shape, block.dtype))

    def complete(self, padded: Array, fill: Any) -> Array:
        """Fill what lies beyond open boundaries, dim by dim, so that the corners come out right."""
        for rim, source in self._rims:
            padded[rim] = fill if source is None else padded[source]
        return padded


class ReverseHalo:
    """Sends each element of a halo's ranges back to where it is read from: the halo's adjoint.

    The ranges must be cut along the same mesh axes as the tensor, and the halo has no shell.
    """

    def __init__(self, halo: Halo) -> None:
        self._spec, pieces, kind = halo._planned
        self._rims, self._kept, me = halo._rims, halo.carry.kept, self._spec.mesh.me
        #: Pieces may overlap in the block, so they land end to end in a buffer.
        self._arrivals: list[tuple[Any, slice, tuple[int, ...]]] = []
        landings, self._length = [], 0
        for peer, index in pieces.sends:
            if peer != me:
                shape = tuple(part.stop - part.start for part in index)
                place = slice(self._length, self._length + math.prod(shape))
                self._arrivals.append((index, place, shape))
                landings.append((peer, (place,)))
                self._length = place.stop
        leaving = [piece for piece in pieces.receives if piece[0] != me]
        self._carry = Transfer(self._spec.mesh, Route(leaving, list(landings)), kind)
        self.steps = (self._carry.step(self._spec.dtype),)

    def pieces(self, padded: Array) -> list[tuple[Any, Array]]:
        """Return all that ranks have for this rank's block, each with its index there. Collective."""
        landed = self._carry(padded, self._spec.mesh.backend.empty((self._length,), padded.dtype))
        return [(index, padded[mine]) for index, mine in self._kept] + [
            (index, landed[place].reshape(shape)) for index, place, shape in self._arrivals
        ]

    def __call__(self, padded: Array) -> Array:
        """Return a new block with the sum of those pieces. This overwrites ``padded``. Collective."""
        for rim, source in reversed(self._rims):
            *lead, beyond = rim
            for at, origin in enumerate(
                () if source is None else source[-1].tolist(), beyond.start
            ):
                padded[(*lead, origin)] += padded[(*lead, at)]
        total = self._spec.mesh.backend.empty(self._spec.local_shape, padded.dtype)
        total.fill(0)
        for index, piece in self.pieces(padded):
            total[index] += piece
        return total
