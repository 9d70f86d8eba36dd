"""The gradients of gather and scatter, written in those two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hpctensor.core.cotangents import spread
from hpctensor.core.dispatch import apply, mutate
from hpctensor.core.tensor import DTensor
from hpctensor.layout.lookup import Kept
from hpctensor.layout.spec import DTensorSpec
from hpctensor.layout.split import Split
from hpctensor.ops.creation import arange
from hpctensor.ops.elementwise import where
from hpctensor.ops.gather import GATHER, SCATTER, SCATTER_SUM
from hpctensor.sharding.rule import broadcast_shape

Indices = Sequence[DTensor]


def _read(x: DTensor, indices: Indices, kept: Kept) -> Any:
    return apply(GATHER, x, *indices, kept=kept)


def _summed(values: DTensor, indices: Indices, kept: Kept, table: DTensorSpec) -> Any:
    return apply(
        SCATTER_SUM, values, *indices, kept=kept, spec=table.replace(dtype=values.dtype, partial=())
    )


def _combined(
    x: Any, spec: DTensorSpec, values: DTensor, indices: Indices, kept: Kept, combine: Any = None
) -> Any:
    result = spread(x, spec)
    mutate(SCATTER, result, values, *indices, kept=kept, combine=combine)
    return result


def _to_unwritten(g: DTensor, x_spec: DTensorSpec, indices: Indices, kept: Kept) -> Any:
    zero = spread(0, DTensorSpec.replicated(g.mesh, (1,) * indices[0].ndim, g.dtype))
    return _combined(g, x_spec, zero, indices, kept)


def _to_last_writes(g: DTensor, x_spec: DTensorSpec, indices: Indices, kept: Kept) -> Any:
    """Write each position's number in place of its row, to see which of them stay."""
    shape = broadcast_shape([index.shape for index in indices])
    pairs = zip(x_spec.splits, kept, strict=True)
    splits = [Split.whole(1) if r is not None and shape[r] == 1 else split for split, r in pairs]
    turns = arange(math.prod(shape), mesh=g.mesh).reshape(shape)
    last = _combined(0, x_spec.replace(splits=splits, dtype=turns.dtype), turns, indices, kept)
    return where(_read(last, indices, kept) == turns, _read(g, indices, kept), 0)


def _to_extremes(
    g: DTensor, x: DTensor, values: DTensor, indices: Indices, kept: Kept, combine: np.ufunc
) -> Any:
    """Share the gradient equally among the element and the values that tie."""
    out = _combined(x, x.spec, values, indices, kept, combine)
    stays, wins = x == out, values.astype(x.dtype, copy=False) == _read(out, indices, kept)
    ties = stays + _summed(wins.astype(np.intp), indices, kept, x.spec)
    share = g / where(ties == 0, np.nan, ties)
    return where(stays, share, 0), where(wins, _read(share, indices, kept), 0)


def _to_factors(g: DTensor, x: DTensor, values: DTensor, indices: Indices, kept: Kept) -> Any:
    """Multiply by the product of the other factors, without dividing by zero."""
    zero = values == 0
    safe = where(zero, 1, values).conj()
    scaled = _combined(g, x.spec, safe, indices, kept, np.multiply)
    zeros = _combined(0, x.spec.replace(dtype=np.intp), zero.astype(np.intp), indices, kept, np.add)
    others = _read(scaled * x.conj(), indices, kept) / safe
    return where(zeros == 0, scaled, 0), where(_read(zeros, indices, kept) == zero, others, 0)


GATHER.differentiate(x=lambda g, x_spec, indices, kept: _summed(g, indices, kept, x_spec))
SCATTER.differentiate(case={"combine": None}, x=_to_unwritten, values=_to_last_writes)
SCATTER.differentiate(case={"combine": np.add}, x=lambda g: g, values=_read)
SCATTER.differentiate(
    case={"combine": np.subtract},
    x=lambda g: g,
    values=lambda g, indices, kept: -_read(g, indices, kept),
)
SCATTER.differentiate_jointly(_to_factors, "x", "values", case={"combine": np.multiply})
for _combine in (np.maximum, np.minimum, np.fmax, np.fmin):
    SCATTER.differentiate_jointly(_to_extremes, "x", "values", case={"combine": _combine})
