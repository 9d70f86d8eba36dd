"""Matrix and vector products. Sharding the contracted dim leaves a Partial result."""

import math
from collections.abc import Collection, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hpctensor.autograd.cotangents import rearranged
from hpctensor.core.dispatch import apply
from hpctensor.core.op import Plan, operator, ruled
from hpctensor.core.operands import as_tensors, is_operand
from hpctensor.core.state import consuming, eager
from hpctensor.core.table import FUNCTIONS, SPECIALS
from hpctensor.core.tensor import DTensor
from hpctensor.layout.selection import Selection
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.contract.panels import product_plan
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.sharding.rule import Rule, broadcast_labels, broadcast_shape
from hpctensor_kernels import Array
from hpctensor_kernels.dtypes import FLOAT32, is_half

__all__ = ["dot", "inner", "matmul", "matvec", "tensordot", "vdot", "vecdot", "vecmat"]

#: A tensor, and a different label for each of its dims.
Term = tuple[DTensor, list[Hashable]]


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

    def as_matrices(x: Array, y: Array) -> tuple[Array, Array]:
        return x if rows else x[None], y if columns else y[:, None]

    return product_plan(rule, [a, b], as_matrices, np.matmul)


@operator("contract")
def CONTRACT(a: DTensorSpec, b: DTensorSpec, *, batch: int, summed: int) -> Plan:
    """Do ``bmk,bkn->bmn``, where ``b`` stands for ``batch`` dims, ``k`` for ``summed``, and so on."""
    first = a.ndim - summed
    left = tuple(range(a.ndim))
    columns = tuple(range(a.ndim, a.ndim + b.ndim - batch - summed))
    rule = Rule((left, (*left[:batch], *left[first:], *columns)), (*left[:first], *columns))

    def folded(x: Array, cut: int) -> Array:
        return x.reshape(*x.shape[:batch], math.prod(x.shape[batch:cut]), math.prod(x.shape[cut:]))

    return product_plan(rule, [a, b], lambda x, y: (folded(x, first), folded(y, batch + summed)))


@operator("vdot")
def VDOT(a: DTensorSpec, b: DTensorSpec) -> Plan:
    """Contract all dims of two tensors of one shape, conjugating the first."""
    labels = tuple(range(a.ndim))
    return ruled(Rule((labels, labels), ()), [a, b], np.result_type(a.dtype, b.dtype), np.vdot)


def _conj(x: DTensor) -> Any:
    return x.conj() if x.dtype.kind == "c" else x


def summed_matmul(a: DTensor, b: DTensor, shape: Sequence[int]) -> DTensor:
    """Return ``a @ b``, summed over the stacked dims along which an operand of a shape was broadcast.

    Those dims join the contraction, so the whole stack of products is never formed.
    """
    stack = broadcast_shape([a.shape[:-2], b.shape[:-2]])
    wanted = (*[1] * len(stack), *shape[:-2])[len(shape[:-2]) :]
    if wanted == stack:
        return matmul(a, b)
    terms: list[Term] = [(x, [*range(2 - x.ndim, 0), *core]) for x, core in ((a, "mk"), (b, "kn"))]
    kept = [dim for dim in range(-len(stack), 0) if wanted[dim] == stack[dim]]
    order: list[Hashable] = [*kept, "m", "n"]
    left, right = without_broadcasts(terms, "matmul")
    total = arranged(contract(left, right, order), order)
    dims = range(min(kept, default=0), 0)
    if len(dims) == len(kept):  # A view would settle a Partial sum.
        return total
    return total[tuple(slice(None) if dim in kept else None for dim in dims)]  # type: ignore[no-any-return]


def _to_left(g: DTensor, b: DTensor, a_spec: DTensorSpec) -> Any:
    if b.ndim == 1:
        return (g[..., None] if g.ndim else g) * _conj(b)
    return summed_matmul(g[..., None, :] if a_spec.ndim == 1 else g, _conj(b).mT, a_spec.shape)


def _to_right(g: DTensor, a: DTensor, b_spec: DTensorSpec, b_order: tuple[int, ...]) -> Any:
    a = _conj(a)
    if a.ndim == 1:
        return a * g if b_spec.ndim == 1 else a[:, None] * g[..., None, :]
    if b_spec.ndim > 2:
        return summed_matmul(a.mT, g, b_spec.shape)
    # One contraction over the rows of the whole stack, in b's memory order: `x @ w.T` is common.
    rows = [tuple(range(a.ndim - 1))] * 2
    if b_order != (1, 0):
        return tensordot(a, g, rows)
    turned = tensordot(g, a, rows)
    return rearranged(turned, Selection.transposed(turned.shape, (1, 0)))


