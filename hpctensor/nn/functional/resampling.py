"""Resampling along one dim, and its adjoint. Each exchanges one halo if that dim is sharded."""

from typing import Any, NamedTuple

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import box_shape
from hpctensor.nn.functional.windows import Reach, mapped, resized
from hpctensor_kernels import Array


class Samples(NamedTuple):
    """Where ``size`` samples, ``step`` apart, lie among ``extent`` elements."""

    size: int
    extent: int
    step: float
    linear: bool
    align_corners: bool

    def taps(self, positions: Any) -> list[tuple[Any, Any]]:
        """Return the elements that some samples read, which ascend, with their weights or None."""
        last = self.extent - 1
        if not self.linear and self.step in (0.5, 1):  # Exact however long the dim is.
            return [(np.minimum(positions // round(1 / self.step), last), None)]
        if not self.linear:  # PyTorch finds these in single precision, which decides some ties.
            at = positions.astype(np.float32) * np.float32(self.step)
            return [(np.minimum(at.astype(np.intp), last), None)]
        if self.align_corners:
            at = positions * (last / max(self.size - 1, 1))
        else:
            at = np.maximum((positions + 0.5) * self.step - 0.5, 0)
        below, share = at.astype(np.intp), at % 1
        return [(np.minimum(below, last), 1 - share), (np.minimum(below + 1, last), share)]

    def read(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """Return the range of elements that a range of samples reads."""
        return self.taps(start)[0][0], self.taps(stop - 1)[-1][0] + 1


class _Layout:
    """The spec of the samples, and this rank's taps within the range that it fetches."""

    def __init__(self, image: DTensorSpec, dim: int, samples: Samples) -> None:
        self.image, self._dim = image.replace(partial=()), dim
        side, tiling = image.splits[dim], image.tiling
        split = resized(image.mesh, side, samples.size)
        self.result = self.image.replace(splits=tiling.replace(dim, split).splits)
        read = mapped(split, samples.read) if len(side.table) > 1 else side
        self.reach = Reach(self.image, tiling.replace(dim, read).splits)
        taps = samples.taps(np.arange(*self.result.box[dim]))
        self.taps = [(index - self.reach.box[dim][0], weights) for index, weights in taps]

    def taken(self, block: Array, index: Any, weights: Any) -> Array:
        """Return new slices of a block, each times its weight. The tables are on the host."""
        bring = self.image.mesh.backend.bring
        slices = block.take(bring(index), self._dim)
        if weights is not None:
            ones = [1] * (block.ndim - self._dim - 1)
            slices *= bring(weights.astype(block.dtype).reshape(len(index), *ones))
        return slices


@operator("interpolate")
def RESAMPLE(x: DTensorSpec, *, dim: int, samples: Samples) -> Plan:
    """Take samples along a dim, which are spread over the ranks as it is."""
    at = _Layout(x, dim, samples)

    def kernel(block: Array) -> Array:
        near = at.reach.fetch(block)
        total = at.taken(near, *at.taps[0])
        for tap in at.taps[1:]:
            total += at.taken(near, *tap)
        return total

    return Plan(with_steps(kernel, *at.reach.inward, LAUNCH), at.result, [at.image])


@operator("interpolate backward")
def _BACKWARD(g: DTensorSpec, *, dim: int, samples: Samples, image: DTensorSpec) -> Plan:
    """Each element takes from the samples that read it, which is far quicker than ``add.at``."""
    at, backend = _Layout(image.replace(dtype=g.dtype), dim, samples), g.mesh.backend
    #: Round ``k`` of a tap has the elements that it reads more than ``k`` times, and those samples.
    rounds: list[Any] = []
    for index, weights in at.taps:
        elements, first, counts = np.unique(index, return_index=True, return_counts=True)
        for k in range(counts.max(initial=0)):
            targets, readers = elements[counts > k], first[counts > k] + k
            span = slice(targets[0], targets[-1] + 1)
            where = span if span.stop - span.start == len(targets) else targets
            rounds.append((where, readers, None if weights is None else weights[readers]))

    def kernel(block: Array) -> Array:
        total = backend.empty(box_shape(at.reach.box), g.dtype)
        total.fill(0)
        for targets, *tap in rounds:
            where = targets if isinstance(targets, slice) else backend.bring(targets)
            total[(*[slice(None)] * dim, where)] += at.taken(block, *tap)
        return at.reach.add_back(total)

    return Plan(with_steps(kernel, LAUNCH, *at.reach.outward), at.image, [at.result], trusted=True)


RESAMPLE.differentiate(
    x=lambda g, x_spec, dim, samples: apply(_BACKWARD, g, dim=dim, samples=samples, image=x_spec)
)
_BACKWARD.differentiate(
    g=lambda outer, dim, samples: apply(RESAMPLE, outer, dim=dim, samples=samples)
)
RESAMPLE.linear_in("x")
_BACKWARD.linear_in("g")
