"""Transfer: a reusable plan that carries pieces of blocks between ranks.

It alone knows about message sizes. Everything travels as plain bytes in point-to-point
messages: Open MPI has no float16 and no empty subarray types, and MPICH's Alltoallw is far slower
than packing when runs are short.
"""

import os
from collections.abc import Callable
from itertools import count
from typing import Any

import numpy as np

from hpctensor.comm.debug.counters import LISTENERS, Event, report
from hpctensor.comm.job.runtime import mpi
from hpctensor.comm.mesh import ProcessMesh
from hpctensor.comm.sections import FENCES, require_inside
from hpctensor.comm.staging import HOST, staging_of
from hpctensor.comm.steps import LAUNCH, PlanStep
from hpctensor.layout.routes import Route
from hpctensor_kernels import Array

#: Longer pieces are cut up, because Open MPI's counts are 32-bit.
MESSAGE_BYTES = max(1, int(os.environ.get("HPCTENSOR_MESSAGE_BYTES", 1 << 30)))

#: Up to this size, a message is not worth overlapping with work. No element has more bytes than that.
_SMALL_BYTES, _WIDEST = 1 << 16, 32

_ndarray = np.ndarray

Index = tuple[Any, ...]
#: The requests under way, the buffers that they fill in place of the target, and the target.
Pending = tuple[list[Any], list[Any], Array]


