"""Layers that look rows up in a table."""

from typing import Any, Self

from hpctensor.core.tensor import DTensor
from hpctensor.nn import functional as F
from hpctensor.nn import init
from hpctensor.nn.functional.bags import check_mode
from hpctensor.nn.functional.embeddings import padding_row
from hpctensor.nn.module import Module
from hpctensor.nn.parameter import Parameter, blank, state_spec

#: The options that ``repr`` shows only if they differ from these.
_DEFAULTS = {
    "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False, "sparse": False,
    "include_last_offset": False,
}  # fmt: skip


class Table(Module):
    """A layer whose weight is a table of vectors."""

    _shown: tuple[str, ...] = ("num_embeddings", "embedding_dim", "padding_idx")

    def __init__(
        self, shape: tuple[int, int], padding_idx: int | None, weight: Any, dtype: Any, mesh: Any,
        placements: Any,
    ) -> None:  # fmt: skip
        self.num_embeddings, self.embedding_dim = shape
        self.padding_idx = padding_row(padding_idx, shape[0])
        if weight is None:
            self.weight = blank(state_spec(shape, dtype, mesh, placements))
            self.reset_parameters()
            return
        self.weight = Parameter(weight, False, mesh=mesh, placements=placements)
        if self.weight.shape != shape or (dtype is not None and self.weight.dtype != dtype):
            raise ValueError(
                f"{type(self).__name__}: _weight has shape {self.weight.shape} and dtype "
                f"{self.weight.dtype}, which the other arguments contradict"
            )
        self.weight.requires_grad = self.weight.dtype.kind not in "biu"

    @classmethod
    def _holding(cls, embeddings: Any, freeze: bool, **options: Any) -> Self:
        weight = Parameter(embeddings, not freeze)
        if weight.ndim != 2:
            raise ValueError(f"from_pretrained: a table has two dims, not shape {weight.shape}")
        layer = cls.__new__(cls)  # A subclass may take other arguments.
        base: Any = EmbeddingBag if issubclass(cls, EmbeddingBag) else Embedding
        base.__init__(layer, *weight.shape, _weight=weight, **options)
        layer.weight = weight
        return layer

    def reset_parameters(self) -> None:
        """Draw standard normal vectors. That for padding is zero."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight[self.padding_idx])

    def extra_repr(self) -> str:
        """See :meth:`Module.extra_repr`."""
        changed = (k for k, default in _DEFAULTS.items() if getattr(self, k, default) != default)
        return ", ".join([super().extra_repr(), *(f"{k}={getattr(self, k)!r}" for k in changed)])


class Embedding(Table):
    """A table of vectors. ``mesh`` and ``placements`` place it. See :func:`functional.embedding`."""

    def __init__(
        self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None,
        max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False,
        sparse: bool = False, _weight: Any = None, _freeze: bool = False, *, dtype: Any = None,
        mesh: Any = None, placements: Any = None,
    ) -> None:  # fmt: skip
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        shape = num_embeddings, embedding_dim
        super().__init__(shape, padding_idx, _weight, dtype, mesh, placements)
        if _freeze:
            self.weight.requires_grad = False

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, padding_idx: int | None = None,
        max_norm: float | None = None, norm_type: float = 2.0, scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Self:  # fmt: skip
        """Return the layer with this table."""
        return cls._holding(
            embeddings, freeze, padding_idx=padding_idx, max_norm=max_norm, norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq, sparse=sparse,
        )  # fmt: skip

    def forward(self, input: Any) -> DTensor:
        """Look up a vector for each index."""
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return F.embedding(input, self.weight, self.padding_idx, *options)


class EmbeddingBag(Table):
    """A table whose vectors are combined by bags. See :func:`functional.embedding_bag`."""

    _shown = (*Table._shown, "mode")

    def __init__(
        self, num_embeddings: int, embedding_dim: int, max_norm: float | None = None,
        norm_type: float = 2.0, scale_grad_by_freq: bool = False, mode: str = "mean",
        sparse: bool = False, _weight: Any = None, include_last_offset: bool = False,
        padding_idx: int | None = None, *, dtype: Any = None, mesh: Any = None,
        placements: Any = None,
    ) -> None:  # fmt: skip
        check_mode(mode)
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq, self.sparse = scale_grad_by_freq, sparse
        self.mode, self.include_last_offset = mode, include_last_offset
        shape = num_embeddings, embedding_dim
        super().__init__(shape, padding_idx, _weight, dtype, mesh, placements)

    @classmethod
    def from_pretrained(
        cls, embeddings: Any, freeze: bool = True, max_norm: float | None = None,
        norm_type: float = 2.0, scale_grad_by_freq: bool = False, mode: str = "mean",
        sparse: bool = False, include_last_offset: bool = False, padding_idx: int | None = None,
    ) -> Self:  # fmt: skip
        """Return the layer with this table."""
        return cls._holding(
            embeddings, freeze, max_norm=max_norm, norm_type=norm_type, mode=mode, sparse=sparse,
            scale_grad_by_freq=scale_grad_by_freq, include_last_offset=include_last_offset,
            padding_idx=padding_idx,
        )  # fmt: skip

    def forward(self, input: Any, offsets: Any = None, per_sample_weights: Any = None) -> DTensor:
        """Return a vector for each bag."""
        return F.embedding_bag(
            input, self.weight, offsets, self.max_norm, self.norm_type, self.scale_grad_by_freq,
            self.mode, self.sparse, per_sample_weights, self.include_last_offset, self.padding_idx,
        )  # fmt: skip
