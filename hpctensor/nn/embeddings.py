"""Layers that look rows up in a table."""

from typing import Any

from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.functional.embeddings import padding_row
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import Parameter, blank, state_spec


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
