"""Counting the references to remote objects, in a way that no order of messages can fool.

Each claim on an object has a generation, and counts the copies that were made of it, which are
one generation younger. Only dropping a claim is reported. The owner then takes one from the count of
that generation and adds the copies to that of the next. While any claim lives, the oldest
generation with an unreported claim has a positive count. So the object is freed when all are zero.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from hpctensor.rpc.future import Future

#: The rank that named an object, and a number that is unique there.
Key = tuple[int, int]
#: A claim in a message: the owner, the key and the generation.
Ticket = tuple[int, Key, int]
#: A dropped claim: the key, the generation and the number of copies.
Release = tuple[Key, int, int]


class Claim:
    """Keeps an object alive on its owner. It can be part of any message."""

    __slots__ = ("copies", "generation", "key", "owner", "refcounts")

    def __init__(self, refcounts: "RefCounts", owner: int, key: Key, generation: int) -> None:
        self.refcounts, self.owner, self.key, self.generation = refcounts, owner, key, generation
        self.copies = 0

    def value(self) -> Any:
        """On the owner, return the object, once it has been made."""
        return self.refcounts.future(self.key).wait()

    def __del__(self) -> None:
        # This may interrupt any thread anywhere, so it takes no lock and makes no MPI call.
        self.refcounts.dropped.append((self.owner, (self.key, self.generation, self.copies)))

    def __reduce__(self) -> NoReturn:
        raise TypeError("an RRef can be pickled only as part of a remote call or of its result")


class RefCounts:
    """One rank's objects with their counts, and its dropped claims that have yet to be reported."""

    def __init__(self, rank: int, new_future: Callable[[], Future]) -> None:
        self.rank, self._new_future = rank, new_future
        self._entries: dict[Key, tuple[Future, dict[int, int]]] = {}
        self._serials = itertools.count()
        self._lock = threading.RLock()
        self._closed = False
        self.dropped: deque[tuple[int, Release]] = deque()

    def __len__(self) -> int:
        return len(self._entries)

    def name(self, owner: int) -> Claim:
        """Return the first claim on an object that a rank is going to make."""
        return Claim(self, owner, (self.rank, next(self._serials)), 0)

    def keep(self, value: Any) -> Claim:
        """Return the first claim on an object of this rank's."""
        claim = self.name(self.rank)
        self.future(claim.key)._resolve(value)
        return claim

    def future(self, key: Key) -> Future:
        """Return the future of an object, which may be asked for before the order to make it comes."""
        return self._entry(key)[0]

    def _entry(self, key: Key) -> tuple[Future, dict[int, int]]:
        if self._closed:
            raise RuntimeError("this RRef's object was freed by rpc.shutdown()")
        return self._entries.get(key) or self._entries.setdefault(key, (self._new_future(), {0: 1}))

    def tickets(self, claims: Iterable[Claim]) -> list[Ticket]:
        """Count a copy of each claim. The receiver must make a claim of each, whatever else fails."""
        with self._lock:
            tickets = []
            for claim in claims:
                claim.copies += 1
                tickets.append((claim.owner, claim.key, claim.generation + 1))
            return tickets

    def release(self, releases: Iterable[Release]) -> list[Any]:
        """Count dropped claims, and return what has none left. One thread at a time may do this."""
        freed = []
        for key, generation, copies in releases:
            counts = self._entry(key)[1]
            for at, change in ((generation, -1), (generation + 1, copies)):
                counts[at] = counts.get(at, 0) + change
                if not counts[at]:
                    del counts[at]
            if not counts:
                freed.append(self._entries.pop(key))
        return freed

    def close(self) -> None:
        """Free everything."""
        self._closed = True
        self.dropped = deque(maxlen=0)
        self._entries.clear()
