"""The CPU back end: NumPy blocks from a pool, and compiled kernels. LLVM loads on first use."""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from hpctensor_kernels.attention import Kernels
from hpctensor_kernels.cpu import threads as _threads
from hpctensor_kernels.cpu.pool import POOL, default_limit
from hpctensor_kernels.expr import Kernel
from hpctensor_kernels.folds import RowProgram, RowStrides
from hpctensor_kernels.loops import Nest, Tiler

name = "cpu"
xp: Any = np
most_arguments = sys.maxsize
empty = POOL.empty


def to_host(block: Any) -> "np.ndarray[Any, Any]":
    """Return the block, which is in host memory."""
    return np.asarray(block)


def bring(array: Any) -> "np.ndarray[Any, Any]":
    """Return an array of either device in host memory, without a copy if it is there."""
    if isinstance(array, np.ndarray) or not hasattr(array, "__cuda_array_interface__"):
        return np.asarray(array)
    import cupy

    return np.asarray(cupy.asnumpy(array))


def copy(target: Any, source: Any) -> None:
    """Copy between blocks of one shape and dtype that don't overlap."""
    target[...] = source


def activate() -> None:
    """Do nothing: every thread has the CPU."""


def on_device(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function, which any thread may call."""
    return function


def synchronize() -> None:
    """Do nothing: work on the CPU is never queued."""


def configure(*, threads: int, ranks_on_node: int) -> None:
    """Fit the kernels' threads and the pool to this rank's share of the node."""
    _threads.count = threads
    POOL.limit = default_limit(ranks_on_node)


def tiler() -> Tiler:
    """Return what runs several stencil sweeps tile by tile, through the cache."""
    from hpctensor_kernels.cpu import wavefront

    return wavefront


def random(form: str, key: int, stream: int, starts: Any, length: int) -> Any:
    """Return runs of a Philox stream."""
    from hpctensor_kernels.cpu import philox

    return philox.runs(form, key, stream, starts, length)


def bind(
    kernel: Kernel, nests: Sequence[Nest], strides: Sequence[tuple[int, ...]]
) -> Callable[..., None]:
    """Return a function that runs a kernel over loop nests, on arrays with these strides."""
    from hpctensor_kernels.cpu import launch

    return launch.bind(kernel, nests, strides)


def bind_rows(program: RowProgram, rows: RowStrides) -> Callable[..., None] | None:
    """Return one kernel for a program on whole rows, or None if its passes do better."""
    from hpctensor_kernels.cpu.rows import bind

    return bind(program, rows)


@cache
def attention_kernels() -> Kernels:
    """Return what does attention on one tile."""
    from hpctensor_kernels.cpu import attention

    return attention


def bind_many(kernel: Kernel) -> None:
    """Return None: here a launch costs too little to be worth sharing."""
