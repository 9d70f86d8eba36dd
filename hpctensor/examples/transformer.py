"""GPT-2's architecture, written once for any number of ranks, and the plan that splits it."""

from dataclasses import dataclass, field
from typing import Any

import hpctensor as ht
from hpctensor import nn
from hpctensor.nn import functional as F
from hpctensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, Style


@dataclass(frozen=True)
class Config:
    """The sizes of a model. ``context`` is the most tokens that it can see."""

    vocabulary: int
    context: int
    width: int
    heads: int
    layers: int
    hidden: int
    eps: float = 1e-5
    dtype: Any = ht.float32


@dataclass
class Cache:
    """Each attention layer's keys and values for the ``length`` tokens seen so far."""

    length: int = 0
    layers: dict[nn.Module, tuple[ht.DTensor, ht.DTensor]] = field(default_factory=dict)

    def extended(self, layer: nn.Module, k: ht.DTensor, v: ht.DTensor) -> tuple[Any, Any]:
        """Append to a layer's keys and values, of shape ``(batch, heads, tokens, head)``."""
        if self.length:
            k, v = (
                ht.concatenate(pair, 2) for pair in zip(self.layers[layer], (k, v), strict=True)
            )
        self.layers[layer] = k, v
        return k, v

    @staticmethod
    def start_of(cache: "Cache | None", count: int, context: int) -> int:
        """Return the position of the first of some new tokens, if a model can take them."""
        start = 0 if cache is None else cache.length
        if start + count > context:
            raise ValueError(f"{start + count} tokens exceed the context of {context}")
        if start and count > 1:
            raise ValueError(f"a cache that is in use takes one token at a time, not {count}")
        return start


class Attention(nn.Module):
    """Causal self-attention. With whole heads on each rank, only ``out`` communicates."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.heads
        self.query, self.key, self.value, self.out = (
            nn.Linear(config.width, config.width, dtype=config.dtype) for _ in range(4)
        )

    def forward(self, x: ht.DTensor, cache: Cache | None = None) -> Any:
        """Mix each token of ``(batch, tokens, width)`` with those before it."""
        batch, tokens, _ = x.shape
        q, k, v = (
            layer(x).reshape(batch, tokens, self.heads, -1).swapaxes(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        if cache is not None:
            k, v = cache.extended(self, k, v)
        # After the first call a cache takes one token at a time, which may see every key.
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=tokens > 1)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


class Block(nn.Module):
    """Attention and then an MLP, each behind a norm and added to its input."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(config.width, config.eps, dtype=config.dtype)
        self.attention = Attention(config)
        self.mlp_norm = nn.LayerNorm(config.width, config.eps, dtype=config.dtype)
        self.up = nn.Linear(config.width, config.hidden, dtype=config.dtype)
        self.down = nn.Linear(config.hidden, config.width, dtype=config.dtype)

    def forward(self, x: ht.DTensor, cache: Cache | None = None) -> Any:
        """Map ``(batch, tokens, width)`` to the same shape."""
        x = x + self.attention(self.attention_norm(x), cache)
        return x + self.down(F.gelu(self.up(self.mlp_norm(x)), approximate="tanh"))


class GPT(nn.Module):
    """A decoder whose output layer shares its weight with the token embedding."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocabulary, config.width, dtype=config.dtype)
        self.positions = nn.Embedding(config.context, config.width, dtype=config.dtype)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.LayerNorm(config.width, config.eps, dtype=config.dtype)
        self.head = nn.Linear(config.width, config.vocabulary, bias=False, dtype=config.dtype)
        self.head.weight = self.tokens.weight
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, ids: Any, cache: Cache | None = None, *, last: int = 0) -> Any:
        """Return the logits of the token after each of ``(batch, tokens)``, or of the ``last`` few.

        With a cache, ``ids`` follow those that it has seen, and only the last one gets logits.
        """
        count = ids.shape[1]
        start = Cache.start_of(cache, count, self.config.context)
        x = self.tokens(ids) + self.positions.weight[start : start + count]
        for block in self.blocks:
            x = block(x, cache)
        if cache is not None:
            cache.length, last = start + count, 1
        return self.head(self.norm(x[:, -last:] if last else x))


def plan(config: Config, axis: str, *, sequence: bool = False) -> dict[str, Style]:
    """Split heads, hidden units and the vocabulary over a mesh axis.

    With ``sequence``, norms and residual sums are split too, by token.
    """
    head, between = config.width // config.heads, ht.Shard(1) if sequence else ht.Replicate()
    styles: dict[str, Style] = {
        "tokens": RowwiseParallel(axis, output=between),
        "blocks.*.attention.query": ColwiseParallel(axis, multiple_of=head),
        "blocks.*.attention.key": ColwiseParallel(axis, multiple_of=head),
        "blocks.*.attention.value": ColwiseParallel(axis, multiple_of=head),
        "blocks.*.attention.out": RowwiseParallel(axis, multiple_of=head, output=between),
        "blocks.*.up": ColwiseParallel(axis),
        "blocks.*.down": RowwiseParallel(axis, output=between),
        "head": ColwiseParallel(axis),
    }
    if sequence:
        # Gathering behind the norm serves query, key and value at once.
        styles["blocks.*.*_norm"] = styles["norm"] = SequenceParallel(axis, output=ht.Replicate())
    return styles


@ht.no_grad()
def generate(
    model: Any, prompt: list[int], count: int, stop: int | list[int] | None = None
) -> tuple[list[int], ht.DTensor]:
    """Continue a prompt greedily, by ``count`` tokens or up to a ``stop`` token.

    Return the new tokens, and the logits that each was chosen from.
    """
    cache, made, logits = Cache(), list[int](), []
    stops = stop if isinstance(stop, list) else [stop]
    while len(made) < count and not (made and made[-1] in stops):
        logits.append(model(ht.asarray([made[-1:] or prompt]), cache)[0, 0])
        made.append(int(logits[-1].argmax()))
    return made, ht.stack(logits)
