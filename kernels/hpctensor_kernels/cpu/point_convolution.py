"""A convolution with one tap, as a matrix product for each image. BLAS needs no padded copies."""

import math
from typing import Any

import numpy as np

from hpctensor_kernels.cpu.pool import POOL
from hpctensor_kernels.windows import Sizes, Window

#: With fewer positions in an image, or fewer channels, the direct loops are quicker.
_LEAST_POSITIONS, _LEAST_CHANNELS = 128, 32


def _matrices(block: Any) -> Any:
    return np.ascontiguousarray(block).reshape(*block.shape[:2], -1)


class PointConvolution:
    """The three products of ``convolution.Convolution``, for sizes that it ``suits``."""

    def __init__(self, sizes: Sizes, dtype: "np.dtype[Any]") -> None:
        self._sizes, self._dtype = sizes, dtype

    @staticmethod
    def suits(sizes: Sizes) -> bool:
        """Tell whether each position reads just its own element, and the matrices are large enough."""
        return (
            sizes.groups == 1
            and all(w == Window(1, 1, w.dilation, 0, w.extent, w.extent) for w in sizes.windows)
            and math.prod(sizes.image[2:]) >= _LEAST_POSITIONS
            and min(sizes.inputs, sizes.outputs) >= _LEAST_CHANNELS
        )

    @np.errstate(all="ignore")
    def forward(self, x: Any, weight: Any, bias: Any) -> Any:
        """Return the weight times each image, plus a bias."""
        y, filters = POOL.empty(self._sizes.output, self._dtype), _matrices(weight)[..., 0]
        for image, made in zip(x[:, None], y, strict=True):
            np.matmul(filters, _matrices(image)[0], out=made.reshape(len(made), -1))
            if bias is not None:
                made += bias
        return y

    @np.errstate(all="ignore")
    def to_input(self, g: Any, weight: Any) -> Any:
        """Return the gradient of the images."""
        x = POOL.empty(self._sizes.image, self._dtype)
        np.matmul(_matrices(weight)[..., 0].T, _matrices(g), out=_matrices(x))
        return x

    @np.errstate(all="ignore")
    def to_weight(self, g: Any, x: Any) -> Any:
        """Return the gradient of the weight."""
        total = np.zeros(self._sizes.weight[:2], self._dtype)
        for given, image in zip(_matrices(g), _matrices(x), strict=True):
            total += given @ image.T
        return total.reshape(self._sizes.weight)
