"""Layers without state. Each calls the function of its name in ``functional``."""

import math
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from hpctensor.core.operands import as_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn.functional.activations import probability
from hpctensor.nn.module import Module
from hpctensor.ops.shape.reshaping import reshape


class Identity(Module):
    """A placeholder, which ignores its arguments."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        """Return the input itself."""
        return input


class Flatten(Module):
    """Joins a range of dims into one. It communicates as ``reshape`` does."""

    _shown = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Any) -> DTensor:
        """Return the reshaped input."""
        x = as_tensor(input)
        first, last = (normalize_axis_index(d, x.ndim or 1) for d in (self.start_dim, self.end_dim))
        if first > last:
            raise ValueError(f"Flatten: start_dim {first} comes after end_dim {last}")
        joined = math.prod(x.shape[first : last + 1])
        return reshape(x, (*x.shape[:first], joined, *x.shape[last + 1 :]))


class ReLU(Module):
    """``max(input, 0)``."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.relu`."""
        return F.relu(input, self.inplace)


class LeakyReLU(Module):
    """Scales the negative values."""

    _shown = ("negative_slope",)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        self.negative_slope, self.inplace = negative_slope, inplace

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.leaky_relu`."""
        return F.leaky_relu(input, self.negative_slope, self.inplace)


class GELU(Module):
    """The Gaussian error linear unit: exact, or with ``approximate="tanh"`` as in GPT-2."""

    _shown = ("approximate",)

    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.gelu`."""
        return F.gelu(input, self.approximate)


class SiLU(Module):
    """``input * sigmoid(input)``."""

    def __init__(self, inplace: bool = False) -> None:
        self.inplace = inplace

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.silu`."""
        return F.silu(input, self.inplace)


class Sigmoid(Module):
    """``1 / (1 + exp(-input))``."""

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.sigmoid`."""
        return F.sigmoid(input)


class Tanh(Module):
    """The hyperbolic tangent."""

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.tanh`."""
        return F.tanh(input)


class Dropout(Module):
    """Zeroes values at random while training, the same ones for any layout."""

    _shown = ("p",)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        self.p, self.inplace = probability(p), inplace

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.dropout`."""
        return F.dropout(input, self.p, self.training, self.inplace)


class Softmax(Module):
    """Exponentials that sum to one along a dim."""

    _shown = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.softmax`."""
        return F.softmax(input, self.dim)


class LogSoftmax(Module):
    """The logarithm of :class:`Softmax`."""

    _shown = ("dim",)

    def __init__(self, dim: int | None = None) -> None:
        self.dim = dim

    def forward(self, input: Any) -> DTensor:
        """See :func:`functional.log_softmax`."""
        return F.log_softmax(input, self.dim)
