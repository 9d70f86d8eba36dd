"""Attention on a tile, in CuPy's products and array functions. A tile's scores are held whole."""

import math
from typing import Any

import cupy

from hpctensor_kernels.attention import Blocks, Settings


def most_scores(blocks: Blocks, settings: Settings) -> int:
    """Return a size at which a launch costs little beside its work."""
    return 1 << 24


def attend(blocks: Blocks, settings: Settings) -> None:
    """Fold the keys into the results or, if there are gradients, add to those."""
    query, key, value, mask, out, statistics = blocks[:6]
    if mask is not None and not (mask if mask.dtype == bool else mask != -math.inf).any():
        return
    query = cupy.broadcast_to(query * settings.scale, (*out.shape[:-1], query.shape[-1]))
    scores = query @ _turned(key)
    if mask is not None:
        scores = cupy.where(mask, scores, -math.inf) if mask.dtype == bool else scores + mask
    queries, keys = scores.shape[-2:]
    if settings.diagonal < keys - 1:
        seen = cupy.arange(keys) <= cupy.arange(queries)[:, None] + settings.diagonal
        scores = cupy.where(seen, scores, -math.inf)
    kept: Any = 1
    if settings.dropout:
        kept = (blocks.draws >= settings.dropout).astype(out.dtype) * settings.gain
    top, mass = statistics[..., :1], statistics[..., 1:2]

    if blocks.to_query is None:
        old_top = cupy.where(mass == 0, -math.inf, top)
        new_top = cupy.maximum(old_top, scores.max(-1, keepdims=True))
        terms, earlier = _below(scores, new_top), mass * _below(old_top, new_top)
        top[...], mass[...] = new_top, earlier + terms.sum(-1, keepdims=True)
        out[...] = (out * earlier + (terms * kept) @ value) / cupy.where(mass == 0, 1, mass)
        return

    weights = _below(scores, top) / cupy.where(mass == 0, 1, mass)
    to_scores = weights * ((out @ _turned(value)) * kept - statistics[..., 2:])
    _add(blocks.to_query, (to_scores @ key) * settings.scale)
    _add(blocks.to_key, _turned(to_scores) @ query)
    _add(blocks.to_value, _turned(weights * kept) @ out)
    if blocks.to_mask is not None:
        _add(blocks.to_mask, to_scores)


def _turned(stack: Any) -> Any:
    return stack.swapaxes(-1, -2)


def _below(scores: Any, top: Any) -> Any:
    """Return the exponentials relative to the largest, or zeros in a row in which nothing counts."""
    return cupy.exp(scores - cupy.where(top == -math.inf, 0, top))


def _add(total: Any, term: Any) -> None:
    broadcast = tuple(dim for dim, n in enumerate(total.shape) if n != term.shape[dim])
    total += term.sum(broadcast, keepdims=True) if broadcast else term
