"""The array that the tests of files use, and exact comparisons."""

import numpy as np
import pytest

import hpctensor as ht
from tests.support.device import on_host

VALUES = np.arange(105.0).reshape(5, 7, 3)
mpi, one_rank = pytest.mark.mpi, pytest.mark.one_rank


def assert_same(found, expected):
    expected = np.asarray(expected, expected.dtype.newbyteorder("="))
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert found.tobytes() == expected.tobytes()


def assert_loads(path, expected, spec=None, **options):
    t = ht.load(path, placements=spec, **options)
    assert t.shape == expected.shape and t.local.flags.c_contiguous
    assert spec is None or t.spec is spec
    assert_same(on_host(t.local), expected[(*t.local_slices, ...)])
