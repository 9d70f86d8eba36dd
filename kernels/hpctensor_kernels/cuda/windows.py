"""Convolution and pooling by CuPy's array functions, one tap at a time. See their twins in ``cpu``."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import cupy
import numpy as np

from hpctensor_kernels.windows import Runs, Sizes


class Convolution:
    """Each tap is one matrix product for each group, over the positions at which it is in the image."""

    def __init__(self, sizes: Sizes, dtype: "np.dtype[Any]") -> None:
        self._sizes, self._dtype = sizes, dtype

    def forward(self, x: Any, weight: Any, bias: Any) -> Any:
        """Return the correlation of images with a weight, plus a bias."""
        y = cupy.zeros(self._sizes.output, self._dtype)
        for tap, elements, positions in self._taps():
            self._add(y[positions], self._matrices(weight[tap]), x[elements])
        if bias is not None:
            y += bias
        return y

    def to_input(self, g: Any, weight: Any) -> Any:
        """Return the gradient of the images."""
        x = cupy.zeros(self._sizes.image, self._dtype)
        for tap, elements, positions in self._taps():
            self._add(x[elements], self._matrices(weight[tap]).swapaxes(1, 2), g[positions])
        return x

    def to_weight(self, g: Any, x: Any) -> Any:
        """Return the gradient of the weight."""
        weight = cupy.zeros(self._sizes.weight, self._dtype)
        for tap, elements, positions in self._taps():
            product = self._columns(g[positions]) @ self._columns(x[elements]).swapaxes(1, 2)
            weight[tap] = product.reshape(weight.shape[:2])
        return weight

    def _taps(self) -> Iterator[tuple[tuple[Any, ...], ...]]:
        """Yield each tap's index in the weight, in the image and in the result."""
        dims = []
        for w in self._sizes.windows:
            taps = []
            for k in range(w.taps):
                at = k * w.dilation - w.before
                low, high = max(-(at // w.stride), 0), -((at - w.extent) // w.stride)
                if low < (high := min(high, w.positions)):
                    elements = slice(at + low * w.stride, at + high * w.stride, w.stride)
                    taps.append((k, elements, slice(low, high)))
            dims.append(taps)
        for tap in itertools.product(*dims):
            yield tuple((..., *index) for index in zip(*tap, strict=True))

    def _matrices(self, tap: Any) -> Any:
        return tap.reshape(self._sizes.groups, self._sizes.outputs, self._sizes.inputs)

    def _columns(self, block: Any) -> Any:
        """Return (groups, channels, all positions of all images)."""
        groups = self._sizes.groups
        return block.swapaxes(0, 1).reshape(groups, block.shape[1] // groups, -1)

    def _add(self, target: Any, matrices: Any, source: Any) -> None:
        columns, target = self._columns(source), target.swapaxes(0, 1)
        product = matrices * columns if columns.shape[1] == 1 else matrices @ columns
        target += product.reshape(target.shape)


def _picks(run: Runs, shape: tuple[int, ...], dim: int) -> Iterator[tuple[Any, Any]]:
    """Yield, for each tap, the windows' elements and whether they have that tap."""
    starts, counts = cupy.asarray(run.starts), cupy.asarray(run.counts)
    for k in range(int(run.counts.max())):
        index = cupy.minimum(starts + k * run.step, shape[dim] - 1)
        yield index, (counts > k).reshape(-1, *[1] * (len(shape) - dim - 1))


def sums(x: Any, runs: Sequence[Runs]) -> Any:
    """Return the sum of each window, dim by dim."""
    dtype = x.dtype
    for dim, run in enumerate(runs, 2):
        total = cupy.zeros((*x.shape[:dim], len(run.starts), *x.shape[dim + 1 :]), np.float64)
        for index, inside in _picks(run, x.shape, dim):
            total += cupy.where(inside, x.take(index, dim), 0)
        x = total
    return x.astype(dtype, copy=False)


def maxima(x: Any, runs: Sequence[Runs]) -> tuple[Any, Any]:
    """Return each window's maximum and its flat index. Last dims go first, which decides ties."""
    sides = x.shape[2:]
    places = cupy.broadcast_to(cupy.arange(math.prod(sides)).reshape(sides), x.shape)
    for dim, run in reversed(list(enumerate(runs, 2))):
        shape = (*x.shape[:dim], len(run.starts), *x.shape[dim + 1 :])
        best, where = cupy.full(shape, -np.inf, x.dtype), cupy.zeros(shape, np.int64)
        for k, (index, inside) in enumerate(_picks(run, x.shape, dim)):
            value = x.take(index, dim)
            wins = inside & ((value > best) | (value != value)) if k else inside
            best = cupy.where(wins, value, best)
            where = cupy.where(wins, places.take(index, dim), where)
        x, places = best, where
    return x, places
