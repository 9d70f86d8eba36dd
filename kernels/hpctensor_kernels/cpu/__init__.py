"""The CPU back end: NumPy blocks from a pool, and Numba kernels. Numba loads on first use."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hpctensor_kernels.cpu import threads as _threads
from hpctensor_kernels.cpu.pool import POOL, default_limit
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.loops import Nest

xp: Any = np
empty = POOL.empty


def to_host(block: Any) -> "np.ndarray[Any, Any]":
    """Return the block, which is in host memory."""
    return np.asarray(block)


def configure(*, threads: int, ranks_on_node: int) -> None:
    """Fit the kernels' threads and the pool to this rank's share of the node."""
    _threads.count = threads
    POOL.limit = default_limit(ranks_on_node)


def bind(
    kernel: Kernel, nests: Sequence[Nest], strides: Sequence[tuple[int, ...]]
) -> Callable[..., None]:
    """Return a function that runs a kernel over loop nests, on arrays with these strides."""
    from hpctensor_kernels.cpu import launch

    return launch.bind(kernel, nests, strides)
