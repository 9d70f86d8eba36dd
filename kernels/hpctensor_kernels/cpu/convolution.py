"""Direct convolution on blocks, with its two gradients.

A few images at a time are copied into *flat* form: zero-padded, and with a plane for each *phase*,
which is a remainder of the index by the stride. Results are laid out with the same pitches. A tap is
then one offset for all positions, whatever the dims, strides and dilations are. The few positions
between the end of one row and the start of the next are computed too, and dropped. The gradients put
zeros there, which an infinity or a NaN would turn into NaN, so with those they go tap by tap instead.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from hpctensor_kernels.cpu import threads
from hpctensor_kernels.cpu.caches import LINE
from hpctensor_kernels.cpu.point_convolution import PointConvolution
from hpctensor_kernels.cpu.pool import POOL
from hpctensor_kernels.tap_convolution import TapConvolution
from hpctensor_kernels.windows import Sizes, Window

#: Images are taken together until they have this many positions, or fill this many bytes.
_CHUNK_POSITIONS, _CHUNK_BYTES = 2048, 1 << 19
#: The most bytes of positions, and the most channels and terms, in one block of the inner loops.
_BLOCK_BYTES, _BLOCK_CHANNELS, _BLOCK_TERMS = 4608, 32, 576
#: A thread takes at least this many multiplications.
_THREAD_WORK = 1 << 22


class _Axis(NamedTuple):
    """One dim in flat form."""

    #: For each tap: the number of its phase, and its shift within that.
    taps: list[tuple[int, int]]
    #: For each phase: the image's elements that it holds, and where.
    phases: list[tuple[slice, slice]]
    #: How far the windows read, and the distance between rows, which share the padding between them.
    length: int
    pitch: int

    @staticmethod
    def of(w: Window) -> "_Axis":
        if w.positions == 1:  # Any stride will do, and with this one no position is wasted.
            w = w._replace(stride=w.taps * w.dilation)
        shifts, rests = zip(*(divmod(k * w.dilation, w.stride) for k in range(w.taps)), strict=True)
        length, used, phases = w.positions + shifts[-1], sorted(set(rests)), []
        for rest in used:
            low, high = (
                min(max(-((rest - w.before - end) // w.stride), 0), length) for end in (0, w.extent)
            )
            first = max(low * w.stride + rest - w.before, 0)
            phases.append(
                (slice(first, first + (high - low) * w.stride, w.stride), slice(low, high))
            )
        pitch = max(w.positions, *(max(held.stop, length - held.start) for _, held in phases))
        return _Axis(list(zip(map(used.index, rests), shifts, strict=True)), phases, length, pitch)


def _rounded(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def _evenly(total: int, most: int, unit: int = 1) -> int:
    """Return the size of the fewest equal parts of about ``most``, in whole units."""
    return _rounded(-(-total // -(-total // max(most, 1))), unit)


def products(sizes: Sizes, dtype: "np.dtype[Any]") -> "Convolution | PointConvolution":
    """Return the quicker kernels for blocks of these sizes."""
    return (PointConvolution if PointConvolution.suits(sizes) else Convolution)(sizes, dtype)


class Convolution:
    """The three products of a convolution, for blocks of these sizes, none of which is 0.

    A flat plane has the dims (first dim, images, other dims), so that no padding lies between images.
    """

    def __init__(self, sizes: Sizes, dtype: "np.dtype[Any]") -> None:
        self._given, self._dtype, self._line = sizes, dtype, LINE // dtype.itemsize
        windows = (Window(1, 1, 1, 0, 1, 1), *sizes.windows)[-max(len(sizes.windows), 2) :]
        self._sizes = sizes._replace(windows=windows)
        self._by_taps = TapConvolution(np, sizes, dtype)
        first, *others = axes = [_Axis.of(w) for w in windows]
        self._phases = list(itertools.product(*(axis.phases for axis in axes)))
        row = math.prod(axis.pitch for axis in others)
        group_bytes = (len(self._phases) * sizes.inputs + sizes.outputs) * dtype.itemsize
        image = first.length * row
        most = max(_CHUNK_POSITIONS // image, _CHUNK_BYTES // (image * group_bytes * sizes.groups))
        self._images = _evenly(sizes.batch, most)
        self._groups = _evenly(sizes.groups, _CHUNK_BYTES // (image * group_bytes * self._images))
        self._grid = (first.length, self._images, *(axis.pitch for axis in others))
        steps = [math.prod(self._grid[d + 1 :]) for d in range(len(self._grid))]
        self._step = steps[0]
        taps = np.array(list(itertools.product(*(axis.taps for axis in axes))))
        #: Each tap's phase, and its offset in that plane.
        self._phase = np.ravel_multi_index(taps[..., 0].T, [len(axis.phases) for axis in axes])
        self._shift = taps[..., 1] @ [steps[0], *steps[2:]]
        self._span = _rounded(windows[0].positions * self._step, self._line)
        #: The zeros before a plane of results, which the input's gradient reads.
        self._margin = _rounded(int(self._shift.max()), self._line)
        whole = _rounded(math.prod(self._grid), self._line)
        # An odd number of cache lines spreads the channels over the cache's sets.
        self._plane = max(whole, self._span + self._margin) | self._line
        self._result_plane = (self._margin + whole) | self._line

    def forward(self, x: Any, weight: Any, bias: Any) -> Any:
        """Return the correlation of images with a weight, plus a bias of shape ``(channels, 1, ...)``."""
        sizes, result = self._sizes, POOL.empty(self._given.output, self._dtype)
        x, y, weight = self._grouped(x), self._grouped(result), self._by_group(weight)
        if bias is not None:
            bias = bias.reshape(sizes.groups, -1, *[1] * len(sizes.windows))
        (image, planes), (flat, made) = self._flat_image(True), self._flat_result(False)
        for images, groups, part in self._chunks():
            self._spread(x[images, groups], planes, part)
            self._forward(flat, image, weight[groups], part[1].stop, 0)
            if bias is None:
                y[images, groups] = made[part]
            else:
                np.add(made[part], bias[groups], out=y[images, groups])
        return result

    def to_input(self, g: Any, weight: Any) -> Any:
        """Return the gradient of the images, which is the transposed convolution."""
        result = self._flat_to_input(g, weight)
        # A weight that is not finite shows in every image, so the smaller of the two is searched.
        if np.isfinite(min(weight, result[0], key=np.size)).all():
            return result
        with np.errstate(all="ignore"):
            return self._by_taps.to_input(g, weight)

    def to_weight(self, g: Any, x: Any) -> Any:
        """Return the gradient of the weight."""
        result = self._flat_to_weight(g, x)
        # An element that is not finite shows in every filter of its group.
        if np.isfinite(result[:: self._sizes.outputs]).all():
            return result
        with np.errstate(all="ignore"):
            return self._by_taps.to_weight(g, x)

    def _flat_to_input(self, g: Any, weight: Any) -> Any:
        result = POOL.empty(self._given.image, self._dtype)
        held = sum(math.prod(at.stop - at.start for _, at in phase) for phase in self._phases)
        if held < math.prod(result.shape[2:]):
            result.fill(0)
        x, g, weight = self._grouped(result), self._grouped(g), self._by_group(weight)
        (image, planes), (flat, given) = self._flat_image(False), self._flat_result(True)
        for images, groups, part in self._chunks():
            given[part] = g[images, groups]
            self._to_input(image, flat, weight[groups], part[1].stop, 0)
            for elements, plane in planes:
                x[images, groups][elements] = plane[part]
        return result

    def _flat_to_weight(self, g: Any, x: Any) -> Any:
        result = POOL.empty(self._given.weight, self._dtype)
        x, g, weight = self._grouped(x), self._grouped(g), self._by_group(result)
        (image, planes), (flat, given) = self._flat_image(True), self._flat_result(True)
        for images, groups, part in self._chunks():
            if part[0].stop < self._images:  # Earlier images are still there.
                image.fill(0)
                flat.fill(0)
            self._spread(x[images, groups], planes, part)
            given[part] = g[images, groups]
            self._to_weight(flat, image, weight[groups], part[1].stop, images.start)
        return result

    def _grouped(self, block: Any) -> Any:
        """View a block as (images, groups, channels, two or more dims)."""
        sides = (1, *block.shape[2:])[-len(self._sizes.windows) :]
        return block.reshape(len(block), self._sizes.groups, -1, *sides)

    def _by_group(self, weight: Any) -> Any:
        return np.ascontiguousarray(weight).reshape(self._sizes.groups, -1)

    def _chunks(self) -> Iterator[tuple[slice, slice, tuple[slice, slice]]]:
        """Yield some images and groups, and the part of the flat arrays that they fill."""
        batch, groups = self._sizes[:2]
        for n in range(0, batch, self._images):
            for g in range(0, groups, self._groups):
                part = slice(min(self._images, batch - n)), slice(min(self._groups, groups - g))
                yield slice(n, n + self._images), slice(g, g + self._groups), part

    def _buffer(self, shape: tuple[int, ...], zeros: bool) -> Any:
        raw = POOL.empty((math.prod(shape) + self._line,), self._dtype)
        if zeros:
            raw.fill(0)
        return raw[-raw.ctypes.data % LINE // raw.itemsize :][: math.prod(shape)].reshape(shape)

    def _unflattened(self, planes: Any) -> Any:
        """View (groups, channels, plane) as ``_grouped`` does a block."""
        grids = planes[..., : math.prod(self._grid)].reshape(*planes.shape[:2], *self._grid)
        return grids.transpose(3, 0, 1, 2, *range(4, grids.ndim))

    def _flat_image(self, zeros: bool) -> tuple[Any, list[tuple[Any, Any]]]:
        """Return a flat image, and for each phase the index of its elements and a view of them."""
        flat = self._buffer(
            (self._groups, self._sizes.inputs, len(self._phases), self._plane), zeros
        )
        planes = []
        for k, phase in enumerate(self._phases):
            elements, held = zip(*phase, strict=True)
            planes.append(((..., *elements), self._unflattened(flat[:, :, k])[(..., *held)]))
        return flat, planes

    def _flat_result(self, zeros: bool) -> tuple[Any, Any]:
        """Return a flat result, and a view of its positions."""
        flat = self._buffer((self._groups, self._sizes.outputs, self._result_plane), zeros)
        held = (slice(w.positions) for w in self._sizes.windows)
        return flat, self._unflattened(flat[..., self._margin :])[(..., *held)]

    @staticmethod
    def _spread(images: Any, planes: list[tuple[Any, Any]], part: tuple[slice, slice]) -> None:
        for elements, plane in planes:
            plane[part] = images[elements]

    @cached_property
    def _forward(self) -> Callable[..., None]:
        return self._launcher("combine", [self._over_outputs()])

    @cached_property
    def _to_weight(self) -> Callable[..., None]:
        return self._launcher("dot", [self._over_outputs()])

    @cached_property
    def _to_input(self) -> Callable[..., None]:
        _, _, inputs, outputs, _ = self._sizes
        taps, channel, sweeps = len(self._phase), len(self._phases) * self._plane, []
        for k, phase in enumerate(self._phases):
            (mine,), held = np.nonzero(self._phase == k), phase[0][1]
            shifted = np.arange(outputs)[:, None] * self._result_plane - self._shift[mine]
            weights = np.arange(outputs)[:, None] * (inputs * taps) + mine
            start = held.start * self._step // self._line * self._line
            stop = _rounded(held.stop * self._step, self._line)
            distances = [
                inputs * channel, channel, outputs * self._result_plane, outputs * inputs * taps,
                taps, k * self._plane, start, stop,
            ]  # fmt: skip
            if start < stop:
                sweeps.append((inputs, distances, np.stack([shifted + self._margin, weights], -1)))
        return self._launcher("combine", sweeps)

    def _over_outputs(self) -> tuple[int, list[int], Any]:
        """Return the sweep whose rows are the output channels."""
        _, _, inputs, outputs, _ = self._sizes
        channel = len(self._phases) * self._plane
        shifted = np.arange(inputs)[:, None] * channel + self._phase * self._plane + self._shift
        weights = np.arange(shifted.size).reshape(shifted.shape)
        distances = [
            outputs * self._result_plane, self._result_plane, inputs * channel,
            outputs * shifted.size, shifted.size, self._margin, 0, self._span,
        ]  # fmt: skip
        return outputs, distances, np.stack([shifted, weights], -1)

    def _launcher(self, kind: str, sweeps: list[tuple[int, list[int], Any]]) -> Callable[..., None]:
        """Bind sweeps: each has the rows and distances of ``Loops`` in elements, and terms by channel.

        Threads share what is written: the positions of a "combine", and the terms of a "dot".
        """
        from hpctensor_kernels.cpu import trampoline
        from hpctensor_kernels.cpu.convolution_loops import Loops, entry, tile

        size = self._dtype.itemsize
        work = self._groups * self._span * math.prod(self._sizes.weight) // self._sizes.groups
        tables: list[list[int]] = [[] for _ in range(min(threads.count, work // _THREAD_WORK) or 1)]
        for rows, distances, terms in sweeps:
            *strides, start, stop = (size * n for n in distances)
            most, columns = min(_BLOCK_TERMS, _BLOCK_CHANNELS * terms.shape[1]), tile(rows)[1]
            terms = terms.reshape(-1, 2) * size
            for k, table in enumerate(tables):
                first, last, mine = start, stop, terms
                if kind == "dot":
                    mine = np.array_split(terms, len(tables))[k]
                else:
                    lines = (stop - start) // LINE
                    first, last = (start + lines * j // len(tables) * LINE for j in (k, k + 1))
                if first < last and len(mine):
                    positions = _evenly(last - first, _BLOCK_BYTES, columns * LINE)
                    blocks = positions, _evenly(len(mine), most, columns), len(mine)
                    loops = Loops(rows, *strides, first, last, *blocks)  # type: ignore[call-arg]
                    table += entry(kind, self._dtype, loops, mine)
        runs = [trampoline.function(3, [np.dtype(np.int64)] * 2, table) for table in tables]
        if len(runs) == 1:
            return runs[0]
        return lambda *args: threads.share([partial(run, *args) for run in runs])
