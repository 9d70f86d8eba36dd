"""The sort's search for its cuts among more ranks than a test can launch, each played by a thread."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import numpy as np

from hpctensor.ops.order.sorting import _shares
from hpctensor_kernels import cpu

RANKS = 48


class Member:
    """An AxisGroup's collectives, which also note the largest array that they return."""

    size, mesh, largest = RANKS, SimpleNamespace(backend=cpu), 0

    def __init__(self, rank, board, barrier):
        self.rank, self.board, self.barrier = rank, board, barrier

    def _collective(self, value, result_of):
        self.board[self.rank] = value
        self.barrier.wait()
        result = result_of(np.array(self.board))
        self.barrier.wait()
        self.largest = max(self.largest, result.nbytes)
        return result

    def all_gather(self, value):
        return self._collective(value, lambda stack: stack)

    def all_reduce(self, value):
        return self._collective(value, lambda stack: stack.sum(0))

    def swap(self, value):
        return self._collective(value, lambda stack: stack[:, self.rank])


def test_the_cuts_are_exact_and_take_memory_linear_in_the_ranks():
    rng = np.random.default_rng(0)
    lengths = rng.integers(0, 9, RANKS)
    runs = [np.sort(rng.integers(0, 30, n)) for n in lengths]
    shared = [None] * RANKS, Barrier(RANKS, timeout=30)
    members = [Member(rank, *shared) for rank in range(RANKS)]
    with ThreadPoolExecutor(RANKS) as pool:
        shares = list(pool.map(_shares, members, runs, [lengths] * RANKS))
    parts = [np.split(run, np.cumsum(s)[:-1]) for run, s in zip(runs, shares, strict=True)]
    received = [np.sort(np.concatenate(column)) for column in zip(*parts, strict=True)]
    assert [len(keys) for keys in received] == list(lengths)
    np.testing.assert_array_equal(np.concatenate(received), np.sort(np.concatenate(runs)))
    assert max(member.largest for member in members) <= 32 * RANKS
