"""Initial values, written in place. Nothing communicates.

Random ones come from the generator that ``ht.random.seed`` seeds, unless given another, so they
don't depend on the layout or on the number of ranks.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from hpctensor.autograd.transforms import no_grad
from hpctensor.core.assign import assign
from hpctensor.core.tensor import DTensor
from hpctensor.random.legacy import GLOBAL
from hpctensor_kernels.dtypes import is_float

__all__ = [
    "calculate_gain", "constant_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "skipped", "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_SKIPPING = ContextVar("skipping", default=False)
_GAINS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d", "conv3d", "sigmoid"), 1.0),
    "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4,
}  # fmt: skip


@contextmanager
def skipped() -> Iterator[None]:
    """Make the random initialisers do nothing, for a model whose weights are about to be loaded.

    Such weights hold arbitrary values, and take no physical memory until they are written.
    """
    token = _SKIPPING.set(True)
    try:
        yield
    finally:
        _SKIPPING.reset(token)


def constant_(tensor: DTensor, val: Any) -> DTensor:
    """Fill a tensor with a value."""
    if not isinstance(tensor, DTensor):
        raise TypeError(f"an initialiser fills a tensor, not a {type(tensor).__name__}")
    with no_grad():
        assign(tensor, val)
    return tensor


def zeros_(tensor: DTensor) -> DTensor:
    """Fill a tensor with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: DTensor) -> DTensor:
    """Fill a tensor with ones."""
    return constant_(tensor, 1)


def _drawn(tensor: DTensor, draw: Callable[..., DTensor], *parameters: float) -> DTensor:
    if not isinstance(tensor, DTensor) or not is_float(tensor.dtype):
        raise TypeError("a random initialiser fills a floating-point tensor")
    if _SKIPPING.get():
        return tensor
    spec = tensor.spec.replace(dtype=np.float64, partial=())
    return constant_(tensor, draw(*parameters, tensor.shape, placements=spec))


def uniform_(tensor: DTensor, a: float = 0.0, b: float = 1.0, generator: Any = None) -> DTensor:
    """Fill a tensor with uniform values between ``a`` and ``b``."""
    return _drawn(tensor, (generator or GLOBAL).uniform, a, b)


def normal_(tensor: DTensor, mean: float = 0.0, std: float = 1.0, generator: Any = None) -> DTensor:
    """Fill a tensor with normal values."""
    return _drawn(tensor, (generator or GLOBAL).normal, mean, std)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Return the factor on the standard deviation that makes up for an activation."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain: unsupported nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _spread(tensor: DTensor, gain: float, mode: str) -> float:
    """Return the standard deviation that keeps a signal's variance on its way through a weight."""
    if tensor.ndim < 2:
        raise ValueError(f"fan-in and fan-out need two dims or more, not shape {tensor.shape}")
    outputs, inputs = (n * math.prod(tensor.shape[2:]) for n in tensor.shape[:2])
    fan = {"fan_in": inputs, "fan_out": outputs, "both": (inputs + outputs) / 2}[mode]
    return gain / math.sqrt(fan or 1)


def _kaiming(tensor: DTensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return _spread(tensor, calculate_gain(nonlinearity, a), mode)


def xavier_uniform_(tensor: DTensor, gain: float = 1.0, generator: Any = None) -> DTensor:
    """Fill a weight with uniform values of variance ``2 * gain**2 / (fan_in + fan_out)``."""
    bound = math.sqrt(3) * _spread(tensor, gain, "both")
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: DTensor, gain: float = 1.0, generator: Any = None) -> DTensor:
    """Fill a weight with normal values of variance ``2 * gain**2 / (fan_in + fan_out)``."""
    return normal_(tensor, 0.0, _spread(tensor, gain, "both"), generator)


def kaiming_uniform_(
    tensor: DTensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> DTensor:
    """Fill a weight with uniform values of variance ``gain**2 / fan``."""
    bound = math.sqrt(3) * _kaiming(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: DTensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Any = None,
) -> DTensor:
    """Fill a weight with normal values of variance ``gain**2 / fan``."""
    return normal_(tensor, 0.0, _kaiming(tensor, a, mode, nonlinearity), generator)
