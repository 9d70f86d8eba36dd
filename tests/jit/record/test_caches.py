"""Shapes that depend on data push nothing out of the caches."""

import numpy as np
import pytest

import hpctensor as ht
from hpctensor.jit.record import trie
from hpctensor.sharding.cache import CACHE, PlanCache
from tests.support.oracle import assert_matches


def test_keys_that_never_come_again_neither_fill_the_cache_nor_empty_it():
    cache, made = PlanCache(capacity=64, probation=8), []
    for turn in range(500):
        for key in (*"more keys than probation holds", turn):
            cache.find(key) or cache.make(key, lambda key=key: made.append(key) or "plan")
    assert max(map(made.count, made)) == 2 and len(cache.plans) <= 17 + 8


@pytest.mark.mpi
@pytest.mark.usefixtures("checked_kernels")
@pytest.mark.few_ranks
def test_selections_of_new_lengths_leave_a_loop_its_plans_and_segments(line, monkeypatch):
    """Ranks get caches of different sizes, which must not change what they send."""
    fresh = PlanCache(probation=4 + line.rank)
    for name in ("probation", "_new", "_dropped"):
        monkeypatch.setattr(CACHE, name, getattr(fresh, name))
    monkeypatch.setattr(trie, "MOST_SEGMENTS", 3 + line.rank)
    planned, segment = [], trie.Segment
    monkeypatch.setattr(trie, "Segment", lambda *args: planned.append(args[0]) or segment(*args))

    def step(u, ramp, n):
        u[1:] += 0.5 * u[:-1]
        return (ramp[ramp < n] * 2 + 1).sum()

    arrays, sizes = (np.ones(37), np.arange(41.0)), []
    tensors = list(map(ht.asarray, arrays))
    for n in range(1, 20):
        assert float(ht.jit(step)(*tensors, n)) == step(*arrays, n)
        sizes.append(len(CACHE.plans))
    assert_matches(tensors, arrays, exact=True)
    assert sizes[-1] <= sizes[9] + fresh.probation
    assert sum(steps[0].reads[0].spec.shape == (36,) for steps in planned) == 1
