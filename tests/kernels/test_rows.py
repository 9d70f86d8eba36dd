"""A row formula gives the same as one kernel, streaming or not, on threads, and pass by pass."""

import numpy as np
import pytest

from hpctensor_kernels import activations, cpu, rows, softmax_norms
from hpctensor_kernels.cpu import rows as cpu_rows
from hpctensor_kernels.cpu import threads
from hpctensor_kernels.formula import Formula
from tests.support.rows import VIEWS, agree, operands_of


def results(name, shape, view="x", in_passes=False, **options):
    given = operands_of(name, shape, "f4", cpu, view, **options)
    share = rows.Share(0, shape[-1], lambda totals, how: totals) if in_passes else None
    made = getattr(softmax_norms, name.upper())(cpu, *given, dims=(len(shape) - 1,), share=share)
    return made if isinstance(made, list) else [made]


@pytest.mark.parametrize("name", ["masked_softmax", "cross_entropy", "layer_norm"])
def test_one_kernel_agrees_with_the_passes(name):
    for shape, extreme in [((8, 5), True), ((8, 37), True), ((3, 16), False), ((2, 5001), False)]:
        both = (results(name, shape, "x", flag, extreme=extreme) for flag in (False, True))
        agree(*both, "f4", f"{shape}")


@pytest.mark.parametrize("name", ["masked_softmax", "norm_back"])
def test_strides_change_nothing(name):
    for view in VIEWS:
        both = (results(name, (2, 3, 2, 3, 12), text) for text in (view, f"({view}).copy()"))
        np.testing.assert_array_equal(*both, view)


@pytest.mark.parametrize("workers", [1, 3])
def test_streaming_and_threads_change_nothing(monkeypatch, request, workers):
    cases = [(name, (7, n)) for name in ("softmax", "layer_norm") for n in (3, 32, 77)]
    expected = [results(*case) for case in cases]
    monkeypatch.setattr(cpu_rows, "STREAM_BYTES", 0)
    monkeypatch.setattr(cpu_rows, "THREAD_POINTS", 1)
    monkeypatch.setattr(threads, "count", workers)
    rows._prepare.cache_clear()
    request.addfinalizer(rows._prepare.cache_clear)
    for case, made in zip(cases, expected, strict=True):
        np.testing.assert_equal(results(*case), made)
    x = np.append(np.linspace(-20, 20, 200), [np.inf, -np.inf, np.nan]).astype("f4")
    streamed = rows.RowFormula(activations.gelu)(cpu, x, dims=(0,))
    np.testing.assert_array_equal(streamed, Formula(activations.gelu)(cpu, x))
