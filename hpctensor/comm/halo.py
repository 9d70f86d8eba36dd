"""Halo exchange: a copy of each block with the elements around it, for stencils of any kind."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from hpctensor.comm.moves import kind_of
from hpctensor.comm.transfer import Transfer
from hpctensor.layout.routes import route
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split, Tiling, box_shape
from hpctensor_kernels import Array


def _folded(index: Array, period: int, mirror: int) -> Array:
    return np.minimum(index % period, mirror - index % period)


#: For each of ``numpy.pad``'s modes, where indices outside a dim of extent ``n`` read from.
MODES: dict[str, Callable[[Array, int], Array]] = {
    "edge": lambda index, n: np.clip(index, 0, n - 1),
    "reflect": lambda index, n: _folded(index, max(2 * n - 2, 1), 2 * n - 2),
    "symmetric": lambda index, n: _folded(index, 2 * n, 2 * n - 1),
}


class Halo:
    """Fetches the ranges in ``splits``, which may overlap and reach outside the tensor.

    There the ``periodic`` dims wrap around. The others take a constant, or what ``mode`` reads,
    which must lie within those ranges. Planning is local.
    """

    def __init__(
        self,
        spec: DTensorSpec,
        splits: Sequence[Split],
        periodic: Collection[int] = (),
        mode: str | None = None,
    ) -> None:
        mesh, want = spec.mesh, Tiling(spec.mesh, tuple(splits))
        wraps = any(
            splits[d] is not spec.splits[d] and len(splits[d].ascending) > 1 for d in periodic
        )
        inside = map(Split.clipped, splits, spec.shape)
        kind = "halo" if wraps else kind_of(spec.tiling, Tiling(mesh, tuple(inside)))
        periods = {d: spec.shape[d] for d in periodic}
        self.carry = Transfer(mesh, route(spec.tiling, want, periods=periods), kind)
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
        cls, spec: DTensorSpec, reach: Sequence[int], periodic: Collection[int] = ()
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
        return cls(spec, splits, periodic)

    def __call__(self, block: Array) -> Array:
        """Return a new array with all that any rank holds of this rank's ranges. Collective."""
        return self.carry(block, self._empty(self.shape, block.dtype))

    def complete(self, padded: Array, fill: Any) -> Array:
        """Fill what lies beyond open boundaries, dim by dim, so that the corners come out right."""
        for rim, source in self._rims:
            padded[rim] = fill if source is None else padded[source]
        return padded
