"""What the tests of ht.jit's rules share."""

from collections import Counter

import numpy as np
import pytest

import hpctensor as ht
from tests.support.device import DEVICE, on_host

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="it concerns NumPy's blocks")

FIELD = np.random.default_rng(5).random((24, 12))


def replicated(array):
    return ht.shard_tensor(array, placements=[ht.Replicate()] * ht.zeros(1).mesh.ndim)


def kernels(p):
    return sum(use.calls for name, use in p.operators.items() if name.startswith("jit "))


def reasons(p):
    found = Counter()
    for (_, _, reason), count in p.flushes.items():
        found[reason] += count
    return found


def assert_block(tensor, expected):
    np.testing.assert_array_equal(on_host(tensor.local), expected[tensor.local_slices])