class Transfer:
    """Carries out a route. Ranks must start their transfers of one tag in the same order.

    ``kind`` names it in profiles, where None hides one that moves nothing between ranks. With
    ``combine``, a binary ufunc, pieces for the same place are combined in the route's order.
    The source and the target may each be on either device.
    """

    def __init__(
        self, mesh: ProcessMesh, route: Route, kind: str | None, combine: np.ufunc | None = None
    ) -> None:
        module, comm, me = mpi(), mesh.context.comm, mesh.me
        self._mesh, self._kind, self._combine = mesh, kind, combine
        self._send, self._receive = comm.Isend, comm.Irecv
        self._byte, self._wait_all = module.BYTE, module.Request.Waitall
        self._sends = [(peer, index or (...,)) for peer, index in route.sends if peer != me]
        arriving = [(peer, index or (...,)) for peer, index in route.receives if peer != me]
        given = [index or (...,) for peer, index in route.sends if peer == me]
        taken = [index or (...,) for peer, index in route.receives if peer == me]
        #: The pieces that stay on this rank, as an index into the source and one into the target.
        self.kept = list(zip(given, taken, strict=True))
        self._peers = [peer for peer, _ in (*self._sends, *arriving)]
        #: Whether profiles leave it out, since it moves nothing between any ranks.
        self.hidden = kind is None
        self._sums = _sums(route, me) if combine else []
        # One of a sum's first two terms may arrive in its place, which saves a pass over memory.
        firsts = {min(terms[:2]) for _, terms in self._sums}
        self._receives = [
            (peer, index, not combine or number in firsts)
            for number, (peer, index) in enumerate(arriving)
        ]
        #: The one piece that leaves and the one that arrives, with their peers, if both are small.
        self._pair, self._exchange = None, comm.Sendrecv
        if not combine and self._peers and len(self._sends) <= 1 >= len(arriving):
            _, _, sent, received = self.event(_WIDEST)
            if max(sent, received) <= min(_SMALL_BYTES, MESSAGE_BYTES):
                nothing = [(module.PROC_NULL, None)]
                self._pair = (self._sends or nothing)[0], (arriving or nothing)[0]

    @property
    def awaited(self) -> frozenset[int]:
        """The world ranks that it exchanges with, for the watchdog to name."""
        return frozenset(self._mesh.context.world_ranks[peer] for peer in self._peers)

    def __call__(self, source: Array, target: Array) -> Array:
        """Fill the wanted parts of ``target``, which must not overlap what is sent, and return it."""
        if self.hidden and not self._peers and not self._combine and type(source) is type(target):
            for old, new in self.kept:
                target[new] = source[old]
            return target
        if (
            self._pair is None
            or LISTENERS
            or FENCES
            or not type(source) is type(target) is _ndarray
        ):
            self.wait(self.start(source, target))
            return target
        # At most one small message each way: one blocking call takes half the time of three others.
        (receiver, given), (sender, taken) = self._pair
        sent = None if given is None else (np.ascontiguousarray(source[given]), self._byte)
        if taken is None:
            self._exchange(sent, receiver, 0, None, sender, 0)
        elif (piece := target[taken]).flags.c_contiguous:
            self._exchange(sent, receiver, 0, (piece, self._byte), sender, 0)
        else:
            landed = np.empty(piece.shape, piece.dtype)
            self._exchange(sent, receiver, 0, (landed, self._byte), sender, 0)
            piece[...] = landed
        for given, taken in self.kept:
            target[taken] = source[given]
        return target

    def start(self, source: Array, target: Array, tag: int = 0) -> Pending:
        """Post the messages, and copy this rank's own part. Leave both arrays alone until ``wait``."""
        if FENCES:
            require_inside(self._mesh, self._peers)
        out = HOST if type(source) is _ndarray else staging_of(source)
        into = HOST if type(target) is _ndarray else staging_of(target)
        direct = self._combine is None
        staged: list[Any] = []
        posts = []
        for peer, index, in_place in self._receives:
            piece = target[index]
            if not (in_place and into.in_place and piece.flags.c_contiguous):
                piece = into.landing(piece.shape, piece.dtype)
                staged.append((index, piece))
            elif not direct:
                staged.append((index, piece))
            posts.append((self._receive, piece, peer))
        for peer, index in self._sends:
            posts.append((self._send, out.outgoing(source[index]), peer))
        if posts and not (out is HOST is into):
            (into if out is HOST else out).ready()
        requests: list[Any] = []
        for post, piece, peer in posts:  # A request keeps its buffer alive.
            if piece.nbytes <= MESSAGE_BYTES:
                requests.append(post((piece, self._byte), peer, tag))
            else:
                requests += self._in_parts(post, piece, peer, tag)
        if not direct:
            staged.append([into.backend.bring(source[given]) for given, _ in self.kept])
        elif out is into:
            for given, taken in self.kept:
                target[taken] = source[given]
        else:
            for given, taken in self.kept:
                target[taken] = into.backend.bring(source[given])
        if LISTENERS and self._kind is not None:
            report(*self.event(source.itemsize))
        return requests, staged, target

    def wait(self, pending: Pending) -> None:
        """Finish a started transfer."""
        requests, staged, target = pending
        if requests:
            self._wait_all(requests)
        if not staged:
            return
        into = HOST if type(target) is _ndarray else staging_of(target)
        if self._combine is None:
            into.store(target, staged)
            return
        kept = staged.pop()
        pieces = [*into.fetched([piece for _, piece in staged]), *kept]
        combine = (
            self._combine if into is HOST else getattr(into.backend.xp, self._combine.__name__)
        )
        for index, (first, *rest) in self._sums:
            total, place = pieces[first], target[index]
            if not rest:
                place[...] = total
            for term in rest:
                total = combine(total, pieces[term], out=place)

    def into(self, target: Array) -> tuple[Callable[[Array], Any], Callable[[Any], Any]]:
        """Return ``start(source)`` and ``wait(started)`` for a target that is filled many times.

        Sources are on the target's device. For small halos this takes half as long as ``start``.
        """
        pieces = [(target[index], peer) for peer, index, _ in self._receives]
        if (
            type(target) is not _ndarray
            or self._combine
            or self.kept
            or self.event(target.itemsize).bytes_sent > MESSAGE_BYTES
            or not all(p.flags.c_contiguous and p.nbytes <= MESSAGE_BYTES for p, _ in pieces)
        ):
            return lambda source: self.start(source, target), self.wait
        send, receive, byte, sends = self._send, self._receive, self._byte, self._sends
        landings, outgoing = [((piece, byte), peer) for piece, peer in pieces], HOST.outgoing

        def start(source: Array) -> list[Any]:
            if FENCES:
                require_inside(self._mesh, self._peers)
            requests = []
            for message, peer in landings:
                requests.append(receive(message, peer, 0))
            for peer, index in sends:
                requests.append(send((outgoing(source[index]), byte), peer, 0))
            if LISTENERS and self._kind is not None:
                report(*self.event(source.itemsize))
            return requests

        return start, self._wait_all

    def _in_parts(self, post: Callable[..., Any], piece: Array, peer: int, tag: int) -> list[Any]:
        raw, step = piece.reshape(-1).view(np.uint8), MESSAGE_BYTES
        return [
            post((raw[at : at + step], self._byte), peer, tag) for at in range(0, raw.size, step)
        ]

    def step(self, dtype: "np.dtype[Any]") -> PlanStep:
        """Return one run on blocks of a dtype, as a step of a plan."""
        return LAUNCH if self.hidden else PlanStep("transfer", self.event(dtype.itemsize))

    def event(self, itemsize: int) -> Event:
        """Return what one run sends and receives on this rank."""

        def sizes(pieces: list[Any]) -> list[int]:
            found = [itemsize] * len(pieces)
            for number, piece in enumerate(pieces):
                for s in piece[1]:
                    if type(s) is slice:
                        found[number] *= -((s.start - s.stop) // (s.step or 1))
            return found

        sent = sizes(self._sends)
        messages = sum(-(-nbytes // MESSAGE_BYTES) for nbytes in sent)
        return Event(self._kind or "", messages, sum(sent), sum(sizes(self._receives)))


def _sums(route: Route, me: int) -> list[tuple[Index, list[int]]]:
    """List each place's terms, numbering the pieces that arrive first and this rank's own after."""
    arrived, own = count(), count(sum(peer != me for peer, _ in route.receives))
    sums: dict[object, tuple[Index, list[int]]] = {}
    for peer, index in route.receives:
        place = sums.setdefault(tuple(s.start for s in index), (index or (...,), []))
        place[1].append(next(own if peer == me else arrived))
    return list(sums.values())
