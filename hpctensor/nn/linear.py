"""Layers that multiply by a weight, or look rows up in one."""

import math
from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.functional.affine import padding_row
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import Parameter, bias_for, blank, state_spec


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


class Embedding(Module):
    """A table of vectors. ``mesh`` and ``placements`` place it. See :func:`functional.embedding`."""

    _shown = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        dtype: Any = None,
        mesh: Any = None,
        placements: Any = None,
    ) -> None:
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim
        self.padding_idx = padding_row(padding_idx, num_embeddings)
        self.weight = blank(state_spec((num_embeddings, embedding_dim), dtype, mesh, placements))
        self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None
    ) -> "Embedding":
        """Return the layer with this table."""
        weight = Parameter(embeddings, not freeze)
        if weight.ndim != 2:
            raise ValueError(f"from_pretrained: a table has two dims, not shape {weight.shape}")
        layer = cls.__new__(cls)
        layer.num_embeddings, layer.embedding_dim = weight.shape
        layer.weight, layer.padding_idx = weight, padding_row(padding_idx, len(weight))
        return layer

    def reset_parameters(self) -> None:
        """Draw standard normal vectors. That for padding is zero."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def forward(self, input: Any) -> DTensor:
        """Look up a vector for each index."""
        return F.embedding(input, self.weight, self.padding_idx)
