"""Timing our code against a baseline: in one run, interleaved, after checking the results."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from mpi4py import MPI

COMM = MPI.COMM_WORLD
ROUNDS = 15
SAMPLE_SECONDS = 0.05


class Row(NamedTuple):
    """``prepare`` checks that both sides agree, and returns them: ours, then the baseline."""

    work: str
    baseline: str
    target: float | None
    prepare: Callable[[], tuple[Callable[[], object], Callable[[], object]]]


ROWS: list[Row] = []


def row(work, baseline, target):
    """Add the decorated ``prepare`` function to the benchmark."""

    def add(prepare):
        ROWS.append(Row(work, baseline, target, prepare))
        return prepare

    return add


def alone(work):
    """Return a baseline that does serial work on rank 0 while the other rank sleeps."""

    def serial():
        if COMM.rank == 0:
            work()
        # A rank that spins in MPI would slow the one that works.
        done = COMM.Ibarrier()
        while not done.Test():
            if COMM.rank:
                time.sleep(1e-3)

    return serial


def seconds(function, calls):
    """Return the time of one call on the slowest rank."""
    COMM.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    return COMM.allreduce(time.perf_counter() - start, MPI.MAX) / calls


def compare(ours, baseline):
    """Return the median times of both, and the median of their ratio in each round."""
    sides = [ours, baseline]
    calls = []
    for side in sides:
        seconds(side, 2)
        once = seconds(side, 1)
        once = seconds(side, 200) if once < 1e-4 else once
        calls.append(max(1, round(SAMPLE_SECONDS / once)))
    samples = [[], []]
    for turn in range(ROUNDS):
        for k in (0, 1) if turn % 2 else (1, 0):
            samples[k].append(seconds(sides[k], calls[k]))
    ratio = statistics.median(a / b for a, b in zip(*samples, strict=True))
    return statistics.median(samples[0]), statistics.median(samples[1]), ratio


def duration(value):
    """Format seconds."""
    return f"{value * 1e3:.2f} ms" if value >= 1e-3 else f"{value * 1e6:.2f} µs"
