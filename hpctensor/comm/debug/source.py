"""Finding the line of the user's program that the library is working for."""

import contextlib
import linecache
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import hpctensor_kernels

_PACKAGE = str(Path(__file__).parents[2]) + os.sep
_EXAMPLES = _PACKAGE + "examples"
_INSIDE = (_PACKAGE, os.path.dirname(hpctensor_kernels.__file__) + os.sep, contextlib.__file__)


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """Yield a frame, and then its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def user_frame(start: FrameType | None = None) -> tuple[FrameType, int]:
    """Return the nearest frame outside the library, and its ``stacklevel`` as the caller sees it."""
    frame, level = start or sys._getframe(1), 1
    while frame.f_back is not None:
        name = frame.f_code.co_filename
        if not name.startswith(_INSIDE) or name.startswith(_EXAMPLES):
            break
        frame, level = frame.f_back, level + 1
    return frame, level


class Line(NamedTuple):
    """A line of source."""

    file: str
    number: int

    @classmethod
    def current(cls, start: FrameType | None = None) -> "Line":
        """Return the user's line that this thread, or a given frame, is at."""
        frame = user_frame(start)[0]
        return cls(frame.f_code.co_filename, frame.f_lineno)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.number}"

    @property
    def quoted(self) -> str:
        """Where the line is, and its text if that can be read."""
        text = linecache.getline(self.file, self.number).strip()
        return f"{self}: {text}" if text else str(self)
