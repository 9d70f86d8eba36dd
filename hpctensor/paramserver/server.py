"""The server's role: it adds deltas as they come, and answers each with what has changed."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from hpctensor.paramserver.blocks import Block
from hpctensor.paramserver.deltas import Host, Master, Piece
from hpctensor.rpc.future import Future
from hpctensor.rpc.session import current

#: By the position of their block in the plan, or for a buffer by its name.
Pieces = dict[int | str, Piece]


class Terms(NamedTuple):
    """What the ranks of a plan must agree on."""

    trainers: tuple[int, ...]
    servers: tuple[int, ...]
    blocks: tuple[Block, ...]
    buffers: tuple[str, ...]
    max_staleness: int | None


class Server:
    """One rank's blocks, in host memory. :meth:`GeoSgdPlan.server` starts it.

    It runs in rpc's threads until ``rpc.shutdown()``, so its rank is free to do anything else.

    Attributes
    ----------
    pushes : dict
        For each trainer, how many of its pushes have arrived.
    """

    def __init__(self, terms: Terms) -> None:
        self._terms, self._agent = terms, current()
        self._masters: dict[int, Master] = {}
        #: On the first server, the first trainer's.
        self._buffers: Pieces = {}
        self._lock = threading.Lock()
        #: Done when trainers may start, which is after any load that this rank makes first.
        self._open = self._agent.future()
        self.pushes = dict.fromkeys(terms.trainers, 0)
        #: The pushes since the last flush, of the trainers that are neither flushing nor closed.
        self._clocks = dict.fromkeys(terms.trainers, 0)
        self._absent, self._leaving = set(terms.trainers), set[int]()
        self._flushing: dict[int, Future] = {}
        #: The trainers that wait for a reply, each with the condition for giving it.
        self._held: dict[int, tuple[Future, Callable[[], bool]]] = {}

    def state_dict(self) -> dict[str, Host]:
        """Return a copy of this server's blocks and buffers by name. Nothing communicates."""
        with self._lock:
            held = {master.block.name: master.values.copy() for master in self._masters.values()}
            return held | {str(name): piece.values.copy() for name, piece in self._buffers.items()}

    # The rest is called by trainers and plans, through rpc.

    def _check(self, terms: Terms, rank: int) -> None:
        for field, ours, theirs in zip(Terms._fields, self._terms, terms, strict=True):
            if ours != theirs:
                raise ValueError(
                    f"the GeoSgdPlans of ranks {rank} and {self._agent.rank} differ in their "
                    f"{field}: give all ranks the same model and arguments, and print(plan) to compare"
                )

    def _load(self, pieces: Pieces, replace: bool) -> None:
        with self._lock:
            if not self._absent:
                raise RuntimeError(
                    "the trainers have started, and would add what they learn from other values to "
                    "these: call plan.load_state_dict() before plan.server() and plan.trainer()"
                )
            if replace or not (self._masters or self._buffers):
                blocks, trainers = self._terms.blocks, self._terms.trainers
                for at, piece in pieces.items():
                    if isinstance(at, str):
                        self._buffers[at] = piece
                    else:
                        self._masters[at] = Master(blocks[at], trainers, piece.values)

    def _join(self, trainer: int) -> Pieces:
        with self._lock:
            self._absent.discard(trainer)
            reply = self._hold(trainer, lambda: not self._absent)
        return _awaited(reply) | self._buffers

    def _missing(self) -> set[int]:
        return set(self._absent)

    def _exchange(self, trainer: int, deltas: Pieces) -> Pieces:
        with self._lock:
            self._add(deltas, trainer)
            self.pushes[trainer] += 1
            self._clocks[trainer] += 1
            clock, bound = self._clocks[trainer], self._terms.max_staleness
            reply = self._hold(
                trainer,
                lambda: (
                    bound is None
                    or trainer in self._leaving
                    or min(self._clocks.values()) >= clock - bound
                ),
            )
        return _awaited(reply)

    def _excuse(self, trainer: int) -> None:
        """Stop holding back the replies to a trainer that is closing."""
        with self._lock:
            self._leaving.add(trainer)
            self._answer()

    def _flush(self, trainer: int, deltas: Pieces, stays: bool) -> Pieces:
        with self._lock:
            self._add(deltas, None)
            del self._clocks[trainer]
            if stays:
                reply = self._flushing[trainer] = self._agent.future()
            self._answer()
        return _awaited(reply) if stays else {}

    def _add(self, deltas: Pieces, sender: int | None) -> None:
        for at, piece in deltas.items():
            if isinstance(at, str):
                self._buffers[at] = piece
            else:
                self._masters[at].add(piece, sender)

    def _hold(self, trainer: int, ready: Callable[[], bool]) -> Future:
        self._held[trainer] = (reply := self._agent.future()), ready
        self._answer()
        return reply

    def _answer(self) -> None:
        """Give the replies that are due. Those of a flush all show one moment, so they agree."""
        due = {t: self._held.pop(t)[0] for t, (_, ready) in list(self._held.items()) if ready()}
        if flushed := not self._clocks:
            self._clocks, due, self._flushing = dict.fromkeys(self._flushing, 0), self._flushing, {}
        for trainer, reply in due.items():
            pulls = ((at, master.pull(trainer)) for at, master in self._masters.items())
            pieces: Pieces = {at: piece for at, piece in pulls if piece is not None}
            reply._resolve(pieces | self._buffers if flushed else pieces)


def _awaited(reply: Future) -> Pieces:
    pieces: Pieces = reply.wait()
    return pieces
