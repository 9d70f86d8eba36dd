"""Local kernels: arrays in, arrays out. Nothing here knows a spec or a communicator."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from hpctensor_kernels import cpu
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.loops import Nest

#: A rank's block, in its back end's array type.
Array = Any


class Backend(Protocol):
    """All that differs between devices. Other local work goes through NumPy's own dispatch."""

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
