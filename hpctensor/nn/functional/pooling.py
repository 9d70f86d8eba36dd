"""Max and average pooling in one to three dims. Any dim of the input may be sharded."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.nn.functional.window_folds import MAXIMA, SUMS
from hpctensor.nn.functional.windows import batched, per_dim, sliding
from hpctensor_kernels.windows import AdaptiveWindow, Runs, Window


class _Pooling:
    """One call: its input as a batch, the windows over that, and the way back to the input's form."""

    def __init__(self, kind: str, dims: int, input: Any) -> None:
        self.name, self.dims = f"{kind}_pool{dims}d", dims
        (x,), self.dtype = widened(self.name, as_tensor(input))
        self.x, self.single = batched(self.name, x, dims), x.ndim == dims + 1
        if 0 in x.shape[-dims:]:
            raise ValueError(
                f"{self.name}: an image must have no side of 0, but has shape {x.shape}"
            )

    def sliding(
        self, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
    ) -> tuple[Window, ...]:
        """Return windows of one size."""
        name, dims = self.name, self.dims
        taps = per_dim(f"{name}: kernel_size", size, dims)
        unset = stride is None or np.shape(stride) == (0,)
        strides = taps if unset else per_dim(f"{name}: stride", stride, dims)
        dilations = per_dim(f"{name}: dilation", dilation, dims)
        if isinstance(padding, str):
            raise ValueError(f"{name}: padding must be integers, not {padding!r}")
        margins = [(side, side) for side in per_dim(f"{name}: padding", padding, dims, 0)]
        windows = sliding(name, self.x.shape[2:], taps, strides, dilations, margins, bool(ceil))
        for w in windows:
            if 2 * w.before > w.dilation * (w.taps - 1) + 1:
                raise ValueError(f"{name}: the padding must be at most half of the kernel size")
            if w.dilation > w.extent and 0 in Runs.of(w, (0, w.positions), (0, w.extent)).counts:
                raise ValueError(f"{name}: with dilation {dilation}, a window holds only padding")
        return windows

    def adaptive(self, output_size: Any) -> tuple[AdaptiveWindow, ...]:
        """Return as many windows as the result has positions. None keeps a side."""
        sides = self.x.shape[2:]
        if isinstance(output_size, Sequence) and len(output_size) == self.dims:
            output_size = [n if m is None else m for n, m in zip(sides, output_size, strict=True)]
        counts = per_dim(f"{self.name}: output_size", output_size, self.dims)
        return tuple(map(AdaptiveWindow, counts, sides))

    def maxima(self, windows: Any, return_indices: bool) -> Any:
        """Return the result of max pooling."""
        values, indices = apply(MAXIMA, self.x, windows=windows)
        if return_indices:
            return self.finished(values), indices[0] if self.single else indices
        return self.finished(values)

    def means(self, windows: Any, counts: Sequence[Any]) -> DTensor:
        """Divide each window's sum by the product of its counts, of which there is an array for each dim."""
        y, even = apply(SUMS, self.x, windows=windows), 1
        for dim, along in enumerate(counts, 2):
            if along.min() == along.max():
                even *= int(along[0])
            else:
                y = y / along.astype(y.dtype).reshape(-1, *[1] * (y.ndim - dim - 1))
        return self.finished(y if even == 1 else y / even)

    def finished(self, y: DTensor) -> DTensor:
        """Return a result with the input's dims and dtype."""
        return narrowed(y[0] if self.single else y, self.dtype)


def max_pool(
    dims: int,
    input: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    return_indices: bool,
) -> Any:
    """Do :func:`max_pool2d` in so many dims."""
    call = _Pooling("max", dims, input)
    return call.maxima(
        call.sliding(kernel_size, stride, padding, dilation, ceil_mode), return_indices
    )


def avg_pool(
    dims: int,
    input: Any,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None = None,
) -> DTensor:
    """Do :func:`avg_pool2d` in so many dims."""
    call = _Pooling("avg", dims, input)
    windows, counts = call.sliding(kernel_size, stride, padding, 1, ceil_mode), []
    if divisor_override is not None:
        if not divisor_override:
            raise ValueError(f"{call.name}: divisor_override must not be 0")
        return call.finished(apply(SUMS, call.x, windows=windows) / float(divisor_override))
    for w in windows:
        edge = w.before * bool(count_include_pad)
        full = edge == w.before and w.bounds(w.positions - 1)[1] <= w.extent + edge
        starts, stops = w.bounds(np.arange(1 if full else w.positions))  # One stands for all.
        counts.append(np.minimum(stops, w.extent + edge) - np.maximum(starts, -edge))
    return call.means(windows, counts)


def adaptive_max_pool(dims: int, input: Any, output_size: Any, return_indices: bool) -> Any:
    """Do :func:`adaptive_max_pool2d` in so many dims."""
    call = _Pooling("adaptive_max", dims, input)
    return call.maxima(call.adaptive(output_size), return_indices)


def adaptive_avg_pool(dims: int, input: Any, output_size: Any) -> DTensor:
    """Do :func:`adaptive_avg_pool2d` in so many dims."""
    call = _Pooling("adaptive_avg", dims, input)
    windows = call.adaptive(output_size)
    if math.prod(w.positions for w in windows) == 1:  # Ranks that share an image all get its mean.
        return call.finished(call.x.mean(tuple(range(2, 2 + dims)), keepdims=True))
    bounds = (w.bounds(np.arange(w.positions)) for w in windows)
    return call.means(windows, [stops - starts for starts, stops in bounds])


def max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest value in each window of ``(N, C, L)``. See :func:`max_pool2d`."""
    return max_pool(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest value in each window. Along sharded space, ranks exchange candidates.

    Of equal values the first counts, and a NaN beats all. Only that element gets a gradient.
    ``return_indices`` adds its row-major position within its channel.
    """
    return max_pool(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Return the largest value in each window of ``(N, C, D, H, W)``. See :func:`max_pool2d`."""
    return max_pool(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> DTensor:
    """Return the mean of each window of ``(N, C, L)``. See :func:`avg_pool2d`."""
    return avg_pool(1, input, kernel_size, stride, padding, ceil_mode, count_include_pad)


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> DTensor:
    """Return the mean of each window. Along sharded space, ranks exchange partial sums."""
    return avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> DTensor:
    """Return the mean of each window of ``(N, C, D, H, W)``. See :func:`avg_pool2d`."""
    return avg_pool(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pool to a given size, for ``(N, C, L)``. See :func:`adaptive_max_pool2d`."""
    return adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Do :func:`max_pool2d` with the windows that give a size, in which None keeps a side."""
    return adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Max-pool to a given size, for ``(N, C, D, H, W)``. See :func:`adaptive_max_pool2d`."""
    return adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Any, output_size: Any) -> DTensor:
    """Average down to a given size, for ``(N, C, L)``. See :func:`adaptive_avg_pool2d`."""
    return adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> DTensor:
    """Do :func:`avg_pool2d` with the windows that give a size, in which None keeps a side."""
    return adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: Any) -> DTensor:
    """Average down to a given size, for ``(N, C, D, H, W)``. See :func:`adaptive_avg_pool2d`."""
    return adaptive_avg_pool(3, input, output_size)
