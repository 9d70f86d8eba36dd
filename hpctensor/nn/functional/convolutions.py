"""Convolutions and their transposes in one to three dims. Any dim of any operand may be sharded."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, mesh_of
from hpctensor.core.tensor import DTensor
from hpctensor.nn.functional.correlation import CONVOLUTION, TRANSPOSED
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.nn.functional.windows import BORDERS, batched, check_border, per_dim, sliding
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor_kernels.windows import Sizes, Window


def _operands(
    name: str, dims: int, input: Any, weight: Any, bias: Any, groups: int, transposed: bool
) -> tuple[DTensor, DTensor, DTensor | None, "np.dtype[Any]"]:
    """Return a batch, the weight and a bias that broadcasts, ready to compute, and the result's dtype."""
    mesh = mesh_of(input, weight, bias)
    (x, weight), dtype = widened(name, as_tensor(input, mesh), as_tensor(weight, mesh))
    x = batched(name, x, dims)
    fits = weight.ndim == x.ndim and 0 not in weight.shape[2:] and groups > 0
    if fits:
        inputs, outputs = (weight.shape[1] * groups, len(weight))[:: -1 if transposed else 1]
    if not fits or x.shape[1] != inputs or len(weight) % groups:
        raise ValueError(
            f"{name}: an input of shape {np.shape(input)} doesn't fit a weight of shape "
            f"{weight.shape} with groups={groups}"
        )
    if bias is not None:
        if np.shape(bias) != (outputs,):
            raise ValueError(f"{name}: the bias must have shape {(outputs,)}, not {np.shape(bias)}")
        bias = narrowed(as_tensor(bias, mesh), x.dtype)[(..., *[None] * dims)]
    return x, weight, bias, dtype


def margins(
    name: str, padding: Any, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> list[tuple[int, int]]:
    """Return the padding before and after each dim. With "same", an odd one out goes after."""
    if not isinstance(padding, str):
        return [(side, side) for side in per_dim(f"{name}: padding", padding, len(taps), 0)]
    if padding != "valid" and (padding != "same" or max(strides) > 1):
        raise ValueError(
            f"{name}: padding must be integers, 'valid', or with stride 1 'same', not {padding!r}"
        )
    totals = [(k - 1) * gap * (padding == "same") for k, gap in zip(taps, dilations, strict=True)]
    return [(total // 2, total - total // 2) for total in totals]


def _sizes(x: DTensor, weight: DTensor, groups: int, windows: Sequence[Window]) -> Sizes:
    (groups,) = per_dim("groups", groups, 1)
    return Sizes(len(x), groups, weight.shape[1], len(weight) // groups, tuple(windows))


@autocasts("half")
def convolve(
    dims: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    padding_mode: str = "zeros",
) -> DTensor:
    """Do :func:`conv2d` in so many dims, with any of the layers' padding modes."""
    name = f"conv{dims}d"
    x, weight, bias, dtype = _operands(name, dims, input, weight, bias, groups, False)
    strides = per_dim(f"{name}: stride", stride, dims)
    dilations = per_dim(f"{name}: dilation", dilation, dims)
    ends = margins(name, padding, weight.shape[2:], strides, dilations)
    check_padding_mode(name, padding_mode)
    for n, pair in zip(x.shape[2:], ends, strict=True):
        check_border(name, padding_mode, n, max(pair))
    windows = sliding(name, x.shape[2:], weight.shape[2:], strides, dilations, ends)
    border = padding_mode if padding_mode != "zeros" and any(map(any, ends)) else None
    y = apply(CONVOLUTION, x, weight, bias, sizes=_sizes(x, weight, groups, windows), border=border)
    return narrowed(y if np.ndim(input) == x.ndim else y[0], dtype)


def check_padding_mode(name: str, mode: str) -> None:
    """Raise unless a convolution has this mode."""
    if mode != "zeros" and mode not in BORDERS:
        raise ValueError(f"{name}: padding_mode must be one of {['zeros', *BORDERS]}, not {mode!r}")


@autocasts("half")
def convolve_transposed(
    dims: int,
    input: Any,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> DTensor:
    """Do :func:`conv_transpose2d` in so many dims."""
    name = f"conv_transpose{dims}d"
    x, weight, bias, dtype = _operands(name, dims, input, weight, bias, groups, True)
    if isinstance(padding, str):
        raise ValueError(f"{name}: padding must be integers, not {padding!r}")
    settings = (
        per_dim(f"{name}: stride", stride, dims),
        per_dim(f"{name}: dilation", dilation, dims),
        per_dim(f"{name}: padding", padding, dims, 0),
        per_dim(f"{name}: output_padding", output_padding, dims, 0),
    )
    windows = []
    for n, k, step, gap, side, more in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
        if more >= max(step, gap):
            raise ValueError(
                f"{name}: output_padding, {output_padding}, must be less than the stride or the dilation"
            )
        extent = (n - 1) * step + gap * (k - 1) + 1 - 2 * side + more
        if extent < 1:
            raise ValueError(f"{name}: padding {padding} leaves nothing of shape {np.shape(input)}")
        windows.append(Window(k, step, gap, side, n, extent))
    sizes = _sizes(x, weight, groups, windows)
    y = apply(TRANSPOSED, x, weight, sizes=sizes, border=None, like=None)
    y = y if bias is None else y + bias
    return narrowed(y if np.ndim(input) == x.ndim else y[0], dtype)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> DTensor:
    """Correlate signals of shape ``(N, C, L)`` with kernels. See :func:`conv2d`."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> DTensor:
    """Correlate images with kernels. A sharded height or width exchanges one halo.

    With sharded input channels and one group, the result is Partial. With more groups, ranks take
    whole groups.

    Parameters
    ----------
    input : array_like
        Of shape ``(N, C, H, W)`` or ``(C, H, W)``.
    weight : array_like
        Of shape ``(out_channels, C / groups, kH, kW)``.
    bias : array_like, optional
        Of shape ``(out_channels,)``.
    stride, dilation : int or tuple of int, optional
    padding : int, tuple of int, "valid" or "same", optional
        The zeros on both sides.
    groups : int, optional
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> DTensor:
    """Correlate fields of shape ``(N, C, D, H, W)`` with kernels. See :func:`conv2d`."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> DTensor:
    """Apply the transpose of :func:`conv1d`. See :func:`conv_transpose2d`."""
    return convolve_transposed(
        1, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> DTensor:
    """Apply the transpose of :func:`conv2d`. Along sharded space, ranks add up their overlaps.

    The weight has shape ``(C, out_channels / groups, kH, kW)``. ``output_padding`` lengthens the
    result at its end, to choose among the sizes that a stride maps to the input's.
    """
    return convolve_transposed(
        2, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> DTensor:
    """Apply the transpose of :func:`conv3d`. See :func:`conv_transpose2d`."""
    return convolve_transposed(
        3, input, weight, bias, stride, padding, output_padding, groups, dilation
    )
