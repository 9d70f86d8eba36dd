"""Padding and resizing of images, which may be sharded along any dims."""

import math
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import as_ints
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.nn.functional.resampling import RESAMPLE, Samples
from hpctensor.nn.functional.windows import BORDERS, check_border
from hpctensor.ops.shape import padding


def pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> DTensor:
    """Return a copy with margins, or without its ends where they are negative.

    It communicates as :func:`hpctensor.pad` does.

    Parameters
    ----------
    input : array_like
    pad : sequence of int
        The margins before and after the last dim, then those of the dim before it, and so on.
    mode : {"constant", "reflect", "replicate", "circular"}, optional
    value : scalar, optional
        The constant, by default 0.
    """
    x, amounts = as_tensor(input), as_ints(pad)
    if len(amounts) % 2 or len(amounts) > 2 * x.ndim:
        raise ValueError(
            f"pad: {amounts} must have two numbers for each of the last dims of shape {x.shape}"
        )
    if mode != "constant" and mode not in BORDERS:
        raise ValueError(f"pad: mode must be one of {['constant', *BORDERS]}, not {mode!r}")
    if mode != "constant" and value is not None and value != 0:
        raise ValueError(f"pad: mode {mode!r} takes no value")
    pairs = [(0, 0)] * x.ndim + list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    pairs = pairs[len(pairs) - x.ndim :]
    widths = [(max(a, 0), max(b, 0)) for a, b in pairs]
    # A mirror or an edge is that of the whole input, but a period is that of what is left of it.
    cuts_first = mode in ("constant", "circular")
    for n, (a, b) in zip(x.shape, pairs, strict=True):
        left = n + min(a, 0) + min(b, 0)
        if (left if cuts_first else n + a + b) < 0:
            raise ValueError(f"pad: {amounts} cuts off more than there is of shape {x.shape}")
        check_border("pad", mode, left if cuts_first else n, max(a, b))

    def cut(t: DTensor) -> Any:
        ends = zip(t.shape, pairs, strict=True)
        return t[(*(slice(max(-a, 0), n + min(b, 0)) for n, (a, b) in ends), ...)]

    if not x.ndim:
        return x.copy()
    if mode == "constant":
        return padding.pad(cut(x), widths, constant_values=0 if value is None else value)
    if cuts_first:
        return padding.pad(cut(x), widths, BORDERS[mode])
    made = padding.pad(x, widths, BORDERS[mode])
    return made if widths == pairs else as_tensor(cut(made).copy())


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
    x = as_tensor(input)
    dtype = x.dtype
    if mode != "nearest" or dtype.kind not in "biu":  # Labels and masks can be copied too.
        (x,), dtype = widened("interpolate", x)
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
    # The last dim is the slowest to resample, so it goes first, before the others have grown.
    for dim, wanted in reversed(list(enumerate(np.broadcast_to(given, len(sides)).tolist(), 2))):
        n = x.shape[dim]
        count = math.floor(n * wanted) if size is None else wanted
        if min(n, count) < 1:
            raise ValueError(f"interpolate: can't resize dim {dim} from {n} to {count}")
        linear = mode != "nearest" and count != n
        # As in PyTorch, a factor gives way to the sizes where the linear modes keep a side, and
        # where "nearest" keeps or doubles a side of a 2-D image.
        exact = count in (n, 2 * n) and len(sides) == 2 if mode == "nearest" else not linear
        step = n / count if exact or size is not None else 1 / wanted
        samples = Samples(count, n, step, linear, bool(align_corners))
        x = apply(RESAMPLE, x, dim=dim, samples=samples)
    return narrowed(x, dtype)
