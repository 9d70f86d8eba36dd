"""Steps that one rank takes for all, and replacing a file only once its successor is whole."""

import errno
import os
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from hpctensor.comm.collectives import AxisGroup
from hpctensor.io.locks import exclusive, require_closed, without_writers
from hpctensor.io.versions import version

T = TypeVar("T")


def led(group: AxisGroup, step: Callable[..., T], *args: Any) -> T:
    """Run a step on the first rank, and return its result, or raise its error, on all."""
    result = None
    with group.agreement():
        if group.rank == 0:
            result = step(*args)
    return cast(T, group.share(result)[0])


@contextmanager
def held(
    group: AxisGroup, make: Callable[..., AbstractContextManager[T]], *args: Any
) -> Iterator[T]:
    """Be in a context on the first rank, with its errors on all. The others get None."""
    value, stack = None, ExitStack()
    try:
        with group.agreement():
            if group.rank == 0:
                value = stack.enter_context(make(*args))
        yield cast(T, value)
    except BaseException as error:
        with suppress(Exception):  # It would hide the error that all ranks have.
            stack.__exit__(type(error), error, error.__traceback__)
        raise
    with group.agreement():
        stack.close()


def agree(group: AxisGroup, failure: Exception | None) -> None:
    """Raise on every rank the first error that any of them has kept."""
    with group.agreement():
        if failure is not None:
            raise failure


def require_same(group: AxisGroup, what: str, value: object) -> None:
    """Raise on every rank unless all have the same small value."""
    values = group.share(value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise ValueError(
                f"{what} must be the same on every rank, but rank 0 has {values[0]} and rank "
                f"{rank} has {other}"
            )


@contextmanager
def draft_beside(group: AxisGroup, path: Path, suffix: str = "") -> Iterator[Path]:
    """Give all ranks one unused path beside another, and remove what is there if the body fails."""
    draft = led(group, unused, path, suffix)
    try:
        yield draft
    except BaseException:
        # On every rank: the first to raise may end the job.
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
        raise


def require_folder(path: Path) -> None:
    """Raise unless the folder that is to hold a path exists."""
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "No such folder to save in", str(path.parent))


def unused(path: Path, suffix: str = "") -> Path:
    """Return a name for a draft beside a path."""
    require_folder(path)
    return path.with_name(f".{path.name[:40]}.{secrets.token_hex(8)}.partial{suffix}")


@contextmanager
def replacing(group: AxisGroup, path: Path, suffix: str = "") -> Iterator[Path]:
    """Give the path of a draft, which replaces a file in one rename if the body succeeds.

    The body must fail on all ranks or on none.
    """
    led(group, _check_replaceable, path)
    with draft_beside(group, path, suffix) as draft:
        yield draft
        led(group, _replace, draft, path)


@contextmanager
def updating(group: AxisGroup, path: Path) -> Iterator[Path]:
    """Like ``replacing``, for a draft that carries over what the file holds.

    Other saves wait their turn. Any other writer's changes would be lost, so it causes a refusal.
    """
    with group.agreement():
        require_closed(path)
    with held(group, _guarded, path) as before, draft_beside(group, path) as draft:
        yield draft
        led(group, _replace_version, draft, path, before)


@contextmanager
def _guarded(path: Path) -> Iterator[Any]:
    _check_replaceable(path)
    with exclusive(path), without_writers(path):
        yield version(path)


def _replace_version(draft: Path, path: Path, before: Any) -> None:
    if version(path) != before:
        reason = "Another program changed this file during the save, so it is not replaced"
        raise OSError(errno.EBUSY, reason, str(path))
    _replace(draft, path)


def _check_replaceable(path: Path) -> None:
    require_folder(path)
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} is not a regular file, so it is not replaced")
    if path.exists() and not os.access(path, os.W_OK):  # A rename would not ask.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))


def _replace(draft: Path, path: Path) -> None:
    with suppress(OSError):
        shutil.copymode(path, draft)
    os.replace(draft, path)
