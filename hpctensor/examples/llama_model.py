"""Llama's architecture, written once for any number of ranks, and the plan that splits it.

Layers have the names that published weights use, so a state dict goes in and out as it is.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

import hpctensor as ht
from hpctensor import nn
from hpctensor.examples.transformer import Cache
from hpctensor.nn import functional as F
from hpctensor.parallel import ColwiseParallel, RowwiseParallel, Style


@dataclass(frozen=True)
class Config:
    """The sizes of a model. Each of ``groups`` heads of keys and values serves several of ``heads``."""

    vocabulary: int
    context: int
    width: int
    hidden: int
    layers: int
    heads: int
    groups: int
    #: The angle by which a token turns each pair of a head's features: the rotary embedding.
    frequencies: tuple[float, ...]
    eps: float = 1e-5
    #: Whether the output layer shares its weight with the token embedding.
    tied: bool = True
    #: The projections that have a bias.
    biased: tuple[str, ...] = ()
    #: Whether each head's queries and keys pass through a norm.
    head_norms: bool = False
    #: If given, a token sees only so many, itself included.
    window: int | None = None
    dtype: Any = ht.float32

    @property
    def head(self) -> int:
        """The features of one head."""
        return 2 * len(self.frequencies)


def _projection(config: Config, name: str, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=name in config.biased, dtype=config.dtype)


class Attention(nn.Module):
    """Causal self-attention. With whole groups of heads on each rank, only ``o_proj`` communicates."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.head, width = config.head, config.width
        wide, narrow = config.heads * self.head, config.groups * self.head
        self.q_proj = _projection(config, "q_proj", width, wide)
        self.k_proj = _projection(config, "k_proj", width, narrow)
        self.v_proj = _projection(config, "v_proj", width, narrow)
        self.o_proj = _projection(config, "o_proj", wide, width)
        self.q_norm, self.k_norm = (
            nn.RMSNorm(self.head, config.eps, dtype=config.dtype) if config.head_norms else None
            for _ in range(2)
        )

    def forward(self, x: ht.DTensor, turns: Any, mask: Any, cache: Cache | None) -> Any:
        """Mix each token of ``(batch, tokens, width)`` with those before it."""
        batch, tokens, _ = x.shape
        q, k, v = (
            layer(x).reshape(batch, tokens, -1, self.head).swapaxes(1, 2)
            for layer in (self.q_proj, self.k_proj, self.v_proj)
        )
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        cos, sin = turns
        q, k = (y * cos + ht.roll(y, self.head // 2, -1) * sin for y in (q, k))
        if cache is not None:
            k, v = cache.extended(self, k, v)
        # After the first call a cache takes one token at a time, which may see every key.
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=tokens > 1, enable_gqa=True)
        return self.o_proj(mixed.swapaxes(1, 2).reshape(batch, tokens, -1))


class GatedMLP(nn.Module):
    """Hidden units that are the product of two projections, one of them through SiLU."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gate_proj = _projection(config, "gate_proj", config.width, config.hidden)
        self.up_proj = _projection(config, "up_proj", config.width, config.hidden)
        self.down_proj = _projection(config, "down_proj", config.hidden, config.width)

    def forward(self, x: ht.DTensor) -> Any:
        """Map ``(..., width)`` to the same shape."""
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    """Attention and then an MLP, each behind a norm and added to its input."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.self_attn, self.mlp = Attention(config), GatedMLP(config)
        self.input_layernorm, self.post_attention_layernorm = (
            nn.RMSNorm(config.width, config.eps, dtype=config.dtype) for _ in range(2)
        )

    def forward(self, x: ht.DTensor, turns: Any, mask: Any, cache: Cache | None) -> Any:
        """Map ``(batch, tokens, width)`` to the same shape."""
        x = x + self.self_attn(self.input_layernorm(x), turns, mask, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Body(nn.Module):
    """Holds all layers but the output's."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocabulary, config.width, dtype=config.dtype)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.width, config.eps, dtype=config.dtype)


class Llama(nn.Module):
    """A decoder with rotary positions, grouped-query attention and gated MLPs."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, self.model = config, Body(config)
        self.lm_head = _projection(config, "lm_head", config.width, config.vocabulary)
        if config.tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, ids: Any, cache: Cache | None = None, *, last: int = 0) -> Any:
        """Return the logits of the token after each of ``(batch, tokens)``, or of the ``last`` few.

        With a cache, ``ids`` follow those that it has seen, and only the last one gets logits.
        """
        config, count = self.config, ids.shape[1]
        start = Cache.start_of(cache, count, config.context)
        x, places = self.model.embed_tokens(ids), np.arange(start, start + count)

        def everywhere(array: Any) -> ht.DTensor:
            return ht.shard_tensor(array, x.mesh, [ht.Replicate()] * x.mesh.ndim)

        # A head's feature i and its feature i + head / 2 are the pair that turns.
        angles = np.outer(places, config.frequencies)
        cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
        turns, mask = (everywhere(np.hstack([cos, cos])), everywhere(np.hstack([-sin, sin]))), None
        if config.window is not None and start + count > config.window:
            mask = everywhere(np.arange(start + count) > places[:, None] - config.window)
        for block in self.model.layers:
            x = block(x, turns, mask, cache)
        if cache is not None:
            cache.length, last = start + count, 1
        return self.lm_head(self.model.norm(x[:, -last:] if last else x))


def plan(config: Config, axis: str) -> dict[str, Style]:
    """Split groups of heads, hidden units and the vocabulary over a mesh axis."""
    group, attention = config.heads // config.groups * config.head, "model.layers.*.self_attn"
    return {
        "model.embed_tokens": RowwiseParallel(axis),
        f"{attention}.q_proj": ColwiseParallel(axis, multiple_of=group),
        f"{attention}.[kv]_proj": ColwiseParallel(axis, multiple_of=config.head),
        f"{attention}.o_proj": RowwiseParallel(axis, multiple_of=group),
        "model.layers.*.mlp.gate_proj": ColwiseParallel(axis),
        "model.layers.*.mlp.up_proj": ColwiseParallel(axis),
        "model.layers.*.mlp.down_proj": RowwiseParallel(axis),
        "lm_head": ColwiseParallel(axis),
    }
