"""Einstein summation: reading the subscripts, and the order in which operands are contracted."""

import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from string import ascii_lowercase, ascii_uppercase
from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import retyped
from hpctensor.core.operands import as_tensors
from hpctensor.core.tensor import DTensor
from hpctensor.ops.contract.products import Term, arranged, contract, without_broadcasts
from hpctensor.ops.elementwise.autocast import autocasts
from hpctensor.ops.elementwise.ufunc import deliver
from hpctensor.ops.shape.diagonals import diagonal
from hpctensor_kernels.dtypes import FLOAT32, accumulator, is_bfloat16, parse_dtype

__all__ = ["einsum", "einsum_path"]

_LETTERS = ascii_uppercase + ascii_lowercase


@autocasts("half")
def einsum(
    *operands: Any,
    out: Any = None,
    optimize: Any = False,
    dtype: Any = None,
    order: str = "K",
    casting: Any = "safe",
) -> DTensor:
    """Sum products over labelled dims, two operands at a time. Each pair communicates as :func:`matmul`.

    Unless ``optimize`` names another strategy or a path, the pairs are chosen greedily.
    """
    subscripts, values = _as_text(operands)
    tensors = as_tensors(*values)
    if dtype is None and isinstance(out, DTensor):
        dtype = np.result_type(out.dtype, *(x.dtype for x in tensors))
    dtype = _checked_dtype(subscripts, tensors, dtype, order, casting)
    inputs, output = _labels(subscripts, [x.ndim for x in tensors])
    path: Sequence[Sequence[int]] = [range(len(tensors))]
    if len(tensors) > 2:
        path = einsum_path(subscripts, *tensors, optimize=optimize or "greedy")[0][1:]
    tensors = [x.astype(dtype, copy=False) for x in tensors]
    # One product of half tensors is rounded once as it is. Longer work is done in float32.
    once = len(inputs) == 1 or (
        len(inputs) == 2 and set(inputs[0]).symmetric_difference(inputs[1]) <= set(output)
    )
    if not once:
        tensors = [x.astype(accumulator(dtype), copy=False) for x in tensors]
    terms = without_broadcasts(list(map(_diagonals, tensors, inputs)), "einsum")
    for step in path:
        term, *others = (terms.pop(i) for i in sorted(step, reverse=True))
        while others:
            other = others.pop(0)
            needed = {*output, *(label for _, labels in terms + others for label in labels)}
            term = contract(other, term, needed)
        terms.append(term)
    result = retyped(arranged(terms[0], output), dtype)
    if not result.ndim:
        result = result[()]
    elif result is values[0]:
        result = result[...]
    if order in ("C", "F"):
        result = result.astype(dtype, order, copy=False)
    return deliver(result, out, "einsum", casting)


def _checked_dtype(
    subscripts: str, tensors: Sequence[DTensor], dtype: Any, order: Any, casting: Any
) -> "np.dtype[Any]":
    """Return the result's dtype. NumPy checks subscripts and casts, on operands of one element."""
    dtypes = [x.dtype for x in tensors]
    wanted = np.result_type(*dtypes) if dtype is None else parse_dtype(dtype)
    if is_bfloat16(wanted):  # NumPy's einsum has no loop for it.
        if odd := [given for given in dtypes if not np.can_cast(given, wanted, casting)]:
            raise TypeError(f"einsum: cannot cast {odd[0]} to {wanted} by the rule {casting!r}")
        dtypes = [FLOAT32] * len(dtypes)
    samples = [np.zeros((1,) * x.ndim, given) for x, given in zip(tensors, dtypes, strict=True)]
    loop = FLOAT32 if is_bfloat16(wanted) else wanted
    np.einsum(subscripts, *samples, dtype=loop, order=order, casting=casting)
    return wanted


def einsum_path(*operands: Any, optimize: Any = "greedy") -> tuple[list[Any], str]:
    """Return NumPy's order of contractions, from the shapes alone. Nothing communicates."""
    subscripts, values = _as_text(operands)
    shapes = [np.broadcast_to(0.0, np.shape(x)) for x in values]
    return np.einsum_path(subscripts, *shapes, optimize=optimize)


def _as_text(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """Return the subscripts and the operands, from either form of the arguments."""
    if len(arguments) < 2:
        raise ValueError("einsum: give subscripts and at least one operand")
    if isinstance(arguments[0], str):
        return arguments[0], arguments[1:]

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= operator.index(label) < len(_LETTERS):
            raise ValueError(f"einsum: subscript {label} is not within the valid range [0, 52)")
        return "..." if label is ... else _LETTERS[label]

    text = ",".join("".join(map(letter, labels)) for labels in arguments[1::2])
    if len(arguments) % 2:
        text += "->" + "".join(map(letter, arguments[-1]))
    return text, arguments[:-1:2]


def _labels(subscripts: str, ndims: Sequence[int]) -> tuple[list[list[Hashable]], list[Hashable]]:
    """Label each dim of the operands and the result. Those of an ellipsis count back from -1."""
    left, arrow, right = subscripts.replace(" ", "").replace("...", ".").partition("->")
    texts = left.split(",")
    spans = [ndim - len(text.replace(".", "")) for text, ndim in zip(texts, ndims, strict=True)]
    if not arrow:
        right = "." + "".join(sorted(c for c, n in Counter(left).items() if n == 1 and c.isalpha()))

    def expanded(text: str, span: int) -> list[Hashable]:
        before, dot, after = text.partition(".")
        return [*before, *range(-span if dot else 0, 0), *after]

    return list(map(expanded, texts, spans)), expanded(right, max(spans))


def _diagonals(x: DTensor, labels: list[Hashable]) -> Term:
    """Take the diagonal for each label that an operand repeats."""
    for j, label in enumerate(labels):
        if (i := labels.index(label)) < j:
            if x.shape[i] != x.shape[j]:
                raise ValueError(
                    f"einsum: the dims labelled {label!r} in an operand of shape {x.shape} don't match"
                )
            rest = [*labels[:i], *labels[i + 1 : j], *labels[j + 1 :], label]
            return _diagonals(diagonal(x, 0, i, j), rest)
    return x, labels
