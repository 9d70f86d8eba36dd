"""Reading all elements, one at a time or as text. Every rank must take every step."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.sharding.rule import broadcast_shape

__all__ = ["array2string", "array_repr", "array_str", "broadcast", "ndenumerate"]


def ndenumerate(arr: Any) -> Iterator[tuple[tuple[int, ...], DTensor]]:
    """Iterate over each index and its element. For each, the owner sends that to all."""
    x = as_tensor(arr)
    return ((index, x[index]) for index in np.ndindex(x.shape))


class broadcast:
    """The shape that tensors broadcast to. Only iterating communicates, as ``ndenumerate`` does."""

    def __init__(self, *arrays: Any) -> None:
        self._tensors = as_tensors(*arrays)
        self.shape = broadcast_shape([x.shape for x in self._tensors])
        self.ndim = self.nd = len(self.shape)
        self.size, self.numiter, self.index = math.prod(self.shape), len(arrays), 0

    def reset(self) -> None:
        """Go back to the first elements."""
        self.index = 0

    def __iter__(self) -> "broadcast":
        return self

    def __next__(self) -> tuple[DTensor, ...]:
        if self.index >= self.size:
            raise StopIteration
        at, self.index = np.unravel_index(self.index, self.shape), self.index + 1
        return tuple(broadcast_to(x, self.shape)[at] for x in self._tensors)


def _text(function: Callable[..., str], a: Any, *args: Any, **options: Any) -> str:
    return function(a.numpy() if isinstance(a, DTensor) else a, *args, **options)


def array2string(a: Any, *args: Any, **options: Any) -> str:
    """Return NumPy's text for the global value, which every rank assembles."""
    return _text(np.array2string, a, *args, **options)


def array_repr(arr: Any, *args: Any, **options: Any) -> str:
    """Return NumPy's ``repr`` of the global value, which every rank assembles."""
    return _text(np.array_repr, arr, *args, **options)


def array_str(a: Any, *args: Any, **options: Any) -> str:
    """Return NumPy's ``str`` of the global value, which every rank assembles."""
    return _text(np.array_str, a, *args, **options)
