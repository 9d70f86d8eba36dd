"""The threads that large kernels run on. Kernels release the GIL, so plain threads will do."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

#: How many threads a kernel may use.
count = 1


def run_all(function: Callable[..., None], calls: Sequence[Sequence[Any]]) -> None:
    """Call a function with each list of arguments at once, the first on this thread."""
    others = [_executor(os.getpid(), count).submit(function, *args) for args in calls[1:]]
    try:
        function(*calls[0])
    finally:
        for other in others:
            other.result()


def share(jobs: Sequence[Callable[[], None]]) -> None:
    """Run jobs that don't depend on each other, each on whichever thread is free first."""
    waiting = iter(jobs)

    def work() -> None:
        for job in waiting:
            job()

    run_all(work, [()] * max(min(count, len(jobs)), 1))


@cache
def _executor(process: int, threads: int) -> Any:
    """Return this process's workers: those of a forked parent did not come along."""
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(max(threads - 1, 1), "hpctensor-kernel")
