"""Products with a weight, and look-ups in one."""

import math
import operator as builtin_operator
from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.elementwise import where
from hpctensor.ops.panels import product_plan
from hpctensor.ops.products import CONTRACT, tensordot
from hpctensor.ops.takes import take
from hpctensor.sharding.rule import Rule
from hpctensor_kernels import Array


@operator("linear")
def LINEAR(x: DTensorSpec, weight: DTensorSpec) -> Plan:
    """Do ``...k,nk->...n`` as one matrix product."""
    if not x.ndim or weight.ndim != 2 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"an input of shape {x.shape} doesn't fit a weight of shape {weight.shape}, which is "
            "(out_features, in_features)"
        )
    if "c" in (x.dtype.kind, weight.dtype.kind):
        raise TypeError("complex values are not supported: use ht.matmul")
    rows = tuple(range(x.ndim - 1))

    def as_matrices(a: Array, b: Array) -> tuple[Array, Array]:
        return a.reshape(math.prod(a.shape[:-1]), a.shape[-1]), b.T

    return product_plan(Rule(((*rows, "k"), ("n", "k")), (*rows, "n")), [x, weight], as_matrices)


LINEAR.differentiate(
    x=lambda g, weight: apply(CONTRACT, g, weight, batch=0, summed=1),
    weight=lambda g, x: tensordot(g, x, [tuple(range(x.ndim - 1))] * 2),
)


def linear(input: Any, weight: Any, bias: Any = None) -> DTensor:
    """Return ``input @ weight.T + bias``. Only a row-parallel weight needs a sum over ranks.

    The bias is added after that sum. Without a bias the result stays Partial.
    """
    x, weight = as_tensors(input, weight)
    if bias is not None and np.shape(bias) not in (weight.shape[:1], (1,), ()):
        raise ValueError(
            f"linear: a bias of shape {np.shape(bias)} doesn't fit a weight of shape {weight.shape}"
        )
    product: DTensor = apply(LINEAR, x, weight)
    return product if bias is None else product + bias


def padding_row(padding_idx: int | None, rows: int) -> int | None:
    """Check a ``padding_idx``, and count it from the start."""
    if padding_idx is not None and not -rows <= builtin_operator.index(padding_idx) < rows:
        raise ValueError(f"padding_idx {padding_idx} is out of range for {rows} embeddings")
    return None if padding_idx is None else padding_idx % rows


def embedding(input: Any, weight: Any, padding_idx: int | None = None) -> DTensor:
    """Look up rows of a table. If its rows are sharded, only those that are named travel.

    An index that is negative or too large raises IndexError on every rank. The row ``padding_idx``
    gets no gradient.
    """
    weight, index = as_tensors(weight, input)
    if weight.ndim != 2:
        raise ValueError(f"embedding: a table has two dims, not shape {weight.shape}")
    if index.dtype.kind not in "iu":
        raise TypeError(f"embedding: the indices must be integers, not {index.dtype}")
    padding = padding_row(padding_idx, len(weight))
    index = index.astype(np.intp, copy=False)
    # Indexing would count a negative index from the end, so it is moved out of range.
    try:
        rows = take(weight, where(index < 0, len(weight), index), axis=0)
    except IndexError:
        raise IndexError(f"embedding: an index lies outside [0, {len(weight)})") from None
    if padding is not None and rows.requires_grad:
        rows = where((index == padding)[..., None], rows.detach(), rows)
    return rows
