"""GEO-SGD's arithmetic on one block, with no communication.

A trainer has live values x and a snapshot o, and the server has g. Nothing here changes the sum of
g, every trainer's x - o, and the deltas in flight. Only x is on the model's device.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from hpctensor.autograd.saved import protect
from hpctensor.core.dispatch import refresh
from hpctensor.core.tensor import DTensor
from hpctensor.paramserver.blocks import Block

Host = np.ndarray[Any, Any]


class Piece(NamedTuple):
    """Values for some distinct rows of a block, or with None for all of them."""

    rows: Host | None
    values: Host

    @property
    def index(self) -> Any:
        """The rows, as an index into the block."""
        return slice(None) if self.rows is None else self.rows


class _Marks:
    """A set of a sparse block's rows. A dense block counts as one row.

    Adding and taking cost the rows concerned, and not the block's.
    """

    def __init__(self, block: Block) -> None:
        self.count = block.shape[0] if block.variable.sparse else 1
        self._marked, self._added = np.zeros(self.count, bool), list[Host]()
        self._all = False

    def add(self, rows: Host | None) -> None:
        """Mark some distinct rows, or with None all."""
        if rows is None:
            self._all = True
        elif len(new := rows[~self._marked[rows]]):
            self._marked[new] = True
            self._added.append(new.astype(np.min_scalar_type(self.count)))

    def take(self) -> Host | None:
        """Return the marked rows in the narrowest integers, or None if that is all, and clear them."""
        rows = np.sort(np.concatenate(self._added or [np.empty(0, np.uint8)]))
        everything = self._all or len(rows) == self.count
        self._marked[rows], self._added, self._all = False, [], False
        return None if everything else rows


def _unsent(live: Host, snapshot: Host) -> Host:
    """Return x - o, which is zero also where both are infinite, as in a frozen mask."""
    return np.subtract(live, snapshot, out=np.zeros_like(live), where=live != snapshot)


class Master:
    """A server's values of a block, and for each trainer the rows that it has yet to pull."""

    def __init__(self, block: Block, trainers: Iterable[int], values: Host) -> None:
        self.block, self.values = block, values
        self._unseen = {trainer: _Marks(block) for trainer in trainers}
        for marks in self._unseen.values():
            marks.add(None)

    def add(self, piece: Piece, sender: int | None) -> None:
        """Add a delta. A ``sender`` made the same sum in its snapshot, so it needs no pull of it."""
        self.values[piece.index] += piece.values
        for trainer, marks in self._unseen.items():
            if trainer != sender:
                marks.add(piece.rows if self.block.variable.sparse else None)

    def pull(self, trainer: int) -> Piece | None:
        """Return a copy of what has changed since a trainer's last pull, if anything has."""
        rows = self._unseen[trainer].take()
        if rows is None:
            return Piece(None, self.values.copy())
        return Piece(rows, self.values[rows]) if len(rows) else None


class Replica:
    """A trainer's side of a block. It must apply each pull before it pushes again."""

    def __init__(self, block: Block, parameter: DTensor) -> None:
        self.block, self._parameter = block, parameter
        self.snapshot = self.read().copy()
        self._touched = _Marks(block)

    def _mine(self, tensor: DTensor) -> Any:
        tensor._require_values("a trainer's step", write=True)
        refresh(tensor)
        local = tensor.local
        return local[self.block.start : self.block.stop] if local.ndim else local[None]

    def _index(self, rows: Host | None) -> Any:
        return (
            slice(None)
            if rows is None
            else self._parameter.mesh.backend.bring(rows.astype(np.intp))
        )

    def read(self, rows: Host | None = None) -> Host:
        """Return live values on the host, which may be a view of them."""
        return self._parameter.mesh.backend.to_host(self._mine(self._parameter)[self._index(rows)])

    def touch(self) -> None:
        """Note the rows of a sparse block that have a gradient.

        That sees every use of a table, where a hook on its layer would miss ties, indexing and jit.
        """
        if not self.block.variable.sparse or (gradient := self._parameter.grad) is None:
            return
        backend, start = gradient.mesh.backend, self.block.start
        if gradient.is_sparse:
            ids = backend.to_host(gradient._rows().ids)
            self._touched.add(ids[(start <= ids) & (ids < self.block.stop)] - start)
        else:
            found = backend.xp.flatnonzero(self._mine(gradient) != 0)
            self._touched.add(np.unique(backend.to_host(found) // self.snapshot[0].size))

    def push(self, trainers: int) -> Piece | None:
        """Move a share of x - o into the snapshot, and return it, unless it is zero."""
        rows = self._touched.take() if self.block.variable.sparse else None
        index = slice(None) if rows is None else rows
        delta = _unsent(self.read(rows), self.snapshot[index]) / trainers
        if not delta.any():
            return None
        self.snapshot[index] += delta
        return Piece(rows, delta)

    def drain(self) -> Piece | None:
        """Like ``push``, for the whole of x - o: also rows that moved without being touched."""
        live = self.read()
        self._touched.take()
        moved = (live != self.snapshot).reshape(self._touched.count, -1).any(1)
        self._touched.add(np.flatnonzero(moved))
        rows = self._touched.take()
        if rows is not None and not len(rows):
            return None
        index = slice(None) if rows is None else rows
        delta = _unsent(live[index], self.snapshot[index])
        self.snapshot[index] = live[index]
        return Piece(rows, delta)

    def pull(self, piece: Piece) -> None:
        """Move x and o to the server's values, keeping x - o. Where that is zero, x is exactly g."""
        unsent = _unsent(self.read(piece.rows), self.snapshot[piece.index])
        self._write(piece.rows, piece.values + unsent)
        self.snapshot[piece.index] = piece.values

    def reset(self, piece: Piece) -> None:
        """Start from the server's values."""
        self._write(None, piece.values)
        self.snapshot[...] = piece.values

    def _write(self, rows: Host | None, values: Host) -> None:
        # Indexing the tensor would make a plan for each number of rows.
        parameter = self._parameter
        protect(parameter._shared(), None, True)
        self._mine(parameter)[self._index(rows)] = parameter.mesh.backend.bring(values)
        parameter._buffer.written()
