"""The distributed sort, against NumPy's vectorised one on a single core."""

import numpy as np

import hpctensor as ht
from tests.benchmarks.harness import ours, peer, row


def values():
    return np.random.default_rng(0).random(1 << 24)


def distributed():
    x = ht.asarray(values())
    return lambda: ht.sort(x), ht.sort(x).local


def serial():
    a = values()
    return lambda: np.sort(a), np.sort(a)


row("sort of 16M float64", ours(distributed), peer("serial NumPy", serial, ranks=1, target=0.8))
