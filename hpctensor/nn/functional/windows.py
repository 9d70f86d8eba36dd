"""What convolution and pooling share: reading their settings, and the ranges that windows reach."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hpctensor.comm.halo import Halo, ReverseHalo
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec, as_ints
from hpctensor.layout.split import Split
from hpctensor_kernels import Array
from hpctensor_kernels.windows import Window

#: PyTorch's names for the ways to continue an image, and NumPy's.
BORDERS = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def per_dim(name: str, value: Any, dims: int, least: int = 1) -> tuple[int, ...]:
    """Read a setting that is given once, or for each dim of space."""
    values = as_ints(value)
    if len(values) not in (1, dims) or min(values) < least:
        raise ValueError(
            f"{name} must be an integer of at least {least}, or {dims} of them, not {value!r}"
        )
    return values * (dims // len(values))


def batched(name: str, x: DTensor, dims: int) -> DTensor:
    """Return images with a batch dim."""
    if x.ndim not in (dims + 1, dims + 2):
        sides = ("L", "H, W", "D, H, W")[dims - 1]
        raise ValueError(
            f"{name}: the input must have shape (N, C, {sides}) or (C, {sides}), not {x.shape}"
        )
    return x if x.ndim == dims + 2 else x[None]


def check_border(name: str, mode: str, extent: int, margin: int) -> None:
    """Raise if a margin would need a second mirror image or period, as PyTorch does."""
    if margin > max({"reflect": extent - 1, "circular": extent}.get(mode, margin), 0):
        raise ValueError(f"{name}: {mode} padding of {margin} is too much for a side of {extent}")


def sliding(
    name: str,
    sides: Sequence[int],
    taps: Sequence[int],
    strides: Sequence[int],
    dilations: Sequence[int],
    margins: Sequence[tuple[int, int]],
    ceil: bool = False,
) -> tuple[Window, ...]:
    """Return the windows that fit into a padded image. With ``ceil``, the last may overhang."""
    windows = []
    for n, k, step, gap, (before, after) in zip(
        sides, taps, strides, dilations, margins, strict=True
    ):
        last = (n + before + after - gap * (k - 1) - 1 + ceil * (step - 1)) // step
        last -= ceil and last * step >= n + before  # No window starts in the padding at the end.
        if last < 0:
            raise ValueError(
                f"{name}: the window {tuple(taps)} is larger than the padded image, {tuple(sides)}"
            )
        windows.append(Window(k, step, gap, before, last + 1, n))
    return tuple(windows)


def resized(mesh: Any, split: Split, extent: int) -> Split:
    """Return the split of another extent over the same mesh axes."""
    return split if split.extent == extent else Split.balanced(mesh, split.axes, extent)


def mapped(split: Split, change: Callable[[Any, Any], tuple[Any, Any]]) -> Split:
    """Apply a function to the starts and stops of a split's ranges. Empty ones stay so."""
    return Split(split.axes, np.stack(change(*split.table.T), 1) * (split.lengths > 0)[:, None])


class Reach:
    """Ranges around each block of a tensor, to fetch or to give back. If they are its own, nothing is copied.

    With one of the ``BORDERS``, the ranges may reach outside the tensor.
    """

    def __init__(
        self, spec: DTensorSpec, splits: Sequence[Split], border: str | None = None
    ) -> None:
        self.box, self.halo = spec.box, None
        if tuple(splits) != spec.splits:
            periodic = range(2, spec.ndim) if border == "circular" else ()
            self.halo = Halo(
                spec, splits, periodic, None if periodic else border and BORDERS[border]
            )
            self.box = self.halo.box
        #: The parts of a plan that ``fetch`` calls.
        self.inward = [self.halo] if self.halo else []

    @cached_property
    def outward(self) -> list[ReverseHalo]:
        """The parts of a plan that ``add_back`` calls."""
        return [ReverseHalo(halo) for halo in self.inward]

    def fetch(self, block: Array) -> Array:
        """Return this rank's ranges, for reading. Collective."""
        return self.halo.complete(self.halo(block), 0) if self.halo else block

    def add_back(self, padded: Array) -> Array:
        """Return this rank's block of the sum of all ranks' ranges, which it uses up. Collective."""
        return self.outward[0](padded) if self.halo else padded
