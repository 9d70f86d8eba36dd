"""Convolution by NumPy's or CuPy's array functions, one tap at a time. It never multiplies padding."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from hpctensor_kernels.windows import Sizes


class TapConvolution:
    """Each tap is one matrix product for each group, over the positions at which it is in the image."""

    def __init__(self, xp: Any, sizes: Sizes, dtype: "np.dtype[Any]") -> None:
        self._xp, self._sizes, self._dtype = xp, sizes, dtype

    def forward(self, x: Any, weight: Any, bias: Any) -> Any:
        """Return the correlation of images with a weight, plus a bias."""
        y = self._xp.zeros(self._sizes.output, self._dtype)
        for tap, elements, positions in self._taps():
            self._add(y[positions], self._matrices(weight[tap]), x[elements])
        if bias is not None:
            y += bias
        return y

    def to_input(self, g: Any, weight: Any) -> Any:
        """Return the gradient of the images."""
        x = self._xp.zeros(self._sizes.image, self._dtype)
        for tap, elements, positions in self._taps():
            self._add(x[elements], self._matrices(weight[tap]).swapaxes(1, 2), g[positions])
        return x

    def to_weight(self, g: Any, x: Any) -> Any:
        """Return the gradient of the weight."""
        weight = self._xp.zeros(self._sizes.weight, self._dtype)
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
