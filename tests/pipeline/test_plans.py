"""Schedules, their simulator and balancing, none of which needs MPI."""

import itertools
import re

import numpy as np
import pytest

from hpctensor.pipeline import Action, balance_by_cost, simulate
from tests.support.jobs import ROOT

SIZES = list(itertools.product(range(1, 7), range(1, 15)))


@pytest.mark.parametrize(
    ("schedule", "each", "idle", "peak"),
    [
        ("gpipe", 1, 1, lambda p, m, r: m),
        ("1f1b", 1, 1, lambda p, m, r: p - r),
        ("zero_bubble", 1, 1 / 3, lambda p, m, r: p),
        ("interleaved", 2, 1 / 2, lambda p, m, r: min(3 * p - 2 * r - 1, 2 * m)),
        ("interleaved", 3, 1 / 3, lambda p, m, r: min(4 * p - 2 * r - 1, 3 * m)),
    ],
)
def test_every_size_finishes_with_the_known_idle_share_and_memory(schedule, each, idle, peak):
    for p, m in SIZES:
        run = simulate(schedule, p, m, stages=each * p)
        assert sum(map(len, run.spans.values())) == 3 * each * p * m
        if m >= p:
            assert run.idle == pytest.approx(idle * (p - 1) / m), (p, m)
        if m % p == 0:
            assert run.peak_activations == [peak(p, m, r) for r in range(p)], (p, m)


def written(*texts):
    lists = [[Action(a[0], r, int(a[1])) for a in text.split()] for r, text in enumerate(texts)]
    return lambda ranks, stages, chunks: lists


@pytest.mark.parametrize(
    ("second", "text"),
    [
        ("F0 F1 B0 B1", r"deadlock:\n  rank 0 waits at .*'B'.*\n  rank 1 waits at .*'F'"),
        ("F0 W0 B0 F1 B1", "deadlock"),
        ("F0 B0 F1", "does not give rank 1 .*'B', stage=1, micro_batch=1"),
        ("F0 F0 B0 F1 B1", "a repeat or not its own"),
        ("F0 B0 F1 B1 F2", "a repeat or not its own"),
    ],
)
def test_a_faulty_schedule_is_explained(second, text):
    with pytest.raises(ValueError, match=text):
        simulate(written("F0 B0 F1 B1", second), 2, 2)


def test_the_guides_timelines_and_figures_are_the_simulators():
    page = (ROOT / "docs" / "pipeline.md").read_text()
    shown = dict(re.findall(r'^"(\w+)"\n((?:rank .*\n)+)', page, re.MULTILINE))
    assert list(shown) == ["gpipe", "1f1b", "interleaved", "zero_bubble"]
    for name, picture in shown.items():
        run = simulate(name, 3, 4)
        assert picture == f"{run}\n"
        assert re.search(
            rf'`"{name}"` .*\| {run.idle:.0%} \| {str(run.peak_activations)[1:-1]} \|', page
        )


def test_a_balance_is_optimal():
    assert balance_by_cost([4, 3, 3, 2, 8], 3) == [2, 2, 1]
    assert balance_by_cost([9, 1, 1, 1, 1], 3) == [1, 2, 2]  # The rest is even too.
    random = np.random.default_rng(0)
    for _ in range(100):
        costs = random.integers(0, 9, random.integers(1, 9))
        stages = random.integers(1, len(costs) + 1)
        balance = balance_by_cost(costs, stages)
        assert len(balance) == stages and min(balance) > 0 and sum(balance) == len(costs)
        ours, *every = (
            max(map(sum, np.split(costs, cuts)))
            for cuts in (
                np.cumsum(balance)[:-1],
                *itertools.combinations(range(1, len(costs)), stages - 1),
            )
        )
        assert ours == min(every)


@pytest.mark.parametrize(("costs", "stages"), [([1, 2], 3), ([1, -1], 1), ([np.nan], 1), ([1], 0)])
def test_an_impossible_balance(costs, stages):
    with pytest.raises(ValueError, match=r"stages|costs"):
        balance_by_cost(costs, stages)