def _contract_back(
    g: DTensor, other: DTensor, mine: int, side: int, batch: int, summed: int
) -> Any:
    """Return the gradient of the operand on one side of CONTRACT, which has ``mine`` dims."""
    ndims = (other.ndim, mine) if side else (mine, other.ndim)
    shared, inner = [("b", i) for i in range(batch)], [("k", i) for i in range(summed)]
    rows, columns = (
        [(name, i) for i in range(n - batch - summed)] for name, n in zip("mn", ndims, strict=True)
    )
    labels: list[list[Hashable]] = [[*shared, *rows, *inner], [*shared, *inner, *columns]]
    terms: list[Term] = [(g, [*shared, *rows, *columns]), (_conj(other), labels[1 - side])]
    left, right = terms[::-1] if side else terms
    return arranged(contract(left, right, labels[side]), labels[side])


MATMUL.differentiate(a=_to_left, b=_to_right)
CONTRACT.differentiate(
    a=lambda g, b, a_spec, batch, summed: _contract_back(g, b, a_spec.ndim, 0, batch, summed),
    b=lambda g, a, b_spec, batch, summed: _contract_back(g, a, b_spec.ndim, 1, batch, summed),
)
VDOT.differentiate(a=lambda g, b: _conj(g) * b, b=lambda g, a: g * a)
for _op in MATMUL, CONTRACT, VDOT:
    _op.linear_in("a")
    _op.linear_in("b")


def _fuses(a: DTensor, b: DTensor) -> bool:
    """Tell whether a full contraction should be a product and a sum, which jit joins to its neighbours."""
    return not eager() and a.shape == b.shape and np.result_type(a.dtype, b.dtype).char in "fd"


