"""Kills a save of two Zarr arrays at each of its renames: ``python -m tests.io.killed FOLDER``."""

import errno
import itertools
import sys
import warnings
from pathlib import Path

import numpy as np
import zarr

import hpctensor as ht
from tests.support.files import before_file_call
from tests.support.forks import killed


def save(path, step):
    ht.save(path, {"u": np.full(2, step), "g/v": np.full(2, step)})


def seen_by_zarr(path):
    group = zarr.open_group(path, mode="r")
    return {int(group[name][0]) for name in ("u", "g/v") if name in group}


def failed(number, work):
    def refuse():
        raise OSError(errno.EIO, "injected")

    try:
        with before_file_call(number, refuse, {"rename"}):
            work()
    except OSError as error:
        return error.errno == errno.EIO
    return False


def sweep(path, version, interrupt):
    """Return, for each point, whether the old or the new version is loaded afterwards."""
    zarr.create_group(path, zarr_format=version)
    zarr.consolidate_metadata(path)
    outcomes = ""
    for number in itertools.count(1):
        save(path, 1)
        if not interrupt(number, lambda: save(path, 2)):
            return outcomes
        assert seen_by_zarr(path) in (set(), {1}, {2})
        [step] = {ht.load(path, name=name).tolist()[0] for name in ("u", "g/v")}
        assert seen_by_zarr(path) == {step} and zarr.open_group(path, use_consolidated=True)
        outcomes += str(step)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = Path(sys.argv[1])
    print(sweep(folder / "2.zarr", 2, killed), sweep(folder / "3.zarr", 3, killed))
    print(sweep(folder / "failed.zarr", 3, failed))
