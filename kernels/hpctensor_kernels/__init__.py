"""Local kernels: arrays in, arrays out. Nothing here knows a spec or a communicator."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from hpctensor_kernels import cpu
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.loops import Nest

#: A rank's block, in its back end's array type.
Array = Any


class Backend(Protocol):
    """All that differs between devices."""

    #: The module of array functions, whose ``asarray`` brings a host array to the device.
    xp: Any

    def to_host(self, block: Array) -> "np.ndarray[Any, Any]":
        """Return a block's values in host memory, which is the block itself if it is there."""

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Return an uninitialised C-ordered block."""

    def bind(
        self, kernel: Kernel, nests: Sequence[Nest], strides: Sequence[tuple[int, ...]]
    ) -> Callable[..., None]:
        """Return a function that runs a kernel over loop nests, on arrays with these strides."""


def backend_for(device: str) -> Backend:
    """Return the back end of a device."""
    if device != "cpu":
        raise ValueError(f"unknown device {device!r}: the only device is 'cpu'")
    return cpu


def backend_of(block: Array) -> Backend:
    """Return the back end that a block belongs to."""
    return cpu if isinstance(block, np.ndarray | np.generic) else backend_for("cuda")
