"""Comparing tensors with what NumPy gives."""

import numpy as np

import hpctensor as ht
from tests.support.device import on_host


def tolerance(dtype):
    """Return the relative error allowed where the order of floating-point work may differ."""
    return 0 if dtype.kind not in "fc" else {2: 4e-3, 4: 2e-5}.get(np.finfo(dtype).bits // 8, 1e-11)


def assert_matches(actual, expected, exact=False, note=""):
    """Check shape, dtype and values, and that this rank's block is its part of them. Collective."""
    if isinstance(expected, tuple | list):
        assert len(actual) == len(expected), note
        for one, other in zip(actual, expected, strict=True):
            assert_matches(one, other, exact, note)
        return
    if not isinstance(actual, ht.DTensor):
        assert not isinstance(expected, np.ndarray) or isinstance(actual, np.ndarray), note
        np.testing.assert_equal(actual, expected, err_msg=note)
        return
    expected = np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), note
    value = actual.numpy()
    same = np.array_equal(value, expected, equal_nan=expected.dtype.kind in "fc")
    if not same and (exact or not tolerance(expected.dtype)):
        np.testing.assert_array_equal(value, expected, err_msg=note)
    elif not same:
        rtol = tolerance(expected.dtype)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(value, expected, rtol, rtol * float(scale), err_msg=note)
    assert isinstance(actual.local, actual.mesh.backend.xp.ndarray), f"wrong device: {note}"
    part = value[(*actual.local_slices, ...)]
    assert actual.local.shape == part.shape, note
    assert on_host(actual.local).tobytes() == part.tobytes(), f"the local block differs: {note}"
