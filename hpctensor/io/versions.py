"""Telling one version of a file from the next, for readers that a save may overtake."""

import functools
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")


class ChangedError(ValueError):
    """A save overlaps a read. The read may succeed once the save is over."""


def version(path: Path) -> tuple[int, ...] | None:
    """Return what changes when a file is written or replaced, or None if there is no file."""
    try:
        descriptor = os.open(path, os.O_RDONLY)  # Opening makes an NFS client ask its server.
    except FileNotFoundError:
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino, status.st_dev


class Pin:
    """Keeps a file or folder open, so that its successor can't be given the same inode number."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor, self._status = path, None, None
        with suppress(OSError, ValueError):  # The reader reports these.
            self._descriptor = os.open(path, getattr(os, "O_PATH", os.O_NONBLOCK))
            self._status = os.fstat(self._descriptor)

    def __enter__(self) -> "Pin":
        return self

    def __exit__(self, *error: object) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def written(self) -> bool:
        """Say whether the file has been changed in place."""
        if self._descriptor is None or self._status is None:
            return False
        now = os.fstat(self._descriptor)
        return (now.st_size, now.st_mtime_ns) != (self._status.st_size, self._status.st_mtime_ns)

    def check(self) -> None:
        """Raise if the path now leads to something else."""
        if self._descriptor is None:
            same = not os.access(self._path, os.R_OK)
        else:
            try:
                same = os.path.samestat(os.fstat(self._descriptor), os.stat(self._path))
            except OSError:
                same = False
        if not same:
            raise ChangedError(f"{self._path} was replaced while it was read")


def cached_by_version(parse: Callable[[Path], T]) -> Callable[[Path], T]:
    """Keep what is parsed from a file until the file changes. Callers must not change the result.

    Two writes within one tick of the file system's clock look alike, so a result is kept only
    if it was parsed a tick after its version was first seen, or long after it was written.
    """

    @functools.lru_cache(maxsize=256)
    def entry(path: Path, seen: object) -> dict[str, Any]:
        return {"since": time.monotonic()}

    @functools.wraps(parse)
    def cached(path: Path) -> T:
        if (seen := version(path)) is None:
            return parse(path)
        known, tick = entry(path, seen), 0.011 if seen[1] % 10**9 else 2.0
        if "result" not in known:
            settled = time.time() - seen[1] / 1e9 > 600 or time.monotonic() - known["since"] > tick
            result = parse(path)
            if not settled or version(path) != seen:
                return result
            known["result"] = result
        kept: T = known["result"]
        return kept

    return cached
