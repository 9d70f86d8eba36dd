"""A rank of one side's job. It prepares the side, then sleeps on a socket between timings."""

import importlib
import inspect
import os
import sys
import time
from multiprocessing.connection import Client

import numpy as np

from tests.benchmarks.harness import COMM, NOTES, ROWS


def seconds(step, calls):
    if untimed := getattr(step, "untimed", None):  # What must follow each call, off the clock.
        untimed()
        return sum((seconds(lambda: step(), 1), untimed())[0] for _ in range(calls)) / calls
    COMM.Barrier()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) / calls


def serve(driver):
    driver.send(os.getpid())
    module, work, name = driver.recv()
    importlib.import_module(module)
    (found,) = (row for row in ROWS if row.work == work)
    sides = [found.ours, *(side for baseline in found.baselines for side in baseline.sides)]
    prepared = next(side for side in sides if side.name == name).prepare()
    step, result = next(prepared) if inspect.isgenerator(prepared) else prepared
    arrays = result if isinstance(result, list) else [result]
    driver.send((COMM.rank, [np.ravel(np.asarray(array)) for array in arrays], NOTES))
    del result, arrays
    while calls := driver.recv():
        if calls > 1:  # Another job has had the caches meanwhile.
            step()
        driver.send(seconds(step, calls))
    if inspect.isgenerator(prepared):
        next(prepared, None)


if __name__ == "__main__":
    serve(Client(sys.argv[1]))
