"""Attention: two products around a masked softmax."""

import math
from typing import Any

from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.nn.functional.activations import dropout
from hpctensor.nn.functional.exponentials import MASKED_SOFTMAX
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.sharding.rule import broadcast_shape


def attend(
    query: Any, key: Any, value: Any, masks: list[Any], dropout_p: float, causal: bool, scale: Any
) -> tuple[DTensor, DTensor]:
    """Return the result and the weights. A mask is added to the scores, or is True where they count."""
    (q, k, v), dtype = widened("attention", *as_tensors(query, key, value))
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention: the query, key and value must have shapes (..., L, E), (..., S, E) and "
            f"(..., S, V), not {q.shape}, {k.shape} and {v.shape}"
        )
    scores = (q * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale)) @ k.mT
    scores, allowed = narrowed(scores, q.dtype), None
    for mask in (as_tensor(mask, q.mesh) for mask in masks):
        if mask.dtype.kind not in "bf":
            raise TypeError(
                f"attention: a mask must be boolean or floating-point, not {mask.dtype}"
            )
        if broadcast_shape([mask.shape, scores.shape]) != scores.shape:
            raise ValueError(
                f"attention: a mask of shape {mask.shape} doesn't broadcast to {scores.shape}"
            )
        if mask.dtype.kind == "f":
            scores = scores + narrowed(mask, scores.dtype)
        else:
            allowed = mask if allowed is None else allowed & mask
    weights = dropout(apply(MASKED_SOFTMAX, scores, allowed, causal=bool(causal)), dropout_p)
    return narrowed(weights @ v, dtype), narrowed(weights, dtype)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> DTensor:
    """Return ``softmax(query @ key.mT * scale) @ value``. Sharded batches and heads don't communicate.

    Parameters
    ----------
    query, key, value : array_like
        Of shapes ``(..., L, E)``, ``(..., S, E)`` and ``(..., S, V)``.
    attn_mask : array_like, optional
        Floats to add to the ``(..., L, S)`` scores, or booleans that are True where a key counts.
        A query for which none counts gives zeros.
    dropout_p : float, optional
    is_causal : bool, optional
        Query ``i`` sees only the keys up to ``i``. It may be combined with a mask.
    scale : float, optional
        By default ``1 / sqrt(E)``.
    """
    masks = [] if attn_mask is None else [attn_mask]
    return attend(query, key, value, masks, dropout_p, is_causal, scale)[0]
