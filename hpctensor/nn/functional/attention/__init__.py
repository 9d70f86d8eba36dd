"""Scaled dot-product attention: its arguments, and the choice between blocks and whole scores."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from hpctensor.autograd.tape import wanted
from hpctensor.core.dispatch import apply
from hpctensor.core.operands import as_tensor, as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Split
from hpctensor.nn.functional.activations import probability
from hpctensor.nn.functional.attention.blocked import ATTEND
from hpctensor.nn.functional.attention.weights import dropout_of, scores_shape, weights_of
from hpctensor.nn.functional.pointwise import narrowed, widened
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.operators import where
from hpctensor.ops.index.takes import repeat
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.random.legacy import GLOBAL
from hpctensor.random.source import next_ticket
from hpctensor.random.stream import first_drawn
from hpctensor_kernels.dtypes import dtype_kind


@autocasts("half")
def attend(
    query: Any,
    key: Any,
    value: Any,
    masks: list[Any],
    dropout_p: float,
    causal: bool,
    scale: Any,
    *,
    grouped: bool = False,
    need_weights: bool = False,
) -> tuple[DTensor, DTensor | None]:
    """Return the result, and the weights if needed. A mask is added, or is True where scores count."""
    (q, k, v), dtype = widened("attention", *as_tensors(query, key, value))
    shapes = q.shape, k.shape, v.shape
    shape, mask = scores_shape(*shapes, grouped), None
    for given in masks:
        mask = _combined(mask, _checked(as_tensor(given, q.mesh), shape, q.dtype))
    if isinstance(scale, DTensor) or (scale is not None and np.ndim(scale)):
        q, scale = narrowed(q * scale, q.dtype), 1.0
    scale = 1 / math.sqrt(shapes[0][-1] or 1) if scale is None else float(scale)
    p, causal = probability(dropout_p), bool(causal)
    if grouped:
        q, k, v, mask = _in_groups(q, k, v, mask, causal)
    draw = (next_ticket(GLOBAL, q.mesh), first_drawn(shape)) if p else (None, 0)

    # For a few queries, as in decoding, the scores are smaller than the keys, which can stay put.
    weights = None
    if need_weights or (k.spec.splits[-2].axes and q.shape[-2] <= q.shape[-1]):
        weights = weights_of(q, k, v, mask, scale, causal)
        weights = weights * dropout_of(weights, draw[0], p) if p else weights
        out = weights @ v
    else:
        out = apply(ATTEND, q, k, v, mask, *draw, scale, causal=causal, dropout=p)[0]
    if grouped:
        out = out.reshape(*shape[:-1], shapes[2][-1])
    if weights is None or not need_weights:
        return narrowed(out, dtype), None
    return narrowed(out, dtype), narrowed(weights, dtype)


def _checked(mask: DTensor, scores: tuple[int, ...], dtype: Any) -> DTensor:
    """Return a mask with a column for each key, and at least two dims."""
    if dtype_kind(mask.dtype) not in "bf":
        raise TypeError(f"attention: a mask must be boolean or floating-point, not {mask.dtype}")
    pairs = zip(mask.shape[::-1], scores[::-1], strict=False)
    if mask.ndim > len(scores) or any(n not in (1, extent) for n, extent in pairs):
        raise ValueError(f"attention: a mask of shape {mask.shape} doesn't broadcast to {scores}")
    mask = _unexpanded(mask)
    mask = mask if mask.dtype.kind == "b" else narrowed(mask, dtype)
    shape = (*(mask.shape[:-1] or (1,)), scores[-1])
    return mask if mask.shape == shape else broadcast_to(mask, shape)


def _unexpanded(mask: DTensor) -> Any:
    """Undo a ``broadcast_to``. Casting or moving its view would write out a value for every score."""
    if 0 not in mask.strides or wanted(mask):  # A gradient differs from copy to copy.
        return mask
    return mask[tuple(slice(None if stride else 1) for stride in mask.strides)]


def _combined(first: Any, second: Any) -> Any:
    if first is None:
        return second
    if first.dtype == second.dtype:
        return first & second if first.dtype.kind == "b" else first + second
    allowed, bias = (first, second) if first.dtype.kind == "b" else (second, first)
    return where(allowed, bias, -math.inf)


def _in_groups(q: DTensor, k: DTensor, v: DTensor, mask: Any, causal: bool) -> tuple[Any, ...]:
    """Return operands in which broadcasting gives each group of query heads its keys and values."""
    (*batch, heads, queries, features), groups = q.shape, k.shape[-3]
    size = heads // (groups or 1)
    if not size or v.shape[-3] != groups or (groups > 1 and _cuts_groups(q.spec.splits[-3], size)):
        k, v = (x if x.shape[-3] < 2 else repeat(x, heads // x.shape[-3], -3) for x in (k, v))
        return q, k, v, mask
    # One query for each head, as in decoding: a group's are then the rows of one head.
    as_rows = queries == 1 and not causal and groups > 1
    inner = (size,) if as_rows else (size, queries)
    if mask is not None and mask.ndim > 2:
        by_head = (groups, size) if mask.shape[-3] > 1 else (1, 1)
        mask = mask.reshape(*mask.shape[:-3], *by_head, *mask.shape[-1 if as_rows else -2 :])
    if not as_rows:
        k, v = k[..., None, :, :], v[..., None, :, :]
    return q.reshape(*batch, groups, *inner, features), k, v, mask


@lru_cache(maxsize=256)
def _cuts_groups(split: Split, size: int) -> bool:
    return bool(split.axes) and bool((split.table % size).any())


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> DTensor:
    """Return ``softmax(query @ key.mT * scale) @ value``, in memory that is linear in the lengths.

    Sharded batches and heads don't communicate. If the sequence is sharded, the keys and values go
    round a ring of ranks.

    Parameters
    ----------
    query, key, value : array_like
        Of shapes ``(..., L, E)``, ``(..., S, E)`` and ``(..., S, V)``.
    attn_mask : array_like, optional
        Floats to add to the ``(..., L, S)`` scores, or booleans that are True where a key counts.
        A query for which none counts gives zeros. Blocks in which none counts are skipped.
    dropout_p : float, optional
    is_causal : bool, optional
        Query ``i`` sees only the keys up to ``i``. It may be combined with a mask.
    scale : float, optional
        By default ``1 / sqrt(E)``.
    enable_gqa : bool, optional
        Grouped-query attention: the key and the value may have fewer heads, in dim -3, each of
        which serves that many neighbouring heads of the query.
    """
    masks = [] if attn_mask is None else [attn_mask]
    return attend(query, key, value, masks, dropout_p, is_causal, scale, grouped=enable_gqa)[0]
