"""The gradients of scans, which are mostly scans from the other end, of products, and of folds in order.

Some have two forms. The quick one has the right values only, and the other can be differentiated.
"""

import math
from typing import Any

import numpy as np

from hpctensor.autograd.tape import wanted
from hpctensor.core.tensor import DTensor
from hpctensor.layout.spec import DTensorSpec
from hpctensor.ops.create.creation import arange, full_like, zeros_like
from hpctensor.ops.elementwise.operators import add, exp, log, logaddexp, maximum, where
from hpctensor.ops.reduce.reductions import PROD, reduced_dims, unreduced
from hpctensor.ops.reduce.scans import SCAN, cumprod, cumsum
from hpctensor.ops.reduce.ufunc_methods import FOLD
from hpctensor.ops.shape.axes import flip


def _positions(x: DTensor | DTensorSpec, axis: int) -> Any:
    """Return the indices along a dim, ready to broadcast."""
    line = arange(x.shape[axis], mesh=x.mesh)
    return line[(*[None] * axis, ..., *[None] * (x.ndim - axis - 1))]


def _later(g: DTensor, axis: int) -> Any:
    """Sum each element and those after it."""
    return flip(cumsum(flip(g, axis), axis), axis)


def _signed(g: Any, axis: int) -> Any:
    return where(_positions(g, axis) == 0, g, -g)


def _on(axis: int, start: int | None, stop: int | None = None, step: int | None = None) -> Any:
    return (*[slice(None)] * axis, slice(start, stop, step))


def _before(x: DTensor, axis: int, first: float = 1) -> DTensor:
    """Move each element one place on."""
    moved = full_like(x, first)
    moved[_on(axis, 1)] = x[_on(axis, None, -1)]
    return moved


