"""Pooling layers."""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn.functional import pooling
from hpctensor.nn.module import Module


class _MaxPool(Module):
    _shown = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
    _dims: int

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode

    def forward(self, input: Any) -> Any:
        """See :func:`functional.max_pool2d`."""
        window = self.kernel_size, self.stride, self.padding, self.dilation, self.ceil_mode
        return pooling.max_pool(self._dims, input, *window, self.return_indices)


class _AvgPool(Module):
    _shown = ("kernel_size", "stride", "padding")
    _dims: int

    def __init__(
        self,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.avg_pool2d`."""
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return pooling.avg_pool(
            self._dims, input, *window, self.count_include_pad, self.divisor_override
        )


class _AdaptiveMaxPool(Module):
    _shown = ("output_size",)
    _dims: int

    def __init__(self, output_size: Any, return_indices: bool = False) -> None:
        self.output_size, self.return_indices = output_size, return_indices

    def forward(self, input: Any) -> Any:
        """See :func:`functional.adaptive_max_pool2d`."""
        return pooling.adaptive_max_pool(self._dims, input, self.output_size, self.return_indices)


class _AdaptiveAvgPool(Module):
    _shown = ("output_size",)
    _dims: int

    def __init__(self, output_size: Any) -> None:
        self.output_size = output_size

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.adaptive_avg_pool2d`."""
        return pooling.adaptive_avg_pool(self._dims, input, self.output_size)


class MaxPool1d(_MaxPool):
    """The largest value in each window of ``(N, C, L)``."""

    _dims = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window of ``(N, C, H, W)``."""

    _dims = 2


class MaxPool3d(_MaxPool):
    """The largest value in each window of ``(N, C, D, H, W)``."""

    _dims = 3


class AvgPool1d(_AvgPool):
    """The mean of each window of ``(N, C, L)``."""

    _dims = 1


class AvgPool2d(_AvgPool):
    """The mean of each window of ``(N, C, H, W)``."""

    _dims = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of ``(N, C, D, H, W)``."""

    _dims = 3


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max pooling of ``(N, C, L)`` to a given size."""

    _dims = 1


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max pooling of ``(N, C, H, W)`` to a given size."""

    _dims = 2


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max pooling of ``(N, C, D, H, W)`` to a given size."""

    _dims = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Average pooling of ``(N, C, L)`` to a given size."""

    _dims = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Average pooling of ``(N, C, H, W)`` to a given size."""

    _dims = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Average pooling of ``(N, C, D, H, W)`` to a given size."""

    _dims = 3
