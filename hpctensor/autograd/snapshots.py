"""What a loop carries from one step to the next, and snapshots of that."""

from bisect import bisect_right
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from hpctensor.autograd.cotangents import follow
from hpctensor.autograd.graph import Hop, owner_of
from hpctensor.autograd.kept import Kept, tangents_of
from hpctensor.autograd.replay import Replay
from hpctensor.core.tensor import DTensor
from hpctensor.core.trees import leaves, map_leaves

Key = tuple[Any, ...]


class Carry:
    """A loop's state, the variables that its steps have set, and the tensors behind both."""

    def __init__(self, replay: Replay, state: Any) -> None:
        self.tree = state, replay.variables.changes()
        tensors = [x for x in leaves(self.tree) if isinstance(x, DTensor)]
        reached = {id(owner): owner for owner in (_owner(x)[0] for x in tensors)}
        #: The owners that steps have made. Their order is the same whenever the loop gets here.
        self.made = [owner for key, owner in reached.items() if key not in replay.captured]
        replay.flush(self.made)
        for key in reached.keys() & replay.captured.keys():
            replay.fingerprints.read.add(reached[key]._buffer.family)
        #: Those, the captured ones to which steps gave a history, and the tangents of both. A key is
        #: a position or an id, followed by levels of ``ht.jvp``.
        self.owners: dict[Key, DTensor] = {}
        for position, owner in enumerate(self.made):
            self._add((position,), owner)
        for key, (owner, first) in replay.captured.items():
            if first.is_outdated(owner):
                self._add((key,), owner)

    def _add(self, key: Key, owner: DTensor) -> None:
        self.owners[key] = owner
        for level, tangent in tangents_of(owner).items():
            self._add((*key, level), tangent)


def _owner(tensor: DTensor) -> tuple[DTensor, tuple[Hop, ...]]:
    """Like ``owner_of``, but a view that can't be taken again stands for itself."""
    owner, path = owner_of(tensor)
    return (tensor, ()) if any(hop.how is None for hop in path) else (owner, path)


class _View:
    """In a snapshot, a view by ``path`` of the tensor that steps made with this position."""

    __slots__ = ("path", "position")

    def __init__(self, position: int, path: tuple[Hop, ...]) -> None:
        self.position, self.path = position, path


class Snapshot:
    """A carry before step ``index``. It copies nothing, until a step writes to one of its tensors."""

    def __init__(self, replay: Replay, carry: Carry, index: int) -> None:
        self.index, fingerprints = index, replay.fingerprints
        positions = {id(owner): position for position, owner in enumerate(carry.made)}

        def stored(leaf: Any) -> Any:
            if not isinstance(leaf, DTensor):
                return _unshared(leaf)
            owner, path = _owner(leaf)
            return _View(positions[id(owner)], path) if id(owner) in positions else leaf

        self._tree = map_leaves(stored, carry.tree)
        self._made = [Kept(owner, fingerprints, movable=True) for owner in carry.made]
        #: The captured tensors that steps have written to. Of those that no step reads, such as a
        #: table of records, it keeps only the history.
        self._written = {
            key: Kept(owner, fingerprints, values=_is_read(replay, owner))
            for key, (owner, first) in replay.captured.items()
            if first.is_outdated(owner)
        }

    def is_complete(self, replay: Replay) -> bool:
        """Tell whether it has all that steps read. They may have begun to read what they wrote."""
        return not any(
            kept.values is None and _is_read(replay, replay.captured[key][0])
            for key, kept in self._written.items()
        )

    def restore(self, replay: Replay) -> Any:
        """Set the captured tensors and the variables back, and return the state."""
        for key, (owner, first) in replay.captured.items():
            if key in self._written or first.is_outdated(owner):
                kept = self._written.get(key, first)
                if _is_read(replay, owner):
                    kept.write_values(owner)
                kept.give_history(owner)
        made = [kept.anew() for kept in self._made]

        def rebuilt(leaf: Any) -> Any:
            return (
                follow(made[leaf.position], leaf.path) if type(leaf) is _View else _unshared(leaf)
            )

        state, changes = map_leaves(rebuilt, self._tree)
        replay.variables.restore(changes)
        return state


def _is_read(replay: Replay, owner: DTensor) -> bool:
    return not owner.ndim or owner._buffer.family in replay.fingerprints.read


def _unshared(leaf: Any) -> Any:
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class DrawLog:
    """The random draws of each step. It doesn't grow while the generators count on at a steady rate."""

    def __init__(self) -> None:
        #: Each run has its first step, that one's draws, and by how much each goes up in a step.
        self._runs: list[tuple[int, Sequence[Any], Sequence[int]]] = []

    def append(self, index: int, draws: Sequence[Any]) -> None:
        """Note the draws of the next step."""
        if self._runs:
            start, first, _ = self._runs[-1]
            if index == start + 1 and list(map(type, first)) == list(map(type, draws)):
                pairs = zip(first, draws, strict=True)
                self._runs[-1] = start, first, [old and new.draw - old.draw for old, new in pairs]
            if self[index] == draws:
                return
        self._runs.append((index, draws, [0] * len(draws)))

    def __getitem__(self, index: int) -> list[Any]:
        start, first, rates = self._runs[bisect_right(self._runs, index, key=itemgetter(0)) - 1]
        return [
            ticket._replace(draw=ticket.draw + rate * (index - start)) if rate else ticket
            for ticket, rate in zip(first, rates, strict=True)
        ]