def _recurrence(terms: DTensor, factors: DTensor, axis: int) -> Any:
    """Solve ``s[i] = terms[i] + factors[i] * s[i - 1]`` without dividing, by cyclic reduction."""
    if (n := terms.shape[axis]) < 2:
        return terms
    even, odd, rest = _on(axis, 0, n - 1, 2), _on(axis, 1, n, 2), _on(axis, 2, n, 2)
    pairs = _recurrence(terms[odd] + factors[odd] * terms[even], factors[odd] * factors[even], axis)
    result = terms.copy()
    result[odd] = pairs
    result[rest] = terms[rest] + factors[rest] * pairs[_on(axis, 0, (n - 1) // 2)]
    return result


def _later_scaled(g: DTensor, factors: DTensor, axis: int) -> Any:
    """Solve ``s[i] = g[i] + factors[i + 1] * s[i + 1]``."""
    return flip(_recurrence(flip(g, axis), _before(flip(factors, axis), axis), axis), axis)


def _from_product(g: DTensor, x: DTensor, axis: Any = None) -> Any:
    """Multiply by the product of the other factors, without dividing by zero."""
    g = unreduced(g, x.spec, axis)
    if wanted(x):
        x = x.conj()
        for dim in reduced_dims(axis, x.ndim):
            after = flip(cumprod(_before(flip(x, dim), dim), dim), dim)
            g, x = g * cumprod(_before(x, dim), dim) * after, x.prod(dim, keepdims=True)
        return g
    zero = x == 0
    safe = where(zero, 1, x).conj()
    alone = zero.sum(axis, keepdims=True) == zero
    return where(alone, g * safe.prod(axis, keepdims=True) / safe, 0)


PROD.op.differentiate(x=_from_product)


def _to_factors(g: DTensor, x: DTensor, axis: int) -> Any:
    """Factors before a line's first zero reach the products up to it, and that zero all the rest."""
    if wanted(x):
        x = x.conj()
        return cumprod(_before(x, axis), axis) * _later_scaled(g, x, axis)
    zero = x == 0
    zeros = cumsum(zero, axis)
    safe = where(zero, 1, x).conj()
    terms = g * cumprod(safe, axis)
    reached = where(
        zero, _later(where(zeros == 1, terms, 0), axis), _later(where(zeros == 0, terms, 0), axis)
    )
    return where(zeros == zero, reached / safe, 0)


def _to_quotients(g: DTensor, x: DTensor, out: DTensor, axis: int) -> Any:
    first = _positions(x, axis) == 0
    divisors = where(first, 1, x).conj()
    return where(
        first, _later(g / cumprod(divisors, axis), axis), -_later(g * out.conj(), axis) / divisors
    )


def _to_records(g: DTensor, x: DTensor, out: DTensor, axis: int) -> Any:
    """Give each gradient to the last element that equalled the running extreme."""
    index = [_positions(x, dim) for dim in range(x.ndim)]
    index[axis] = maximum.accumulate(
        where((x == out) | ((x != x) & (out != out)), index[axis], 0), axis
    )
    result = zeros_like(g)
    add.at(result, tuple(index), g)
    return result


def _to_exponents(g: DTensor, x: DTensor, out: DTensor, axis: int, combine: np.ufunc) -> Any:
    """Sum ``g[j] * exp(x[i] - out[j])`` over later ``j``, in logarithms so that nothing overflows."""
    unit = math.log(2) if combine is np.logaddexp2 else 1.0
    if wanted(g, x):
        some = out > -math.inf
        level = where(some, out, 0)
        ratios = exp(unit * (_before(out, axis, -math.inf) - level))
        return exp(unit * (x - level)) * _later_scaled(where(some, g, 0), ratios, axis)

    def part(sizes: Any) -> Any:
        used = (sizes > 0) & (out > -math.inf)
        terms = where(used, log(where(used, sizes, 1)) - unit * where(used, out, 0), -math.inf)
        return exp(flip(logaddexp.accumulate(flip(terms, axis), axis), axis) + unit * x)

    return part(g) - part(-g) + 0 * _later(g, axis)  # The last term keeps a NaN from vanishing.


_SCANS: dict[np.ufunc, Any] = {
    np.add: _later,
    np.subtract: lambda g, axis: _signed(_later(g, axis), axis),
    np.multiply: _to_factors,
    np.divide: _to_quotients,
    np.hypot: lambda g, x, out, axis: x * _later(where(out == 0, 0, g) / (out + (out == 0)), axis),
    **dict.fromkeys([np.maximum, np.minimum, np.fmax, np.fmin], _to_records),
    **dict.fromkeys([np.logaddexp, np.logaddexp2], _to_exponents),
}
for _combine, _derivative in _SCANS.items():
    SCAN.differentiate(case={"combine": _combine}, x=_derivative)
SCAN.linear_in("x", case={"combine": np.add})


def _folded(
    g: DTensor, x: DTensorSpec, mask: Any, initial: Any, dims: tuple[int, ...]
) -> tuple[Any, Any]:
    """Return the gradient that reaches each element of a fold, and whether that is the one it starts from."""
    g = unreduced(g, x, dims)
    leads = initial is None and (not dims or _positions(x, dims[0]) == 0)
    return g if mask is None else where(mask, g, 0), leads


def _to_subtracted(
    g: DTensor, x_spec: DTensorSpec, mask: Any, initial: Any, dims: tuple[int, ...]
) -> Any:
    reaching, leads = _folded(g, x_spec, mask, initial, dims)
    return where(leads, reaching, -reaching)


def _to_divided(g: DTensor, x: DTensor, mask: Any, initial: Any, dims: tuple[int, ...]) -> Any:
    reaching, leads = _folded(g, x.spec, mask, initial, dims)
    divisors = where(leads if mask is None else ~mask, 1, x).conj()
    start = where(leads, x, 0).sum(dims, keepdims=True) if initial is None else initial
    return (
        reaching / divisors.prod(dims, keepdims=True) * where(leads, 1, -np.conj(start) / divisors)
    )


FOLD.differentiate(case={"function": np.subtract}, x=_to_subtracted)
FOLD.differentiate(case={"function": np.divide}, x=_to_divided)
