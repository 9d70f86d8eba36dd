"""Buffers: what the views of one array share, and the ties between an array and a reshaped copy.

Where NumPy gives a view but elements must change rank, the result is a copy tied to its base.
After a write to either, the other is brought up to date when it is next used. Only version numbers
decide that, and they are equal on all ranks; whether the other is still alive is never asked.
"""

from collections.abc import Callable
from typing import Any


class Contents:
    """The state of a buffer's values. It never refers to a parent, so that ties form no cycles."""

    __slots__ = ("ahead", "pull", "push", "seen", "version")

    def __init__(self) -> None:
        self.version = 0
        #: The tied copy, if any, whose writes have not come back here yet.
        self.ahead: Contents | None = None
        #: For a tied copy: the parent's version that it reflects, and how to copy each way.
        self.seen = 0
        self.pull: Callable[[], None]
        self.push: Callable[[], None]

    def collect(self) -> None:
        """Bring back the writes that were made to tied copies."""
        if (copy := self.ahead) is not None:
            copy.collect()
            copy.push()
            self.version += 1
            copy.seen, self.ahead = self.version, None


class Buffer:
    """The identity of an array's memory, equal in meaning on all ranks."""

    # Defaults are the class's, which makes a new buffer cheap.
    #: The memory belongs to the host code, which may read it or alias it unseen.
    foreign = False
    #: Every block is laid out as the global array would be, so it reshapes as that does.
    dense = True
    parent: "Buffer | None" = None
    tied = False
    #: Whether any operator has written to it.
    changed = False
    #: The values that autograd has saved from this family of buffers, as a mapping's keys.
    saved: Any = None
    #: If set, ``reader(op, operands, static)`` gives what an operator reads in their place.
    reader: Any = None
    #: If set, the tensor only stands for values, and ``deferrer(op, operands, static)`` applies operators.
    deferrer: Any = None
    #: The recorder's log that has yet to make or change the values. If it makes them: a weak
    #: reference to the operator's result, and its slot in that log.
    log: Any = None
    result: Any = None
    slot: int

    def __init__(self, *, foreign: bool = False, dense: bool = True) -> None:
        #: Nothing about this buffer needs more than dispatch's fast path.
        self.plain = dense
        #: Set once the buffer is tied, since only then do its versions matter.
        self.contents: Contents
        if foreign or not dense:
            self.foreign, self.dense = foreign, dense

    @property
    def family(self) -> "Buffer":
        """The buffer that this one is a tied copy of, directly or not, or else itself."""
        return self if self.parent is None else self.parent.family

    def tie(self, parent: "Buffer", pull: Callable[[], None], push: Callable[[], None]) -> None:
        """Make this buffer a copy, now up to date, of part of another."""
        if not parent.tied:
            parent.contents = Contents()
        self.parent, self.contents = parent, Contents()
        self.contents.seen = parent.contents.version
        self.contents.pull, self.contents.push = pull, push
        self.tied = parent.tied = True
        self.plain = parent.plain = False

    @property
    def stale(self) -> bool:
        """Whether a write elsewhere in the family has yet to arrive."""
        return self.tied and (self.contents.ahead is not None or self._behind)

    @property
    def _behind(self) -> bool:
        parent = self.parent
        if parent is None or parent.contents.ahead is self.contents:
            return False
        return parent.stale or self.contents.seen != parent.contents.version

    def refresh(self) -> None:
        """Bring the values up to date. Collective, if they are stale."""
        if self.parent is not None and self._behind:
            self.parent.refresh()
            self.contents.pull()
            self.changed = True
            self.contents.version += 1
            self.contents.seen = self.parent.contents.version
        self.contents.collect()

    def written(self) -> None:
        """Note a write, which must have followed a ``refresh``."""
        self.changed = True
        if not self.tied:
            return
        self.contents.version += 1
        buffer = self
        while buffer.parent is not None:
            buffer.parent.contents.ahead = buffer.contents
            buffer = buffer.parent
            buffer.changed = True
        if buffer.foreign:  # The host code reads its array without asking us.
            buffer.contents.collect()


#: Stands for the buffer of a new tensor until that is first viewed or written.
UNSHARED = Buffer()
