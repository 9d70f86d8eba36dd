"""Matrix and vector products. Sharding the contracted dim leaves a Partial result."""

from typing import Any

import numpy as np

from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, ruled
from hpctensor.core.operands import as_tensors, is_operand
from hpctensor.core.state import STATE
from hpctensor.core.table import SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.ufunc import deliver
from hpctensor.sharding.rule import Rule, broadcast_labels, broadcast_shape

__all__ = ["dot", "matmul", "vdot"]


@operator("matmul")
def MATMUL(a: DTensorSpec, b: DTensorSpec) -> Plan:
    """Multiply stacks of matrices: ``...mk,...kn->...mn``."""
    if not a.ndim or not b.ndim:
        raise ValueError("an operand does not have enough dimensions: use * for scalars")
    batch = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    rows, columns = ("m",) * (a.ndim > 1), ("n",) * (b.ndim > 1)
    left = (*broadcast_labels(a.shape[:-2], batch), *rows, "k")
    right = (*broadcast_labels(b.shape[:-2], batch), "k", *columns)
    rule = Rule((left, right), (*range(len(batch)), *rows, *columns))
    return ruled(rule, [a, b], np.result_type(a.dtype, b.dtype), np.matmul)


@operator("dot")
def DOT(a: DTensorSpec, b: DTensorSpec) -> Plan:
    """Contract the last dim of ``a`` with the second to last of ``b``."""
    left, right = (*range(a.ndim - 1), "k"), (*range(a.ndim, a.ndim + b.ndim - 2), "k", "n")
    rule = Rule((left, right), tuple(label for label in left + right if label != "k"))
    return ruled(rule, [a, b], np.result_type(a.dtype, b.dtype), np.dot)


@operator("vdot")
def VDOT(a: DTensorSpec, b: DTensorSpec) -> Plan:
    """Contract all dims of two tensors of one shape, conjugating the first."""
    labels = tuple(range(a.ndim))
    return ruled(Rule((labels, labels), ()), [a, b], np.result_type(a.dtype, b.dtype), np.vdot)


def _fuses(a: DTensor, b: DTensor) -> bool:
    """Tell whether a full contraction should be a product and a sum, which jit joins to its neighbours."""
    return (
        STATE.tracer is not None
        and a.shape == b.shape
        and np.result_type(a.dtype, b.dtype).char in "fd"
    )


def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> DTensor:
    """Multiply matrices, or stacks of them, in the layout that moves the fewest bytes."""
    a, b = as_tensors(x1, x2)
    if dtype is not None:
        a, b = (x.astype(dtype, casting="same_kind", copy=False) for x in (a, b))
    return deliver(
        (a * b).sum() if a.ndim == 1 and _fuses(a, b) else apply(MATMUL, a, b), out, "matmul"
    )


def dot(a: Any, b: Any, out: Any = None) -> DTensor:
    """Return NumPy's dot product. It communicates as :func:`matmul` does."""
    a, b = as_tensors(a, b)
    result = (
        a * b if not a.ndim or not b.ndim else matmul(a, b) if b.ndim <= 2 else apply(DOT, a, b)
    )
    if out is not None and getattr(out, "dtype", None) != result.dtype:
        raise ValueError(f"dot: out must have the result's dtype, {result.dtype}")
    return deliver(result, out, "dot")


def vdot(a: Any, b: Any, /) -> DTensor:
    """Return the dot product of the flattened operands, conjugating the first. One all-reduce."""
    a, b = as_tensors(a, b)
    if a.size != b.size:
        raise ValueError(f"vdot: operands of shapes {a.shape} and {b.shape} differ in size")
    b = b if a.shape == b.shape else b.reshape(a.shape)
    result: DTensor = (a * b).sum() if _fuses(a, b) else apply(VDOT, a, b)
    return result


SPECIALS["matmul"] = lambda a, b: (
    matmul(a, b) if is_operand(a) and is_operand(b) else NotImplemented
)
SPECIALS["imatmul"] = lambda a, b: matmul(a, b, out=a)
