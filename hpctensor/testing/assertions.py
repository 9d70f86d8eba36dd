"""Assertions on tensors. They align the operands, and then only counts and single elements travel."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from hpctensor.core.operands import as_tensors, first_tensor
from hpctensor.core.tensor import DTensor
from hpctensor.ops.elementwise.casts import common_type
from hpctensor.ops.elementwise.comparisons import isclose
from hpctensor.ops.elementwise.operators import (
    absolute,
    equal,
    isfinite,
    isnan,
    less,
    maximum,
    minimum,
    spacing,
    where,
)
from hpctensor.ops.shape.axes import broadcast_arrays
from hpctensor_kernels.dtypes import accumulator, is_inexact

Test = Callable[[DTensor, DTensor], DTensor]


def _distance(x: DTensor, y: DTensor) -> Any:
    if is_inexact(dtype := np.result_type(x.dtype, y.dtype)):
        return absolute(x - y)
    # The gap between any two integers of one dtype fits this one, and can't wrap.
    return maximum(x, y, dtype=dtype).astype("u8") - minimum(x, y, dtype=dtype).astype("u8")


def _mismatches(x: DTensor, y: DTensor, wrong: DTensor, count: int) -> list[str]:
    """Describe where two tensors of one shape differ."""
    at = tuple(map(int, np.unravel_index(int(wrong.argmax()), wrong.shape)))
    lines = [
        f"Mismatched elements: {count} / {wrong.size} ({100 * count / wrong.size:.3g}%)",
        f"First mismatch at index {list(at)}: {x[at].item()} (ACTUAL), {y[at].item()} (DESIRED)",
    ]
    gap, numbers = _distance(x, y), wrong & isfinite(x) & isfinite(y)
    if numbers.any():
        relative = where(gap == 0, 0, gap / absolute(y.astype(np.result_type(y.dtype, 1.0))))
        for name, values in (("absolute", gap), ("relative", relative)):
            largest = values.max(where=numbers, initial=0).item()
            lines.append(f"Max {name} difference among violations: {largest}")
    return lines


def _compare(
    test: Test,
    header: str,
    actual: Any,
    desired: Any,
    err_msg: str,
    verbose: bool,
    strict: bool = False,
    equal_nan: bool = True,
) -> None:
    __tracebackhide__ = True
    x, y = as_tensors(actual, desired)
    if x.shape != y.shape and (strict or (x.ndim and y.ndim)):
        lines = [f"(shapes {x.shape}, {y.shape} mismatch)"]
    elif strict and x.dtype != y.dtype:
        lines = [f"(dtypes {x.dtype}, {y.dtype} mismatch)"]
    else:
        with np.errstate(all="ignore"):
            wrong = ~(test(x, y) | (isnan(x) & isnan(y)) if equal_nan else test(x, y))
            if not (count := int(wrong.sum())):
                return
            left, right = broadcast_arrays(x, y)
            lines = _mismatches(left, right, wrong, count)
    if verbose:
        lines += [
            f"{name}: shape {t.shape}, dtype {t.dtype}, placements {list(t.placements)}"
            for name, t in ((" ACTUAL", x), (" DESIRED", y))
        ]
    raise AssertionError("\n".join(["", header, *[str(err_msg)] * bool(err_msg), *lines]))


def _has_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple) and any(
        isinstance(x, Mapping | list | tuple) for x in value
    ):
        return any(map(_has_tensor, value))
    return first_tensor(value) is not None


def assert_allclose(
    actual: Any,
    desired: Any,
    rtol: Any = 1e-7,
    atol: Any = 0,
    equal_nan: bool = True,
    err_msg: str = "",
    verbose: bool = True,
    *,
    strict: bool = False,
) -> None:
    """Check that ``abs(actual - desired) <= atol + rtol * abs(desired)``. It takes one all-reduce."""
    __tracebackhide__ = True
    header = f"Not equal to tolerance rtol={rtol}, atol={atol}"

    def test(x: DTensor, y: DTensor) -> Any:
        return isclose(x, y, rtol, atol)

    _compare(test, header, actual, desired, err_msg, verbose, strict, equal_nan)


def assert_array_equal(
    actual: Any, desired: Any, err_msg: str = "", verbose: bool = True, *, strict: bool = False
) -> None:
    """Check that shapes and values are equal, NaN with NaN. It takes one all-reduce."""
    __tracebackhide__ = True
    _compare(equal, "Arrays are not equal", actual, desired, err_msg, verbose, strict)


def assert_array_less(
    x: Any, y: Any, err_msg: str = "", verbose: bool = True, *, strict: bool = False
) -> None:
    """Check that ``x < y``, or that both are NaN. It takes one all-reduce."""
    __tracebackhide__ = True
    header = "Arrays are not strictly ordered `x < y`"
    _compare(less, header, x, y, err_msg, verbose, strict)


def assert_array_almost_equal(
    actual: Any, desired: Any, decimal: int = 6, err_msg: str = "", verbose: bool = True
) -> None:
    """Check that ``abs(actual - desired) < 1.5 * 10**-decimal``. It takes one all-reduce."""
    __tracebackhide__ = True

    def test(x: DTensor, y: DTensor) -> Any:
        return (x == y) | (_distance(x, y) < np.float64(1.5 * 10.0**-decimal))

    header = f"Arrays are not almost equal to {decimal} decimals"
    _compare(test, header, actual, desired, err_msg, verbose)


def assert_almost_equal(
    actual: Any, desired: Any, decimal: int = 7, err_msg: str = "", verbose: bool = True
) -> None:
    """Like :func:`assert_array_almost_equal`, by default to 7 decimals. It takes one all-reduce."""
    __tracebackhide__ = True
    assert_array_almost_equal(actual, desired, decimal, err_msg, verbose)


def assert_array_almost_equal_nulp(x: Any, y: Any, nulp: int = 1) -> None:
    """Check that floats differ by at most ``nulp`` spacings of the larger. It takes one all-reduce."""
    __tracebackhide__ = True

    def test(x: DTensor, y: DTensor) -> Any:
        return absolute(x - y) <= nulp * spacing(maximum(absolute(x), absolute(y)))

    x, y = broadcast_arrays(x, y)
    _compare(test, f"Arrays are not equal to {nulp} ULP", x, y, "", True, equal_nan=False)


def assert_array_max_ulp(a: Any, b: Any, maxulp: int = 1, dtype: Any = None) -> DTensor:
    """Return how many floats apart values are, which must be ``maxulp`` at most. It takes one all-reduce."""
    __tracebackhide__ = True
    x, y = (t if dtype is None else t.astype(dtype) for t in as_tensors(a, b))
    if accumulator(np.dtype(common := common_type(x, y))).char not in "fd":
        raise NotImplementedError(f"assert_array_max_ulp is not implemented for {common.__name__}")
    if x.shape != y.shape:
        raise ValueError(f"Arrays do not have the same shape: {x.shape} - {y.shape}")

    def rank(t: DTensor) -> Any:
        """Return each float's place among all of them. The bits of a magnitude are in order."""
        place = absolute(t.astype(common)).view(f"i{np.dtype(common).itemsize}")
        return where(t < 0, -place, place)

    apart = where(isnan(x) & isnan(y), 0, _distance(rank(x.detach()), rank(y.detach())))
    if (most := int(apart.max(initial=0))) > maxulp:
        raise AssertionError(
            f"Arrays are not almost equal up to {maxulp:g} ULP (max difference is {most:g} ULP)"
        )
    return apart.astype(common)  # type: ignore[no-any-return]


def assert_equal(
    actual: Any, desired: Any, err_msg: str = "", verbose: bool = True, *, strict: bool = False
) -> None:
    """Check that two objects are equal, in dicts and lists too. Each tensor takes one all-reduce."""
    __tracebackhide__ = True
    if not _has_tensor([actual, desired]):
        np.testing.assert_equal(actual, desired, err_msg, verbose, strict=strict)
        return
    if isinstance(actual, list | tuple) and isinstance(desired, list | tuple):
        actual, desired = dict(enumerate(actual)), dict(enumerate(desired))
    if not (isinstance(actual, Mapping) or isinstance(desired, Mapping)):
        assert_array_equal(actual, desired, err_msg, verbose, strict=strict)
        return
    keys = [x.keys() if isinstance(x, Mapping) else type(x) for x in (actual, desired)]
    if keys[0] != keys[1]:
        raise AssertionError(f"Items are not equal: {keys[0]} and {keys[1]}\n{err_msg}")
    for key in desired:
        assert_equal(actual[key], desired[key], f"item {key!r}\n{err_msg}", verbose, strict=strict)
