"""One rank's first plans among thousands of simulated ranks, and the time of the import.

It runs as one process, and nothing is sent: ``python -m tests.benchmarks.planning``. Times are
processor time, with recording and without compiling.
"""

import gc
import statistics
import subprocess
import sys
import time
import tracemalloc
from itertools import count

import hpctensor as ht
from hpctensor.core.observe.text import in_bytes
from hpctensor.inspection import simulated_mesh
from tests.benchmarks.echo import echo_mesh
from tests.benchmarks.planned_works import EXPLAINED, RUN
from tests.benchmarks.report import duration
from tests.support.plans import forget_plans

RANKS, PLAN_TARGET, IMPORT_TARGET, REPEATS = (64, 4096), 0.05, 0.15, 5
IMPORT = "import time, numpy, mpi4py; t = time.time(); import hpctensor; print(time.time() - t)"
_serials = count()


def first_plan(shape, work):
    """Return a function that plans a work on a new mesh, which no cache knows."""
    mesh = simulated_mesh(shape, [f"data {next(_serials)}", "model", "depth"][: len(shape)])
    forget_plans()
    return lambda: ht.explain(*work(mesh), mesh=mesh, show=False)


def seconds(function):
    gc.collect()
    gc.freeze()  # The collector then looks only at what the function makes.
    start = time.process_time()
    function()
    return time.process_time() - start


def first_and_second_call(ranks, work):
    """Return how much longer a work's first call takes than its second, and the second's time."""
    forget_plans()
    with echo_mesh((ranks,)) as mesh:
        function = work(mesh)
        first, second = seconds(function), seconds(function)
    return max(first - second, 0), second


def metadata(shape, work):
    """Return the most memory that the mesh, the specs and the plan take at once."""
    tracemalloc.start()
    try:
        first_plan(shape, work)()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def import_seconds():
    command = [sys.executable, "-c", IMPORT]
    return float(subprocess.run(command, capture_output=True, check=True, timeout=60).stdout)


def against(taken, target):
    return f"{duration(taken)}{f' (over {duration(target)})' * (taken > target)}"


def explained_row(shaped, work):
    shapes = [shaped(ranks) for ranks in RANKS]
    found = first_plan(shapes[-1], work)()
    assert found.stopped is None, found
    times = [
        statistics.median(seconds(first_plan(shape, work)) for _ in range(REPEATS))
        for shape in shapes
    ]
    return (
        " x ".join(map(str, shapes[-1])),
        *(against(taken, PLAN_TARGET) for taken in times),
        f"{found.messages}{' or more' * (not found.exact)}",
        in_bytes(metadata(shapes[-1], work)),
    )


def run_row(work):
    first_and_second_call(RANKS[0], work)  # Compiles.
    calls = [[first_and_second_call(ranks, work) for _ in range(REPEATS)] for ranks in RANKS]
    extra, later = zip(*(map(statistics.median, zip(*x, strict=True)) for x in calls), strict=True)
    return *(against(taken, PLAN_TARGET) for taken in extra), duration(later[-1])


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def main():
    taken = statistics.median(import_seconds() for _ in range(7))
    print(f"import hpctensor, after NumPy and mpi4py: {against(taken, IMPORT_TARGET)}")
    sizes = [f"{ranks:,} ranks" for ranks in RANKS]
    print_table(
        ["first plan, by ht.explain", "mesh", *sizes, "messages", "metadata"],
        ((name, *explained_row(*entry)) for name, entry in EXPLAINED.items()),
    )
    print_table(
        ["first call less a later one, against an echo", *sizes, "a later call"],
        ((name, *run_row(work)) for name, work in RUN.items()),
    )


if __name__ == "__main__":
    main()