@autocasts("half")
def matmul(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> DTensor:
    """Multiply matrices, or stacks of them, in the layout that moves the fewest bytes.

    A large operand that this layout needs on several ranks is streamed in panels, never held whole.
    """
    a, b = as_tensors(x1, x2)
    if dtype is not None:
        a, b = (x.astype(dtype, casting="same_kind", copy=False) for x in (a, b))
    return deliver(
        (a * b).sum() if a.ndim == 1 and _fuses(a, b) else apply(MATMUL, a, b), out, "matmul"
    )


@autocasts("half")
def dot(a: Any, b: Any, out: Any = None) -> DTensor:
    """Return NumPy's dot product. It communicates as :func:`matmul` does."""
    a, b = as_tensors(a, b)
    if not a.ndim or not b.ndim:
        result = a * b
    elif b.ndim <= 2:
        result = matmul(a, b)
    else:
        result = tensordot(a, b, (-1, -2))
    if out is not None and getattr(out, "dtype", None) != result.dtype:
        raise ValueError(f"dot: out must have the result's dtype, {result.dtype}")
    return deliver(result, out, "dot")


@consuming
def vdot(a: Any, b: Any, /) -> DTensor:
    """Return the dot product of the flattened operands, conjugating the first. One all-reduce."""
    a, b = as_tensors(a, b)
    if a.size != b.size:
        raise ValueError(f"vdot: operands of shapes {a.shape} and {b.shape} differ in size")
    b = b if a.shape == b.shape else b.reshape(a.shape)
    if is_half(dtype := np.result_type(a.dtype, b.dtype)):
        return vdot(a.astype(FLOAT32), b.astype(FLOAT32)).astype(dtype)
    result: DTensor = (a * b).sum() if _fuses(a, b) else apply(VDOT, a, b)
    return result


def arranged(term: Term, order: Sequence[Hashable]) -> DTensor:
    """Return a term with its dims in this order, summed over those that the order leaves out."""
    x, labels = term
    if lost := tuple(dim for dim, label in enumerate(labels) if label not in order):
        x, labels = x.sum(lost, x.dtype), [label for label in labels if label in order]
    # A view would settle a Partial sum.
    return x if labels == list(order) else x.transpose([labels.index(label) for label in order])


def contract(left: Term, right: Term, needed: Collection[Hashable]) -> Term:
    """Multiply two terms, and sum over the labels that are not ``needed``."""
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    rows, columns = (
        [label for label in labels if label in needed and label not in shared]
        for _, labels in (left, right)
    )
    a, b = arranged(left, batch + rows + summed), arranged(right, batch + summed + columns)
    if summed:
        return apply(CONTRACT, a, b, batch=len(batch), summed=len(summed)), batch + rows + columns
    if columns:
        a = a[(..., *[None] * len(columns))]
    if rows:
        b = b[(*[slice(None)] * len(batch), *[None] * len(rows), ...)]
    return a * b, batch + rows + columns


def without_broadcasts(terms: Sequence[Term], name: str) -> list[Term]:
    """Drop each dim of extent 1 whose label has another extent elsewhere."""
    extents: dict[Hashable, int] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            if extent != 1 and extents.setdefault(label, extent) != extent:
                shapes = " ".join(str(x.shape) for x, _ in terms)
                raise ValueError(
                    f"{name}: operands of shapes {shapes} could not be broadcast together"
                )
    kept = []
    for x, labels in terms:
        ones = tuple(dim for dim, n in enumerate(x.shape) if n == 1 and labels[dim] in extents)
        rest = [label for dim, label in enumerate(labels) if dim not in ones]
        kept.append((x.squeeze(ones) if ones else x, rest))
    return kept


@autocasts("half")
def tensordot(a: Any, b: Any, axes: Any = 2) -> DTensor:
    """Sum products over pairs of dims. It communicates as :func:`matmul` does."""
    a, b = as_tensors(a, b)
    ours, theirs = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    ours, theirs = normalize_axis_tuple(ours, a.ndim), normalize_axis_tuple(theirs, b.ndim)
    if [a.shape[dim] for dim in ours] != [b.shape[dim] for dim in theirs]:
        raise ValueError(
            f"tensordot: shape-mismatch for sum over dims {ours} of {a.shape} and {theirs} of {b.shape}"
        )
    paired = dict(zip(theirs, ours, strict=True))
    left: Term = a, list(range(a.ndim))
    right: Term = b, [paired.get(dim, a.ndim + dim) for dim in range(b.ndim)]
    return contract(left, right, set(left[1]) ^ set(right[1]))[0]


@autocasts("half")
def inner(a: Any, b: Any, /) -> DTensor:
    """Sum products over the last dims. It communicates as :func:`matmul` does."""
    a, b = as_tensors(a, b)
    return dot(a, b) if not a.ndim or b.ndim < 2 else tensordot(a, b, (-1, -1))


def _stacked(
    name: str, cores: tuple[str, str], a: DTensor, b: DTensor, out: Any, dtype: Any
) -> DTensor:
    """Contract the label k of the trailing dims ``cores``, broadcasting the others."""
    terms: list[Term] = []
    for x, core in zip((a, b), cores, strict=True):
        if x.ndim < len(core):
            raise ValueError(
                f"{name}: an operand of shape {x.shape} does not have enough dimensions"
            )
        x = x if dtype is None else x.astype(dtype, casting="same_kind", copy=False)
        terms.append((x, [*range(len(core) - x.ndim, 0), *core]))
    if len({x.shape[labels.index("k")] for x, labels in terms}) > 1:
        raise ValueError(f"{name}: shapes {a.shape} and {b.shape} differ in the summed dim")
    longest = max(len(labels) - len(core) for (_, labels), core in zip(terms, cores, strict=True))
    order: list[Hashable] = [*range(-longest, 0), *"".join(cores).replace("k", "")]
    left, right = without_broadcasts(terms, name)
    return deliver(arranged(contract(left, right, order), order), out, name)


def conjugated(x: DTensor) -> DTensor:
    """Return the complex conjugate, which for real values is the tensor itself."""
    return x.conj() if x.dtype.kind == "c" else x


@autocasts("half")
def vecdot(
    x1: Any,
    x2: Any,
    /,
    out: Any = None,
    *,
    axis: int = -1,
    keepdims: bool = False,
    dtype: Any = None,
) -> DTensor:
    """Return dot products along a dim, conjugating ``x1``. If it is sharded, the result is Partial."""
    a, b = as_tensors(x1, x2)
    if axis != -1:
        a, b = (FUNCTIONS["moveaxis"](x, axis, -1) for x in (a, b))
    result = _stacked("vecdot", ("k", "k"), conjugated(a), b, None, dtype)
    if keepdims:
        result = result[(*[slice(None)] * normalize_axis_index(axis, result.ndim + 1), None)]
    return deliver(result, out, "vecdot")


@autocasts("half")
def matvec(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> DTensor:
    """Multiply stacks of matrices and vectors. It communicates as :func:`matmul` does."""
    a, b = as_tensors(x1, x2)
    return _stacked("matvec", ("mk", "k"), a, b, out, dtype)


@autocasts("half")
def vecmat(x1: Any, x2: Any, /, out: Any = None, *, dtype: Any = None) -> DTensor:
    """Multiply stacks of conjugated vectors and matrices. It communicates as :func:`matmul` does."""
    a, b = as_tensors(x1, x2)
    return _stacked("vecmat", ("k", "kn"), conjugated(a), b, out, dtype)


SPECIALS["matmul"] = lambda a, b: (
    matmul(a, b) if is_operand(a) and is_operand(b) else NotImplemented
)
SPECIALS["imatmul"] = lambda a, b: matmul(a, b, out=a)
