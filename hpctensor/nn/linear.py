"""Layers that multiply by a weight."""

import math
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import bias_for, blank, state_spec


class Affine(Module):
    """A layer with a weight, whose first dim is the output's, and perhaps a bias that is cut alike."""

    def __init__(
        self, shape: tuple[int, ...], bias: bool, dtype: Any, mesh: Any, placements: Any
    ) -> None:
        self.weight = blank(state_spec(shape, dtype, mesh, placements))
        self.bias = bias_for(self.weight) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the weight and the bias uniformly within ``1 / sqrt(fan_in)`` of zero."""
        inputs = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(inputs) if inputs else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)


class Linear(Affine):
    """``input @ weight.T + bias``, with a weight of shape ``(out_features, in_features)``.

    ``mesh`` and ``placements`` place the weight: ``Shard(0)`` is column-parallel and ``Shard(1)``
    row-parallel. By default it is replicated. See :func:`functional.linear`.
    """

    _shown = ("in_features", "out_features", "bias")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        self.in_features, self.out_features = in_features, out_features
        super().__init__((out_features, in_features), bias, dtype, mesh, placements)

    def forward(self, input: Any) -> DTensor:
        """Map the last dim."""
        return F.linear(input, self.weight, self.bias)
