"""Attention's weights as a whole tensor, for callers that want them and for higher derivatives."""

from functools import lru_cache
from typing import Any

from hpctensor.core.dispatch import apply
from hpctensor.core.tensor import DTensor
from hpctensor.layout.split import Shape
from hpctensor.nn.functional.exponentials import MASKED_SOFTMAX
from hpctensor.nn.functional.pointwise import narrowed
from hpctensor.ops.shape.axes import broadcast_to
from hpctensor.random.samplers import SINGLE
from hpctensor.random.stream import DRAW, Ticket
from hpctensor.sharding.rule import broadcast_shape


@lru_cache(maxsize=256)
def scores_shape(q: Shape, k: Shape, v: Shape, grouped: bool = False) -> Shape:
    """Check the shapes of a query, a key and a value, and return that of their scores."""
    heads = "H, " * grouped
    misfit = ValueError(
        f"attention: the query, key and value must have shapes (..., {heads}L, E), (..., {heads}S, E) "
        f"and (..., {heads}S, V), not {q}, {k} and {v}"
    )
    if min(map(len, (q, k, v))) < 2 + grouped or q[-1] != k[-1] or k[-2] != v[-2]:
        raise misfit
    batches = [x[:-2] for x in (q, k, v)]
    if grouped:
        if any(q[-3] % n if n else q[-3] for n in (k[-3], v[-3])):
            raise ValueError(
                f"attention: the heads of the key and the value, {k[-3]} and {v[-3]}, must divide "
                f"those of the query, {q[-3]}"
            )
        batches = [(*batch[:-1], q[-3]) for batch in batches]
    try:
        return (*broadcast_shape(batches), q[-2], k[-2])
    except ValueError:
        fewer = not grouped and min(len(q), len(k)) > 3 and 1 < k[-3] < q[-3]
        hint = ": for keys with fewer heads, pass enable_gqa=True" * fewer
        raise ValueError(f"{misfit}{hint}") from None


def weights_of(q: DTensor, k: DTensor, v: DTensor, mask: Any, scale: float, causal: bool) -> Any:
    """Return the softmax of the masked scores, before dropout."""
    scores, shape = narrowed((q * scale) @ k.mT, q.dtype), scores_shape(q.shape, k.shape, v.shape)
    scores = scores if scores.shape == shape else broadcast_to(scores, shape)
    if mask is not None and mask.dtype.kind != "b":
        scores, mask = scores + mask, None
    return apply(MASKED_SOFTMAX, scores, mask, causal=causal)


def dropout_of(weights: DTensor, ticket: Ticket | None, p: float) -> Any:
    """Return the factor of each weight, from the draw that the blocked kernels also use."""
    if not p:
        return 1
    draws = apply(DRAW, ticket, sampler=SINGLE, spec=weights.spec.replace(dtype="f4", partial=()))
    return (draws >= p).astype(weights.dtype) * (1 / (1 - p) if p < 1 else 0.0)


def through_softmax(change: Any, weights: Any) -> Any:
    """Multiply by the Jacobian of the softmax, which is symmetric."""
    return weights * (change - (weights * change).sum(-1, keepdims=True))
