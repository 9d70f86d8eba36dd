"""Buffers: what the views of one array share, and the ties between an array and a reshaped copy.

Where NumPy gives a view but elements must change rank, the result is a copy tied to its base.
After a write to either, the other is brought up to date when it is next used. Only version numbers
decide that, and they are equal on all ranks; whether the other is still alive is never asked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple


class Tie(NamedTuple):
    """How a tied copy follows its source. All three functions are collective."""

    #: Copy the source's values to the copy, and the copy's to the source.
    pull: Callable[[], None] = lambda: None
    push: Callable[[], None] = lambda: None
    #: Tell whether raw memory of the source was written, on any rank, since either last ran.
    touched: Callable[[], bool] = lambda: False
    #: The tensor that it was copied from, without base or history.
    source: Any = None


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
    #: How it follows that parent.
    link = Tie()
    tied = False
    #: Whether this rank has handed out a block, through ``.local``.
    exposed = False
    #: Whether any operator has written to it.
    changed = False
    #: The values that autograd has saved from this family of buffers, if it ever has.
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

    def tie(self, parent: "Buffer", link: Tie) -> None:
        """Make this buffer a copy, now up to date, of part of another."""
        if not parent.tied:
            parent.contents = Contents()
        self.parent, self.link, self.contents = parent, link, Contents()
        self.contents.seen = parent.contents.version
        self.contents.pull, self.contents.push = link.pull, link.push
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

    def notice_raw_writes(self) -> None:
        """Count as writes those to the raw memory that this is a copy of. Collective."""
        parent = self.parent
        if parent is not None and parent.contents.ahead is not self.contents:
            parent.notice_raw_writes()
            if not self._behind and self.link.touched():
                parent.contents.version += 1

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
