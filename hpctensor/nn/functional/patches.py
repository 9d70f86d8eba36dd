"""Patches: the windows of an image, laid side by side, on which convolution and pooling are built.

Both directions fetch one halo: of the image going forward, and of the patches' gradient going back.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from hpctensor.comm.halo import Halo
from hpctensor.core.dispatch import apply
from hpctensor.core.op import LAUNCH, Plan, operator, with_steps
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import EMPTY, Split, box_shape
from hpctensor_kernels import Array


class Window(NamedTuple):
    """Along one dim: tap ``k`` of position ``i`` is element ``i * stride + k * dilation - before``."""

    taps: int
    stride: int
    dilation: int
    before: int
    positions: int

    @property
    def reach(self) -> int:
        """The distance from the first tap to the last."""
        return self.dilation * (self.taps - 1)

    def read(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of elements that a range of positions reads."""
        first, last = (i * self.stride - self.before for i in (start, stop - 1))
        return (first, last + self.reach + 1) if start < stop else EMPTY

    def readers(self, start: int, stop: int) -> tuple[int, int]:
        """Return the range of positions whose windows meet a range of elements."""
        first = max(-((self.reach - start - self.before) // self.stride), 0)
        end = min((stop - 1 + self.before) // self.stride + 1, self.positions)
        return (first, end) if start < stop and first < end else EMPTY


Windows = tuple[Window, ...]


def _mapped(split: Split, change: Callable[[int, int], tuple[int, int]]) -> Split:
    return Split(split.axes, itertools.starmap(change, split.ranges))


def _taps(windows: Windows, counts: Sequence[int]) -> Iterator[tuple[Any, ...]]:
    """Yield, for each tap, its elements in the range that so many positions read."""
    for tap in itertools.product(*(range(window.taps) for window in windows)):
        steps = zip(tap, windows, counts, strict=True)
        yield (
            ...,
            *(slice(k * w.dilation, k * w.dilation + n * w.stride, w.stride) for k, w, n in steps),
        )


@operator("patches")
def PATCHES(x: DTensorSpec, fill: type, *, windows: Windows) -> Plan:
    """Turn ``(N, C, H, W)`` into ``(C, taps, N, H', W')``, which is one matrix for a convolution."""
    batch, channels, *sides = x.splits
    positions = [
        side if side.extent == w.positions else Split.balanced(x.mesh, side.axes, w.positions)
        for side, w in zip(sides, windows, strict=True)
    ]
    read = [_mapped(split, w.read) for split, w in zip(positions, windows, strict=True)]
    halo, empty = Halo(x, (batch, channels, *read)), x.mesh.backend.empty
    taps = list(_taps(windows, box_shape(tuple(split.mine(x.mesh) for split in positions))))
    result = x.replace(splits=(channels, Split.whole(len(taps)), batch, *positions))

    def kernel(block: Array, value: float) -> Array:
        padded = halo.complete(halo(block), value)
        patches = empty(result.local_shape, x.dtype)
        for k, tap in enumerate(taps):
            patches[:, k] = padded[tap].swapaxes(0, 1)
        return patches

    return Plan(with_steps(kernel, halo, LAUNCH), result, trusted=True)


@operator("patches backward")
def _OVERLAY(g: DTensorSpec, *, windows: Windows, image: DTensorSpec) -> Plan:
    """Add each element of the patches to the one that it came from."""
    batch, channels, *sides = image.splits
    readers = [_mapped(side, w.readers) for side, w in zip(sides, windows, strict=True)]
    halo, empty = (
        Halo(g, (channels, Split.whole(g.shape[1]), batch, *readers)),
        g.mesh.backend.empty,
    )
    spans = [w.read(*mine) for w, mine in zip(windows, halo.box[3:], strict=True)]
    taps, shared = list(_taps(windows, halo.shape[3:])), []
    for (start, stop), (first, last) in zip(spans, image.box[2:], strict=True):
        low = max(start, first)
        high = max(min(stop, last), low)
        shared.append((slice(low - start, high - start), slice(low - first, high - first)))
    source, target = ((..., *index) for index in zip(*shared, strict=True))

    def kernel(block: Array) -> Array:
        patches = halo(block)
        padded = empty((*image.local_shape[:2], *box_shape(tuple(spans))), g.dtype)
        result = empty(image.local_shape, g.dtype)
        padded.fill(0)
        result.fill(0)
        for k, tap in enumerate(taps):
            padded[tap] += patches[:, k].swapaxes(0, 1)
        result[target] = padded[source]
        return result

    return Plan(with_steps(kernel, halo, LAUNCH), image, trusted=True)


PATCHES.differentiate(
    x=lambda g, x_spec, windows: apply(_OVERLAY, g, windows=windows, image=x_spec)
)
PATCHES.linear_in("x", "fill")
_OVERLAY.differentiate(g=lambda outer, windows: apply(PATCHES, outer, 0.0, windows=windows))
_OVERLAY.linear_in("g")
