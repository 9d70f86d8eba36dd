"""Which elements the windows of a convolution or a pooling cover, along one dim."""

from typing import Any, NamedTuple

import numpy as np


class Window(NamedTuple):
    """Tap ``k`` of position ``i`` is element ``i * stride + k * dilation - before`` of ``extent``."""

    taps: int
    stride: int
    dilation: int
    before: int
    positions: int
    extent: int

    def bounds(self, at: Any) -> tuple[Any, Any]:
        """Return where the windows at some positions start and stop, which may be in the padding."""
        start = at * self.stride - self.before
        return start, start + self.dilation * (self.taps - 1) + 1

    def readers(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """Return the range of positions whose windows meet a range of elements."""
        first = (start - self.bounds(0)[1]) // self.stride + 1
        end = (stop - 1 + self.before) // self.stride + 1
        return np.maximum(first, 0), np.minimum(end, self.positions)


class AdaptiveWindow(NamedTuple):
    """Windows that share ``extent`` elements out evenly, and overlap where that doesn't divide."""

    positions: int
    extent: int
    dilation: int = 1

    def bounds(self, at: Any) -> tuple[Any, Any]:
        """Return where the windows at some positions start and stop."""
        return at * self.extent // self.positions, -(-(at + 1) * self.extent // self.positions)

    def readers(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """Return the range of positions whose windows meet a range of elements."""
        return start * self.positions // self.extent, -(-stop * self.positions // self.extent)


class Runs(NamedTuple):
    """Windows within a block: window ``i`` has ``counts[i]`` elements from ``starts[i]``, ``step`` apart."""

    starts: "np.ndarray[Any, Any]"
    counts: "np.ndarray[Any, Any]"
    step: int

    @staticmethod
    def of(
        window: Window | AdaptiveWindow, positions: tuple[int, int], elements: tuple[int, int]
    ) -> "Runs":
        """Return the parts of a range of windows that lie in a range of elements."""
        (low, high), step = elements, window.dilation
        starts, stops = window.bounds(np.arange(*positions, dtype=np.int64))
        starts = starts - np.minimum((starts - low) // step, 0) * step
        counts = np.maximum(-((starts - np.minimum(stops, high)) // step), 0)
        return Runs(starts - low, counts, step)

    def transposed(self, extent: int) -> "Runs":
        """Return the windows that hold each of so many elements. The step must be 1."""
        elements = np.arange(extent)
        first = np.searchsorted(self.starts + self.counts, elements, "right")
        return Runs(first, np.searchsorted(self.starts, elements, "right") - first, 1)


class Sizes(NamedTuple):
    """The extents of a convolution's blocks. The channels are those of one group."""

    batch: int
    groups: int
    inputs: int
    outputs: int
    windows: tuple[Window, ...]

    @property
    def image(self) -> tuple[int, ...]:
        """The shape of the input."""
        return self.batch, self.groups * self.inputs, *(w.extent for w in self.windows)

    @property
    def weight(self) -> tuple[int, ...]:
        """The shape of the weight."""
        return self.groups * self.outputs, self.inputs, *(w.taps for w in self.windows)

    @property
    def output(self) -> tuple[int, ...]:
        """The shape of the result."""
        return self.batch, self.groups * self.outputs, *(w.positions for w in self.windows)
