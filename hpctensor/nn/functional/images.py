"""Convolution, pooling and resizing of images, which may be sharded along any dims."""

import math
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Split
from hpctensor.nn.functional.patches import PATCHES, Window, Windows
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.ops.contract.products import CONTRACT
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.takes import take


def pair(name: str, value: Any, least: int = 1) -> tuple[int, ...]:
    """Read a setting that is given once, or for the height and the width."""
    values = as_ints(value)
    if len(values) not in (1, 2) or min(values) < least:
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return values * (2 // len(values))


def _batched(name: str, x: DTensor) -> DTensor:
    if x.ndim not in (3, 4):
        raise ValueError(
            f"{name}: the input must have shape (N, C, H, W) or (C, H, W), not {x.shape}"
        )
    return x if x.ndim == 4 else x[None]


def _windows(
    name: str, x: DTensor, size: Any, stride: Any, padding: Any, dilation: Any, ceil: bool = False
) -> Windows:
    settings = [
        pair(f"{name}: {key}", v)
        for key, v in (("kernel_size", size), ("stride", stride), ("dilation", dilation))
    ]
    if isinstance(padding, str):
        if padding != "valid" and (padding, settings[1]) != ("same", (1, 1)):
            raise ValueError(
                f"{name}: padding must be integers, 'valid', or with stride 1 'same', not {padding!r}"
            )
        totals = [(k - 1) * d * (padding == "same") for k, _, d in zip(*settings, strict=True)]
    else:
        totals = [2 * side for side in pair(f"{name}: padding", padding, 0)]
    windows = []
    for n, total, taps, step, gap in zip(x.shape[2:], totals, *settings, strict=True):
        last = (n + total - gap * (taps - 1) - 1 + ceil * (step - 1)) // step
        last -= (
            ceil and last * step >= n + total // 2
        )  # No window starts in the padding at the end.
        if last < 0:
            raise ValueError(
                f"{name}: the window {settings[0]} is larger than the padded image, {x.shape[2:]}"
            )
        windows.append(Window(taps, step, gap, total // 2, last + 1))
    return tuple(windows)


def _finished(result: DTensor, input: Any, dtype: Any) -> DTensor:
    """Turn ``(C, N, H, W)`` into a C-ordered image with the input's dims."""
    image: DTensor = result.swapaxes(0, 1) if np.ndim(input) == 4 else result[:, 0]
    return image.astype(dtype, "C")


@autocasts("half")
def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> DTensor:
    """Correlate images with kernels. A sharded height or width exchanges halos; channels need a sum.

    The weight has shape ``(out_channels, in_channels / groups, kH, kW)``. Each rank lays out the
    windows of its block as a matrix, ``kH * kW`` times as large, and keeps that for backward.
    """
    (x, weight), dtype = widened("conv2d", *as_tensors(input, weight))
    x = _batched("conv2d", x)
    if (
        weight.ndim != 4
        or groups < 1
        or x.shape[1] != weight.shape[1] * groups
        or len(weight) % groups
    ):
        raise ValueError(
            f"conv2d: an input of shape {np.shape(input)} doesn't fit a weight of shape "
            f"{weight.shape} with groups={groups}"
        )
    if bias is not None and np.shape(bias) != weight.shape[:1]:
        raise ValueError(
            f"conv2d: the bias must have shape {weight.shape[:1]}, not {np.shape(bias)}"
        )
    windows = _windows("conv2d", x, weight.shape[2:], stride, padding, dilation)
    patches = apply(PATCHES, x, 0.0, windows=windows)
    outputs, inputs, taps = len(weight), weight.shape[1], patches.shape[1]
    if groups == 1:
        result = apply(CONTRACT, weight.reshape(outputs, inputs, taps), patches, batch=0, summed=2)
    else:
        weight = weight.reshape(groups, outputs // groups, inputs, taps)
        patches = patches.reshape(groups, inputs, *patches.shape[1:])
        result = apply(CONTRACT, weight, patches, batch=1, summed=2).reshape(
            outputs, *patches.shape[3:]
        )
    if bias is not None:
        result = result + as_tensor(bias, x.mesh)[:, None, None, None]
    return _finished(result, input, dtype)


def _pooled(
    name: str, input: Any, fill: float, size: Any, stride: Any, *settings: Any
) -> tuple[DTensor, Windows, Any]:
    (x,), dtype = widened(name, as_tensor(input))
    x = _batched(name, x)
    windows = _windows(name, x, size, size if stride is None else stride, *settings)
    if isinstance(settings[0], str) or any(2 * w.before > w.taps for w in windows):
        raise ValueError(f"{name}: the padding must be at most half of the kernel size")
    return apply(PATCHES, x, fill, windows=windows), windows, dtype


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> DTensor:
    """Return the largest value in each window. A sharded height or width exchanges halos."""
    patches, _, dtype = _pooled(
        "max_pool2d", input, -math.inf, kernel_size, stride, padding, dilation, ceil_mode
    )
    if not patches.requires_grad:
        return _finished(patches.max(1), input, dtype)
    # Of equal values only the first gets the gradient, where max would share it out.
    first = patches.argmax(1, keepdims=True) == np.arange(patches.shape[1])[:, None, None, None]
    return _finished(where(first, patches, 0).sum(1), input, dtype)


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> DTensor:
    """Return the mean of each window. A sharded height or width exchanges halos."""
    patches, windows, dtype = _pooled(
        "avg_pool2d", input, 0.0, kernel_size, stride, padding, 1, ceil_mode
    )
    counts = []
    for w, n in zip(windows, np.shape(input)[-2:], strict=True):
        starts, edge = np.arange(w.positions) * w.stride - w.before, w.before * count_include_pad
        counts.append(
            (np.minimum(starts + w.taps, n + edge) - np.maximum(starts, -edge)).astype(
                patches.dtype
            )
        )
    return _finished(patches.sum(1) / counts[0][:, None] / counts[1], input, dtype)


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> DTensor:
    """Resize the dims after the second. Along sharded ones, ranks fetch the lines that they lack.

    ``mode`` is "nearest", or "linear", "bilinear" or "trilinear" for one, two or three such dims.
    """
    (x,), dtype = widened("interpolate", as_tensor(input))
    sides = x.shape[2:]
    if not sides or mode not in (
        "nearest",
        {1: "linear", 2: "bilinear", 3: "trilinear"}.get(len(sides)),
    ):
        raise ValueError(
            f"interpolate: mode {mode!r} is not supported for an input of shape {x.shape}"
        )
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate takes either size or scale_factor")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("interpolate: align_corners is for the linear modes")
    given = np.ravel(scale_factor if size is None else as_ints(size))
    if len(given) not in (1, len(sides)):
        raise ValueError(f"interpolate: {len(given)} sizes don't fit an input of shape {x.shape}")
    for dim, (n, wanted) in enumerate(
        zip(sides, np.broadcast_to(given, len(sides)), strict=True), 2
    ):
        count = math.floor(n * wanted) if size is None else int(wanted)
        if min(n, count) < 1:
            raise ValueError(f"interpolate: can't resize dim {dim} from {n} to {count}")
        step, positions = 1 / wanted if size is None else n / count, np.arange(count)
        if mode == "nearest":
            # PyTorch finds these in single precision, which decides some ties.
            x = _lines(x, dim, positions.astype(np.float32) * np.float32(step))
            continue
        at = (
            positions * ((n - 1) / max(count - 1, 1))
            if align_corners
            else np.maximum((positions + 0.5) * step - 0.5, 0)
        )
        share = (at % 1).astype(x.dtype).reshape(-1, *[1] * (x.ndim - dim - 1))
        x = _lines(x, dim, at) * (1 - share) + _lines(x, dim, np.floor(at) + 1) * share
    return narrowed(x, dtype)


def _lines(x: DTensor, dim: int, at: Any) -> DTensor:
    """Take the lines at or before some positions, spread over the ranks as the dim is."""
    index = np.minimum(at.astype(np.intp), x.shape[dim] - 1)
    split = Split.balanced(x.mesh, x.spec.splits[dim].axes, len(index))
    return take(x, as_tensor(index, x.mesh).reshard(DTensorSpec.of(x.mesh, [split], np.intp)), dim)
