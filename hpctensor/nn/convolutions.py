"""Convolution layers."""

from typing import Any

import numpy as np

from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import as_ints
from hpctensor.layout.split import Split
from hpctensor.nn.functional.convolutions import (
    check_padding_mode,
    convolve,
    convolve_transposed,
    margins,
)
from hpctensor.nn.functional.windows import per_dim
from hpctensor.nn.linear import Affine
from hpctensor.nn.parameter import blank, state_spec


class _Convolution(Affine):
    _shown: tuple[str, ...] = (
        "in_channels",
        "out_channels",
        "kernel_size",
        "stride",
        "padding",
        "dilation",
        "groups",
        "bias",
    )
    _dims: int

    def _configure(
        self, inputs: int, outputs: int, size: Any, stride: Any, dilation: Any, groups: int
    ) -> None:
        name = type(self).__name__
        if groups < 1 or inputs % groups or outputs % groups:
            raise ValueError(
                f"{name}: groups, {groups}, must divide the channels, {inputs} and {outputs}"
            )
        self.in_channels, self.out_channels, self.groups = inputs, outputs, groups
        self.kernel_size = per_dim(f"{name}: kernel_size", size, self._dims)
        self.stride = per_dim(f"{name}: stride", stride, self._dims)
        self.dilation = per_dim(f"{name}: dilation", dilation, self._dims)


class _Conv(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        name = type(self).__name__
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        check_padding_mode(name, padding_mode)
        ends = margins(name, padding, self.kernel_size, self.stride, self.dilation)
        self.padding = padding if isinstance(padding, str) else tuple(side for side, _ in ends)
        self.padding_mode = padding_mode
        if padding_mode != "zeros":
            self._shown += ("padding_mode",)
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        super().__init__(shape, bias, dtype, mesh, placements)

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.conv2d`. A ``padding_mode`` takes no further exchange."""
        settings = self.stride, self.padding, self.dilation, self.groups, self.padding_mode
        return convolve(self._dims, input, self.weight, self.bias, *settings)


class _ConvTranspose(_Convolution):
    _shown = (*_Convolution._shown, "output_padding")

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Any,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Any = 1,
        padding_mode: str = "zeros",
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        name = type(self).__name__
        self._configure(in_channels, out_channels, kernel_size, stride, dilation, groups)
        if padding_mode != "zeros" or isinstance(padding, str):
            raise ValueError(f"{name}: padding must be integers, and padding_mode 'zeros'")
        self.padding = per_dim(f"{name}: padding", padding, self._dims, 0)
        self.output_padding = per_dim(f"{name}: output_padding", output_padding, self._dims, 0)
        self.padding_mode = padding_mode
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        # The output's channels are the weight's second dim, so the bias is not Affine's.
        self.weight = blank(spec := state_spec(shape, dtype, mesh, placements))
        channels = spec.splits[1] if groups == 1 else Split.whole(out_channels)
        self.bias = blank(spec.replace(splits=[channels])) if bias else None
        self.reset_parameters()

    def forward(self, input: Any, output_size: Any = None) -> DTensor:
        """See :func:`functional.conv_transpose2d`. An ``output_size`` replaces ``output_padding``."""
        more = self.output_padding if output_size is None else self._to_reach(input, output_size)
        settings = self.stride, self.padding, more, self.groups, self.dilation
        return convolve_transposed(self._dims, input, self.weight, self.bias, *settings)

    def _to_reach(self, input: Any, output_size: Any) -> tuple[int, ...]:
        """Return the output padding that gives a size, with or without its leading dims."""
        wanted, shape, dims = as_ints(output_size), np.shape(input), self._dims
        if len(shape) > dims and len(wanted) in (dims, len(shape)):
            settings = shape[-dims:], self.kernel_size, self.stride, self.dilation, self.padding
            n, taps, stride, gap, side = map(np.array, settings)
            more = wanted[-dims:] - ((n - 1) * stride + gap * (taps - 1) + 1 - 2 * side)
            if ((more >= 0) & (more < stride)).all():
                return as_ints(more)
        raise ValueError(
            f"{type(self).__name__}: no output_padding turns shape {shape} into output_size {wanted}"
        )


class Conv1d(_Conv):
    """A convolution of ``(N, C, L)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 1


class Conv2d(_Conv):
    """A convolution of ``(N, C, H, W)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 2


class Conv3d(_Conv):
    """A convolution of ``(N, C, D, H, W)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 3


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution of ``(N, C, L)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution of ``(N, C, H, W)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution of ``(N, C, D, H, W)``. ``mesh`` and ``placements`` place the weight."""

    _dims = 3
